"""Puts a run's state on its devices: all of it to train on, or what sampling needs."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sparsereel.config.pretrained import open_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.optimizer import WeightsAndMoments
from sparsereel.engine.state import Base, TrainState, abstract_state, frozen_weights, initial_state, with_working_copy
from sparsereel.errors import InputError
from sparsereel.model.parts import Parts, Tree
from sparsereel.model.wan.lora_file import LoraFile, with_loras
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.parallel.processes import is_leader
from sparsereel.planning.resources import checkpoint_buffer_gb
from sparsereel.runs.changes import as_before, changed_settings, changed_sources, check_can_sample, source_digests
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.runs.checkpoints.folder import saved_steps
from sparsereel.runs.exports.predictor_file import starting_predictors
from sparsereel.runs.origin import new_origin, write_origin
from sparsereel.runs.starting_weights import inherited_parts, starting_weights
from sparsereel.runs.workdir import Workdir
from sparsereel.sparsity.measured import Measured
from sparsereel.sparsity.pattern import NO_PATTERN
from sparsereel.sparsity.rules import Weights

_logger = logging.getLogger(__name__)


class TrainedWeights(NamedTuple):
    """Holds a model that is not training, with the measurements that give its pattern at any size."""

    weights: Parts[Tree]
    predictors: Sequence[Weights]
    measured: Measured
    step: int = 0  # 0 for weights that come from no run
    plan: ParallelPlan | None = None  # training's, for its own size and pattern
    interval_heads: Tree = None  # of a few-step model, unless only this step's LoRA was kept

    def parameters(self, network: Network, *, as_trained: bool = False) -> Parameters:
        """Returns the parameters under `sampler.attention`, whose "auto" is as the run ends, or else `as_trained`."""
        schedule, attention = network.config.schedule, network.config.sampler.attention
        moment = self.step or schedule.steps, self.measured, network.dispatcher
        is_as_trained = as_trained and attention == "auto"
        pattern = schedule.as_trained(*moment) if is_as_trained else schedule.as_sampled(*moment, attention)
        return Parameters(self.weights, self.predictors, pattern, self.plan, self.step, self.interval_heads)


def starting_state(
    run: Workdir, config: RunConfig, network: Network, data_fingerprint: str, sources: Mapping[str, str] | None = None
) -> TrainState:
    """Returns the newest whole checkpoint or, if none was ever saved, a fresh state, whose origin it records."""
    if not saved_steps(run.checkpoints):
        start = starting_weights(config)
        state = initial_state(network, start.parts, start.base_digest, starting_predictors(config))
        if is_leader():
            write_origin(run.origin_file, new_origin(start.digest(), data_fingerprint, dict(sources or {})))
        return state
    checkpoint = Checkpoint.newest(run.checkpoints, with_moments=True, buffer_gb=buffer_gb(config))
    if checkpoint.metadata["data"] != data_fingerprint:
        raise InputError(
            f"cannot resume {run.path}: the clips, captions or encoders of {config.data.videos} are "
            f"not those it was trained on, or are read under other settings. {as_before(run)}"
        )
    changes = ", ".join(changed_settings(run, config).values())
    _logger.info(
        "resuming %s from step %d%s", run.path, checkpoint.step, f", with a changed {changes}" if changes else ""
    )
    if (run.read_config().optimizer.state, config.optimizer.state) == ("float32", "compact"):
        _logger.warning("optimizer.state=compact rounds this checkpoint's float32 matrices to bfloat16")
    return with_working_copy(config, _restore(checkpoint, network, abstract_state(network)))


def read_trained(
    run: Workdir, network: Network, step: int | None = None, loras: Sequence[LoraFile] = ()
) -> TrainedWeights:
    """Returns what sampling needs from the newest checkpoint, or from that of `step`: the averaged weights, if any.

    Any `loras` are merged in.
    """
    wanted, trained = network.config, run.read_config()
    check_can_sample(run, wanted)
    for name in changed_sources(run, source_digests(wanted)):
        _logger.warning("the source file of %s has changed since %s was trained with it", name, run.path)
    if loras or (step is not None and run.has_only_lora_of(step)):
        return _with_interval_heads(run, network, _read_with_loras(run, network, step, loras))
    state = with_working_copy(wanted, _read_weights(run, network, step))
    weights, predictors, *_ = state.parameters(NO_PATTERN)
    plan = state.plan if (wanted.grid, wanted.sparsity) == (trained.grid, trained.sparsity) else None
    return _with_interval_heads(run, network, TrainedWeights(weights, predictors, state.measured, state.step, plan))


def _with_interval_heads(run: Workdir, network: Network, trained: TrainedWeights) -> TrainedWeights:
    if not network.config.objective.few_steps or trained.step not in saved_steps(run.checkpoints):
        return trained
    heads = Checkpoint(run.checkpoints, trained.step).read(["owned", "weights", "weights"])
    return trained._replace(interval_heads=network.mesh.replicate(heads) or None)


def read_parameters(run: Workdir, network: Network, step: int | None = None) -> Parameters:
    """Returns a save's parameters as they stood in training, for an analysis."""
    return read_trained(run, network, step).parameters(network, as_trained=True)


def buffer_gb(config: RunConfig) -> int | None:
    """Returns how much of a checkpoint may be on its way to or from the disk at once, or None for all of it."""
    return checkpoint_buffer_gb(config) if config.offload.active else None


def _read_with_loras(run: Workdir, network: Network, step: int | None, loras: Sequence[LoraFile]) -> TrainedWeights:
    """Reads the weights through the host, so that the LoRAs are merged before any rounding."""
    config = network.config
    saved = run.saved_weights(config.model.pretrained, step)
    precision = config.model.precision
    parts = inherited_parts(saved.parts(averaged=True, precision=precision), saved.config, config, complete=True)
    weights = frozen_weights(network, with_loras(parts, config.model, loras, precision))
    predictors, measured = saved.predictors()
    return TrainedWeights(weights, network.mesh.replicate(predictors), measured, saved.step)


def _read_weights(run: Workdir, network: Network, step: int | None) -> TrainState:
    """Returns a state with no moments, and with any average in the place of the weights."""
    limit, averaged = buffer_gb(network.config), bool(network.config.optimizer.ema)
    checkpoint = Checkpoint.of_step(run.checkpoints, step, buffer_gb=limit)
    _logger.info("reading the %sweights of %s at step %d", "averaged " if averaged else "", run.path, checkpoint.step)
    like = abstract_state(network, with_moments=False)
    if averaged:
        like = like._replace(
            model=Parts.of([WeightsAndMoments(None, None, part.weights) for part in like.model.flat()])
        )
    state = _restore(checkpoint, network, like)
    weights = [part.average if averaged else part.weights for part in state.model.flat()]
    return state._replace(model=Parts.of([WeightsAndMoments(part, None, None) for part in weights]))


def _restore(checkpoint: Checkpoint, network: Network, like: TrainState) -> TrainState:
    """Reads the checkpoint, and any frozen base weights that it left in the pretrained model's files."""
    state = checkpoint.restore(like)
    if like.base and (digest := checkpoint.metadata["base"]):
        parts = open_pretrained(network.config, digest).read_parts(network.config.starting_precision)
        state = state._replace(base=Base(frozen_weights(network, parts), digest))
    return state

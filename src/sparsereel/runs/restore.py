"""Puts a run's state on its devices: all of it to train on, or what sampling needs."""

import logging
from collections.abc import Collection, Mapping, Sequence

from sparsereel.config.pretrained import open_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.optimizer import WeightsAndMoments
from sparsereel.engine.state import Base, TrainState, abstract_state, frozen_weights, initial_state, with_working_copy
from sparsereel.errors import InputError
from sparsereel.model.parts import Parts
from sparsereel.model.wan.lora_file import LoraFile, with_loras
from sparsereel.parallel.processes import is_leader
from sparsereel.planning.resources import checkpoint_buffer_gb
from sparsereel.runs.changes import as_before, changed_settings, changed_sources, check_can_sample, source_digests
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.runs.checkpoints.folder import saved_steps
from sparsereel.runs.exports.predictor_file import read_predictors
from sparsereel.runs.origin import new_origin, write_origin
from sparsereel.runs.starting_weights import inherited_parts, starting_weights
from sparsereel.runs.workdir import Workdir

_logger = logging.getLogger(__name__)


def starting_state(
    run: Workdir, network: Network, data_fingerprint: str, sources: Mapping[str, str] | None = None
) -> TrainState:
    """Returns the newest whole checkpoint or, if none was ever saved, a fresh state, whose origin it records."""
    config = network.config
    if not saved_steps(run.checkpoints):
        start = starting_weights(config)
        predictors = read_predictors(network) if config.predictor.init_from and config.predicts else None
        state = initial_state(network, start.parts, start.base_digest, predictors)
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


def read_parameters(
    run: Workdir, network: Network, step: int | None = None, given: Collection[str] = (), loras: Sequence[LoraFile] = ()
) -> Parameters:
    """Returns what sampling needs from the newest checkpoint, or from that of `step`: the averaged weights, if any.

    The keys that were `given` by name, and any of `sparsity` that differ from the run's, must have an effect. Any
    `loras` are merged in.
    """
    wanted, trained = network.config, run.read_config()
    check_can_sample(run, wanted)
    for name in changed_sources(run, source_digests(wanted)):
        _logger.warning("the source file of %s has changed since %s was trained with it", name, run.path)
    if loras or (step is not None and run.has_only_lora_of(step)):
        parameters = _read_with_loras(run, network, step, loras)
    else:
        parameters = with_working_copy(wanted, _read_weights(run, network, step)).parameters()
    if (wanted.grid, wanted.sparsity) != (trained.grid, trained.sparsity):
        parameters = network.resized(parameters)
    if parameters.sparsity is None:
        return parameters
    changed = [key for key in changed_settings(run, wanted) if key.startswith("sparsity.")]
    return parameters._replace(sparsity=network.stages.for_sampling(parameters.sparsity, {*given, *changed}))


def buffer_gb(config: RunConfig) -> int | None:
    """Returns how much of a checkpoint may be on its way to or from the disk at once, or None for all of it."""
    return checkpoint_buffer_gb(config) if config.offload.active else None


def _read_with_loras(run: Workdir, network: Network, step: int | None, loras: Sequence[LoraFile]) -> Parameters:
    """Reads the weights through the host, so that the LoRAs are merged before any rounding."""
    config = network.config
    saved = run.saved_weights(config.model.pretrained, step)
    precision = config.model.precision
    parts = inherited_parts(saved.parts(averaged=True, precision=precision), saved.config, config, complete=True)
    weights = frozen_weights(network, with_loras(parts, config.model, loras, precision))
    if not config.predicts:
        return Parameters(weights, None, None)
    predictors, sparsity = saved.predictors()
    return Parameters(weights, network.mesh.replicate(predictors), sparsity)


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

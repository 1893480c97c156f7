"""Loads the model that is to be sampled: a run's, or a pretrained one."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import jax

from sparsereel.config.pretrained import with_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.engine.network import Network
from sparsereel.engine.state import freeze_blocks, frozen_weights, new_predictors
from sparsereel.errors import InputError, no_effect
from sparsereel.model.wan.lora_file import LoraFile, with_loras
from sparsereel.model.wan.lora_source import LoraSource
from sparsereel.runs.changes import check_can_sample
from sparsereel.runs.checkpoints.folder import saved_steps
from sparsereel.runs.exports.predictor_file import starting_predictors
from sparsereel.runs.restore import TrainedWeights, read_trained
from sparsereel.runs.starting_weights import starting_weights
from sparsereel.runs.workdir import Workdir
from sparsereel.sparsity.measured import Measured

_OF_ANY_ATTENTION = {"sparsity.density", "sparsity.mass", "sparsity.granule"}  # They are 0, or describe the predictor.


def for_pretrained(config: RunConfig, *, for_profile: bool = False) -> RunConfig:
    """Returns the config that runs `model.init_from` or `model.pretrained` as it is, with no new LoRA.

    It attends densely unless it has a way to select keys. Only a profile may then have a density, since it reports
    the density that it ran at.
    """
    if not config.starts_trained:
        raise InputError("with no work directory, sampling needs --config.model.pretrained or --config.model.init_from")
    if config.objective.few_steps:
        raise InputError("this config's sampler is for a few-step student: give the --workdir of a run that it trained")
    if any(config.local_parts) and not config.model.init_from:
        raise InputError(
            f"a pretrained model has no offsets or convolutions for attention.kind={config.attention.kind}"
        )
    kind, density = config.attention.kind, config.sparsity.density
    can_select = config.predictor.init_from or (density and config.predicts and not config.selection_rule.has_weights)
    if config.predicts and not can_select:
        if density and not for_profile:
            raise no_effect(
                "sparsity.density",
                f"predictor.kind={config.predictor.kind} has yet to learn this model. Name an exported one in "
                "predictor.init_from, or use predictor.kind=pooled, which needs no training, or attention.kind=dense",
            )
        pattern = zip(config.attention.pattern, config.layers, strict=False)
        kind = ",".join("dense" if layer.kind.predicts else name for name, layer in pattern)
    # The optimizer's state is set for the memory model alone: the blocks' matrices are held in the computation's type.
    state = "compact" if config.model.dtype == "bfloat16" else "float32"
    changes = {"lora.rank": 0, "attention.kind": kind, "optimizer.state": state, "objective.kind": "flow"}
    # No step is taken, so the predictor file alone says whether the model has gone sparse, unless a density does.
    changes |= {"predictor.warmup_steps": 0, "sparsity.switch_step": 0, "sparsity.dense_finish": 0.0}
    config = config.changed(changes)
    return with_pretrained(as_asked(config, ["sparsity.density"]) if can_select else config)


def as_asked(config: RunConfig, keys: Collection[str]) -> RunConfig:
    """Makes an open `sampler.attention` sparse, if any of these chosen keys has an effect only then."""
    settings = config.settings
    asks = any(key in keys and settings[key] for key in ("sparsity.density", "sampler.dense_steps"))
    asks = asks or any(key.startswith("sparsity.") for key in set(keys) - _OF_ANY_ATTENTION)
    is_open = config.sampler.attention == "auto" and config.predicts
    return config.changed({"sampler.attention": "learned"}) if asks and is_open else config


def attention_settings(attention: str | float) -> dict[str, object]:
    """Returns the config keys that "dense", "learned" or a density stands for."""
    if attention in ("dense", "learned"):
        return {"sampler.attention": attention}
    with contextlib.suppress(ValueError, TypeError):
        if 0 < float(attention) <= 1:
            return {"sparsity.density": float(attention)}
    raise InputError(f"the attention must be dense, learned or a density in (0, 1], not {attention!r}")


def model_reader(
    workdir: str | Path | None, network: Network, step: int | None = None, loras: Sequence[LoraSource] = ()
) -> Callable[[], TrainedWeights]:
    """Returns a function that loads the model whenever it is called, with these LoRAs merged.

    The cheap checks are made at once.
    """
    config = network.config
    files = [LoraFile(source, config.model) for source in loras]
    if workdir is not None:
        run = Workdir(workdir)
        check_can_sample(run, config)
        if step is not None and step not in saved_steps(run.checkpoints):
            run.saved_weights(config.model.pretrained, step)  # It raises, unless that step's LoRA was kept.
        return functools.partial(_read_run, run, network, step, files)
    if step is not None:
        raise no_effect("a step", "only a training run has checkpoints")
    unread = [starting_weights(config, complete=True)]
    stored = starting_predictors(config)
    predictors, measured = stored or (new_predictors(config, jax.random.key(0)), config.schedule.start())
    check_is_sparse(network, measured, config.predictor.init_from)

    def read() -> TrainedWeights:
        parts = (unread.pop() if unread else starting_weights(config, complete=True)).parts
        assert parts is not None  # `for_pretrained` has seen to that
        parts = with_loras(parts, config.model, files, config.model.precision)
        return TrainedWeights(frozen_weights(network, parts), predictors, measured)

    return read


def _read_run(run: Workdir, network: Network, step: int | None, loras: list[LoraFile]) -> TrainedWeights:
    trained = read_trained(run, network, step, loras)
    freeze_blocks(network, trained.weights)
    return trained


def check_is_sparse(network: Network, measured: Measured, source: object) -> None:
    """Raises if sparse attention has been asked for, and no layer would have it."""
    config = network.config
    is_asked = config.predicts and config.sampler.attention == "learned"
    if is_asked and not config.schedule.pattern(measured, network.dispatcher).is_sparse.any():
        raise no_effect(
            "sparse attention",
            f"every layer of {source} is dense at this size, since none gains by its budgets. "
            "--attention=DENSITY, or sparsity.density, makes them sparse",
        )

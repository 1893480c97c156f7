"""Loads the model that is to be sampled: a run's, or a pretrained one."""

import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import jax

from sparsereel.config.pretrained import with_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import freeze_blocks, frozen_weights, new_predictors
from sparsereel.errors import InputError, no_effect
from sparsereel.model.wan.lora_file import LoraFile, with_loras
from sparsereel.model.wan.lora_source import LoraSource
from sparsereel.runs.changes import check_can_sample
from sparsereel.runs.exports.predictor_file import read_predictors
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.starting_weights import starting_weights
from sparsereel.runs.workdir import Workdir


def for_pretrained(config: RunConfig, *, for_profile: bool = False) -> RunConfig:
    """Returns the config that runs `model.init_from` or `model.pretrained` as it is, with no new LoRA.

    It attends densely unless it has a way to select keys. Only a profile may then have a density, since it reports
    the density that it ran at.
    """
    if not config.starts_trained:
        raise InputError("with no work directory, sampling needs --config.model.pretrained or --config.model.init_from")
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
    return with_pretrained(
        config.changed({"lora.rank": 0, "attention.kind": kind, "optimizer.state": state, "objective.kind": "flow"})
    )


def parameter_reader(
    workdir: str | Path | None,
    network: Network,
    given: Collection[str] = (),
    step: int | None = None,
    loras: Sequence[LoraSource] = (),
) -> Callable[[], Parameters]:
    """Returns a function that loads the model whenever it is called, with these LoRAs merged.

    The cheap checks are made at once.
    """
    files = [LoraFile(source, network.config.model) for source in loras]
    if workdir is not None:
        run = Workdir(workdir)
        check_can_sample(run, network.config)
        return functools.partial(_read_run, run, network, step, given, files)
    if step is not None:
        raise no_effect("a step", "only a training run has checkpoints")
    config, predictors, sparsity = network.config, None, None
    unread = [starting_weights(config, complete=True)]
    if network.predicted_layers and config.predictor.init_from:
        predictors, sparsity = read_predictors(network)
    elif network.predicted_layers:
        predictors = new_predictors(config, jax.random.key(0))
        sparsity = network.stages.initial_state(len(predictors), config.model.heads)
    if sparsity is not None:
        sparsity = network.stages.for_sampling(sparsity, {*given, "sparsity.density"})

    def read() -> Parameters:
        parts = (unread.pop() if unread else starting_weights(config, complete=True)).parts
        assert parts is not None  # `for_pretrained` has seen to that
        parts = with_loras(parts, config.model, files, config.model.precision)
        return Parameters(frozen_weights(network, parts), predictors, sparsity)

    return read


def _read_run(
    run: Workdir, network: Network, step: int | None, given: Collection[str], loras: list[LoraFile]
) -> Parameters:
    parameters = read_parameters(run, network, step, given, loras)
    freeze_blocks(network, parameters.weights)
    return parameters

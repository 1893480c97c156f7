"""Gives each of a model's two experts its own run and its own config.

A run trains one expert. A work directory for both holds two ordinary runs, in `high_noise/` and `low_noise/`.
"""

import dataclasses
from typing import NamedTuple

from sparsereel.config.run import RunConfig
from sparsereel.errors import InputError
from sparsereel.model.config import EXPERTS
from sparsereel.model.wan.expert_names import expert_named, path_of_expert
from sparsereel.runs.changes import STARTING_POINTS
from sparsereel.runs.workdir import Workdir
from sparsereel.settings import NEVER, may_change
from sparsereel.sparsity import AttentionConfig

# The sections that describe one video and the machine that makes it, so the two experts must share them.
_OF_THE_VIDEO = ("seed", "data", "flow", "sampler", "mesh", "offload", "parallel", "cluster")


class Source(NamedTuple):
    """Says where one transformer's weights come from: a run or, if there is none, the config's own starting point."""

    run: Workdir | None
    config: RunConfig


def training_runs(folder: Workdir, config: RunConfig) -> list[tuple[Workdir, RunConfig]]:
    """Returns the runs that this config trains in this folder: one, or one for each expert."""
    if config.model.expert != "both":
        if folder.holds_experts:
            raise InputError(
                f"{folder.path} holds a run for each of two experts: set model.expert=both, or name "
                f"{folder.of_expert(config.model.expert or 'high').path}"
            )
        return [(folder, config)]
    if folder.origin_file.exists() or (folder.config_file.exists() and folder.checkpoints.exists()):
        raise InputError(f"{folder.path} holds one run, and model.expert=both needs a folder for two")
    return [(folder.of_expert(expert), _for_expert(config, expert)) for expert in EXPERTS]


def sampling_sources(run: Workdir | None, config: RunConfig) -> dict[str, Source]:
    """Returns each expert's source, by its name. A model with no experts has one source, whose name is empty."""
    if not config.model.expert:
        return {"": Source(run, config)}
    if run is None:
        return {expert: Source(None, _for_expert(config, expert)) for expert in EXPERTS}
    if not run.holds_experts:
        return {
            expert: Source(run, config) if expert == config.model.expert else Source(None, untrained(config, expert))
            for expert in EXPERTS
        }
    runs = trained_runs(run)
    first = runs["high"].read_config().settings
    shared = {
        key: value
        for key, value in config.settings.items()
        if (value != first.get(key) and key != "model.expert")
        or (key.partition(".")[0] in _OF_THE_VIDEO and may_change(config, key) > NEVER)
    }
    return {expert: Source(own, own.read_config().changed(shared)) for expert, own in runs.items()}


def trained_runs(folder: Workdir) -> dict[str, Workdir]:
    """Returns the run of each expert in a folder of both, or else the folder itself under an empty name."""
    if not folder.holds_experts:
        return {"": folder}
    runs = {expert: folder.of_expert(expert) for expert in EXPERTS}
    for expert, other in (EXPERTS, EXPERTS[::-1]):
        if not runs[expert].config_file.is_file():
            raise InputError(
                f"the {expert}-noise expert of {folder.path} has not begun to train. Train on, or name "
                f"{runs[other].path}, which takes that expert as it was pretrained"
            )
    high, low = (run.read_config().model for run in runs.values())
    if (high.expert, low.expert, high.boundary) != (*EXPERTS, low.boundary):
        raise InputError(f"the runs in {folder.path} are not the high and the low side of one model.boundary")
    return runs


def untrained(config: RunConfig, expert: str) -> RunConfig:
    """Returns the config of the expert that a run did not train: as it was pretrained, with dense attention."""
    if config.objective.few_steps:
        raise InputError(f"the {expert}-noise expert has not been distilled to few steps: train with model.expert=both")
    if not config.model.pretrained:
        raise InputError(f"this run has no {expert}-noise expert, and no model.pretrained to take one from")
    changes = {"model.expert": expert, "objective.min_level": 0, "objective.max_level": 1, "sampler.attention": "auto"}
    dense = dataclasses.replace(config, attention=AttentionConfig(kind="dense"))
    return dense.changed(changes | dict.fromkeys(STARTING_POINTS, ""))


def _for_expert(config: RunConfig, expert: str) -> RunConfig:
    """Returns one expert's config. Each starting point must be a folder of both, or have the other's beside it."""
    changes = {"model.expert": expert}
    for key in STARTING_POINTS:
        source = config.settings[key]
        if key == "model.init_from" and source and Workdir(source).holds_experts:
            changes[key] = str(Workdir(source).of_expert(expert).path)
        elif expert_named(source):
            changes[key] = path_of_expert(expert, source)
        elif source:
            raise InputError(
                f"{key}: each of two experts needs its own, and {source} says neither high_noise nor low_noise. "
                "Name either one, and keep the other beside it"
            )
    return config.changed(changes)

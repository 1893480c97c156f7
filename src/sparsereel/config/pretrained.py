"""Completes a config from the checkpoint in `model.pretrained`, and opens that checkpoint."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sparsereel import hub
from sparsereel.config.run import RunConfig, convert_section
from sparsereel.diffusion.config import DEFAULT_SHIFT
from sparsereel.errors import InputError
from sparsereel.model.wan.architecture import FIXED_KEYS, TEXT_LENGTH
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.model.wan.lora_file import LoraSource
from sparsereel.model.wan.pipeline import scheduler_shift, scheduler_solver

_logger = logging.getLogger(__name__)
_WANS_HEAD_DIM = 128


def with_pretrained(config: RunConfig) -> RunConfig:
    """Returns the config with its checkpoint's architecture, and with a definite shift and solver."""
    return resolve_config(dataclasses.asdict(config))


def resolve_config(values: Mapping[str, Any], explicit: Collection[str] = ()) -> RunConfig:
    """Builds a config with the checkpoint's architecture, and with its shift and solver unless those are set.

    An `explicit` key must agree with the architecture.
    """
    model, data = convert_section(values, "model"), convert_section(values, "data")
    changes: dict[str, Any] = {}
    pipeline = None
    if model.pretrained:
        checkpoint = WanCheckpoint(model.pretrained, model.head_dim)
        pipeline = checkpoint.pipeline
        if checkpoint.model.condition_channels:
            raise InputError(
                f"{model.pretrained} is an image-to-video model (it takes {checkpoint.model.condition_channels} "
                "channels of conditions), which only `load_wan` runs: use a Wan text-to-video transformer"
            )
        changes = {key: getattr(checkpoint.model, key) for key in FIXED_KEYS}
        for key, value in changes.items():
            if f"model.{key}" in explicit and getattr(model, key) != value:
                raise InputError(f"model.{key} is {value} in {model.pretrained}, and cannot be {getattr(model, key)}")
        if model.vocabulary and "model.text_length" not in explicit:  # the length was a count of words
            changes["text_length"] = TEXT_LENGTH
        if not checkpoint.knows_head_dim and model.head_dim != _WANS_HEAD_DIM and model.vocabulary:
            _logger.warning(
                "%s has no config, so model.head_dim=%d stands. Wan's is 128", model.pretrained, model.head_dim
            )
    loras = tuple(str(Path(lora).expanduser().absolute()) for lora in model.loras)
    model = dataclasses.replace(model, pretrained=hub.anchored(model.pretrained), loras=loras, **changes)
    data = dataclasses.replace(data, vae=hub.anchored(data.vae), text_encoder=hub.anchored(data.text_encoder))
    config = RunConfig.from_dict({**values, "model": dataclasses.asdict(model), "data": dataclasses.asdict(data)})
    return _with_scheduler(config, pipeline)


def _with_scheduler(config: RunConfig, pipeline: Path | None) -> RunConfig:
    changes: dict[str, Any] = {}
    if not config.flow.shift:
        changes["flow.shift"] = scheduler_shift(pipeline) or DEFAULT_SHIFT
    if config.sampler.solver == "auto":
        changes["sampler.solver"] = "euler" if config.sampler.levels else scheduler_solver(pipeline) or "unipc"
    return config.changed(changes)


def with_defaults_of(trained: RunConfig, config: RunConfig) -> RunConfig:
    """Gives `config` the run's own shift and solver, where it leaves them open."""
    changes: dict[str, Any] = {}
    if not config.flow.shift:
        changes["flow.shift"] = trained.flow.shift
    if config.sampler.solver == "auto":
        changes["sampler.solver"] = "euler" if config.sampler.levels else trained.sampler.solver
    return config.changed(changes)


def default_shift(config: RunConfig) -> float:
    """Returns the shift that this config would have if it set none."""
    return with_pretrained(config.changed({"flow.shift": 0})).flow.shift


def open_pretrained(config: RunConfig, digest: str = "") -> WanCheckpoint:
    """Opens `model.pretrained`. With a `digest`, it must be the base model that a LoRA's checkpoints left out."""
    if not config.model.pretrained:
        raise InputError("model.pretrained is not set: name a Wan checkpoint")
    loras = list(map(LoraSource.parse, config.model.loras))
    checkpoint = WanCheckpoint(config.model.pretrained, config.model.head_dim, loras)
    if digest and checkpoint.digest() != digest:
        sources = " and ".join([config.model.pretrained, *config.model.loras])
        raise InputError(
            f"the files of {sources} are not those that this LoRA was trained on. "
            "If they have moved, name their new place with model.pretrained"
        )
    return checkpoint

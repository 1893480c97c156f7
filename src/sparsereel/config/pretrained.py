"""Completes a config from the checkpoint in `model.pretrained`, and opens that checkpoint."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sparsereel import hub
from sparsereel.config.conversion import flatten
from sparsereel.config.run import RunConfig, convert_section
from sparsereel.config.variants import PIXELS_AT_480P, size_of, variant_of
from sparsereel.data.config import SIZE_KEYS, DataConfig
from sparsereel.data.prepared.index import is_prepared, read_stored
from sparsereel.diffusion.config import MODELS_OWN
from sparsereel.errors import InputError, no_effect
from sparsereel.model import ModelConfig
from sparsereel.model.wan.architecture import FIXED_KEYS, TEXT_LENGTH
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.model.wan.experts import unnamed_expert
from sparsereel.model.wan.lora_source import merged_loras
from sparsereel.model.wan.pipeline import (
    FEW_STEP_SCHEDULER,
    INDEX,
    SCHEDULER,
    has_placeholder_shift,
    pipeline_boundary,
    read_settings,
    scheduler_shift,
    scheduler_solver,
)

_logger = logging.getLogger(__name__)
_WANS_HEAD_DIM = 128


def with_pretrained(config: RunConfig) -> RunConfig:
    """Returns the config with its checkpoint's architecture, and with a definite size and sampler."""
    if not config.data.has_size:
        left_open = [name for name in SIZE_KEYS if not getattr(config.data, name)]
        stored = folder_settings(dataclasses.asdict(config))
        config = config.changed({key: value for key, value in stored.items() if key[5:] in left_open})
    return resolve_config(dataclasses.asdict(config))


def folder_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys with which the first prepared folder that some nested settings name was made."""
    folders = (Path(name).expanduser() for name, _ in convert_section(values, "data").folders if name)
    folder = next(filter(is_prepared, folders), None)
    return {} if folder is None else flatten(read_stored(folder).settings, "data.")


def resolve_config(values: Mapping[str, Any], explicit: Collection[str] = ()) -> RunConfig:
    """Builds a config with the checkpoint's architecture, and with its sampler's settings unless those are set.

    An `explicit` key must agree with the architecture.
    """
    model, data = convert_section(values, "model"), convert_section(values, "data")
    changes: dict[str, Any] = {}
    checkpoint = None
    if model.pretrained:
        checkpoint = WanCheckpoint(model.pretrained, model.head_dim, is_expert=bool(model.expert))
    if checkpoint:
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
    model = _with_experts(model, checkpoint)
    encoders = {name: hub.anchored(getattr(data, name)) for name in ("vae", "text_encoder", "image_encoder")}
    sections = {
        "model": dataclasses.asdict(model),
        "data": dataclasses.asdict(data) | encoders | _own_size(model, data),
    }
    config = RunConfig.from_dict({**values, **sections})
    config.data.require_size()
    if model.expert and config.validation.sample_every:
        if "validation.sample_every" in explicit:
            raise no_effect("validation.sample_every", "a video takes both experts, and a run holds one")
        config = config.changed({"validation.sample_every": 0})
    pipeline = checkpoint.pipeline if checkpoint else None
    if read_settings(pipeline, SCHEDULER).get("_class_name") == FEW_STEP_SCHEDULER:
        raise InputError(f"{model.pretrained} is a few-step run's export, for diffusers: sample the run itself")
    config = _with_own_sampler(config, pipeline)
    return _with_few_step_sampler(config, explicit) if config.objective.few_steps else config


def _with_few_step_sampler(config: RunConfig, explicit: Collection[str]) -> RunConfig:
    """Hands the config's guidance to the teacher, and gives the run a student's sampler but for `explicit` keys."""
    objective, sampler = config.objective, config.sampler
    changes: dict[str, Any] = {"sampler.guidance": 1.0, "sampler.solver": "euler"}
    if objective.guidance == MODELS_OWN:  # It has not been resolved before, so the sampler is still the teacher's.
        changes |= {"objective.guidance": sampler.guidance, "sampler.steps": objective.few_steps}
    elif sampler.guidance != 1:
        changes["sampler.steps"] = objective.few_steps
    chosen = {key: value for key, value in changes.items() if key not in explicit or key == "objective.guidance"}
    config = config.changed(chosen)
    _ = config.sampler_in_effect
    return config


def _own_size(model: ModelConfig, data: DataConfig) -> dict[str, float]:
    """Returns the model's own values for the size and the rate, where `data` leaves them at 0."""
    own = {} if model.vocabulary else size_of(model)
    return {name: value for name, value in own.items() if not getattr(data, name)}


def _with_experts(model: ModelConfig, checkpoint: WanCheckpoint | None) -> ModelConfig:
    """Returns the model with a definite expert and boundary, if it has experts."""
    asked = "both" if model.expert or model.boundary else ""
    named, pipeline = (checkpoint.named_experts, checkpoint.pipeline) if checkpoint else (asked, None)
    if checkpoint and model.pins_first_frame:  # the 5B has no experts, whatever its name says
        named = ""
    if asked and not named:
        key = "model.expert" if model.expert else "model.boundary"
        raise no_effect(key, f"{model.pretrained} does not have two experts")
    if (
        checkpoint
        and not named
        and model.condition_channels
        and not (model.image_dim or read_settings(pipeline, INDEX))
    ):
        raise unnamed_expert(model.pretrained, "only those take an image with no image encoder")
    model = dataclasses.replace(model, expert=model.expert or named)
    boundary = model.boundary or pipeline_boundary(pipeline) or variant_of(model, pixels=0).boundary
    return dataclasses.replace(model, boundary=boundary)


def _with_own_sampler(config: RunConfig, pipeline: Path | None) -> RunConfig:
    """Fills in what the config leaves open: from the pipeline's scheduler, or else as Wan publishes that model."""
    variant, sampler, shift = config.variant, config.sampler, config.flow.shift
    # diffusers' converter writes a shift of 3 for most models, which suits only Wan 2.1's at 480p.
    is_above_480p = config.model.takes_latents and config.data.height * config.data.width > PIXELS_AT_480P
    if not shift and not ((config.model.expert or is_above_480p) and has_placeholder_shift(pipeline)):
        shift = scheduler_shift(pipeline) or 0
    solver = "euler" if sampler.levels or sampler.solver != "auto" else scheduler_solver(pipeline) or "unipc"
    return _filled_in(config, shift or variant.shift, solver, variant.steps, variant.guidance)


def with_defaults_of(trained: RunConfig, config: RunConfig) -> RunConfig:
    """Gives `config` the run's own size, shift, solver, steps and guidance, where it leaves them open."""
    own = trained.sampler
    config = config.changed(
        {f"data.{key}": getattr(config.data, key) or getattr(trained.data, key) for key in SIZE_KEYS}
    )
    return _filled_in(config, trained.flow.shift, own.solver, own.steps, own.guidance)


def _filled_in(config: RunConfig, shift: float, solver: str, steps: int, guidance: float) -> RunConfig:
    changes: dict[str, Any] = {"flow.shift": config.flow.shift or shift, "sampler.steps": config.sampler.steps or steps}
    if config.sampler.solver == "auto":
        changes["sampler.solver"] = "euler" if config.sampler.levels else solver
    if config.sampler.guidance == MODELS_OWN:
        changes["sampler.guidance"] = guidance
    return config.changed(changes)


def open_pretrained(config: RunConfig, digest: str = "") -> WanCheckpoint:
    """Opens `model.pretrained`. With a `digest`, it must be the base model that a LoRA's checkpoints left out."""
    if not config.model.pretrained:
        raise InputError("model.pretrained is not set: name a Wan checkpoint")
    if config.model.expert == "both":
        raise InputError(
            f"{config.model.pretrained} has two experts, and this takes one: set model.expert to high or low"
        )
    loras = merged_loras(config.model)
    # A stored run may have been trained on LoRAs that were merged without their adapter_config.json.
    for own in (loras, [source._replace(reads_peft_settings=False) for source in loras]):
        checkpoint = WanCheckpoint(config.model.pretrained, config.model.head_dim, own, config.model.expert)
        if not digest or checkpoint.digest() == digest:
            return checkpoint
    sources = " and ".join([config.model.pretrained, *config.model.loras])
    raise InputError(
        f"the files of {sources} are not those that this LoRA was trained on. "
        "If they have moved, name their new place with model.pretrained"
    )

"""Says which settings have an effect in which command. A command refuses an override that would have none.

A config file serves several commands, so it may hold keys that one of them does not read. An override is addressed to
one command, and whoever typed it will draw conclusions from the result.
"""

import fnmatch
from collections.abc import Callable, Collection
from typing import NamedTuple

from sparsereel.config.run import RunConfig
from sparsereel.errors import no_effect
from sparsereel.extensions import is_users

_SIZE = "data.frames data.height data.width"
_ENCODERS = "data.vae data.text_encoder data.image_encoder"
_PREPARATION = "data.fps data.zoom data.require_captions data.validation_share data.frame_buckets data.aspect_ratios "
_PREPARATION += "data.windows data.deinterlace data.given_frames"
_INPUTS = (
    "model.pretrained model.head_dim model.*channels model.patch model.latent_stride model.text_dim model.vocabulary"
)
_ARCHITECTURE = f"{_INPUTS} model.layers model.heads model.ffn_dim model.text_length model.freq_dim model.dtype"
_ARCHITECTURE += " model.fp8"
_KINDS = "attention.kind attention.options.* attention.window_share attention.swin_window "
_KINDS += "attention.deformable_* attention.match_reach attention.convolution"
_SELECTION = "sparsity.density sparsity.granule sparsity.dropped_keys sparsity.dispatch sparsity.break_even "
_SELECTION += "predictor.kind predictor.options.* predictor.rank"
_PLANNER = "parallel.strategy parallel.placement cluster.devices_per_node cluster.link_gb_per_second "
_PLANNER += "cluster.network_gb_per_second cluster.attention_tflops cluster.host_memory_gb"
_FORWARD_PASS = (
    f"{_SIZE} {_ENCODERS} {_ARCHITECTURE} {_KINDS} {_SELECTION} {_PLANNER} model.eps model.init_from attention.backend "
    "sparsity.mass sparsity.budget_rule sparsity.cap_* sparsity.tile_stretches predictor.init_from "
    "mesh.context offload.mode offload.prefetch"
)
_TRAINING_STEP = (
    f"seed {_SIZE} data.batch_size {_ARCHITECTURE} model.eps model.remat lora.* attention.* sparsity.* predictor.* "
    f"optimizer.* objective.* flow.* mesh.* parallel.* offload.* {_PLANNER} cluster.memory_gb"
)

# The keys that each command reads, between spaces. `*` stands for any text.
_READ_BY = {
    "prepare": f"{_SIZE} {_ENCODERS} {_PREPARATION} {_INPUTS}",
    "train": f"{_TRAINING_STEP} steps epochs log_every max_skipped_steps data.* model.* sampler.* validation.* "
    "checkpoint.* logging.*",
    "sample": f"{_FORWARD_PASS} seed data.fps flow.shift sampler.* mesh.data model.boundary",
    "parity": f"{_FORWARD_PASS} seed flow.shift sampler.* mesh.data model.boundary data.given_frames",
    "profile": f"{_FORWARD_PASS} {_PREPARATION} data.videos data.pan model.expert sampler.attention",
    "export": f"model.pretrained {_ENCODERS}",
    "plan": (
        f"{_SIZE} data.batch_size {_ARCHITECTURE} model.remat lora.rank {_KINDS} {_SELECTION} optimizer.accumulation "
        "objective.kind objective.options.* objective.targets "
        "optimizer.kind optimizer.options.* optimizer.ema optimizer.clip_* optimizer.state "
        "checkpoint.every validation.sample_every mesh.* "
        "parallel.strategy parallel.placement cluster.* offload.*"
    ),
    "bench": f"{_TRAINING_STEP} sampler.guidance sampler.solver cluster.* data.given_frames",
}
# A profile measures by these, and a predictor file must agree with the second.
_READ_IN_ANY_CASE = {
    ("profile", "sparsity.granule"),
    *((name, "sparsity.mass") for name in ("profile", "sample", "parity")),
}


class _Condition(NamedTuple):
    """Some keys have an effect only where `holds` is true of the config."""

    keys: str
    holds: Callable[[RunConfig], object]
    otherwise: str
    but_not_in: str = ""  # the commands that read these keys in any case


NO_SPARSE_LAYER = (
    "no layer selects its keys. That takes dsv in attention.kind and, to run a pretrained model, either "
    "predictor.init_from, or sparsity.density with predictor.kind=pooled"
)
# The keys that the packaged classes take as fields, with what to say if no class in use has that field.
_FIELDS_OF_KINDS = {"window_share": "window", "swin_window": "swin", "match_reach": "matched"}
_FIELDS_OF_KINDS |= dict.fromkeys(("deformable_window", "deformable_form", "freeze_offsets"), "deformable")
_FIELDS_OF_OBJECTIVES = "distribution logit_* *_level weighting targets guidance"
# What depends on another section of the config. The schedule and the classes speak for themselves, in `_unused`.
_CONDITIONS = (
    _Condition("attention.backend", lambda c: not c.is_dense, "every layer attends densely"),
    _Condition("sampler.attention", lambda c: c.predicts or c.sampler.attention != "learned", NO_SPARSE_LAYER),
    _Condition(
        "sampler.dense_steps sparsity.density sparsity.dropped_keys sparsity.cap_*",
        lambda c: c.sampler.attention != "dense",
        "the sample attends densely",
        but_not_in="train plan bench",
    ),
    _Condition(
        "logging.options.*",
        lambda c: set(c.logging.writers) - {"tensorboard"},
        "none of logging.writers takes options",
    ),
    _Condition(
        "logging.profile_steps",
        lambda c: max(c.logging.profile_steps, default=0) <= c.steps or c.epochs,
        "the run ends before that step",
    ),
    _Condition(
        "objective.logit_*", lambda c: c.objective.distribution == "logit_normal", "objective.distribution is uniform"
    ),
    _Condition(
        "objective.steps",
        lambda c: c.objective.kind == "few_step" or is_users(c.objective.kind),
        "only objective.kind=few_step, or a class of your own, trains a few-step model",
    ),
    _Condition("objective.intervals", lambda c: c.objective.few_steps, "the run trains no few-step model"),
    _Condition(
        "objective.negative_prompt",
        lambda c: c.built_objective.teacher_passes > 1 and c.objective.guidance != 1,
        "the objective has no guided teacher",
    ),
    _Condition("data.videos", lambda c: not c.data.prompts, "the videos of data.prompts take its place"),
    _Condition("data.version", lambda c: False, "a run records it by itself"),
    _Condition("steps", lambda c: not c.epochs, "epochs sets it"),
    _Condition("data.image_encoder", lambda c: c.model.image_dim, "this model reads no image encoder's tokens"),
    _Condition(
        "data.given_frames",
        lambda c: not c.model.pins_first_frame,
        "this model takes a clip's own first latent frame, so one prepared folder serves both ways",
        but_not_in="train profile parity bench",
    ),
    _Condition("lora.alpha", lambda c: c.lora.rank, "lora.rank is 0"),
    _Condition("data.zoom data.pan", lambda c: not c.model.takes_latents, "latents are not cropped at random"),
    _Condition("data.pan", lambda c: c.data.zoom > 1 or not c.data.pan, "data.zoom is 1, which leaves no room to move"),
    _Condition(
        "data.frame_buckets data.aspect_ratios data.windows",
        lambda c: c.model.takes_latents,
        "a model of pixels trains on random crops of one size",
    ),
    _Condition(
        "validation.every",
        lambda c: c.data.validation_share or c.objective.few_steps or not c.validation.every,
        "data.validation_share is 0, so no clip is held out",
    ),
    _Condition(
        "validation.batches",
        lambda c: (c.data.validation_share and c.validation.every) or c.schedule.runs_batches,
        "data.validation_share or validation.every is 0",
    ),
    _Condition(
        "validation.prompts",
        lambda c: c.validation.sample_every or c.objective.few_steps,
        "validation.sample_every is 0",
    ),
    _Condition("sampler.steps", lambda c: not c.sampler.has_levels, "sampler.levels or sampler.schedule sets them"),
    _Condition(
        "flow.shift",
        lambda c: not c.sampler.has_levels,
        "the levels of sampler.levels or sampler.schedule are not shifted",
        but_not_in="train",
    ),
    _Condition("sampler.*guidance sampler.solver", lambda c: not c.sampler.schedule, "sampler.schedule sets it"),
    _Condition("sampler.low_noise_guidance", lambda c: c.model.expert, "this model does not have two experts"),
    _Condition(
        "sampler.negative_prompt",
        lambda c: {c.sampler_in_effect.guidance, c.sampler_in_effect.low_noise_guidance} != {1},
        "sampler.guidance is 1",
    ),
    _Condition("checkpoint.keep", lambda c: c.checkpoint.every, "checkpoint.every is 0"),
    _Condition("optimizer.clip_rule", lambda c: c.optimizer.clip_norm, "optimizer.clip_norm is 0"),
    _Condition(
        "model.remat",
        lambda c: not c.offload.streams or c.model.remat == "inputs",
        "a streamed model keeps only each block's inputs",
    ),
    _Condition("offload.inputs", lambda c: c.offload.streams, "offload.mode is not stream"),
    _Condition("offload.update_on offload.prefetch", lambda c: c.offload.active, "offload.mode is none"),
    _Condition(
        "parallel.* cluster.link_gb_per_second cluster.network_gb_per_second",
        lambda c: c.mesh.context > 1,
        "mesh.context is 1",
    ),
    _Condition(
        "cluster.attention_tflops cluster.memory_gb",
        lambda c: c.mesh.context > 1,
        "only the planner reads it, and mesh.context is 1",
        but_not_in="plan",
    ),
    _Condition("cluster.devices_per_node", lambda c: c.mesh.size > 1, "the mesh has one device"),
    _Condition("cluster.host_gb_per_second", lambda c: c.offload.active, "offload.mode is none"),
)


def why_no_effect(key: str, command: str, config: RunConfig | None) -> str | None:
    """Returns None if the key has an effect. With no config, it says only whether the command ever reads the key."""
    if not _matches(key, _READ_BY[command]):
        readers = [other for other, keys in _READ_BY.items() if _matches(key, keys)]
        return f"{command} does not read it. It is for {', '.join(readers)}"
    if config is None or (command, key) in _READ_IN_ANY_CASE:
        return None
    if reason := _unused(key, config):
        return reason
    for condition in _CONDITIONS:
        if (
            _matches(key, condition.keys)
            and command not in condition.but_not_in.split()
            and not condition.holds(config)
        ):
            return condition.otherwise
    return None


def _unused(key: str, config: RunConfig) -> str | None:
    """Asks the object that is built from this key whether it uses it, and returns the reason if it does not."""
    section, _, name = key.partition(".")
    if not config.predicts and (section in ("sparsity", "predictor") or key == "sampler.dense_steps"):
        is_for_any_kind = key == "sparsity.tile_stretches" or (
            name == "min_dense_steps" and config.schedule.can_stretch
        )
        if config.is_dense or not is_for_any_kind:
            return NO_SPARSE_LAYER
    if section == "sparsity":
        return next((reason for names, reason in config.schedule.unused_keys() if _matches(name, names)), None)
    if name.startswith("options.") and section != "logging" and not is_users(getattr(config, section).kind):
        return f"{section}.kind names no class of your own"
    if section == "attention" and name in _FIELDS_OF_KINDS:
        is_used = any(hasattr(kind, name) for kind in config.attention_kinds)
        return None if is_used else f"attention.kind has no {_FIELDS_OF_KINDS[name]} layer"
    if section == "objective" and _matches(name, _FIELDS_OF_OBJECTIVES) and not hasattr(config.built_objective, name):
        return "this objective.kind does not take it"
    if key == "predictor.rank" and not hasattr(config.selection_rule, name):
        return "this predictor has no rank"
    if _matches(key, "predictor.*learning_rate") and not config.selection_rule.has_weights:
        return "this predictor has no weights"
    if _matches(key, "optimizer.b? optimizer.weight_decay") and not hasattr(config.update_rule.optimizer, name):
        return "this optimizer.kind does not take it"
    return None


def require_effect(keys: Collection[str], command: str, config: RunConfig | None = None) -> None:
    """Raises for the first of these overridden keys that would have no effect."""
    for key in sorted(keys):
        if reason := why_no_effect(key, command, config):
            raise no_effect(key, reason)


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns.split())

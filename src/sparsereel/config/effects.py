"""Says which settings have an effect in which command. A command refuses an override that would have none.

A config file serves several commands, so it may hold keys that one of them does not read. An override is addressed to
one command, and whoever typed it will draw conclusions from the result.
"""

import fnmatch
from collections.abc import Callable, Collection
from typing import NamedTuple

from sparsereel.attention import Dense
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
    "sparsity.mass sparsity.budget_rule sparsity.cap_* predictor.init_from mesh.context offload.mode offload.prefetch"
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
    "profile": f"{_FORWARD_PASS} {_PREPARATION} data.videos model.expert",
    "export": f"model.pretrained {_ENCODERS}",
    "plan": (
        f"{_SIZE} data.batch_size {_ARCHITECTURE} model.remat lora.rank {_KINDS} {_SELECTION} optimizer.accumulation "
        "objective.kind optimizer.kind optimizer.options.* optimizer.ema optimizer.clip_* optimizer.state "
        "checkpoint.every validation.sample_every mesh.* "
        "parallel.strategy parallel.placement cluster.* offload.*"
    ),
    "bench": f"{_TRAINING_STEP} sampler.guidance sampler.solver cluster.* data.given_frames",
}


class _Condition(NamedTuple):
    """Some keys have an effect only where `holds` is true of the config."""

    keys: str
    holds: Callable[[RunConfig], object]
    otherwise: str
    but_not_in: str = ""  # the commands that read these keys in any case


def _predicts(config: RunConfig) -> bool:
    return config.predicts


def _kind_takes(name: str) -> Callable[[RunConfig], bool]:
    return lambda config: any(hasattr(kind, name) for kind in config.attention_kinds)


def _optimizer_takes(name: str) -> Callable[[RunConfig], bool]:
    return lambda config: hasattr(config.update_rule.optimizer, name)


def _names_a_class(section: str) -> Callable[[RunConfig], bool]:
    return lambda config: is_users(getattr(config, section).kind)


NO_SPARSE_LAYER = (
    "no layer selects its keys. That takes dsv in attention.kind and, to run a pretrained model, either "
    "predictor.init_from, or sparsity.density with predictor.kind=pooled"
)
_DSV_ALONE = "sparsity.density sparsity.budget_rule sparsity.cap_* sparsity.dropped_keys sparsity.dispatch "
_DSV_ALONE += "sparsity.break_even sparsity.switch_* sparsity.min_dense_steps sparsity.profile_* sparsity.smoothing"
_DSV_ALONE += " sparsity.dense_finish sparsity.tolerance sparsity.mean_density sparsity.tile_stretches"
_CONDITIONS = (
    _Condition("sparsity.mass sparsity.granule", _predicts, NO_SPARSE_LAYER, but_not_in="profile"),
    _Condition(f"{_DSV_ALONE} predictor.* sampler.dense_steps", _predicts, NO_SPARSE_LAYER),
    _Condition("attention.window_share", _kind_takes("window_share"), "attention.kind has no window layer"),
    _Condition("attention.swin_window", _kind_takes("swin_window"), "attention.kind has no swin layer"),
    _Condition(
        "attention.deformable_* attention.freeze_offsets",
        _kind_takes("deformable_window"),
        "attention.kind has no deformable layer",
    ),
    _Condition("attention.match_reach", _kind_takes("match_reach"), "attention.kind has no matched layer"),
    _Condition("attention.backend", lambda c: c.attention_kinds != [Dense()], "every layer attends densely"),
    _Condition(
        "sparsity.cap_* sparsity.budget_rule sparsity.dispatch sparsity.break_even sparsity.tolerance "
        "sparsity.mean_density",
        lambda c: not c.sparsity.density,
        "sparsity.density fixes every budget. Set it to 0 to leave them to the profiler",
    ),
    _Condition(
        "sparsity.tolerance sparsity.dispatch sparsity.break_even",
        lambda c: not c.sparsity.mean_density,
        "sparsity.mean_density says how much is read. Set it to 0 first",
    ),
    _Condition(
        "sparsity.tolerance",
        lambda c: c.calibrates or not c.sparsity.tolerance,
        "it measures a trained model. From random weights, sparsity.switch_step says when to",
    ),
    _Condition(
        "sparsity.tile_stretches",
        lambda c: c.can_stretch_tiles or c.sparsity.tile_stretches == (1,),
        "tiles are stretched only if every layer is dense or dsv, with a built-in predictor and no convolution",
    ),
    _Condition(
        "sparsity.cap_* sparsity.budget_rule sparsity.mass",
        lambda c: not c.calibrates,
        "sparsity.tolerance or mean_density sets the budgets. Set both to 0 to leave them to the profiler",
        but_not_in="sample parity profile",  # these take a checkpoint's or a predictor file's budgets as they are
    ),
    _Condition("sparsity.break_even", lambda c: c.sparsity.dispatch, "sparsity.dispatch is off"),
    _Condition(
        "sparsity.switch_recall sparsity.min_dense_steps",
        lambda c: not (c.sparsity.switch_step or c.warmup_steps),
        "sparsity.switch_step or predictor.warmup_steps fixes the first sparse step",
    ),
    _Condition("sparsity.switch_recall", lambda c: not c.calibrates, "a run goes sparse as soon as it has calibrated"),
    _Condition(
        "sparsity.switch_step",
        lambda c: not 0 < c.sparsity.switch_step <= c.warmup_steps,
        "that step is within predictor.warmup_steps",
    ),
    _Condition("predictor.*learning_rate", lambda c: c.selection_rule.has_weights, "this predictor has no weights"),
    _Condition("predictor.rank", lambda c: hasattr(c.selection_rule, "rank"), "this predictor has no rank"),
    *(
        _Condition(f"{section}.options.*", _names_a_class(section), f"{section}.kind names no class of your own")
        for section in ("attention", "predictor", "optimizer", "objective")
    ),
    *(
        _Condition(f"optimizer.{name}", _optimizer_takes(name), "this optimizer.kind does not take it")
        for name in ("b1", "b2", "weight_decay")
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
    _Condition("data.zoom", lambda c: not c.model.takes_latents, "latents are not cropped at random"),
    _Condition(
        "data.frame_buckets data.aspect_ratios data.windows",
        lambda c: c.model.takes_latents,
        "a model of pixels trains on random crops of one size",
    ),
    _Condition(
        "validation.every",
        lambda c: c.data.validation_share or not c.validation.every,
        "data.validation_share is 0, so no clip is held out",
    ),
    _Condition(
        "validation.batches",
        lambda c: (
            (c.data.validation_share and c.validation.every) or c.warmup_steps or c.calibrates or c.chooses_stretch
        ),
        "data.validation_share or validation.every is 0",
    ),
    _Condition("validation.prompts", lambda c: c.validation.sample_every, "validation.sample_every is 0"),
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
    for condition in _CONDITIONS:
        applies = _matches(key, condition.keys) and command not in condition.but_not_in.split()
        if applies and config is not None and not condition.holds(config):
            return condition.otherwise
    return None


def require_effect(keys: Collection[str], command: str, config: RunConfig | None = None) -> None:
    """Raises for the first of these overridden keys that would have no effect."""
    for key in sorted(keys):
        if reason := why_no_effect(key, command, config):
            raise no_effect(key, reason)


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns.split())

"""Defines a whole run's config, as frozen dataclasses. docs/configuration.md describes each key."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pallas_kernels import TILE
from sparsereel import extensions
from sparsereel.attention import DSV, AttentionKind, Dense
from sparsereel.attention.layer import LayerKind, layer_kinds
from sparsereel.conditions import FIRST_FRAME, GIVEN_FRAMES, IMAGE_TOKENS, Conditions
from sparsereel.config.conversion import convert, flatten
from sparsereel.config.variants import Variant, variant_of
from sparsereel.data import DataConfig
from sparsereel.diffusion.config import MODELS_OWN, FlowConfig, ObjectiveConfig, SamplerConfig
from sparsereel.diffusion.intervals import Intervals
from sparsereel.errors import InputError, require_at_least, require_between
from sparsereel.geometry.token_order import Grid, patch_grid
from sparsereel.model import LoraConfig, ModelConfig
from sparsereel.model.config import EXPERTS
from sparsereel.objectives import OBJECTIVES
from sparsereel.objectives.few_step import FewStep
from sparsereel.objectives.objective import Objective
from sparsereel.offload import OffloadConfig
from sparsereel.optimizers import OPTIMIZERS, Optimizer, OptimizerConfig, UpdateRule
from sparsereel.parallel import ClusterConfig, MeshConfig, ParallelConfig
from sparsereel.settings import AT_ANY_TIME, ON_RESUMING, ON_SAMPLING, Options, options, section, setting
from sparsereel.sparsity import AttentionConfig, PaperRule, PredictorConfig, SelectionRule, SparsityConfig
from sparsereel.sparsity.attention import SparseOptions, passes_cost, pooled_keys_cost
from sparsereel.sparsity.predictor import RULES
from sparsereel.sparsity.schedule import Schedule

_AXES = ("frames", "height", "width")
_MOST_TOKENS = 2**27
_CLIP_TOKENS = 257  # that Wan's image encoder gives for one image


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoggingConfig:
    writers: tuple[str, ...] = ("tensorboard",)
    options: Options = options()
    profile_steps: tuple[int, ...] = ()  # of which JAX's profiler writes a trace

    def __post_init__(self) -> None:
        if min(self.profile_steps, default=1) < 1:
            raise InputError(f"logging.profile_steps count from 1, so they cannot be {self.profile_steps}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    every: int = 250
    batches: int = 4
    sample_every: int = 1000
    prompts: tuple[str, ...] = ()  # none takes the first clips' captions

    def __post_init__(self) -> None:
        require_at_least(0, "validation", self, "every", "sample_every")
        require_at_least(1, "validation", self, "batches")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: int = 1000
    keep: int = 2

    def __post_init__(self) -> None:
        require_at_least(0, "checkpoint", self, "every")
        require_at_least(1, "checkpoint", self, "keep")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Holds every setting of a run. A user's classes are looked for only when they are first needed."""

    steps: int = setting(10_000, ON_RESUMING)
    epochs: float = setting(0.0, ON_RESUMING)  # Above 0, `steps` is any warm-up and then so many passes over the clips.
    seed: int = setting(0, ON_SAMPLING)
    log_every: int = setting(1, AT_ANY_TIME)
    max_skipped_steps: int = setting(4, AT_ANY_TIME)
    data: DataConfig = section(DataConfig)
    model: ModelConfig = section(ModelConfig)
    lora: LoraConfig = section(LoraConfig)
    attention: AttentionConfig = section(AttentionConfig)
    sparsity: SparsityConfig = section(SparsityConfig)
    predictor: PredictorConfig = section(PredictorConfig)
    mesh: MeshConfig = section(MeshConfig, ON_RESUMING)
    parallel: ParallelConfig = section(ParallelConfig, ON_RESUMING)
    offload: OffloadConfig = section(OffloadConfig, ON_RESUMING)
    cluster: ClusterConfig = section(ClusterConfig, ON_RESUMING)
    optimizer: OptimizerConfig = section(OptimizerConfig)
    objective: ObjectiveConfig = section(ObjectiveConfig)
    flow: FlowConfig = section(FlowConfig, ON_SAMPLING)
    sampler: SamplerConfig = section(SamplerConfig, ON_RESUMING)
    validation: ValidationConfig = section(ValidationConfig, ON_RESUMING)
    checkpoint: CheckpointConfig = section(CheckpointConfig, AT_ANY_TIME)
    logging: LoggingConfig = section(LoggingConfig, AT_ANY_TIME)

    def __post_init__(self) -> None:
        require_at_least(1, "", self, "log_every")
        require_at_least(0, "", self, "steps", "max_skipped_steps")
        require_between(0, 2**32, "", self, "seed", "epochs", ends="[)")
        if self.given_frames not in self.model.given_frames:
            choices = " or ".join(self.model.given_frames)
            raise InputError(f"this model takes data.given_frames={choices}, and not {self.given_frames}")
        if self.level_range[0] >= self.level_range[1] and self.model.boundary:
            raise InputError(
                f"objective.min_level and max_level leave no noise level on the {self.model.expert} side of "
                f"model.boundary={self.model.boundary}"
            )
        if self.data.batch_size % self.optimizer.accumulation:
            raise InputError(
                f"optimizer.accumulation={self.optimizer.accumulation} splits the batch, "
                f"so it must divide data.batch_size={self.data.batch_size}"
            )
        if self.micro_batch_size % self.mesh.data:
            raise InputError(
                f"mesh.data={self.mesh.data} shares out each micro-batch of {self.micro_batch_size}, so it must divide "
                f"it: use a data.batch_size that is a multiple of {self.mesh.data * self.optimizer.accumulation}"
            )
        if (kinds := len(self.attention.pattern)) > self.model.layers:
            raise InputError(f"attention.kind lists {kinds} layers, and model.layers is {self.model.layers}")
        if self.data.has_size:
            self._check_size()
        if not any(map(extensions.is_users, [*self.attention.pattern, self.predictor.kind])):
            self.check_attention()

    def _check_size(self) -> None:
        for name, stride, side in zip(_AXES, self.model.latent_stride, self.model.patch, strict=True):
            size, unit = getattr(self.data, name), stride * side
            cause = "model.patch" if stride == 1 else "model.patch x model.latent_stride"
            spare = stride - 1 if name == "frames" else 0  # the first frame is a latent frame by itself
            if excess := (size + spare) % unit:
                nearest = " or ".join(str(n) for n in (size - excess, size - excess + unit) if n > 0)
                raise InputError(f"data.{name}={size} does not divide into patches of {unit} ({cause}): use {nearest}")
        if (tokens := math.prod(self.grid)) > _MOST_TOKENS:
            raise InputError(f"data.frames, height and width make {tokens:,} tokens, and the most is {_MOST_TOKENS:,}")

    def check_attention(self) -> None:
        """Finds the attention kinds and the selection rule, and raises if they cannot run with the other settings."""
        sparsity = self.sparsity
        if self.predicts or not extensions.is_users(self.predictor.kind):
            _ = self.selection_rule
        if self.predicts and sparsity.granule != TILE and sparsity.dispatches and not sparsity.break_even:
            raise InputError(
                f"the dispatcher's table is for sparsity.granule={TILE}. With {sparsity.granule}, set "
                "sparsity.density, or sparsity.break_even to what `sparsereel bench break_even` measures. "
                "If that is 0, sparse attention cannot pay here, and only sparsity.density forces it"
            )

    @functools.cached_property
    def layers(self) -> list[LayerKind]:
        """Each layer's kind of attention."""
        return layer_kinds(self.attention, self.model.layers)

    @property
    def attention_kinds(self) -> list[AttentionKind]:
        """The distinct kinds that the layers have."""
        return list(dict.fromkeys(layer.kind for layer in self.layers))

    @functools.cached_property
    def selection_rule(self) -> SelectionRule:
        return extensions.build("predictor.kind", [self.predictor.kind], SelectionRule, RULES, self.predictor)[0]

    @functools.cached_property
    def update_rule(self) -> UpdateRule:
        config = self.optimizer
        (optimizer,) = extensions.build("optimizer.kind", [config.kind], Optimizer, OPTIMIZERS, config)  # type: ignore[type-abstract]
        if self.offload.updates_on_cpu and self.mesh.size > 1 and not optimizer.is_elementwise:
            raise InputError(
                f"under a mesh, offload.update_on=cpu updates each device's shard apart, which optimizer.kind="
                f"{config.kind} may not allow. Use offload.update_on=gpu, or set is_elementwise = True on the class"
            )
        return UpdateRule(optimizer, config)

    @property
    def latent_size(self) -> tuple[int, ...]:
        """The (frames, height, width) of what the model is given."""
        self.data.require_size()
        strides = self.model.latent_stride
        return tuple(-(-getattr(self.data, name) // stride) for name, stride in zip(_AXES, strides, strict=True))

    @property
    def grid(self) -> Grid:
        return patch_grid(self.latent_size, self.model.patch)

    def sparse_options(self, slots: int) -> SparseOptions:
        attention, sparsity = self.attention, self.sparsity
        return SparseOptions(attention.backend, sparsity.granule, slots, attention.deterministic, sparsity.dropped_keys)

    @property
    def pooled_keys_cost(self) -> float:
        return pooled_keys_cost(self.sparsity.granule) if self.sparsity.pools_dropped_keys else 0

    @property
    def passes_cost(self) -> float:
        return passes_cost(math.prod(self.grid), self.sparsity.dropped_keys)

    @property
    def local_parts(self) -> list[set[str]]:
        """The names of the weights that each layer's attention adds to Wan's block."""
        return [layer.weight_names for layer in self.layers]

    @property
    def encoded_data(self) -> DataConfig:
        """The `data` section, with the pretrained model's own encoders where it names none."""
        data, own = self.data, self.model.pretrained
        return dataclasses.replace(
            data,
            vae=data.vae or (own if self.model.takes_latents else ""),
            text_encoder=data.text_encoder or own,
            image_encoder=(data.image_encoder or own) if self.model.image_dim else "",
            given_frames="none" if self.model.pins_first_frame else self.given_frames,  # a pinned one is the clip's own
        )

    @property
    def given_frames(self) -> str:
        """Which of each clip's frames the model is given in training: none, first or first_last."""
        return self.data.given_frames or self.model.given_frames[0]

    @property
    def may_split_by_sequence(self) -> bool:
        """Whether devices may share a layer's attention by tokens, and not only by heads."""
        return self.mesh.context > 1 and self.parallel.strategy != "heads"

    def condition_shapes(self, samples: int) -> Conditions:
        """Returns the shapes and dtypes of the conditions in a training batch of so many samples."""
        model, (frames, *picture) = self.model, self.latent_size

        def floats(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((samples, *shape), np.float32)

        words = jax.ShapeDtypeStruct((samples, model.text_length), np.int32)
        per_sample = {"text": words if model.vocabulary else floats(model.text_length, model.text_dim)}
        if model.image_dim:
            per_sample[IMAGE_TOKENS] = floats(model.image_positions or _CLIP_TOKENS, model.image_dim)
        if model.pins_first_frame and self.given_frames == "first":
            per_sample[FIRST_FRAME] = floats(1, *picture, model.channels)
        channels = model.condition_channels
        return Conditions(per_sample, {GIVEN_FRAMES: floats(frames, *picture, channels)} if channels else {})

    @property
    def level_range(self) -> tuple[float, float]:
        """The lowest and the highest noise level of training: the objective's range, on any expert's own side."""
        low, high = self.model.level_range
        return max(low, self.objective.min_level), min(high, self.objective.max_level)

    @property
    def variant(self) -> Variant:
        """The settings with which Wan publishes a model like this one."""
        return variant_of(self.model, self.data.height * self.data.width)

    @property
    def sampler_in_effect(self) -> SamplerConfig:
        """The sampler's settings, all written out. The second expert's guidance is its own while the first's is."""
        sampler = self.sampler
        if not self.model.expert:
            sampler = dataclasses.replace(sampler, low_noise_guidance=MODELS_OWN)
        elif (sampler.guidance, sampler.low_noise_guidance) == (self.variant.guidance, MODELS_OWN):
            sampler = dataclasses.replace(sampler, low_noise_guidance=self.variant.low_noise_guidance)
        sampler = sampler.in_effect(takes_image=bool(self.model.condition_channels))
        return self._on_few_step_grid(sampler) if self.objective.few_steps else sampler

    def _on_few_step_grid(self, sampler: SamplerConfig) -> SamplerConfig:
        """Returns the sampler with a few-step model's own levels, and raises if it is not one that the model takes."""
        grids = [self.intervals(expert) for expert in (EXPERTS if self.model.expert else [""])]
        if sampler.guidance != 1 or sampler.low_noise_guidance != 1:
            raise InputError(
                "a few-step model has its guidance built in, so sampler.guidance must be 1. In training, "
                "objective.guidance is the teacher's"
            )
        if sampler.levels or sampler.solver != "euler":
            raise InputError("a few-step model takes Euler steps on its own levels, and no other solver or schedule")
        if sampler.steps not in (counts := [len(grids) * count for count in grids[0].step_counts]):
            listed = ", ".join(map(str, counts))
            raise InputError(f"this few-step model's grid holds {listed} steps, and not sampler.steps={sampler.steps}")
        levels = np.concatenate([grid.levels[: -1 : self.objective.intervals // sampler.steps] for grid in grids])
        return dataclasses.replace(sampler, levels=tuple(levels.tolist()))

    @functools.cached_property
    def predicted_layers(self) -> list[int]:
        """The DSV layers. Predictors, measurements and patterns are for these alone, in this order."""
        return [number for number, layer in enumerate(self.layers) if layer.kind.predicts]

    @property
    def predicts(self) -> bool:
        """Whether any layer is a DSV layer."""
        return bool(self.predicted_layers)

    @property
    def selection_rank(self) -> int:
        """The size of the vectors from which keys are selected."""
        return getattr(self.selection_rule, "rank", self.model.head_dim) if self.predicts else self.predictor.rank

    @property
    def starts_trained(self) -> bool:
        return bool(self.model.pretrained or self.model.init_from)

    def reads_grid(self, layer: int) -> bool:
        """Returns whether this layer's attention may depend on where the model's order puts each token."""
        attention, rule = self.layers[layer], self.selection_rule if self.predicts else None
        rule_reads = rule is not None and not (rule.takes_any_order or type(rule) in RULES.values())
        return attention.convolves or attention.kind.reads_grid or (attention.kind.predicts and rule_reads)

    @functools.cached_property
    def schedule(self) -> Schedule:
        """Says when the layers are sparse, and how much they read."""
        try:
            can_stretch = not (self.is_dense or any(map(self.reads_grid, range(self.model.layers))))
            # The paper's rule reads the layer's input, which all heads share.
            are_packaged = {type(self.layers[layer].kind) for layer in self.predicted_layers} == {DSV}
            can_shape_heads = can_stretch and are_packaged and not isinstance(self.selection_rule, PaperRule)
        except InputError:  # An export needs only the timeline, and so not the class of a user's rule.
            can_stretch = can_shape_heads = False
        return Schedule(
            config=self.sparsity,
            predictor=self.predictor,
            steps=self.steps,
            layers=len(self.predicted_layers),
            heads=self.model.heads,
            starts_trained=self.starts_trained,
            can_stretch=can_stretch,
            can_shape_heads=can_shape_heads,
        )

    @property
    def is_dense(self) -> bool:
        return all(type(kind) is Dense for kind in self.attention_kinds)

    @functools.cached_property
    def built_objective(self) -> Objective:
        """The objective, for this expert's noise levels. Only training needs it, and so the class of a user's own."""
        section, is_low = self.objective, self.model.expert == "low"
        own = self.sampler.guidance if section.guidance == MODELS_OWN else section.guidance
        guidance = self.variant.low_noise_guidance if is_low and own == self.variant.guidance else own
        changes = {"min_level": self.level_range[0], "max_level": self.level_range[1], "guidance": guidance}
        kind = extensions.find_class("objective.kind", section.kind, Objective, OBJECTIVES)  # type: ignore[type-abstract]
        if issubclass(kind, FewStep) and not section.few_steps:
            raise InputError(f"{kind.__name__} is a FewStep, so set objective.steps to the steps of its samples")
        grid = {"grid": self.intervals(self.model.expert)} if section.few_steps else {}
        keys = types.SimpleNamespace(**vars(section) | changes | grid)
        return extensions.build("objective.kind", [section.kind], Objective, OBJECTIVES, keys)[0]  # type: ignore[type-abstract]

    def intervals(self, expert: str) -> Intervals:
        """Returns the grid of a few-step run. Two experts each take half of its intervals and of its steps."""
        objective, experts = self.objective, 2 if self.model.expert else 1
        if objective.few_steps % experts:
            raise InputError(f"two experts share objective.steps evenly, so it cannot be {objective.few_steps}")
        level_range = dataclasses.replace(self.model, expert=expert).level_range
        return Intervals(objective.intervals // experts, objective.few_steps // experts, self.flow.shift, level_range)

    @property
    def has_teacher(self) -> bool:
        """Whether the model learns from its own starting weights under dense attention."""
        return bool(self.built_objective.teacher_passes)

    @property
    def for_critic(self) -> "RunConfig":
        """The config under which a second LoRA trains on the frozen weights, by plain AdamW on one micro-batch."""
        optimizer = OptimizerConfig(learning_rate=self.built_objective.critic_learning_rate, warmup_steps=0)
        data = dataclasses.replace(self.data, batch_size=self.micro_batch_size)
        return dataclasses.replace(self.for_teacher, lora=self.lora, optimizer=optimizer, data=data)

    @property
    def for_teacher(self) -> "RunConfig":
        """The config under which the frozen weights run by themselves, with dense attention."""
        changes: dict[str, Any] = {"attention": AttentionConfig(kind="dense"), "lora": LoraConfig()}
        if self.objective.few_steps:  # The `sampler` section is the student's.
            guided = {"guidance": self.objective.guidance, "negative_prompt": self.objective.negative_prompt}
            changes["sampler"] = SamplerConfig(steps=self.variant.steps, solver="unipc", **guided)  # type: ignore[arg-type]
        return dataclasses.replace(self, objective=ObjectiveConfig(), **changes)

    @property
    def has_frozen_weights(self) -> bool:
        """Whether the run holds its starting weights: beneath a LoRA, or else as a copy for the teacher."""
        return bool(self.lora.rank) or self.has_teacher

    @property
    def starting_precision(self) -> str:
        """The type in which training holds the matrices that it starts from: frozen, or else as the optimizer's."""
        return self.model.precision if self.lora.rank else np.dtype(self.optimizer.matrix_dtype).name

    @property
    def micro_batch_size(self) -> int:
        return self.data.batch_size // self.optimizer.accumulation

    @property
    def remat(self) -> tuple[str, ...]:
        """What each block keeps for the backward pass. For `auto`, until it is resolved, this is the least it may."""
        pattern = ["inputs"] if self.offload.streams or self.model.remat == "auto" else self.model.remat_pattern
        return tuple(pattern[layer % len(pattern)] for layer in range(self.model.layers))

    @property
    def settings(self) -> dict[str, Any]:
        """Every value, by dotted key."""
        return flatten(dataclasses.asdict(self))

    def changed(self, settings: Mapping[str, Any]) -> "RunConfig":
        """Returns a config with other values for some keys, which may be dotted or nested."""
        values = dataclasses.asdict(self)
        for key, value in flatten(settings).items():
            *sections, name = key.split(".", 2)
            place = values
            for part in sections:
                place = place.setdefault(part, {})
                if not isinstance(place, dict):
                    raise InputError(f"unknown config key {key!r}")
            place[name] = value
        return self.from_dict(values)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "RunConfig":
        """Builds a config from nested settings, like those of `dataclasses.asdict`. A missing key takes its default."""
        return convert(values, cls, key="")


def convert_section(values: Mapping[str, Any], name: str) -> Any:
    """Returns one section of some nested settings, checked by itself."""
    return convert(values.get(name, {}), typing.get_type_hints(RunConfig)[name], name)

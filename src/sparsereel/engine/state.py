"""Defines the one pytree that holds a run's progress. Data and noise follow from the seed and the step."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsereel.config.run import RunConfig
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.optimizer import WeightsAndMoments, start_predictor, start_weights
from sparsereel.engine.precision import cast_matrices, quantise_matrices
from sparsereel.model import lora
from sparsereel.model.blocks import in_patches
from sparsereel.model.parts import Parts, Tree, draw_weights
from sparsereel.offload import host
from sparsereel.parallel.mesh import BY_SAMPLE, SHARED
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.sparsity.measured import Measured
from sparsereel.sparsity.pattern import Pattern
from sparsereel.sparsity.predictor import init_predictor
from sparsereel.sparsity.rules import Weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Base:
    """Holds the frozen weights under a LoRA, which are also the teacher in distillation. With no LoRA it is a copy."""

    weights: Parts[Tree]
    # The digest of `model.pretrained` if these are its weights, which checkpoints then leave out.
    digest: str = dataclasses.field(default="", metadata={"static": True})


class Owned(NamedTuple):
    """Holds what belongs to the objective. Each part is None unless the objective asks for it."""

    weights: WeightsAndMoments | None = None
    carried: Tree = None  # with a row for each sample of the batch
    critic: Parts[WeightsAndMoments] | None = None
    negative_text: Tree = None  # with which a teacher is guided


class TrainState(NamedTuple):
    """Holds all that a checkpoint saves, and that a step changes."""

    step: int  # steps done
    model: Parts[WeightsAndMoments]  # under LoRA, the adapters and local parts alone
    predictors: list[WeightsAndMoments]  # of the DSV layers
    measured: Measured
    plan: ParallelPlan | None = None  # None without context parallelism, and before its first step
    gradient_norm: float = 0.0  # that of the last step that had a finite one
    skipped: int = 0  # steps whose loss or gradients were not finite
    skipped_in_a_row: int = 0
    working: Parts[Tree] | None = None  # under offload.mode=optimizer, the weights that the devices compute with
    base: Base | None = None
    bucket_plans: dict[str, ParallelPlan] | None = None  # for videos of other sizes than the config's
    owned: Owned = Owned()

    def parameters(self, pattern: Pattern, *, averaged: bool = False) -> Parameters:
        """Returns what a forward pass needs. With `averaged`, the weights are their moving average, if one is kept."""
        weights = self.working.flat() if self.working else [part.weights for part in self.model.flat()]
        if averaged and self.model.stem.average is not None:
            weights = [part.average for part in self.model.flat()]
        if self.base:  # a teacher's copy is hidden by the trained weights, which have all the same names
            weights = list(map(lora.joined, self.base.weights.flat(), weights))
        predictors, own = [predictor.weights for predictor in self.predictors], self.owned.weights
        return Parameters(Parts.of(weights), predictors, pattern, self.plan, self.step, own and own.weights)


def initial_state(
    network: Network,
    weights: Parts[Tree] | Iterator[Tree] | None = None,
    digest: str = "",
    stored_predictors: tuple[list[Weights], Measured] | None = None,
) -> TrainState:
    """Returns a fresh state, with random weights and predictors unless some are given.

    Given blocks may lack their adapters and their attention's own weights, which then start as they would in a new
    model. Any weights that are given in pinned memory are consumed. `digest` is the `Base`'s.
    """
    config, mesh = network.config, network.mesh
    weights_key, predictor_key = jax.random.split(jax.random.key(config.seed))
    # A part at a time, since the whole model need not fit on a device.
    drawn = draw_weights(config.model, weights_key, config.layers, config.lora)
    if weights is not None:
        given = iter(weights.flat()) if isinstance(weights, Parts) else weights
        drawn = map(lora.joined, drawn, given) if any(config.local_parts) or config.lora.rank else given
    parts, frozen = [], []
    for number, part in enumerate(drawn):
        if config.lora.rank:
            part, rest = lora.split_frozen(part)
            frozen.append(_freeze(network, number, rest, is_saved=not digest))
        elif config.has_teacher:  # a copy, since each step overwrites the trained weights
            copy = jax.tree.map(jnp.copy, host.to_device(lora.split_frozen(part)[1]))
            frozen.append(_freeze(network, number, copy, is_saved=not digest))
        parts.append(_start_part(network, part))
    predictor_weights, inherited = stored_predictors or (new_predictors(config, predictor_key), None)
    predictors = mesh.replicate(list(map(start_predictor, predictor_weights)))
    if config.offload.active:
        predictors = jax.device_put(predictors, mesh.sharding())  # as after a step, or the next would compile again
    base = Base(Parts.of(frozen), digest) if frozen else None
    state = TrainState(
        0, Parts.of(parts), predictors, config.schedule.start(inherited), base=base, owned=_new_owned(network)
    )
    return with_working_copy(config, state)


def _new_owned(network: Network) -> Owned:
    config, mesh = network.config, network.mesh
    owned = mesh.place(start_owned(config), _owned_specs())
    if config.built_objective.critic_learning_rate:
        parts = draw_weights(config.model, jax.random.key(config.seed + 1), config.for_critic.layers, config.lora)
        critic = Parts.of([_start_part(network.critic, lora.split_frozen(part)[0]) for part in parts])
        return owned._replace(critic=critic)
    return owned


def start_owned(config: RunConfig) -> Owned:
    """Returns all that the objective starts with, but for any critic."""
    objective, model, samples = config.built_objective, config.model.computation, config.data.batch_size
    weights = objective.init(jax.random.fold_in(jax.random.key(config.seed), 1), model)
    own = None if weights is None else WeightsAndMoments(weights, objective.optimizer(model).init(weights), None)
    if not (objective.carries or objective.teacher_passes > 1):
        return Owned(own)
    conditions = jax.tree.map(jnp.zeros_like, config.condition_shapes(samples))
    tokens = jnp.zeros((samples, math.prod(config.grid), model.patch_values))
    negative = conditions.per_sample["text"][0] if objective.teacher_passes > 1 else None
    return Owned(own, objective.start(tokens, in_patches(conditions, model.patch)), negative_text=negative)


def _owned_specs() -> Tree:
    return Owned(SHARED, BY_SAMPLE, SHARED, SHARED)  # type: ignore[arg-type]


def frozen_weights(network: Network, parts: Iterable[Tree]) -> Parts[Tree]:
    """Places weights that neither train nor go into a checkpoint where the layers will look for them."""
    return Parts.of([_freeze(network, number, part, is_saved=False) for number, part in enumerate(parts)])


def freeze_blocks(network: Network, weights: Parts[Tree]) -> None:
    """Casts or quantises the blocks' matrices once, which every step of sampling would otherwise do again.

    It replaces them in `weights`, one at a time, so that the two forms never both take the device's memory.
    """
    if not network.config.offload.active:
        for layer, block in enumerate(weights.blocks):
            weights.blocks[layer] = _freeze(network, layer + 1, block, is_saved=False)


def abstract_state(network: Network, *, with_moments: bool = True) -> TrainState:
    """Returns the shapes and shardings of a state's arrays, beside its small NumPy ones. It allocates nothing.

    Without moments it has the weights alone, and needs neither the optimizer's class nor the objective's.
    """
    config, mesh = network.config, network.mesh

    def start() -> tuple[list[WeightsAndMoments], list[Tree], list[WeightsAndMoments]]:
        key, frozen = jax.random.key(0), []
        parts = list(draw_weights(config.model, key, config.layers, config.lora))
        predictors = new_predictors(config, key)
        if config.lora.rank or (with_moments and config.has_teacher):
            trained, rest = map(list, zip(*map(lora.split_frozen, parts), strict=True))
            frozen = [working_copy(config, number, part) for number, part in enumerate(rest)]
            parts = trained if config.lora.rank else parts
        if with_moments:
            model = [start_weights(config.update_rule, part) for part in parts]
            return model, frozen, list(map(start_predictor, predictors))
        model = [WeightsAndMoments(cast_matrices(part, config.optimizer.matrix_dtype), None, None) for part in parts]
        return model, frozen, [WeightsAndMoments(own, None, None) for own in predictors]

    def place(parts: list[Tree], on_host: bool) -> Parts[Tree]:
        parts = jax.tree.map(lambda x: x.update(sharding=mesh.weight_sharding(x)), parts)
        return Parts.of(jax.tree.map(host.as_stored, parts) if on_host else parts)

    parts, frozen, predictors = jax.eval_shape(start)
    predictors = jax.tree.map(lambda x: x.update(sharding=mesh.sharding()), predictors)
    base = Base(place(frozen, config.offload.streams)) if frozen else None
    state = TrainState(0, place(parts, config.offload.active), predictors, config.schedule.start(), base=base)
    if not with_moments:
        return state
    owned = jax.eval_shape(lambda: start_owned(config))
    shardings = jax.tree.broadcast(jax.tree.map(mesh.sharding, _owned_specs()), owned)
    owned = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), owned, shardings)
    has_critic = config.built_objective.critic_learning_rate
    return state._replace(owned=owned._replace(critic=abstract_state(network.critic).model if has_critic else None))


def with_working_copy(config: RunConfig, state: TrainState) -> TrainState:
    """Adds the devices' copy of the weights, if only the optimizer's state is offloaded."""
    if config.offload.mode != "optimizer":
        return state
    copies = [
        jax.block_until_ready(working_copy(config, number, host.to_device(part.weights)))
        for number, part in enumerate(state.model.flat())
    ]
    return state._replace(working=Parts.of(copies))


def working_copy(config: RunConfig, part: int, weights: Tree) -> Tree:
    """Casts a block's matrices to the computation's type. The block would do so anyway, so no result changes."""
    return _cast_matrices(weights, config.model.dtype) if 0 < part <= config.model.layers else weights


def _freeze(network: Network, part: int, weights: Tree, *, is_saved: bool) -> Tree:
    """Places one part's frozen weights. Under `model.fp8` a block's are quantised now, unless checkpoints need them."""
    config = network.config
    weights = working_copy(config, part, host.from_numpy(weights))
    if config.model.fp8 and not is_saved and 0 < part <= config.model.layers:
        weights = _quantise_matrices(weights)
    weights = network.mesh.shard_weights(weights)
    if config.offload.active:
        weights = jax.device_put(weights, jax.tree.map(lambda x: x.sharding, weights))  # committed, as when restored
    return jax.block_until_ready(host.to_host(weights) if config.offload.streams else weights)


def _start_part(network: Network, weights: Tree) -> WeightsAndMoments:
    config = network.config
    if not config.offload.active:
        return network.mesh.shard_weights(start_weights(config.update_rule, weights))
    part = jax.block_until_ready(network.mesh.shard_weights(start_weights(config.update_rule, host.to_device(weights))))
    part = jax.device_put(part, jax.tree.map(lambda x: x.sharding, part))  # committed, as after a step
    return jax.block_until_ready(host.to_host(part._replace(weights=host.overwrite(weights, part.weights))))


def new_predictors(config: RunConfig, key: jax.Array) -> list[Weights]:
    """Draws each DSV layer's predictor weights."""
    if not config.predicts:
        return []
    keys = jax.random.split(key, len(config.predicted_layers))
    return [init_predictor(config.selection_rule, key, config.model.heads, config.model.head_dim) for key in keys]


_cast_matrices = jax.jit(cast_matrices, static_argnums=1)
_quantise_matrices = jax.jit(quantise_matrices)

"""The one pytree that holds all of a run's progress. Data and noise need no state: they follow from seed and step."""

from typing import NamedTuple

import jax

from sparsereel.model.parts import Parts, Tree, draw_weights
from sparsereel.offload import host
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.sparsity.predictor import init_predictor
from sparsereel.sparsity.stages import SparsityState
from sparsereel.training.config import RunConfig
from sparsereel.training.network import Network, Parameters
from sparsereel.training.optimizer import Trained, start_predictor, start_weights
from sparsereel.training.precision import narrow


class TrainState(NamedTuple):
    step: int  # steps done
    model: Parts[Trained]
    predictors: list[Trained] | None  # None without DSV layers, like `sparsity`
    sparsity: SparsityState | None
    plan: ParallelPlan | None = None  # None without context parallelism, and before its first step
    gradient_norm: float = 0.0  # the last step's
    working: Parts[Tree] | None = None  # under offload.mode=optimizer, the weights that the devices compute with

    def parameters(self, *, averaged: bool = False) -> Parameters:
        """With `averaged`, the weights are their moving average, if one is kept."""
        weights = (self.working or Parts.of([part.weights for part in self.model.flat()])).flat()
        if averaged and self.model.stem.average is not None:
            weights = [part.average for part in self.model.flat()]
        predictors = None if self.predictors is None else [predictor.weights for predictor in self.predictors]
        return Parameters(Parts.of(weights), predictors, self.sparsity, self.plan)


def initial_state(network: Network, weights: Parts[Tree] | None = None) -> TrainState:
    """A fresh state, around random weights unless some are given. Any given on the host are consumed.

    Given blocks may lack their local parts, which then start as they would in a new model.
    """
    config, mesh = network.config, network.mesh
    weights_key, predictor_key = jax.random.split(jax.random.key(config.seed))
    # A part at a time, since the whole model need not fit on a device.
    drawn = draw_weights(config.model, weights_key, network.local_plans)
    if weights:
        drawn = map(_completed, weights.flat(), drawn) if any(network.local_plans) else iter(weights.flat())
    parts = Parts.of([_start_part(network, part) for part in drawn])
    predictors = mesh.replicate(_start_predictors(config, predictor_key))
    if config.offload.active:
        predictors = jax.device_put(predictors, mesh.sharding())  # as after a step, or the next would compile again
    return with_working_copy(config, TrainState(0, parts, predictors, _start_sparsity(network)))


def abstract_state(network: Network) -> TrainState:
    """The shapes and shardings of what a checkpoint holds, beside its small NumPy arrays, with nothing allocated."""
    config, mesh = network.config, network.mesh

    def start() -> tuple[list[Trained], list[Trained] | None]:
        key = jax.random.key(0)
        parts = [start_weights(config.optimizer, part) for part in draw_weights(config.model, key, network.local_plans)]
        return parts, _start_predictors(config, key)

    def place(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        x = x.update(sharding=mesh.weight_sharding(x))
        return host.as_stored(x) if config.offload.active else x

    parts, predictors = jax.eval_shape(start)
    predictors = jax.tree.map(lambda x: x.update(sharding=mesh.sharding()), predictors)
    return TrainState(0, Parts.of(jax.tree.map(place, parts)), predictors, _start_sparsity(network))


def with_working_copy(config: RunConfig, state: TrainState) -> TrainState:
    if config.offload.mode != "optimizer":
        return state
    copies = [
        jax.block_until_ready(working_copy(config, part, host.to_device(weights)))
        for part, weights in enumerate(state.parameters().weights.flat())
    ]
    return state._replace(working=Parts.of(copies))


def working_copy(config: RunConfig, part: int, weights: Tree) -> Tree:
    """A block rounds its matrices to the computation's type as it runs, so rounding them once changes nothing."""
    return _narrow(weights, config.model.dtype) if 0 < part <= config.model.layers else weights


def _completed(given: Tree, drawn: Tree) -> Tree:
    return given | {"local": drawn["local"] | given.get("local", {})} if "local" in drawn else given


def _start_part(network: Network, weights: Tree) -> Trained:
    config = network.config
    if not config.offload.active:
        return network.mesh.shard_weights(start_weights(config.optimizer, weights))
    part = jax.block_until_ready(network.mesh.shard_weights(start_weights(config.optimizer, host.to_device(weights))))
    part = jax.device_put(part, jax.tree.map(lambda x: x.sharding, part))  # committed, as after a step
    return jax.block_until_ready(host.to_host(part._replace(weights=host.overwrite(weights, part.weights))))


def _start_predictors(config: RunConfig, key: jax.Array) -> list[Trained] | None:
    model = config.model
    if not config.attention.predicts:
        return None
    keys = jax.random.split(key, len(config.predicted_layers))
    return [start_predictor(init_predictor(key, model.heads, model.head_dim, config.predictor)) for key in keys]


def _start_sparsity(network: Network) -> SparsityState | None:
    layers = len(network.predicted_layers)
    return network.stages.initial_state(layers, network.config.model.heads) if layers else None


_narrow = jax.jit(narrow, static_argnums=1)

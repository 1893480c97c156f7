"""Looks at what each layer's predictor ranks and selects, in a forward pass of its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import count_runs
from sparsereel.errors import InputError
from sparsereel.parallel.attention import tiles_read
from sparsereel.parallel.mesh import BY_SAMPLE
from sparsereel.parallel.selections import Selections
from sparsereel.sparsity.attention import Selector, SparsePlan
from sparsereel.sparsity.inputs import AttentionInputs
from sparsereel.sparsity.predictor import predicted_scores
from sparsereel.sparsity.shard import Shard
from sparsereel.training import programs
from sparsereel.training.network import Network, Parameters
from sparsereel.training.programs import BlockInputs, Inputs, LayerPlan, Report, Routing, Site


def layer_scores(
    network: Network, parameters: Parameters, inputs: Inputs, granule: int
) -> list[Float[np.ndarray, "B H tiles granules"]]:
    """What each layer's predictor ranks, for every query tile."""
    return _visit(network, parameters, inputs, lambda _, *block: _scores(network.site, granule, *block))


def layer_selections(network: Network, parameters: Parameters, inputs: Inputs) -> dict[int, Selections]:
    """The key tiles that the sparse layers read for the first sample, by layer."""
    sparse, _ = network.densities(parameters.sparsity)
    is_sparse = iter(sparse)

    def select(plan: LayerPlan, *block: Any) -> Array | None:
        return _selections(network.site, plan.sparse, *block) if next(is_sparse) else None

    return {layer: found for layer, found in enumerate(_visit(network, parameters, inputs, select)) if sparse[layer]}


def _visit(network: Network, parameters: Parameters, inputs: Inputs, look: Callable[..., Any]) -> list[Any]:
    """The NumPy results of `look`, which is given what each block is about to be given."""
    if parameters.predictors is None:
        raise InputError("a model with dense attention has no predictor to rank its keys")
    found = []

    def run_block(*layer: Any) -> tuple[Array, Report, None]:
        found.append(jax.device_get(look(*layer)))
        y, report = programs.block(*layer)
        return y, report, None

    network.forward(network.with_roomy_plan(parameters), inputs, run_block)
    return found


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scores(site: Site, granule: int, inputs: BlockInputs, routing: Routing) -> Float[Array, "B H tiles granules"]:
    def score(shard: Shard, inputs: AttentionInputs, selector: Selector) -> Array:
        tiles = jnp.arange(count_runs(shard.length(inputs.q)))
        return jnp.moveaxis(predicted_scores(selector.predictor, inputs, tiles, granule, shard), 0, 2)

    return site.mesh.replicate(programs.inspect_block(site, score, inputs, routing, results=BY_SAMPLE))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _selections(site: Site, plan: SparsePlan, inputs: BlockInputs, routing: Routing) -> Int[Array, "1 H tiles bytes"]:
    def select(shard: Shard, inputs: AttentionInputs, selector: Selector) -> Array:
        return tiles_read(inputs, selector, plan, shard)

    return site.mesh.replicate(programs.inspect_block(site, select, inputs, routing, results=BY_SAMPLE)[:1])

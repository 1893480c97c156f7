"""Looks at what the layers rank, select and sample, in a forward pass of its own."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import count_runs
from sparsereel.attention import Deformable, LayerContext
from sparsereel.engine import programs
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.programs import BlockInputs, LayerReport, LayerSpec, Routing
from sparsereel.errors import InputError
from sparsereel.model.blocks import Block, ModelInputs
from sparsereel.parallel.attention import tiles_read
from sparsereel.parallel.mesh import BY_SAMPLE, BY_SAMPLE_AND_TOKEN
from sparsereel.parallel.selections import Selections
from sparsereel.sparsity import AttentionInputs

_program = functools.partial(jax.jit, static_argnums=0)


def layer_scores(
    network: Network, parameters: Parameters, inputs: ModelInputs, granule: int
) -> list[Float[np.ndarray, "B H tiles granules"]]:
    """Returns the scores that each DSV layer's predictor ranks, for every query tile and for granules of this size."""
    if not parameters.predictors:
        raise InputError("a model without DSV layers has no predictor to rank its keys")

    def score(spec: LayerSpec, *block: Any) -> Array:
        assert spec.predictor is not None
        return _scores(spec._replace(predictor=spec.predictor._replace(granule=granule), sparse=None), *block)

    return list(visit(network, parameters, inputs, network.predicted_layers, score).values())


def layer_selections(network: Network, parameters: Parameters, inputs: ModelInputs) -> dict[int, Selections]:
    """Returns the key tiles that the sparse layers read for the first sample, by layer."""
    sparse, _ = network.densities(parameters.pattern)
    return visit(network, parameters, inputs, np.flatnonzero(sparse).tolist(), _selections)


def layer_offsets(network: Network, parameters: Parameters, inputs: ModelInputs) -> dict[int, np.ndarray]:
    """Returns the deformable layers' offsets, as their operator takes them, by layer."""
    layers = [n for n, layer in enumerate(network.config.layers) if isinstance(layer.kind, Deformable)]
    return visit(network, parameters, inputs, layers, _offsets)


def visit(
    network: Network, parameters: Parameters, inputs: ModelInputs, layers: list[int], look: Callable[..., Any]
) -> dict[int, Any]:
    """Returns the NumPy results of `look`, which is given what each of these blocks is about to be given."""
    found, numbers = {}, itertools.count()

    def run_block(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> tuple[Array, None, LayerReport]:
        layer = next(numbers)
        if layer in layers:
            found[layer] = jax.device_get(look(spec._replace(split=None), inputs, routing))
        return programs.block(spec, inputs, routing)

    network.forward(network.with_default_plan(parameters), inputs, run_block)
    return found


@programs.attention_program(static_argnums=0)
def attention_output(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> Float[Array, "B N H D"]:
    """Returns each head's output. The tokens are where the devices hold them, and any padding is 0."""

    def attend(block: Block, inputs: AttentionInputs, context: LayerContext) -> Array:
        return context.shard.mask(block.local(inputs, context), 0, axis=1)

    return programs.inspect_block(spec, attend, inputs, routing, results=BY_SAMPLE_AND_TOKEN)


@_program
def _scores(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> Float[Array, "B H tiles granules"]:
    def score(block: Block, inputs: AttentionInputs, context: LayerContext) -> Array:
        assert context.predictor is not None
        tiles = jnp.arange(count_runs(context.shard.length(inputs.q)))
        return jnp.moveaxis(context.predictor.scores(context.predictor.in_tiles(inputs), tiles), 0, 2)

    return spec.model.mesh.replicate(programs.inspect_block(spec, score, inputs, routing, results=BY_SAMPLE))


@_program
def _selections(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> Int[Array, "1 H tiles bytes"]:
    def select(block: Block, inputs: AttentionInputs, context: LayerContext) -> Array:
        assert context.predictor is not None
        return tiles_read(context.predictor.in_tiles(inputs), context.predictor)

    return spec.model.mesh.replicate(programs.inspect_block(spec, select, inputs, routing, results=BY_SAMPLE)[:1])


@_program
def _offsets(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> Array:
    def find(block: Block, inputs: AttentionInputs, context: LayerContext) -> Array:
        kind, source = block.local.kind, context.shard.whole(inputs.source)
        return kind.offsets(source, getattr(block.local, kind.module_name), context.on_whole_video())

    return spec.model.mesh.replicate(programs.inspect_block(spec, find, inputs, routing, results=BY_SAMPLE))

"""Defines the compiled pieces of a step. Python runs them layer by layer, so compile time does not grow with depth.

A block compiles once for each `LayerSpec`. All else that differs between layers and steps is data.
A matrix's gradient is left in the type in which it was computed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import count_runs
from sparsereel.attention import LayerContext
from sparsereel.attention.layer import LayerKind
from sparsereel.compiler_options import JitWithOptions
from sparsereel.conditions import Conditions
from sparsereel.engine.precision import cast_matrices
from sparsereel.geometry.token_order import Grid
from sparsereel.model import ModelConfig
from sparsereel.model.blocks import Block, Embeddings, ModelInputs, OutputLayer, Positions, Stem, TimestepIndex
from sparsereel.model.lora import NO_LORA, LoraConfig, is_adapted, split_frozen, with_frozen_base
from sparsereel.model.parts import Tree, bind
from sparsereel.model.remat import REMAT_POLICIES
from sparsereel.parallel import ragged
from sparsereel.parallel.attention import ParallelAttention
from sparsereel.parallel.mesh import BY_SAMPLE, BY_SAMPLE_AND_TOKEN, BY_TOKEN, SHARED, DeviceMesh
from sparsereel.parallel.mesh_shards import TileShard
from sparsereel.parallel.plan import Split
from sparsereel.sparsity import AttentionInputs, SelectionContext, SelectionRule, SparsityConfig
from sparsereel.sparsity.attention import SparseOptions, saves_attention, saves_selection
from sparsereel.sparsity.head_orders import HeadOrders
from sparsereel.sparsity.lists import ListCheck
from sparsereel.sparsity.measured import Profile
from sparsereel.sparsity.predictor import Predictor, PredictorGradients
from sparsereel.sparsity.profiler import profile_attention
from sparsereel.sparsity.rules import Weights
from sparsereel.sparsity.shard import Shard

type Placement = Int[Array, " tiles"] | None
type Tokens = Float[Array, "B N W"]


_program = functools.partial(jax.jit, static_argnums=0)


def attention_program(**settings: Any) -> Callable[[Callable[..., Any]], JitWithOptions]:
    """Returns `jax.jit` for a function that runs a layer's attention, and so may trade key tiles."""
    return functools.partial(JitWithOptions, options=ragged.COMPILER_OPTIONS, **settings)


class ShardedModel(NamedTuple):
    """Holds a model's architecture, and the devices that it runs on."""

    config: ModelConfig
    mesh: DeviceMesh
    lora: LoraConfig = NO_LORA


class PredictorSpec(NamedTuple):
    """Holds all that is static about a layer's predictor."""

    rule: SelectionRule
    granule: int
    sampled_tiles: int  # from which it learns in a step
    sampled_queries: int  # in each of those


class LayerSpec(NamedTuple):
    """Holds all that is static about a block."""

    model: ShardedModel
    attention: LayerKind
    grid: Grid | None  # None where nothing reads it, so that videos with the same number of tokens share programs
    backend: str
    deterministic: bool
    predictor: PredictorSpec | None = None
    sparse: SparseOptions | None = None  # None in a DSV layer that attends densely, and under the other kinds
    split: Split | None = None  # how the planner shares the layer out, under context parallelism
    remat: str = "inputs"
    is_replaced: bool = False  # whether dense attention runs in the place of the layer's kind


class BlockInputs(NamedTuple):
    weights: Tree
    x: Tokens
    embeddings: Embeddings
    positions: Positions


class Moment(NamedTuple):
    """Holds what a kind of one's own is told of where it runs. `LayerContext` describes the fields."""

    layer: np.int32
    step: np.int32
    timesteps: Float[Array, " B"]
    words: Int[Array, "B L"] | None

    @classmethod
    def of(cls, inputs: ModelInputs, layer: int, step: int) -> "Moment":
        timesteps, text = jnp.asarray(inputs.timesteps), inputs.conditions.per_sample["text"]
        timesteps = timesteps.max(axis=1) if timesteps.ndim == 2 else timesteps  # A pinned frame's is 0.
        by_sample = jnp.broadcast_to(timesteps, len(inputs.tokens))
        return cls(np.int32(layer), np.int32(step), by_sample, text if text.ndim == 2 else None)


class Routing(NamedTuple):
    """Holds the data that decides which keys a layer reads, and on which devices."""

    placement: Placement = None
    head_places: Int[np.ndarray, " H"] | None = None
    predictor: Weights | None = None
    budgets: Int[np.ndarray, " H"] | None = None
    gains: Float[np.ndarray, " H"] | None = None
    orders: HeadOrders | None = None
    # It picks the queries that the predictor learns from. With None the predictor does not learn.
    offset: Float[Array, ""] | None = None
    moment: Moment | None = None  # The packaged kinds have no use for it.


class LayerReport(NamedTuple):
    """Holds what a block gives besides its output."""

    predictor: PredictorGradients | None = None
    lists: ListCheck | None = None  # under a rule whose lists need not fill its budgets
    scalars: dict[str, Float[Array, ""]] | None = None  # that its kind has logged
    loss: Float[Array, ""] | None = None  # that its kind has added
    profile: Profile | None = None


@_program
def stem(model: ShardedModel, weights: Tree, inputs: ModelInputs, placement: Placement) -> tuple[Tokens, Embeddings]:
    def run(shard: Shard, _: None, weights: Tree, inputs: ModelInputs) -> tuple[Array, Embeddings]:
        conditions = Conditions(inputs.conditions.per_sample, jax.tree.map(shard.part, inputs.conditions.per_token))
        own = ModelInputs(shard.part(inputs.tokens), inputs.timesteps, conditions)
        return bind(Stem, model.config, weights)(own)

    return model.mesh.mapped(run, placement, None, (BY_SAMPLE,), (BY_SAMPLE_AND_TOKEN, BY_SAMPLE))(weights, inputs)


@_program
def stem_backward(
    model: ShardedModel, weights: Tree, inputs: ModelInputs, placement: Placement, d_outputs: tuple[Tokens, Embeddings]
) -> Tree:
    if model.lora.rank:
        return {}
    _, pullback = jax.vjp(lambda weights: stem(model, weights, inputs, placement), weights)
    return cast_matrices(pullback(d_outputs)[0], model.config.dtype)


@_program
def placed(model: ShardedModel, per_token: Int[Array, "B N"], placement: Placement) -> Int[Array, "B N"]:
    """Shares out a value of each token, as the stem shares out the tokens."""

    def run(shard: Shard, _: None, __: None, per_token: Array) -> Array:
        return shard.part(per_token)

    return model.mesh.mapped(run, placement, None, (BY_SAMPLE,), BY_SAMPLE_AND_TOKEN)(None, per_token)


_BLOCK_RESULTS = (BY_SAMPLE_AND_TOKEN, SHARED), SHARED


@attention_program(static_argnums=0)
def block(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> tuple[Tokens, None, LayerReport]:
    """Runs a block, and keeps nothing for a backward pass."""
    (y, _), report = on_shards(_run_block, spec, routing, _BLOCK_RESULTS)(*inputs)
    return y, None, report


@attention_program(static_argnums=0)
def block_forward(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> tuple[Tokens, Any, LayerReport]:
    """Runs a block, and also returns the activations that `block_backward` needs besides `inputs`."""
    run = on_shards(_run_block, spec, routing, _BLOCK_RESULTS)
    # The two passes are separate programs, so XLA cannot merge the recomputation away and needs no barrier.
    run = jax.checkpoint(run, policy=_checkpoint_policy(spec.remat), prevent_cse=False)
    # Returning the inputs among the activations would copy them, weights and all.
    differentiate: Any = functools.partial(jax.vjp, has_aux=True, saveable_args=False, in_nzs=(True, True, True, False))
    (y, loss), pullback, report = differentiate(run, *inputs)
    return y, (pullback, jax.tree.map(jnp.ones_like, loss)), report


@attention_program(donate_argnames="d_y")
def block_backward(
    inputs: BlockInputs, activations: Any, d_y: Tokens, d_embeddings: Embeddings
) -> tuple[Tree, Tokens, Embeddings]:
    """Returns the gradients of the weights and of x, and `d_embeddings` with this block's share added."""
    pullback, d_loss = activations
    d_weights, d_x, share, _ = dataclasses.replace(pullback, args_res=list(inputs))((d_y, d_loss))
    if is_adapted(inputs.weights):  # the frozen gradients are never computed, since nothing uses them
        return cast_matrices(split_frozen(d_weights)[0], d_x.dtype), d_x, d_embeddings
    return cast_matrices(d_weights, d_x.dtype), d_x, jax.tree.map(jnp.add, d_embeddings, share)


@functools.partial(jax.jit, static_argnums=(0, 1))
def block_profile(spec: LayerSpec, sparsity: SparsityConfig, inputs: BlockInputs, routing: Routing) -> Profile:
    """Measures the attention of a DSV layer, on the queries that `routing.offset` picks."""

    def profile(block: Block, inputs: AttentionInputs, context: LayerContext, offset: Array) -> Profile:
        assert context.predictor is not None
        return profile_attention(context.predictor, context.predictor.in_tiles(inputs), offset, sparsity)

    with jax.named_scope("profile_attention"):
        return inspect_block(spec, profile, inputs, routing, routing.offset, results=SHARED)


@functools.partial(jax.jit, static_argnums=(0, 6))
def head(
    model: ShardedModel,
    weights: Tree,
    x: Tokens,
    embeddings: Embeddings,
    index: TimestepIndex,
    placement: Placement,
    features: bool,
) -> Float[Array, "B N P"]:
    """Returns the prediction in float32, in the model's order and without the padding."""

    def run(shard: Shard, _: None, weights: Tree, x: Array, embeddings: Embeddings, index: TimestepIndex) -> Array:
        return shard.whole(bind(OutputLayer, model.config, weights)(x, embeddings, index, features).astype(jnp.float32))

    specs = BY_SAMPLE_AND_TOKEN, BY_SAMPLE, BY_SAMPLE_AND_TOKEN
    return model.mesh.mapped(run, placement, None, specs, BY_SAMPLE)(weights, x, embeddings, index)


@_program
def head_backward(
    model: ShardedModel, inputs: BlockInputs, placement: Placement, d_prediction: Float[Array, "B N P"]
) -> tuple[Tree, Tokens, Embeddings]:
    def run(weights: Tree, x: Array, embeddings: Embeddings) -> Array:
        features = d_prediction.shape[-1] > model.config.patch_values
        return head(model, weights, x, embeddings, inputs.positions.timestep_index, placement, features)

    _, pullback = jax.vjp(run, inputs.weights, inputs.x, inputs.embeddings)
    d_weights, d_x, d_embeddings = pullback(d_prediction)
    return {} if model.lora.rank else cast_matrices(d_weights, model.config.dtype), d_x, d_embeddings


def inspect_block(
    spec: LayerSpec, measure: Callable[..., Any], inputs: BlockInputs, routing: Routing, *shared: Any, results: Any
) -> Any:
    """Calls `measure(block, its attention's inputs, its context, *shared)` on each device, inside a jitted program."""

    def run(spec: LayerSpec, shard: Shard, data: tuple[Any, ...], weights: Tree, *arguments: Any) -> Any:
        routing, *shared = data
        block = _bind_block(spec, weights)
        context = _context(spec, shard, routing)
        return measure(block, block.attention_inputs(*arguments)[0], context, *shared)

    return on_shards(run, spec, routing, results, (routing, *shared))(*inputs)


def on_shards(
    function: Callable[..., Any], spec: LayerSpec, routing: Routing, results: Any, shared: Any = None
) -> Callable[..., Any]:
    """Returns `function(spec, shard, shared, *block inputs)` as a function of a block's inputs on the whole mesh."""
    specs = BY_SAMPLE_AND_TOKEN, BY_SAMPLE, Positions(BY_TOKEN, BY_SAMPLE_AND_TOKEN)  # type: ignore[arg-type]
    return spec.model.mesh.mapped(
        functools.partial(function, spec), routing.placement, shared or routing, specs, results
    )


def _run_block(
    spec: LayerSpec,
    shard: Shard,
    routing: Routing,
    weights: Tree,
    x: Tokens,
    embeddings: Embeddings,
    positions: Positions,
) -> tuple[tuple[Tokens, Float[Array, ""] | None], LayerReport]:
    """Returns what is differentiated, which is the block's output and any loss of its attention, and the report."""
    if spec.model.lora.rank:  # so that the kernels sum no gradient that would be dropped
        weights, embeddings = with_frozen_base(weights), jax.lax.stop_gradient(embeddings)
    context = _context(spec, shard, routing)
    if (
        routing.orders
        and context.predictor
        and spec.sparse
        and spec.attention.is_packaged
        and not isinstance(shard, TileShard)
    ):
        # The norms write each head in its own order, which saves a pass over q and one over k.
        positions = positions._replace(head_order=routing.orders.permutation())
        context = dataclasses.replace(context, predictor=dataclasses.replace(context.predictor, is_given_tiles=True))
    y, inputs = _bind_block(spec, weights)(x, embeddings, positions, context)
    gradients = None
    if spec.predictor and context.predictor and routing.offset is not None:
        with jax.named_scope("train_predictor"):
            sample = spec.predictor.sampled_tiles, spec.predictor.sampled_queries
            gradients = context.predictor.gradients(context.predictor.in_tiles(inputs), routing.offset, *sample)
    report = context.report
    scalars, loss = shard.mean(jax.tree.map(jnp.float32, (report.scalars, report.loss)))
    return (y, loss), LayerReport(gradients, shard.mean(report.lists), scalars, loss)


@functools.cache
def _checkpoint_policy(name: str) -> Callable[..., bool]:
    remat, policies = REMAT_POLICIES[name], jax.checkpoint_policies
    attention = saves_attention if remat.keeps_attention else saves_selection
    return policies.save_from_both_policies(attention, policies.save_only_these_names(*remat.matmuls))


def _bind_block(spec: LayerSpec, weights: Tree) -> Block:
    return bind(Block, spec.model.config, weights, spec.attention, spec.model.lora)


def _context(spec: LayerSpec, shard: Shard, routing: Routing) -> LayerContext:
    predictor = exchange = None
    if spec.predictor is not None and routing.predictor is not None:
        granule = spec.predictor.granule
        selection = SelectionContext(
            budgets=jnp.asarray(routing.budgets),
            slots=spec.sparse.slots if spec.sparse else count_runs(spec.model.mesh.tokens, granule),
            granule=granule,
            grid=spec.grid,
            backend=spec.sparse.backend if spec.sparse else spec.backend,
            shard=shard,
        )
        predictor = Predictor(spec.predictor.rule, routing.predictor, selection, routing.orders)
    if spec.split is not None:
        assert isinstance(shard, TileShard)
        exchange = ParallelAttention.create(shard, spec.split, jnp.asarray(routing.head_places))
    told: dict[str, Any] = {}
    if moment := routing.moment:
        timesteps, words = jax.tree.map(shard.own_samples, (moment.timesteps, moment.words))
        told = moment._replace(timesteps=timesteps, words=words)._asdict()
    return LayerContext(
        **told,
        grid=spec.grid,  # type: ignore[arg-type]
        kernel_options={"backend": spec.backend, "deterministic": spec.deterministic},
        shard=shard,
        is_replaced=spec.is_replaced,
        predictor=predictor,
        sparse=spec.sparse,
        gains=1 if routing.gains is None else jnp.asarray(routing.gains),
        exchange=exchange,
    )

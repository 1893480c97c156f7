"""Defines `sparse_attention` as a PyTorch operator, which autograd, checkpointing and `torch.compile` can all take."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import torch
from jax.flatten_util import ravel_pytree
from torch import Tensor

from pallas_kernels.shapes import Bool, Float
from sparsereel.geometry.token_order import Grid
from sparsereel.sparsity import LayerPattern, calibration
from sparsereel.sparsity.attention import saves_attention
from sparsereel.sparsity.drop_in_arguments import GlobalTokens, before_and_after, call_for, with_predictor
from sparsereel.sparsity.raster_attention import ByHead, Call
from sparsereel.sparsity.sharded_attention import attend_on_shards
from sparsereel.torch import bridge

type _Heads = Float[Tensor, "B N H D"]
type _Mask = Bool[Tensor, "B before_and_after"] | None

# An operator takes only tensors and plain values. The settings follow the tensors, as `_prepared` takes them.
_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? predictor"
_SETTINGS = (
    "int[] grid, int[] global_tokens, float? scale, str? dropped_keys, float? density, "
    "float[] stretches, float[] densities, float[] gains, int tiles"
)


def sparse_attention(
    q: _Heads,
    k: _Heads,
    v: _Heads,
    *,
    grid: Grid,
    density: float | None = None,
    pattern: LayerPattern | None = None,
    global_tokens: GlobalTokens = 0,
    global_mask: _Mask = None,
    scale: float | None = None,
    dropped_keys: str | None = None,
) -> _Heads:
    """Is `sparsereel.sparsity.sparse_attention` on tensors, with autograd. They are [batch, tokens, heads, dim]."""
    return attend(q, k, v, global_mask, None, grid, global_tokens, scale, dropped_keys, density, pattern)


def attend(
    q: _Heads,
    k: _Heads,
    v: _Heads,
    mask: _Mask,
    predictor: Float[Tensor, "2 H D rank"] | None,
    grid: Grid,
    global_tokens: GlobalTokens,
    scale: float | None,
    dropped_keys: str | None = None,
    density: float | None = None,
    pattern: LayerPattern | None = None,
) -> _Heads:
    """Is `sparse_attention`, in which a learned `predictor` may choose the keys. It holds two projections."""
    if torch.is_autocast_enabled(q.device.type):  # as PyTorch's own attention does
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    by_head = (
        ((), (), (), 0) if pattern is None else (pattern.stretches, pattern.densities, pattern.gains, pattern.tiles)
    )
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    settings = grid, before_and_after(global_tokens), scale, dropped_keys, density, *by_head
    return _forward(q, k, v, mask, predictor, trains, *settings)[0]


def calibrate(
    q: _Heads,
    k: _Heads,
    v: _Heads,
    *,
    grid: Grid,
    density: float | None = None,
    tolerance: float | None = None,
    global_tokens: GlobalTokens = 0,
    global_mask: _Mask = None,
    scale: float | None = None,
) -> LayerPattern:
    """Is `sparsereel.sparsity.calibrate` on tensors."""
    calibration.check_limit(density, tolerance)
    trials = run_trials(q, k, v, global_mask, grid=grid, global_tokens=global_tokens, scale=scale)
    return calibration.best_pattern(trials, density, tolerance)


def run_trials(q: _Heads, k: _Heads, v: _Heads, mask: _Mask, **layout: Any) -> calibration.Trials:
    bridge.require_backend(q.device)
    return bridge.run(functools.partial(calibration.run_trials, **layout), q, k, v, mask)


class _Prepared(NamedTuple):
    """Holds all that follows from a call's settings and shapes."""

    call: Call
    heads: ByHead
    shapes: tuple[jax.ShapeDtypeStruct | None, ...]  # of the predictor, the mask, q, k and v


@functools.lru_cache(1024)
def _prepared(shapes: tuple[Any, ...], grid: Grid, *settings: Any) -> _Prepared:
    (_, mask, q, k, v), (global_tokens, scale, dropped_keys, density, *by_head) = shapes, settings
    options = {"global_tokens": global_tokens, "scale": scale, "dropped_keys": dropped_keys, "density": density}
    pattern = LayerPattern(*by_head) if by_head[0] else None
    call, heads = call_for(q, k, v, mask, grid=grid, pattern=pattern, **options)
    return _Prepared(call, heads, shapes)


def _key(tensors: tuple[Tensor | None, ...], settings: tuple[Any, ...]) -> tuple[Any, ...]:
    shapes = tuple(None if x is None else bridge.abstract(x) for x in tensors)
    return shapes, *(tuple(x) if isinstance(x, list) else x for x in settings)


@functools.lru_cache(1024)
def _heads_on(device: torch.device, key: tuple[Any, ...]) -> ByHead:
    """Returns the heads' settings on the device, so that no later call makes a transfer."""
    bridge.require_backend(device)
    if device.type == "cuda" and key[0][-1].dtype.itemsize > 2:
        warnings.warn("in float32, sparse attention is slower than dense. Use bfloat16 or float16", stacklevel=2)
    return bridge.constants(_prepared(*key).heads, device)


@functools.partial(jax.jit, static_argnums=0)
def _attend(call: Call, heads: ByHead, predictor: jax.Array | None, *inputs: Any) -> jax.Array:
    if predictor is not None:
        call, heads = with_predictor(call, heads, {"query": predictor[0], "key": predictor[1]})
    return attend_on_shards(call, heads, *inputs)


def _differentiated(call: Call, *arguments: Any) -> tuple[jax.Array, Any]:
    """Returns the output, and a pullback that keeps only the kernel's results, the lists and the tiles' means."""
    attend = jax.checkpoint(functools.partial(_attend, call), policy=saves_attention, prevent_cse=False)
    return jax.vjp(attend, *arguments, saveable_args=False)  # type: ignore[call-overload]


def _packed(pullback: Any) -> tuple[list[jax.Array], Callable[[list[jax.Array]], Any]]:
    """Returns a pullback's largest array, and its others as one, with the function that puts it together again.

    Each array takes the host a tenth of a millisecond to hand over, and the GPU would be left waiting.
    """
    leaves, structure = jax.tree.flatten(pullback)
    place = max(range(len(leaves)), key=lambda n: leaves[n].size)
    largest = leaves.pop(place)
    joined, split = ravel_pytree(leaves)  # in float32, which holds the lists' numbers exactly

    def unpacked(arrays: list[jax.Array]) -> Any:
        others = split(arrays[1])
        return jax.tree.unflatten(structure, [*others[:place], arrays[0], *others[place:]])

    return [largest, joined], unpacked


@functools.partial(jax.jit, static_argnums=0)
def _with_residuals(call: Call, *arguments: Any) -> tuple[jax.Array, list[jax.Array]]:
    out, pullback = _differentiated(call, *arguments)
    return out, _packed(pullback)[0]


@functools.partial(jax.jit, static_argnums=0)
def _pull_back(call: Call, residuals: list[jax.Array], d_out: jax.Array, *arguments: Any) -> tuple[jax.Array, ...]:
    _, unpacked = _packed(_differentiated(call, *arguments)[1])  # Nothing reads this forward pass, so it is dropped.
    return dataclasses.replace(unpacked(residuals), args_res=list(arguments))(d_out)[-3:]


@torch.library.custom_op(
    "sparsereel::sparse_attention",
    mutates_args=(),
    schema=f"({_INPUTS}, bool trains, {_SETTINGS}) -> Tensor[]",
)
def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, predictor: Tensor | None, trains: bool, *settings: Any
) -> list[Tensor]:
    """Returns the output and, if it trains, what the backward pass needs."""
    key = _key((predictor, mask, q, k, v), settings)
    function = functools.partial(_with_residuals if trains else _attend, _prepared(*key).call)
    out, *residuals = jax.tree.leaves(bridge.run(function, _heads_on(q.device, key), predictor, mask, q, k, v))
    return [out.clone(), *residuals]


@_forward.register_fake
def _(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, predictor: Tensor | None, trains: bool, *settings: Any
) -> list[Tensor]:
    bridge.require_backend(q.device)
    call, heads, shapes = _prepared(*_key((predictor, mask, q, k, v), settings))
    residuals = _with_residuals.eval_shape(call, heads, *shapes)[1] if trains else []
    return [q.new_empty(q.shape), *(q.new_empty(x.shape, dtype=getattr(torch, x.dtype.name)) for x in residuals)]


@torch.library.custom_op(
    "sparsereel::sparse_attention_backward",
    mutates_args=(),
    schema=f"(Tensor d_out, {_INPUTS}, Tensor[] residuals, {_SETTINGS}) -> Tensor[]",
)
def _backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    predictor: Tensor | None,
    residuals: list[Tensor],
    *settings: Any,
) -> list[Tensor]:
    key = _key((predictor, mask, q, k, v), settings)
    function, heads = functools.partial(_pull_back, _prepared(*key).call), _heads_on(q.device, key)
    return [x.clone() for x in bridge.run(function, residuals, d_out, heads, predictor, mask, q, k, v)]


@_backward.register_fake
def _(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings = inputs[6:]
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_outputs: list[Tensor]) -> tuple[Any, ...]:
    q, k, v, mask, predictor, *residuals = ctx.saved_tensors
    gradients = _backward(d_outputs[0], q, k, v, mask, predictor, residuals, *ctx.settings)
    # An empty list counts as one of tensors, whose gradients are an empty list too.
    return *gradients, None, None, None, *([] if x == [] else None for x in ctx.settings)


_forward.register_autograd(_gradients, setup_context=_keep_for_backward)

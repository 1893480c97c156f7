"""Defines `block_sparse_attention`, which picks a backend and gives it a gradient rule."""

import functools
import importlib
import os
from types import ModuleType
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels.backends import choose_for_call
from pallas_kernels.batching import with_merged_vmap
from pallas_kernels.shapes import Array, Float, Int, from_list
from pallas_kernels.sparse_attention import checks, reference, xla
from pallas_kernels.sparse_attention.backward_inputs import BackwardInputs, Gradients
from pallas_kernels.sparse_attention.hopper import backward as hopper_backward
from pallas_kernels.sparse_attention.hopper import forward as hopper_forward
from pallas_kernels.sparse_attention.limits import unsupported_reasons
from pallas_kernels.sparse_attention.pooled_keys import PooledKeys, granule_means
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import TILE, check_granule, count_runs, run_lengths
from pallas_kernels.varying import vary_alike, vary_like

# A `jax.checkpoint` policy that saves this name never runs the forward kernel twice.
ATTENTION_RESIDUALS = "block_sparse_attention_residuals"

type _Residuals = tuple[Array, Array, Array, Selection, PooledKeys | None, Array, Array]


class _Options(NamedTuple):
    """Holds the static settings of one call."""

    granule: int
    temperature: float  # every backend divides q . k by it, so it is 1 / scale
    backend: str
    deterministic: bool
    # If the pooled keys are the means of these keys' tiles, the Hopper kernel passes their gradients back itself.
    pools_own_tiles: bool = False


@overload
def block_sparse_attention(
    q: Array, k: Array, v: Array, indices: Array, counts: Array, *, return_lse: Literal[True], **options: Any
) -> tuple[Array, Array]: ...
@overload
def block_sparse_attention(
    q: Array, k: Array, v: Array, indices: Array, counts: Array, *, return_lse: Literal[False] = ..., **options: Any
) -> Array: ...
def block_sparse_attention(  # type: ignore[misc]
    q: Float[Array, "B N H D"],
    k: Float[Array, "B M H D"],
    v: Float[Array, "B M H D"],
    indices: Int[Array, "B H tiles slots"],
    counts: Int[Array, "B H tiles"],
    *,
    granule: int = TILE,
    key_counts: Int[Array, "*#B_H granules"] | None = None,
    scale: float | None = None,
    dropped_keys: str = "ignored",
    return_lse: bool = False,
    backend: str = "auto",
    deterministic: bool = False,
) -> Float[Array, "B N H D"] | tuple[Float[Array, "B N H D"], Float[Array, "B N H"]]:
    """Computes softmax attention in which each tile of 128 queries reads only the granules (key blocks) that it lists.

    Args:
      q, k, v: The queries, keys and values, of any lengths. The results are differentiable in all three.
      indices: For each query tile, the distinct granules that it reads, in any order.
      counts: How many leading slots of `indices` are in use. A tile that reads no key gives output 0 and
        log-sum-exp -inf.
      granule: The number of keys in a granule, a power of two up to 128.
      key_counts: The number of real keys at the start of each granule, broadcastable to [B, H, granules]. The other
        keys must be finite, and have no effect. By default only the end of the last granule is padding.
      scale: The positive factor on q . k before the softmax, by default D ** -0.5. It is static, so each value
        compiles once. To learn a scale, multiply q by it.
      dropped_keys: With "pooled", each granule that a list omits joins the softmax as the mean of its real keys and
        of their values, weighted by their number. With "ignored", the softmax covers only the listed granules.
      return_lse: Also return the scores' float32 log-sum-exp, which is differentiable too.
      backend: "hopper", "triton", "xla", "reference", or "auto" for the fastest that can run.
      deterministic: Makes dQ repeat bit for bit on Hopper too, more slowly. Every other result always does.

    Lists are checked where their values are known. Under `jit` they are not: they are clamped into range.
    """
    if dropped_keys not in ("ignored", "pooled"):
        raise ValueError(f'dropped_keys must be "ignored" or "pooled"; got {dropped_keys!r}')
    check_granule(granule)
    pooled_keys = count_runs(k.shape[1], granule) if dropped_keys == "pooled" and k.ndim == 4 else 0
    settings = granule, scale, backend, deterministic
    selection, options = _prepare(q, k, v, indices, counts, key_counts, pooled_keys, *settings)
    pooled = None
    if pooled_keys:
        given_counts = None if key_counts is None else selection.key_counts
        sizes = run_lengths(k.shape[1], granule) if given_counts is None else given_counts
        mean_k, mean_v = (checkpoint_name(granule_means(x, granule, given_counts), ATTENTION_RESIDUALS) for x in (k, v))
        if options.backend == "hopper" and granule == TILE and given_counts is None:
            options = options._replace(pools_own_tiles=True)
            mean_k, mean_v = jax.lax.stop_gradient((mean_k, mean_v))
        pooled = PooledKeys.of(mean_k, mean_v, sizes, selection)
    out, lse = _attend(q, k, v, selection, pooled, options)
    return (out, lse) if return_lse else out


def attention_of_part(
    q: Float[Array, "B N H D"],
    k: Float[Array, "B M H D"],
    v: Float[Array, "B M H D"],
    indices: Int[Array, "B H tiles slots"],
    counts: Int[Array, "B H tiles"],
    *,
    key_counts: Int[Array, "*#B_H granules"] | None,
    pooled: PooledKeys | None = None,
    granule: int = TILE,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Float[Array, "B N H D"], Float[Array, "B N H"]]:
    """Returns the output and log-sum-exp over some of a video's keys, and over any pooled keys of the whole video.

    The other arguments are those of `block_sparse_attention`.
    """
    settings = granule, None, backend, deterministic
    selection, options = _prepare(q, k, v, indices, counts, key_counts, _count_pooled(pooled), *settings)
    return _attend(q, k, v, selection, pooled, options)


def gradients_of_part(
    q: Float[Array, "B N H D"],
    k: Float[Array, "B M H D"],
    v: Float[Array, "B M H D"],
    indices: Int[Array, "B H tiles slots"],
    counts: Int[Array, "B H tiles"],
    whole: tuple[Float[Array, "B N H D"], Float[Array, "B N H"]],
    d_whole: tuple[Float[Array, "B N H D"], Float[Array, "B N H"]],
    *,
    key_counts: Int[Array, "*#B_H granules"] | None,
    pooled: PooledKeys | None = None,
    granule: int = TILE,
    scale: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Array, Array, Array, PooledKeys | None]:
    """Returns these keys' share of the gradients of q, k, v and `pooled`, in a softmax that also covers other keys.

    `whole` is the output and log-sum-exp of that softmax, and `d_whole` their cotangents. The other arguments are those
    of `attention_of_part`.
    """
    settings = granule, scale, backend, deterministic
    selection, options = _prepare(q, k, v, indices, counts, key_counts, _count_pooled(pooled), *settings)
    (out, lse), (d_out, d_lse) = whole, d_whole
    residuals = q, k, v, selection, pooled, out, lse.swapaxes(1, 2)
    cotangents = d_out, d_lse.swapaxes(1, 2)
    dq, dk, dv, _, d_pooled = _backward(options, *vary_alike((residuals, cotangents)))
    return dq, dk, dv, d_pooled


def _attend(
    q: Array, k: Array, v: Array, selection: Selection, pooled: PooledKeys | None, options: _Options
) -> tuple[Float[Array, "B N H D"], Float[Array, "B N H"]]:
    if options.backend == "reference":
        out, lse = reference.attention(q, k, v, selection, pooled, options.granule, options.temperature)
    else:
        out, lse = _attention(*vary_alike((q, k, v, selection, pooled)), options)
    return out, lse.swapaxes(1, 2)


def _count_pooled(pooled: PooledKeys | None) -> int:
    return 0 if pooled is None else pooled.k.shape[1]


def _prepare(
    q: Array,
    k: Array,
    v: Array,
    indices: Array,
    counts: Array,
    key_counts: Array | None,
    pooled_keys: int,
    granule: int,
    scale: float | None,
    backend: str,
    deterministic: bool,
) -> tuple[Selection, _Options]:
    """Checks the inputs, clamps the lists into range, and resolves the backend and the scale."""
    check_granule(granule)
    indices, counts = from_list(indices), from_list(counts)
    checks.check_arrays(q, k, v, indices, counts)
    temperature = checks.temperature(scale, head_dim=q.shape[-1])
    keys, granules = k.shape[1], count_runs(k.shape[1], granule)
    checks.check_lists(indices, counts, granules)
    if key_counts is not None:
        key_counts = from_list(key_counts)
        checks.check_key_counts(key_counts, (*counts.shape[:2], granules), granule)
    reasons = unsupported_reasons(q.shape, keys, indices.shape[-1], q.dtype, granule, pooled_keys)
    backend, counts = choose_for_call("block_sparse_attention", backend, reasons, counts)

    if key_counts is not None or keys % granule:
        real_keys = jnp.clip(granule if key_counts is None else key_counts, 0, run_lengths(keys, granule))
        key_counts = jnp.broadcast_to(real_keys.astype(jnp.int32), (*counts.shape[:2], granules))
    selection = Selection(
        jnp.clip(indices, 0, granules - 1).astype(jnp.int32),
        jnp.clip(counts, 0, indices.shape[-1]).astype(jnp.int32),
        key_counts,
    )
    return selection, _Options(granule, temperature, backend, deterministic)


@functools.partial(jax.jit, static_argnums=5)
def _forward(
    q: Array, k: Array, v: Array, selection: Selection, pooled: PooledKeys | None, options: _Options
) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp from the chosen backend."""

    def run(*arguments: Any) -> tuple[Array, Array]:
        module = hopper_forward if options.backend == "hopper" else _triton() if options.backend == "triton" else xla
        return module.forward(*arguments, options.granule, options.temperature)

    def supports(q: Array, k: Array, _: Array, selection: Selection, pooled: PooledKeys | None) -> bool:
        return _backend_supports(q, k, selection, pooled, options)

    results = with_merged_vmap(run, in_axes=(0,) * 5, out_axis=0, supports=supports)(q, k, v, selection, pooled)
    return vary_like(results, q)


def _forward_with_residuals(
    q: Array, k: Array, v: Array, selection: Selection, pooled: PooledKeys | None, options: _Options
) -> tuple[tuple[Array, Array], _Residuals]:
    out, lse = (checkpoint_name(x, ATTENTION_RESIDUALS) for x in _forward(q, k, v, selection, pooled, options))
    return (out, lse), (q, k, v, selection, pooled, out, lse)


@functools.partial(jax.jit, static_argnums=0)
def _backward(options: _Options, residuals: _Residuals, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    """Returns the gradients of q, k and v from the chosen backend, None for the lists, and those of any pooled keys."""
    (q, k, v, selection, pooled, out, lse), (d_out, d_lse) = residuals, cotangents
    # The log-sum-exp's cotangent folds into delta.
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1).swapaxes(1, 2) - d_lse
    empty = jnp.isneginf(lse)
    inputs = BackwardInputs(q, k, v, d_out, jnp.where(empty, jnp.inf, lse), jnp.where(empty, 0, delta))

    def run(inputs: BackwardInputs, selection: Selection, pooled: PooledKeys | None) -> Gradients:
        arguments = inputs, selection, pooled, options.granule, options.temperature
        if options.backend == "hopper":
            return hopper_backward.backward(*arguments, options.deterministic, options.pools_own_tiles)
        return (_triton() if options.backend == "triton" else xla).backward(*arguments)

    def supports(inputs: BackwardInputs, selection: Selection, pooled: PooledKeys | None) -> bool:
        return _backend_supports(inputs.q, inputs.k, selection, pooled, options)

    gradients = with_merged_vmap(run, in_axes=(0, 0, 0), out_axis=0, supports=supports)(inputs, selection, pooled)
    dq, dk, dv, d_means = vary_like(gradients, q)
    if pooled is None or d_means is None:
        return dq, dk, dv, None, None
    mean_dk, mean_dv = d_means
    return dq, dk, dv, None, PooledKeys(mean_dk, mean_dv, jnp.zeros_like(pooled.bias))  # the bias is a constant


def _backend_supports(q: Array, k: Array, selection: Selection, pooled: PooledKeys | None, options: _Options) -> bool:
    slots = selection.indices.shape[-1]
    reasons = unsupported_reasons(q.shape, k.shape[1], slots, q.dtype, options.granule, _count_pooled(pooled))
    return reasons.get(options.backend) is None


_attention = jax.custom_vjp(_forward, nondiff_argnums=(5,))
_attention.defvjp(_forward_with_residuals, _backward)


@functools.cache
def _triton() -> ModuleType:
    """Imports the Triton backend on first use, since jax-triton is optional."""
    cache = os.environ.get("TRITON_CACHE_DIR")
    module = importlib.import_module("pallas_kernels.sparse_attention.triton")
    # Importing jax-triton blanks or drops this variable, which would break PyTorch's compiler in the same process.
    os.environ.pop("TRITON_CACHE_DIR", None)
    if cache is not None:
        os.environ["TRITON_CACHE_DIR"] = cache
    return module

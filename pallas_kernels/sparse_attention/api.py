"""`block_sparse_attention`: checks the inputs, picks a backend and joins its two directions."""

import functools
import importlib
import os
from types import ModuleType
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels.backends import choose_for_call
from pallas_kernels.shapes import Array, Float, Int, from_list
from pallas_kernels.sparse_attention import hopper_backward, hopper_forward, reference, xla
from pallas_kernels.sparse_attention.backward_inputs import BackwardInputs
from pallas_kernels.sparse_attention.limits import input_obstacles
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import TILE, check_granule, count_runs, run_lengths

# A `jax.checkpoint` policy that saves this name never runs the forward kernel twice.
ATTENTION_RESIDUALS = "block_sparse_attention_residuals"

type _Residuals = tuple[Array, Array, Array, Selection, Array, Array]


class _Options(NamedTuple):
    granule: int
    backend: str
    deterministic: bool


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
    return_lse: bool = False,
    backend: str = "auto",
    deterministic: bool = False,
) -> Float[Array, "B N H D"] | tuple[Float[Array, "B N H D"], Float[Array, "B N H"]]:
    """Softmax attention in which each tile of 128 queries reads only the runs of keys that it lists.

    Args:
      q, k, v: Any lengths. Scores are scaled by D ** -0.5. Differentiable.
      indices: For each query tile, distinct numbers of runs of `granule` keys, in any order.
      counts: The leading slots of `indices` in use. A tile that reads no key gives output 0 and log-sum-exp -inf.
      granule: Keys per run, a power of two up to 128.
      key_counts: The real keys at the start of each run, broadcastable to [B, H, granules]. The other keys must be
        finite, and have no effect. By default only the end of the last run is padding.
      return_lse: Also return the scores' float32 log-sum-exp, which is differentiable too.
      backend: "hopper", "triton", "xla", "reference", or "auto" for the fastest that can run.
      deterministic: Makes dQ repeat bit for bit on Hopper too, more slowly. Every other result always does.

    Lists are checked where their values are known. Under `jit` they are not: they are clamped into range.
    """
    selection, options = _prepare(q, k, v, indices, counts, key_counts, _Options(granule, backend, deterministic))
    if options.backend == "reference":
        out, lse = reference.attention(q, k, v, selection, granule)
    else:
        out, lse = _attention(q, k, v, selection, options)
    return (out, lse.swapaxes(1, 2)) if return_lse else out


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
    **options: Any,
) -> tuple[Array, Array, Array]:
    """These keys' share of dQ, dK and dV, in a softmax over more keys, whose output and log-sum-exp are `whole`."""
    selection, chosen = _prepare(q, k, v, indices, counts, key_counts, _Options(**options))
    results, cotangents = ((out, lse.swapaxes(1, 2)) for out, lse in (whole, d_whole))
    return _backward(chosen, (q, k, v, selection, *results), cotangents)[:3]


def _prepare(
    q: Array, k: Array, v: Array, indices: Array, counts: Array, key_counts: Array | None, options: _Options
) -> tuple[Selection, _Options]:
    granule = options.granule
    check_granule(granule)
    indices, counts = from_list(indices), from_list(counts)
    _check_arrays(q, k, v, indices, counts)
    keys, granules = k.shape[1], count_runs(k.shape[1], granule)
    _check_lists(indices, counts, granules)
    if key_counts is not None:
        key_counts = from_list(key_counts)
        _check_key_counts(key_counts, (*counts.shape[:2], granules), granule)
    obstacles = input_obstacles(q.shape, keys, indices.shape[-1], q.dtype, granule)
    backend, counts = choose_for_call("block_sparse_attention", options.backend, obstacles, counts)

    if key_counts is not None or keys % granule:
        real_keys = jnp.clip(granule if key_counts is None else key_counts, 0, run_lengths(keys, granule))
        key_counts = jnp.broadcast_to(real_keys.astype(jnp.int32), (*counts.shape[:2], granules))
    selection = Selection(
        jnp.clip(indices, 0, granules - 1).astype(jnp.int32),
        jnp.clip(counts, 0, indices.shape[-1]).astype(jnp.int32),
        key_counts,
    )
    return selection, options._replace(backend=backend)


@functools.partial(jax.jit, static_argnums=4)
def _forward(q: Array, k: Array, v: Array, selection: Selection, options: _Options) -> tuple[Array, Array]:
    module = _triton() if options.backend == "triton" else hopper_forward if options.backend == "hopper" else xla
    return module.forward(q, k, v, selection, options.granule)


def _forward_with_residuals(
    q: Array, k: Array, v: Array, selection: Selection, options: _Options
) -> tuple[tuple[Array, Array], _Residuals]:
    out, lse = (checkpoint_name(x, ATTENTION_RESIDUALS) for x in _forward(q, k, v, selection, options))
    return (out, lse), (q, k, v, selection, out, lse)


@functools.partial(jax.jit, static_argnums=0)
def _backward(options: _Options, residuals: _Residuals, cotangents: tuple[Array, Array]) -> tuple[Array | None, ...]:
    (q, k, v, selection, out, lse), (d_out, d_lse) = residuals, cotangents
    # The log-sum-exp's cotangent folds into delta.
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1).swapaxes(1, 2) - d_lse
    empty = jnp.isneginf(lse)
    inputs = BackwardInputs(q, k, v, d_out, jnp.where(empty, jnp.inf, lse), jnp.where(empty, 0, delta))
    if options.backend == "hopper":
        return *hopper_backward.backward(inputs, selection, options.granule, options.deterministic), None
    return *(_triton() if options.backend == "triton" else xla).backward(inputs, selection, options.granule), None


_attention = jax.custom_vjp(_forward, nondiff_argnums=(4,))
_attention.defvjp(_forward_with_residuals, _backward)


@functools.cache
def _triton() -> ModuleType:
    """Imported on first use, since jax-triton is optional."""
    cache = os.environ.get("TRITON_CACHE_DIR")
    module = importlib.import_module("pallas_kernels.sparse_attention.triton")
    # Importing jax-triton blanks or drops this variable, which would break PyTorch's compiler in the same process.
    os.environ.pop("TRITON_CACHE_DIR", None)
    if cache is not None:
        os.environ["TRITON_CACHE_DIR"] = cache
    return module


def _check_arrays(q: Array, k: Array, v: Array, indices: Array, counts: Array) -> None:
    if not (q.ndim == k.ndim == 4 and k.shape == v.shape and (q.shape[0], *q.shape[2:]) == (k.shape[0], *k.shape[2:])):
        raise ValueError(
            "q, k and v must be [batch, tokens, heads, dim], and only q's length may differ; "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    if not (q.size and k.size):
        raise ValueError(f"q and k must not be empty; got {q.shape} and {k.shape}")
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise ValueError(f"q, k and v must share one floating type; got {q.dtype}, {k.dtype} and {v.dtype}")
    rows = (q.shape[0], q.shape[2], count_runs(q.shape[1]))
    if indices.shape[:-1] != rows or not indices.shape[-1] or counts.shape != rows:
        raise ValueError(
            f"counts must be [batch, heads, query tiles] = {rows}, and indices that with one or more slots; "
            f"got {counts.shape} and {indices.shape}"
        )
    if not all(jnp.issubdtype(x.dtype, jnp.integer) for x in (indices, counts)):
        raise ValueError(f"indices and counts must be integers; got {indices.dtype} and {counts.dtype}")


def _check_lists(indices: Array, counts: Array, granules: int) -> None:
    if isinstance(indices, jax.core.Tracer) or isinstance(counts, jax.core.Tracer):
        return
    lists, lengths, slots = np.asarray(indices), np.asarray(counts), np.arange(indices.shape[-1])
    if lengths.min() < 0 or lengths.max() > slots.size:
        raise ValueError(f"counts must lie in 0..{slots.size}, the slots; got {lengths.min()}..{lengths.max()}")
    in_use = slots < lengths[..., None]
    if (outside := lists[in_use & ((lists < 0) | (lists >= granules))]).size:
        raise ValueError(f"indices must lie in 0..{granules - 1}, the key granules; got {outside[0]}")
    if (repeats := np.argwhere(np.diff(np.sort(np.where(in_use, lists, -1 - slots))) == 0)).size:
        raise ValueError(f"indices must be distinct within a row, but row {repeats[0, :3].tolist()} repeats one")


def _check_key_counts(key_counts: Array, shape: tuple[int, ...], granule: int) -> None:
    sizes = zip(key_counts.shape[::-1], shape[::-1], strict=False)
    if key_counts.ndim > 3 or key_counts.shape[-1:] != shape[-1:] or any(got not in (1, want) for got, want in sizes):
        raise ValueError(f"key_counts must broadcast to [batch, heads, granules] = {shape}; got {key_counts.shape}")
    if not jnp.issubdtype(key_counts.dtype, jnp.integer):
        raise ValueError(f"key_counts must be integers; got {key_counts.dtype}")
    if not isinstance(key_counts, jax.core.Tracer):
        fewest, most = np.min(np.asarray(key_counts)), np.max(np.asarray(key_counts))
        if fewest < 0 or most > granule:
            raise ValueError(f"key_counts must lie in 0..{granule}, the granule; got {fewest}..{most}")

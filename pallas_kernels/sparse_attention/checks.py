"""Checks the arguments of `block_sparse_attention`: their shapes and types, and any values that are not traced."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array
from pallas_kernels.tiles import count_runs


def check_arrays(q: Array, k: Array, v: Array, indices: Array, counts: Array) -> None:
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


def check_lists(indices: Array, counts: Array, granules: int) -> None:
    if isinstance(indices, jax.core.Tracer) or isinstance(counts, jax.core.Tracer):
        return
    lists, lengths, slots = np.asarray(indices), np.asarray(counts), np.arange(indices.shape[-1])
    if lengths.min() < 0 or lengths.max() > slots.size:
        raise ValueError(f"counts must lie in 0..{slots.size}, the slots; got {lengths.min()}..{lengths.max()}")
    in_use = slots < lengths[..., None]
    outside = lists[in_use & ((lists < 0) | (lists >= granules))]
    if outside.size:
        raise ValueError(f"indices must lie in 0..{granules - 1}, the key granules; got {outside[0]}")
    in_order = np.sort(np.where(in_use, lists, -1 - slots))  # each unused slot gets a negative number of its own
    repeats = np.argwhere(np.diff(in_order) == 0)
    if repeats.size:
        raise ValueError(f"indices must be distinct within a row, but row {repeats[0, :3].tolist()} repeats one")


def check_key_counts(key_counts: Array, shape: tuple[int, ...], granule: int) -> None:
    sizes = zip(key_counts.shape[::-1], shape[::-1], strict=False)
    if key_counts.ndim > 3 or key_counts.shape[-1:] != shape[-1:] or any(got not in (1, want) for got, want in sizes):
        raise ValueError(f"key_counts must broadcast to [batch, heads, granules] = {shape}; got {key_counts.shape}")
    if not jnp.issubdtype(key_counts.dtype, jnp.integer):
        raise ValueError(f"key_counts must be integers; got {key_counts.dtype}")
    if not isinstance(key_counts, jax.core.Tracer):
        fewest, most = np.min(np.asarray(key_counts)), np.max(np.asarray(key_counts))
        if fewest < 0 or most > granule:
            raise ValueError(f"key_counts must lie in 0..{granule}, the granule; got {fewest}..{most}")


def temperature(scale: float | None, head_dim: int) -> float:
    """Checks the scale, and returns the number by which q . k is divided."""
    if scale is None:
        return math.sqrt(head_dim)
    if isinstance(scale, jax.core.Tracer):
        raise ValueError("scale must be static, but it is traced; pass a Python number, or multiply q by it instead")
    value = np.asarray(scale)
    is_number = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
    # The kernels scale a row's largest score and the -inf of masked keys, which needs a positive factor.
    if value.ndim or not is_number or not 0 < float(value) < math.inf:
        raise ValueError(f"scale must be one positive, finite number; got {scale!r}")
    return 1 / float(value)

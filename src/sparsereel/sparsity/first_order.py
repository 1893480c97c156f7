"""Corrects pooled keys by the next term of attention's expansion around each granule's mean key.

A pooled key assumes that a query attends evenly within its granule. To first order, the query leans towards the keys
that match it, which moves the granule's mean value by q @ C / sqrt(D). C is the covariance of the granule's keys and
values. All of a head's granules share one C, so the correction is one small product for each query. The idea is
PISA's (arXiv 2602.01077).
"""

import functools
import math

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels import ATTENTION_RESIDUALS, TILE
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.sparse_attention.pooled_keys import PooledKeys, granule_means
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import run_lengths, split_runs
from sparsereel.sparsity.rules import Lists, granule_lengths
from sparsereel.sparsity.shard import WHOLE, Shard

type _Heads = Float[Array, "B N H D"]

_SAMPLED_KEYS = 16  # in each granule, which estimate the covariance as well as all of them do
_einsum = functools.partial(jnp.einsum, precision="highest")


def corrected(
    out: _Heads, lse: Float[Array, "B N H"], q: _Heads, k: _Heads, v: _Heads, lists: Lists, granule: int
) -> _Heads:
    """Adds the correction to a whole video's attention with pooled keys, given its output and log-sum-exp."""
    mean_k, mean_v = (_kept(granule_means(x, granule, None)) for x in (k, v))
    pooled = PooledKeys.of(mean_k, mean_v, run_lengths(k.shape[1], granule), Selection(*lists, key_counts=None))
    shares = pooled_shares(q, lse, pooled, run_lengths(q.shape[1]))
    return with_correction(out, q, shares, covariance(k, v, granule, WHOLE))


def pooled_shares(
    q: _Heads, lse: Float[Array, "B N H"], pooled: PooledKeys, tile_lengths: Int[Array, " tiles"]
) -> Float[Array, "B tiles H"]:
    """Returns the share of each query tile's attention that its pooled keys get, as its mean query sees them."""
    mean_q, mean_lse = (_kept(_means(split_runs(x, TILE, axis=1), tile_lengths)) for x in (q, lse[..., None]))
    scores = _einsum("bthd,bghd->bhtg", mean_q / math.sqrt(q.shape[-1]), pooled.k.astype(jnp.float32))
    log_shares = (scores + pooled.bias).swapaxes(1, 2) - mean_lse
    return jnp.exp(log_shares).sum(axis=-1) * (tile_lengths > 0)[:, None]


def covariance(k: _Heads, v: _Heads, granule: int, shard: Shard) -> Float[Array, "B H D D"]:
    """Returns the covariance of the keys and the values within a granule, over evenly spaced keys of the video."""
    stride = max(granule // _SAMPLED_KEYS, 1)
    counts = -(-granule_lengths(k, granule, shard) // stride)
    k, v = (split_runs(_with_range(shard.mask(x, 0, axis=1)[:, ::stride]), granule // stride, axis=1) for x in (k, v))
    centred = (v - _means(v, counts)[:, :, None]).astype(v.dtype)
    total = _einsum("bgnhd,bgnhe->bhde", k, centred, preferred_element_type=jnp.float32)
    return _kept(shard.sum(total) / shard.sum(counts.sum()))


def with_correction(
    out: _Heads, q: _Heads, shares: Float[Array, "B tiles H"], covariance: Float[Array, "B H D D"]
) -> _Heads:
    """Moves each query's output by q @ covariance / sqrt(D), times the share of its attention that was pooled."""
    q = _with_range(q)
    moved = _einsum("bnhd,bhde->bnhe", q, (covariance / math.sqrt(q.shape[-1])).astype(q.dtype))
    by_token = shares.repeat(TILE, axis=1)[:, : q.shape[1], :, None]
    return (out + by_token * moved).astype(out.dtype)


def _with_range(x: Array) -> Array:
    """Widens float16, in which the term could overflow before its small share scales it down."""
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


def _means(runs: Float[Array, "B runs run H D"], lengths: Int[Array, " runs"]) -> Float[Array, "B runs H D"]:
    """Averages the first so many rows of each run, in float32."""
    is_real = jnp.arange(runs.shape[2]) < lengths[:, None]
    sums = jnp.where(is_real[..., None, None], runs, 0).sum(axis=2, dtype=jnp.float32)
    return sums / jnp.maximum(lengths, 1)[:, None, None]


def _kept(x: Array) -> Array:
    """Has the backward pass keep this small array wherever it keeps the attention's output."""
    return checkpoint_name(x, ATTENTION_RESIDUALS)

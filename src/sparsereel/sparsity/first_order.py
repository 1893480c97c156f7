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
from pallas_kernels.sparse_attention.pooled_keys import PooledKeys
from pallas_kernels.tiles import run_means, split_runs
from sparsereel.sparsity.shard import WHOLE, Shard

type _Heads = Float[Array, "B N H D"]

_SAMPLED_KEYS = 16  # in each granule, which estimate the covariance as well as all of them do
_einsum = functools.partial(jnp.einsum, precision="highest")


def corrected(
    out: _Heads, q: _Heads, k: _Heads, v: _Heads, shares: Float[Array, "B tiles H"], granule: int, shard: Shard = WHOLE
) -> _Heads:
    """Moves each query's output by q @ C / sqrt(D), times the share of its tile's attention that was pooled."""
    q = _with_range(q)
    moved = _einsum("bnhd,bhde->bnhe", q, (_covariance(k, v, granule, shard) / math.sqrt(q.shape[-1])).astype(q.dtype))
    by_token = shares.repeat(TILE, axis=1)[:, : q.shape[1], :, None]
    return (out + by_token * moved).astype(out.dtype)


def pooled_shares(
    q: _Heads, lse: Float[Array, "B N H"], pooled: PooledKeys, tile_lengths: Int[Array, " tiles"]
) -> Float[Array, "B tiles H"]:
    """Returns the share of each query tile's attention that its pooled keys get, as its mean query sees them."""
    mean_q, mean_lse = (_kept(run_means(x, TILE, tile_lengths[None])) for x in (q, lse[..., None]))
    scores = _einsum("bthd,bghd->bhtg", mean_q / math.sqrt(q.shape[-1]), _kept(pooled.k).astype(jnp.float32))
    log_shares = (scores + pooled.bias).swapaxes(1, 2) - mean_lse
    return jnp.exp(log_shares).sum(axis=-1) * (tile_lengths > 0)[:, None]


def _covariance(k: _Heads, v: _Heads, granule: int, shard: Shard) -> Float[Array, "B H D D"]:
    """Returns the covariance of the keys and the values within a granule, over evenly spaced keys of the video."""
    stride = max(granule // _SAMPLED_KEYS, 1)
    counts, run = -(-shard.run_lengths(k, granule) // stride), granule // stride
    k, v = (_with_range(shard.mask(x, 0, axis=1)[:, ::stride]) for x in (k, v))
    centred = (split_runs(v, run, axis=1) - run_means(v, run, counts[None])[:, :, None]).astype(v.dtype)
    total = _einsum("bgnhd,bgnhe->bhde", split_runs(k, run, axis=1), centred, preferred_element_type=jnp.float32)
    return _kept(shard.sum(total) / shard.sum(counts.sum()))


def _with_range(x: Array) -> Array:
    """Widens float16, in which the term could overflow before its small share scales it down."""
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


def _kept(x: Array) -> Array:
    """Has the backward pass keep this small array wherever it keeps the attention's output."""
    return checkpoint_name(x, ATTENTION_RESIDUALS)

"""Corrects pooled keys by the next term of attention's expansion around each granule's mean key.

A pooled key assumes that a query attends evenly within its granule. To first order, the query leans towards the keys
that match it, which moves the granule's mean value by q @ C / sqrt(D). C is the covariance of the granule's keys and
values. All of a head's granules share one C, so the correction is one small product for each query. The idea is
PISA's (arXiv 2602.01077).
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels import ATTENTION_RESIDUALS, TILE
from pallas_kernels.shapes import Array, Float
from pallas_kernels.sparse_attention.pooled_keys import PooledKeys
from pallas_kernels.tiles import run_means, split_runs
from pallas_kernels.varying import vary_alike
from sparsereel.sparsity.shard import WHOLE, Shard

type _Heads = Float[Array, "B N H D"]

_SAMPLED_KEYS = 16  # in each granule, which estimate the covariance as well as all of them do
_einsum = functools.partial(jnp.einsum, precision="highest")


def corrected(
    out: _Heads, q: _Heads, k: _Heads, v: _Heads, shares: Float[Array, "B tiles H"], granule: int, shard: Shard = WHOLE
) -> _Heads:
    """Moves each query's output by q @ C / sqrt(D), times the share of its tile's attention that was pooled."""
    covariance = _covariance(k, v, granule, shard) / math.sqrt(q.shape[-1])
    by_token = shares.repeat(TILE, axis=1)[:, : q.shape[1], :, None]
    return (out + _term(*vary_alike((_with_range(q), covariance, by_token)))).astype(out.dtype)


def pooled_shares(
    mean_q: Float[Array, "B tiles H D"], mean_lse: Float[Array, "B tiles H 1"], pooled: PooledKeys
) -> Float[Array, "B tiles H"]:
    """Returns the share of each query tile's attention that its pooled keys get, as its mean query sees them."""
    scores = _einsum(
        "bthd,bghd->bhtg", _kept(mean_q) / math.sqrt(mean_q.shape[-1]), _kept(pooled.k).astype(jnp.float32)
    )
    return jnp.exp((scores + pooled.bias).swapaxes(1, 2) - _kept(mean_lse)).sum(axis=-1)


@jax.custom_vjp
def _term(q: _Heads, matrices: Float[Array, "B H D D"], shares: Float[Array, "B N H 1"]) -> _Heads:
    return shares * _times(q, matrices)


def _term_backward(inputs: tuple[Array, Array, Array], d_term: _Heads) -> tuple[Array, Array, Array]:
    """Gets the shares' gradient from the queries', where JAX would compute the term again."""
    q, matrices, shares = inputs
    unshared = _times(d_term.astype(q.dtype), matrices.mT)
    d_matrices = _einsum("bnhd,bnhe->bhde", q, (shares * d_term).astype(q.dtype), preferred_element_type=jnp.float32)
    return (shares * unshared).astype(q.dtype), d_matrices, (unshared * q.astype(jnp.float32)).sum(-1, keepdims=True)


_term.defvjp(lambda *inputs: (_term(*inputs), inputs), _term_backward)


def _times(x: _Heads, matrices: Float[Array, "B H D D"]) -> _Heads:
    """Multiplies each head by its matrix. `einsum` would leave the tokens last, which takes a pass to transpose."""
    by_head = jax.lax.dot_general(x, matrices.astype(x.dtype), (((3,), (2,)), ((0, 2), (0, 1))), precision="highest")
    return by_head.swapaxes(1, 2)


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

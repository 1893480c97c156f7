"""Block-sparse attention in plain XLA, for any device.

One query tile is visited at a time, for all heads, and its list in chunks up to the longest count among them. So the
work follows the counts, and a scatter never adds to a real granule twice, which keeps the gradients deterministic.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels.shapes import Array, Bool, Float, Int
from pallas_kernels.sparse_attention.backward_inputs import BackwardInputs, Gradients
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import TILE, split_runs

_LOWEST_SCORE = -1e30  # finite, so that a fully masked chunk computes no -inf - -inf


class _Keys(NamedTuple):
    """Keys and values by granule, with batch and heads merged into R rows."""

    k: Float[Array, "R granules granule D"]
    v: Float[Array, "R granules granule D"]
    key_counts: Int[Array, "R granules"] | None


class _Chunk(NamedTuple):
    k: Float[Array, "R keys D"]
    v: Float[Array, "R keys D"]
    real: Bool[Array, "R 1 keys"]
    scatter_indices: Int[Array, "R slots"]  # a spare granule after the last, where the slot is unused


def forward(
    q: Float[Array, "B N H D"],
    k: Float[Array, "B M H D"],
    v: Float[Array, "B M H D"],
    selection: Selection,
    granule: int,
) -> tuple[Float[Array, "B N H D"], Float[Array, "B H N"]]:
    keys, indices, counts = _arrange(k, v, selection, granule)

    def attend_tile(tile: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        q_tile, tile_indices, tile_counts = tile

        def add_chunk(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, top, total = carry
            chunk = _gather(keys, tile_indices, tile_counts, step)
            scores = _scores(q_tile, chunk)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, shrink = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            out = out * shrink + _product("rqk,rkd->rqd", weights.astype(v.dtype), chunk.v)
            return out, new_top, total * shrink + weights.sum(-1, keepdims=True)

        zero = jnp.zeros_like(q_tile, jnp.float32)
        start = zero, zero[..., :1] + _LOWEST_SCORE, zero[..., :1]
        out, top, total = lax.fori_loop(0, _chunks_in_use(tile_indices, tile_counts), add_chunk, start)
        return (out / jnp.where(total > 0, total, 1)).astype(q.dtype), top + jnp.log(total)

    out, lse = lax.map(attend_tile, (_by_tile(q), indices, counts))
    return _by_token(out.swapaxes(0, 1), q), _by_token(lse.swapaxes(0, 1), q)[..., 0].swapaxes(1, 2)


def backward(inputs: BackwardInputs, selection: Selection, granule: int) -> Gradients:
    q, k, v, d_out, lse, delta = inputs
    keys, indices, counts = _arrange(k, v, selection, granule)
    rows, scale = jnp.arange(keys.k.shape[0])[:, None], 1 / math.sqrt(q.shape[-1])

    def scatter_add(total: Array, chunk: _Chunk, part: Float[Array, "R D keys"]) -> Array:
        part = part.swapaxes(1, 2).reshape(*chunk.scatter_indices.shape, granule, -1)
        return total.at[rows, chunk.scatter_indices].add(part)

    def differentiate_tile(dk_dv: tuple[Array, Array], tile: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        q_tile, d_out_tile, lse_tile, delta_tile, tile_indices, tile_counts = tile

        def add_chunk(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dq, dk, dv = carry
            chunk = _gather(keys, tile_indices, tile_counts, step)
            weights = jnp.exp(_scores(q_tile, chunk) - lse_tile)
            d_scores = (weights * (_product("rqd,rkd->rqk", d_out_tile, chunk.v) - delta_tile)).astype(q.dtype)
            return (
                dq + _product("rqk,rkd->rqd", d_scores, chunk.k),
                scatter_add(dk, chunk, _product("rqd,rqk->rdk", q_tile, d_scores)),
                scatter_add(dv, chunk, _product("rqd,rqk->rdk", d_out_tile, weights.astype(q.dtype))),
            )

        start = jnp.zeros_like(q_tile, jnp.float32), *dk_dv
        dq, dk, dv = lax.fori_loop(0, _chunks_in_use(tile_indices, tile_counts), add_chunk, start)
        return (dk, dv), (dq * scale).astype(q.dtype)

    lse_tiles = _by_tile(lse.swapaxes(1, 2)[..., None], fill=jnp.inf)  # padded queries get weight 0
    tiles = _by_tile(q), _by_tile(d_out), lse_tiles, _by_tile(delta.swapaxes(1, 2)[..., None]), indices, counts
    zero = jnp.zeros((len(rows), keys.k.shape[1] + 1, *keys.k.shape[2:]), jnp.float32)
    (dk, dv), dq = lax.scan(differentiate_tile, (zero, zero), tiles)
    dk, dv = _by_token(dk * scale, k).astype(k.dtype), _by_token(dv, v).astype(v.dtype)
    return Gradients(_by_token(dq.swapaxes(0, 1), q), dk, dv)


def _arrange(
    k: Float[Array, "B M H D"], v: Float[Array, "B M H D"], selection: Selection, granule: int
) -> tuple[_Keys, Int[Array, "tiles R chunks slots"], Int[Array, "tiles R"]]:
    indices, counts, key_counts = (None if x is None else lax.collapse(x, 0, 2) for x in selection)
    assert indices is not None and counts is not None
    # An eighth of the list at a time bounds the wasted work, and 1,024 keys the memory.
    tiles_per_chunk = min(max(indices.shape[-1] * granule // (8 * TILE), 1), 8)
    chunks = split_runs(indices, tiles_per_chunk * TILE // granule, axis=-1)
    return _Keys(_by_run(k, granule), _by_run(v, granule), key_counts), chunks.swapaxes(0, 1), counts.T


def _chunks_in_use(indices: Int[Array, "R chunks slots"], counts: Int[Array, " R"]) -> Int[Array, ""]:
    return -(-counts.max() // indices.shape[-1])


def _gather(keys: _Keys, indices: Int[Array, "R chunks slots"], counts: Int[Array, " R"], step: Array) -> _Chunk:
    row_count, granules, granule, _ = keys.k.shape
    rows, chosen, slots = jnp.arange(row_count)[:, None], indices[:, step], indices.shape[-1]
    in_use = step * slots + jnp.arange(slots) < counts[:, None]
    real_keys = jnp.where(in_use, granule if keys.key_counts is None else keys.key_counts[rows, chosen], 0)
    real = (jnp.arange(granule) < real_keys[..., None]).reshape(row_count, -1, 1)
    # Zeroed, since a weight of 0 would not cancel a NaN in a granule that only an unused slot names.
    k, v = (jnp.where(real, lax.collapse(x[rows, chosen], 1, 3), 0) for x in (keys.k, keys.v))
    return _Chunk(k, v, real.swapaxes(1, 2), jnp.where(in_use, chosen, granules))


def _scores(q: Float[Array, "R 128 D"], chunk: _Chunk) -> Float[Array, "R 128 keys"]:
    return jnp.where(chunk.real, _product("rqd,rkd->rqk", q, chunk.k) / math.sqrt(q.shape[-1]), -jnp.inf)


def _product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=jnp.float32)


def _by_run(x: Float[Array, "B N H D"], run: int, fill: float = 0) -> Float[Array, "R runs run D"]:
    return split_runs(lax.collapse(x.swapaxes(1, 2), 0, 2), run, axis=1, fill=fill)


def _by_tile(x: Float[Array, "B N H D"], fill: float = 0) -> Float[Array, "tiles R 128 D"]:
    return _by_run(x, TILE, fill).swapaxes(0, 1)


def _by_token(x: Float[Array, "R runs run D"], like: Float[Array, "B N H _"]) -> Float[Array, "B N H D"]:
    batch, tokens, heads, _ = like.shape
    return x.reshape(batch, heads, -1, x.shape[-1])[:, :, :tokens].swapaxes(1, 2)

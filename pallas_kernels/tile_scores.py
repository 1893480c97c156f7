"""Computes how much exact attention each tile of keys gets from each query, without storing the scores of single keys.

The Hopper kernel has a program for every 64 queries and run of key tiles.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import LOG2E, LOWEST_SCORE, WARPGROUP_ROWS, Ref
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.sparse_attention.hopper.pipeline import align_tokens
from pallas_kernels.tiles import TILE, count_runs, pad_to_multiple, split_runs

_TILES_A_PROGRAM = 16
_STAGES = 2

type _Scores = Float[Array, "B H Q tiles"]


def unsupported_reasons(k: Float[Array, "B M H D"]) -> dict[str, str | None]:
    """Returns the reason why the kernel cannot take such keys, or None if it can, under its backend's name."""
    if k.shape[-1] not in (64, 96, 128, 256):
        return {"hopper": f"it takes head sizes 64, 96, 128 and 256, not {k.shape[-1]}"}
    return {"hopper": mosaic.unsupported_size_reason(k.shape) or mosaic.unsupported_dtype_reason(k.dtype)}


def reference(q: Float[Array, "B Q H D"], k: Float[Array, "B M H D"], lengths: Int[Array, " tiles"]) -> _Scores:
    """Returns the log-sum-exp of q . k / sqrt(D) over the first `lengths` keys of each tile, or -1e30 over none."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest", preferred_element_type=jnp.float32)
    by_tile = split_runs(scores * q.shape[-1] ** -0.5, TILE, axis=-1)
    return jax.nn.logsumexp(jnp.where(jnp.arange(TILE) < lengths[:, None], by_tile, LOWEST_SCORE), axis=-1)


def hopper(q: Float[Array, "B Q H D"], k: Float[Array, "B M H D"], lengths: Int[Array, " tiles"]) -> _Scores:
    """Does what `reference` does, in one kernel. It has no gradient."""
    (batch, queries, heads, head_dim), tiles = q.shape, len(lengths)
    q = pad_to_multiple(q, WARPGROUP_ROWS, axis=1)
    scores = mosaic.launch(
        _kernel,
        name="tile_scores",
        programs=batch * heads * count_runs(tiles, _TILES_A_PROGRAM) * (q.shape[1] // WARPGROUP_ROWS),
        warpgroups=1,
        outputs=jax.ShapeDtypeStruct((batch, heads, tiles, q.shape[1]), jnp.float32),
        scratch={
            "q_buffer": mosaic.operand_buffer((WARPGROUP_ROWS, head_dim), q.dtype),
            "k_buffer": mosaic.operand_buffer((_STAGES, TILE, head_dim), q.dtype),
            "q_loaded": plgpu.Barrier(),
            "k_loaded": plgpu.Barrier(num_barriers=_STAGES),
        },
    )(*lax.stop_gradient((q, align_tokens(k))), lengths)
    return scores[..., :queries].swapaxes(2, 3)


def _kernel(
    q: Ref, k: Ref, lengths: Ref, out: Ref, *, q_buffer: Ref, k_buffer: Ref, q_loaded: Ref, k_loaded: Ref
) -> None:
    heads, tiles, queries = out.shape[1:]
    # Queries vary fastest, so that neighbouring programs share keys in the L2 cache.
    rest, block = mosaic.divide(lax.axis_index("program"), queries // WARPGROUP_ROWS)
    item, head, run = mosaic.unravel(rest, heads, count_runs(tiles, _TILES_A_PROGRAM))
    rows, first = pl.ds(block * WARPGROUP_ROWS, WARPGROUP_ROWS), run * _TILES_A_PROGRAM
    end, scale = jnp.minimum(first + _TILES_A_PROGRAM, tiles), q.shape[-1] ** -0.5

    def start_copy(tile: Int[Array, ""]) -> None:
        stage = lax.rem(tile, jnp.int32(_STAGES))
        plgpu.copy_gmem_to_smem(k.at[item, pl.ds(tile * TILE, TILE), head], k_buffer.at[stage], k_loaded.at[stage])

    plgpu.copy_gmem_to_smem(q.at[item, rows, head], q_buffer, q_loaded)
    for ahead in range(_STAGES):
        pl.when(first + ahead < end)(functools.partial(start_copy, first + ahead))
    plgpu.barrier_wait(q_loaded)

    @pl.loop(first, end)
    def _(tile: Int[Array, ""]) -> None:
        stage = lax.rem(tile, jnp.int32(_STAGES))
        plgpu.barrier_wait(k_loaded.at[stage])
        products = mosaic.row_products(q_buffer, k_buffer.at[stage])
        pl.when(tile + _STAGES < end)(lambda: start_copy(tile + _STAGES))
        is_real = mosaic.positions((WARPGROUP_ROWS, TILE), axis=1) < lengths[tile]
        scores = jnp.where(is_real, products * scale, LOWEST_SCORE)
        top = scores.max(axis=1)
        total = jnp.exp2((scores - mosaic.along_rows(top, scores)) * LOG2E).sum(axis=1)
        out[item, head, tile, rows] = top + jnp.log(total)

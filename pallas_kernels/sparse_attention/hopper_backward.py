"""The Hopper backward kernels: dQ by query tile, then dK and dV by key tile.

Each gradient is summed by one program in a fixed order, with no atomics, so the result is deterministic.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import interpreter, mosaic
from pallas_kernels.interpreter import Ref
from pallas_kernels.mosaic import LOG2E, along_columns, along_rows
from pallas_kernels.shapes import Array, Float
from pallas_kernels.sparse_attention import hopper_pipeline as pipeline
from pallas_kernels.sparse_attention.hopper_pipeline import COPIER, HALF, STAGES, KeyList, Ring
from pallas_kernels.sparse_attention.selection import Selection, transpose_selection
from pallas_kernels.tiles import TILE, count_runs, pad_to_multiple


def backward(
    q: Float[Array, "B N H D"],
    k: Float[Array, "B M H D"],
    v: Float[Array, "B M H D"],
    selection: Selection,
    d_out: Float[Array, "B N H D"],
    lse: Float[Array, "B H N"],
    delta: Float[Array, "B H N"],
) -> tuple[Float[Array, "B N H D"], Float[Array, "B M H D"], Float[Array, "B M H D"]]:
    (batch, queries, heads, head_dim), keys, dtype = q.shape, k.shape[1], q.dtype
    q, k, v, d_out = map(pipeline.align_tokens, (q, k, v, d_out))
    lse = pad_to_multiple(lse * LOG2E, TILE, axis=2, fill=jnp.inf)  # padded queries get weight 0
    operands = q, k, v, d_out, lse, pad_to_multiple(delta, TILE, axis=2)
    halves = mosaic.operand_buffer((2, HALF, head_dim), dtype)
    halves_loaded = plgpu.Barrier(num_arrivals=2, num_barriers=2)

    dq = pipeline.launch(
        _query_kernel,
        "sparse_attention_dq",
        programs=batch * heads * count_runs(queries),
        outputs=jax.ShapeDtypeStruct(q.shape, dtype),
        q_buffer=halves,
        d_out_buffer=halves,
        loaded=halves_loaded,
        **pipeline.key_value_rings(head_dim, dtype),
    )(*operands, selection)

    matrices, vectors = mosaic.operand_buffer((STAGES, HALF, head_dim), dtype), plgpu.SMEM((STAGES, HALF), jnp.float32)
    dk, dv = pipeline.launch(
        _key_kernel,
        "sparse_attention_dkv",
        programs=batch * heads * count_runs(keys),
        outputs=(jax.ShapeDtypeStruct(k.shape, dtype),) * 2,
        k_buffer=halves,
        v_buffer=halves,
        loaded=halves_loaded,
        ring=Ring.of(matrices, matrices, vectors, vectors),
        staging=interpreter.staging_buffer((2, 2, HALF, HALF), dtype),
    )(*operands, *transpose_selection(selection, count_runs(keys)), selection.key_counts)
    return dq[:, :queries], dk[:, :keys], dv[:, :keys]


def _query_kernel(
    q: Ref,
    k: Ref,
    v: Ref,
    d_out: Ref,
    lse: Ref,
    delta: Ref,
    selection: Selection,
    dq: Ref,
    *,
    q_buffer: Ref,
    d_out_buffer: Ref,
    loaded: Ref,
    k_ring: Ring,
    v_ring: Ring,
) -> None:
    warpgroup, scale = lax.axis_index("warpgroup"), 1 / math.sqrt(q.shape[-1])
    item, head, tile = mosaic.program_position(*selection.counts.shape[1:])
    keys = KeyList(selection, item, head, tile)

    @pl.when(warpgroup < COPIER)
    def _() -> None:
        plgpu.set_max_registers(232, action="increase")
        rows = pl.ds(tile * TILE + warpgroup * HALF, HALF)
        my_q, my_d_out = q_buffer.at[warpgroup], d_out_buffer.at[warpgroup]
        plgpu.copy_gmem_to_smem(q.at[item, rows, head], my_q, loaded.at[warpgroup])
        plgpu.copy_gmem_to_smem(d_out.at[item, rows, head], my_d_out, loaded.at[warpgroup])
        row_lse, row_delta = (
            plgpu.load(x.at[item, head, rows], layout=mosaic.PER_ROW, optimized=False) for x in (lse, delta)
        )
        steps = keys.length()
        plgpu.barrier_wait(loaded.at[warpgroup])

        def add_tile(step: Array, total: Array) -> Array:
            real_keys = keys.real_keys(step)
            (k_tile,) = k_ring.acquire(step)

            def score_gradients(scores_ref: Ref, d_weights_ref: Ref) -> Array:
                plgpu.wgmma(scores_ref, my_q, k_tile.transpose((1, 0)))
                (v_tile,) = v_ring.acquire(step)
                plgpu.wgmma(d_weights_ref, my_d_out, v_tile.transpose((1, 0)))
                scores = plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)
                weights = jnp.exp2(scores * (scale * LOG2E) - along_rows(row_lse, scores))
                return weights * (d_weights_ref[...] - along_rows(row_delta, scores))

            d_scores = pl.run_scoped(score_gradients, *[plgpu.ACC((HALF, TILE), jnp.float32)] * 2)
            v_ring.release(step)
            d_scores = pipeline.mask_padding(d_scores, real_keys, fill=0)
            total = interpreter.add_product(total, d_scores.astype(q.dtype), k_tile)
            k_ring.release(step)
            return total

        total = lax.fori_loop(0, steps, add_tile, mosaic.filled(my_q.shape, 0, mosaic.MATRIX))
        pipeline.store((total * scale, my_q, dq.at[item, rows, head]))

    pl.when(warpgroup == COPIER)(lambda: keys.feed(k, v, k_ring, v_ring))


def _key_kernel(
    q: Ref,
    k: Ref,
    v: Ref,
    d_out: Ref,
    lse: Ref,
    delta: Ref,
    readers: Ref,
    reader_counts: Ref,
    key_counts: Ref | None,
    dk: Ref,
    dv: Ref,
    *,
    k_buffer: Ref,
    v_buffer: Ref,
    loaded: Ref,
    ring: Ring,
    staging: Ref,
) -> None:
    """Works on transposed scores, 64 keys by 64 queries a step: two whole accumulators leave room for no more."""
    warpgroup, scale = lax.axis_index("warpgroup"), 1 / math.sqrt(q.shape[-1])
    item, head, tile = mosaic.program_position(*reader_counts.shape[1:])
    steps = 2 * reader_counts[item, head, tile]

    @pl.when(warpgroup < COPIER)
    def _() -> None:
        plgpu.set_max_registers(232, action="increase")
        rows = pl.ds(tile * TILE + warpgroup * HALF, HALF)
        my_k, my_v = k_buffer.at[warpgroup], v_buffer.at[warpgroup]
        plgpu.copy_gmem_to_smem(k.at[item, rows, head], my_k, loaded.at[warpgroup])
        plgpu.copy_gmem_to_smem(v.at[item, rows, head], my_v, loaded.at[warpgroup])
        plgpu.barrier_wait(loaded.at[warpgroup])

        def sum_over_readers(dk_ref: Ref, dv_ref: Ref) -> tuple[Array, Array]:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                reader = ring.acquire(step)
                weights, d_scores = _transposed_weights(my_k, my_v, *reader)
                interpreter.wgmma_from_registers(dv_ref, weights, reader[1], staging, (warpgroup, 0))
                interpreter.wgmma_from_registers(dk_ref, d_scores, reader[0], staging, (warpgroup, 1))
                plgpu.wgmma_wait(0)
                ring.release(step)

            return dk_ref[...] * scale, dv_ref[...]

        my_dk, my_dv = pl.run_scoped(sum_over_readers, *[plgpu.ACC(my_k.shape, jnp.float32)] * 2)
        if key_counts is not None:  # a padded key spoils its own row only, so one mask at the end is enough
            real = mosaic.positions(my_k.shape, axis=0) < key_counts[item, head, tile] - warpgroup * HALF
            my_dk, my_dv = jnp.where(real, my_dk, 0), jnp.where(real, my_dv, 0)
        pipeline.store((my_dk, my_k, dk.at[item, rows, head]), (my_dv, my_v, dv.at[item, rows, head]))

    @pl.when(warpgroup == COPIER)
    def _() -> None:
        plgpu.set_max_registers(40, action="decrease")

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            slot, half = mosaic.divide(step, 2)
            rows = pl.ds(readers[item, head, tile, slot] * TILE + half * HALF, HALF)
            by_token, by_head = (item, rows, head), (item, head, rows)
            ring.fill(step, q.at[by_token], d_out.at[by_token], lse.at[by_head], delta.at[by_head])

        ring.drain(steps)


def _transposed_weights(
    k: Ref, v: Ref, q: Ref, d_out: Ref, lse: Ref, delta: Ref
) -> tuple[Float[Array, "keys queries"], Float[Array, "keys queries"]]:
    """The attention weights and the scores' gradients, ready as tensor-core operands."""

    def compute(scores_ref: Ref, d_weights_ref: Ref) -> tuple[Array, Array]:
        plgpu.wgmma(scores_ref, k, q.transpose((1, 0)))
        plgpu.wgmma(d_weights_ref, v, d_out.transpose((1, 0)))
        column_lse = plgpu.load(lse, layout=mosaic.PER_COLUMN)
        scores = plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)
        weights = jnp.exp2(scores * (LOG2E / math.sqrt(q.shape[-1])) - along_columns(column_lse, scores))
        column_delta = plgpu.load(delta, layout=mosaic.PER_COLUMN)
        d_scores = weights * (d_weights_ref[...] - along_columns(column_delta, scores))
        return weights.astype(q.dtype), d_scores.astype(q.dtype)

    return pl.run_scoped(compute, *[plgpu.ACC((HALF, HALF), jnp.float32)] * 2)

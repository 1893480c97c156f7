"""Computes dQ on Hopper, with one program for each query tile, which walks its list as the forward kernel does."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper_ops, mosaic
from pallas_kernels.mosaic import LOG2E, Ref, along_rows
from pallas_kernels.shapes import Array, Float
from pallas_kernels.sparse_attention.backward_inputs import BackwardInputs
from pallas_kernels.sparse_attention.hopper import pipeline
from pallas_kernels.sparse_attention.hopper.keys import KeyList, KeyLists, Walk, plan_walk
from pallas_kernels.sparse_attention.hopper.pipeline import HALF, Ring
from pallas_kernels.sparse_attention.pooled_keys import PooledKeys
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import TILE


def query_gradients(
    inputs: BackwardInputs, selection: Selection, pooled: PooledKeys | None, granule: int, temperature: float
) -> Float[Array, "B N H D"]:
    head_dim, dtype = inputs.q.shape[-1], inputs.q.dtype
    walk, lists = plan_walk(selection, pooled, granule, head_dim)
    halves = mosaic.operand_buffer((2, HALF, head_dim), dtype)
    return pipeline.launch(
        functools.partial(_kernel, walk, temperature),
        "sparse_attention_dq",
        programs=selection.counts.size,
        outputs=jax.ShapeDtypeStruct(inputs.q.shape, dtype),
        q_buffer=halves,
        d_out_buffer=halves,
        loaded=plgpu.Barrier(num_arrivals=2, num_barriers=2),
        **walk.rings(head_dim, dtype, value_stages=2 if head_dim <= 128 else 1),  # all that shared memory holds
    )(inputs, lists)


def _kernel(
    walk: Walk,
    temperature: float,
    inputs: Ref,  # BackwardInputs, of refs
    lists: KeyLists,
    dq: Ref,
    *,
    q_buffer: Ref,
    d_out_buffer: Ref,
    loaded: Ref,
    k_ring: Ring,
    v_ring: Ring,
    bias_ring: Ring | None,
) -> None:
    scale = 1 / temperature

    def compute(warpgroup: Array) -> None:
        keys = KeyList(walk, lists, bias_ring)
        item, head, tile = keys.row
        rows = pl.ds(tile * TILE + warpgroup * HALF, HALF)
        for source, buffer in ((inputs.q, q_buffer), (inputs.d_out, d_out_buffer)):
            plgpu.copy_gmem_to_smem(source.at[item, rows, head], buffer.at[warpgroup], loaded.at[warpgroup])
        lse, delta = (mosaic.load_per_row(x.at[item, head, rows]) for x in (inputs.lse, inputs.delta))
        plgpu.barrier_wait(loaded.at[warpgroup])

        def add_step(step: Array, total: Array) -> Array:
            mine = mosaic.unhoisted(warpgroup, step)
            (k,) = k_ring.acquire(step)

            def score_gradients(scores_ref: Ref, d_weights_ref: Ref) -> Array:
                plgpu.wgmma(scores_ref, q_buffer.at[mine], k.transpose((1, 0)))
                (v,) = v_ring.acquire(step)
                plgpu.wgmma(d_weights_ref, d_out_buffer.at[mine], v.transpose((1, 0)))
                scores = keys.add_bias(step, plgpu.wgmma_accumulator_load(scores_ref, wait_n=1))
                weights = jnp.exp2(scores * (scale * LOG2E) - along_rows(lse, scores))
                return weights * (d_weights_ref[...] - along_rows(delta, scores))

            d_scores = pl.run_scoped(score_gradients, *[plgpu.ACC((HALF, k.shape[0]), jnp.float32)] * 2)
            v_ring.release(step)
            total = hopper_ops.add_product(total, keys.mask(step, d_scores, fill=0).astype(dq.dtype), k)
            k_ring.release(step)
            return total

        total = lax.fori_loop(0, keys.steps, add_step, mosaic.filled(q_buffer.shape[1:], 0, mosaic.MATRIX))
        mosaic.store((total * scale, q_buffer.at[warpgroup], dq.at[item, rows, head]))

    pipeline.run_roles(compute, lambda: KeyList(walk, lists, bias_ring).feed(inputs.k, inputs.v, k_ring, v_ring))

"""The Hopper forward kernel: one program per query tile, with an online softmax over its listed keys."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.interpreter import Ref, add_product
from pallas_kernels.mosaic import LOG2E, along_rows
from pallas_kernels.shapes import Array, Float
from pallas_kernels.sparse_attention import hopper_pipeline as pipeline
from pallas_kernels.sparse_attention.hopper_keys import KeyList, KeyLists, Walk, plan_walk
from pallas_kernels.sparse_attention.hopper_pipeline import HALF, Ring
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import TILE, count_runs


def forward(
    q: Float[Array, "B N H D"],
    k: Float[Array, "B M H D"],
    v: Float[Array, "B M H D"],
    selection: Selection,
    granule: int,
) -> tuple[Float[Array, "B N H D"], Float[Array, "B H N"]]:
    batch, tokens, heads, head_dim = q.shape
    tiles = count_runs(tokens)
    q, k, v = map(pipeline.align_tokens, (q, k, v))
    walk, lists = plan_walk(selection, granule, head_dim)
    out, lse = pipeline.launch(
        functools.partial(_kernel, walk),
        "sparse_attention_forward",
        programs=batch * heads * tiles,
        outputs=(
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct((batch, heads, tiles * TILE), jnp.float32),
        ),
        q_buffer=mosaic.operand_buffer((2, HALF, head_dim), q.dtype),
        lse_buffer=plgpu.SMEM((2, HALF), jnp.float32),
        q_loaded=plgpu.Barrier(num_barriers=2),
        turn=plgpu.Barrier(num_arrivals=2),
        **walk.rings(head_dim, q.dtype),
    )(q, k, v, lists)
    return out[:, :tokens], lse[..., :tokens]


def _kernel(
    walk: Walk,
    q: Ref,
    k: Ref,
    v: Ref,
    lists: KeyLists,
    out: Ref,
    lse: Ref,
    *,
    q_buffer: Ref,
    lse_buffer: Ref,
    q_loaded: Ref,
    turn: Ref,
    k_ring: Ring,
    v_ring: Ring,
) -> None:
    def compute(warpgroup: Array) -> None:
        keys = KeyList(walk, lists)
        item, head, tile = keys.row
        rows, my_q = pl.ds(tile * TILE + warpgroup * HALF, HALF), q_buffer.at[warpgroup]
        plgpu.copy_gmem_to_smem(q.at[item, rows, head], my_q, q_loaded.at[warpgroup])
        plgpu.barrier_wait(q_loaded.at[warpgroup])
        pl.when(warpgroup == 1)(lambda: _swap_turn(turn))
        result, row_lse = _attend(q_buffer, warpgroup, keys, k_ring, v_ring, turn)
        pl.when(warpgroup == 0)(lambda: _swap_turn(turn))
        pipeline.store(
            (result, my_q, out.at[item, rows, head]), (row_lse, lse_buffer.at[warpgroup], lse.at[item, head, rows])
        )

    pipeline.run_roles(compute, lambda: KeyList(walk, lists).feed(k, v, k_ring, v_ring))


def _swap_turn(turn: Ref) -> None:
    """The warpgroups run half a step apart: one has the tensor cores while the other computes its softmax."""
    mosaic.meet(turn)


def _attend(
    q: Ref, warpgroup: Array, keys: KeyList, k_ring: Ring, v_ring: Ring, turn: Ref
) -> tuple[Float[Array, "64 D"], Float[Array, "64"]]:
    scale = LOG2E / math.sqrt(q.shape[-1])  # scores are in base 2, since exp2 is one instruction

    def add_step(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, top, total = carry
        (k,) = k_ring.acquire(step)
        scores = mosaic.row_products(q.at[mosaic.unhoisted(warpgroup, step)], k, meanwhile=lambda: _swap_turn(turn))
        k_ring.release(step)
        scores = keys.mask(step, scores, fill=-jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=1) * scale)
        shrink = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores * scale - along_rows(new_top, scores))
        out, total = out * along_rows(shrink, out), total * shrink + weights.sum(axis=1)
        # Keeps the compiler from moving the softmax into this warpgroup's turn on the tensor cores.
        out, total, new_top, weights = lax.optimization_barrier((out, total, new_top, weights.astype(q.dtype)))
        (v,) = v_ring.acquire(step)
        _swap_turn(turn)
        out = add_product(out, weights, v)
        v_ring.release(step)
        return out, new_top, total

    start = (
        mosaic.filled(q.shape[1:], 0, mosaic.MATRIX),
        mosaic.filled((HALF,), mosaic.LOWEST_SCORE, mosaic.PER_ROW),
        mosaic.filled((HALF,), 0, mosaic.PER_ROW),
    )
    out, top, total = lax.fori_loop(0, keys.steps, add_step, start)
    # A row with no keys has total 0, so output 0 and log-sum-exp -inf. Any other row's total is about 1 or more.
    return out * along_rows(1 / jnp.maximum(total, 1e-30), out), top / LOG2E + jnp.log(total)

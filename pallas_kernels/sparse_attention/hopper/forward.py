"""Runs the Hopper forward pass, with one program for each query tile and an online softmax over its listed keys."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper_ops, mosaic
from pallas_kernels.mosaic import LOG2E, Ref, along_rows
from pallas_kernels.shapes import Array, Float
from pallas_kernels.sparse_attention.hopper import pipeline
from pallas_kernels.sparse_attention.hopper.keys import KeyList, KeyLists, Walk, plan_walk
from pallas_kernels.sparse_attention.hopper.pipeline import HALF, Ring
from pallas_kernels.sparse_attention.pooled_keys import PooledKeys
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import TILE, count_runs


def forward(
    q: Float[Array, "B N H D"],
    k: Float[Array, "B M H D"],
    v: Float[Array, "B M H D"],
    selection: Selection,
    pooled: PooledKeys | None,
    granule: int,
    temperature: float,
) -> tuple[Float[Array, "B N H D"], Float[Array, "B H N"]]:
    batch, tokens, heads, head_dim = q.shape
    tiles = count_runs(tokens)
    q, k, v = map(pipeline.align_tokens, (q, k, v))
    walk, lists = plan_walk(selection, None if pooled is None else pooled.for_gpu(temperature), granule, head_dim)
    out, lse = pipeline.launch(
        functools.partial(_kernel, walk, temperature),
        "sparse_attention_forward",
        programs=batch * heads * tiles,
        outputs=(
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct((batch, heads, tiles * TILE), jnp.float32),
        ),
        q_buffer=mosaic.operand_buffer((2, HALF, head_dim), q.dtype),
        lse_buffer=plgpu.SMEM((2, HALF), jnp.float32),
        q_loaded=plgpu.Barrier(num_barriers=2),
        turns=plgpu.Barrier(num_barriers=2),
        **walk.rings(head_dim, q.dtype, value_stages=3),  # values are used a step late
    )(q, k, v, lists)
    return out[:, :tokens], lse[..., :tokens]


def _kernel(
    walk: Walk,
    temperature: float,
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
    bias_ring: Ring | None,
    **shared: Any,
) -> None:
    def compute(warpgroup: Array) -> None:
        keys = KeyList(walk, lists, bias_ring)
        item, head, tile = keys.row
        rows, my_q = pl.ds(tile * TILE + warpgroup * HALF, HALF), q_buffer.at[warpgroup]
        plgpu.copy_gmem_to_smem(q.at[item, rows, head], my_q, q_loaded.at[warpgroup])
        plgpu.barrier_wait(q_loaded.at[warpgroup])
        result, row_lse = lax.cond(
            keys.steps > 0,
            lambda: _attend(q_buffer, warpgroup, keys, temperature, **shared),
            lambda: (mosaic.filled(my_q.shape, 0, mosaic.MATRIX), mosaic.filled((HALF,), -jnp.inf, mosaic.PER_ROW)),
        )
        mosaic.store(
            (result, my_q, out.at[item, rows, head]), (row_lse, lse_buffer.at[warpgroup], lse.at[item, head, rows])
        )

    pipeline.run_roles(compute, lambda: KeyList(walk, lists, bias_ring).feed(k, v, shared["k_ring"], shared["v_ring"]))


class _Softmax(NamedTuple):
    """Holds the state of an online softmax, in base 2 since exp2 is one instruction."""

    weights: Float[Array, "64 keys"]  # of the latest step
    top: Float[Array, "64"]
    total: Float[Array, "64"]

    @staticmethod
    def advance(scores: Float[Array, "64 keys"], scale: float, top: Array, total: Array) -> tuple["_Softmax", Array]:
        """Adds a step's scores, and returns the new state and the factor by which the earlier weights shrink."""
        new_top = jnp.maximum(top, scores.max(axis=1) * scale)
        weights, shrink = jnp.exp2(scores * scale - along_rows(new_top, scores)), jnp.exp2(top - new_top)
        return _Softmax(weights, new_top, total * shrink + weights.sum(axis=1)), shrink

    def rounded(self, dtype: jnp.dtype) -> "_Softmax":
        return self._replace(weights=self.weights.astype(dtype))


def _attend(
    q: Ref, warpgroup: Array, keys: KeyList, temperature: float, *, k_ring: Ring, v_ring: Ring, turns: Ref
) -> tuple[Float[Array, "64 D"], Float[Array, "64"]]:
    """Returns the output and log-sum-exp of one warpgroup's 64 queries, whose list must not be empty.

    The warpgroups take turns on the tensor cores. In its turn one starts this step's scores and then the previous
    step's output, so its softmax overlaps that product as well as the other's turn.
    """
    scale, first = LOG2E / temperature, jnp.int32(0)
    take_turn = functools.partial(plgpu.barrier_wait, turns.at[warpgroup])
    give_turn = functools.partial(plgpu.barrier_arrive, turns.at[1 - warpgroup])

    def weigh(step: Array, scores: Array, top: Array, total: Array) -> tuple[_Softmax, Array]:
        k_ring.release(step)
        scores = keys.add_bias(step, keys.mask(step, scores, fill=-jnp.inf))
        result = lax.optimization_barrier(_Softmax.advance(scores, scale, top, total))
        v_ring.acquire(step)  # early: its branch keeps the compiler from awaiting the output before the softmax
        return result

    def sum_values(start: _Softmax, out: Ref) -> tuple[Array, _Softmax]:
        def add_step(step: Array, previous: _Softmax) -> _Softmax:
            def overlap(scores: Ref) -> tuple[_Softmax, Array]:
                (k,) = k_ring.acquire(step)
                take_turn()
                plgpu.wgmma(scores, q.at[mosaic.unhoisted(warpgroup, step)], k.transpose((1, 0)))
                in_flight = hopper_ops.start_adding(out, previous.weights, *v_ring.stage(step - 1))
                give_turn()
                step_scores = plgpu.wgmma_accumulator_load(scores, wait_n=in_flight)
                softmax, shrink = weigh(step, step_scores, previous.top, previous.total)
                so_far = out[...]
                return softmax, so_far * along_rows(shrink, so_far)

            softmax, so_far = pl.run_scoped(overlap, plgpu.ACC((HALF, start.weights.shape[1]), jnp.float32))
            v_ring.release(step - 1)
            out[...] = so_far
            return softmax.rounded(q.dtype)

        last = lax.fori_loop(1, keys.steps, add_step, start)
        pl.when(warpgroup == 0)(take_turn)
        hopper_ops.start_adding(out, last.weights, *v_ring.stage(keys.steps - 1))
        return out[...], last

    first_scores = mosaic.row_products(q.at[warpgroup], *k_ring.acquire(first))
    top = mosaic.filled((HALF,), mosaic.LOWEST_SCORE, mosaic.PER_ROW)
    total = mosaic.filled((HALF,), 0, mosaic.PER_ROW)
    start, _ = weigh(first, first_scores, top, total)
    start = start.rounded(q.dtype)
    pl.when(warpgroup == 1)(give_turn)
    out, (_, top, total) = hopper_ops.with_writable_accumulator(functools.partial(sum_values, start), q.shape[1:])
    v_ring.release(keys.steps - 1)
    # A row of nothing but padding has total 0, so output 0 and log-sum-exp -inf. Any other's is about 1 or more.
    return out * along_rows(1 / jnp.maximum(total, 1e-30), out), top / LOG2E + jnp.log(total)

"""Hopper kernels for a tile's attention over its own sample points. One program has one tile of one head.

No two programs share a point, so the backward pass is one kernel, and needs no atomic sums.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import interpreter, mosaic
from pallas_kernels.deformable.points import TILE_SIDE
from pallas_kernels.interpreter import Ref
from pallas_kernels.mosaic import LOG2E, MATRIX, PER_COLUMN, PER_ROW, along_columns, along_rows
from pallas_kernels.shapes import Array, Bool, Float, Int

STEP = mosaic.WARPGROUP_ROWS  # points at a time, and also a tile's queries
_STAGES = 2

type _Queries = Float[Array, "items 64 D"]
type _Points = Float[Array, "items points D"]


@jax.custom_vjp
def attend_points(q: _Queries, k: _Points, v: _Points, readers: Int[Array, " points"]) -> _Queries:
    """A point's `readers` has a bit for each row of the tile that reads it, and above those one for each column."""
    return _forward(q, k, v, readers)[0]


def _forward(q: _Queries, k: _Points, v: _Points, readers: Array) -> tuple[_Queries, tuple[Array, ...]]:
    outputs = jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct(q.shape[:2], jnp.float32)
    scratch = {"lse_buffer": plgpu.SMEM((STEP,), jnp.float32)}
    out, lse = _launch(_forward_kernel, "deformable_forward", q, outputs, scratch)(q, k, v, readers)
    return out, (q, k, v, readers, out, lse)


def _backward(residuals: tuple[Array, ...], d_out: _Queries) -> tuple[Array | None, ...]:
    q, k, v, readers, out, lse = residuals
    delta = (out.astype(jnp.float32) * d_out).sum(-1)
    scratch = {
        "d_out_buffer": mosaic.operand_buffer(q.shape[1:], q.dtype),
        "d_scores_buffer": mosaic.operand_buffer((STEP, STEP), q.dtype),
        "results": mosaic.operand_buffer((2, *q.shape[1:]), q.dtype),
    }
    outputs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k, v))
    kernel = _launch(_backward_kernel, "deformable_backward", q, outputs, scratch)
    return *kernel(q, k, v, readers, d_out, lse, delta), None


attend_points.defvjp(_forward, _backward)


class _Feed(NamedTuple):
    """The buffers through which a program's queries and points arrive."""

    q: Ref
    k: Ref  # [stages, 64, D], like v
    v: Ref
    q_loaded: Ref
    points_loaded: Ref

    def walk[T](self, k: Ref, v: Ref, visit: Callable[[pl.Slice, Ref, Ref, T], T], start: T) -> T:
        """Folds `visit` over the program's points. The next ones load meanwhile."""
        item, steps = lax.axis_index("program"), k.shape[1] // STEP

        def load(step: Any) -> None:
            stage, points = step % _STAGES, pl.ds(step * STEP, STEP)
            for source, buffer in ((k, self.k), (v, self.v)):
                plgpu.copy_gmem_to_smem(source.at[item, points], buffer.at[stage], self.points_loaded.at[stage])

        def take_step(step: Array, carry: T) -> T:
            stage = step % _STAGES
            plgpu.barrier_wait(self.points_loaded.at[stage])
            carry = visit(pl.ds(step * STEP, STEP), self.k.at[stage], self.v.at[stage], carry)
            pl.when(step + _STAGES < steps)(lambda: load(step + _STAGES))
            return carry

        for step in range(min(_STAGES, steps)):
            load(step)
        return lax.fori_loop(0, steps, take_step, start)

    def load_queries(self, source: Ref, buffer: Ref) -> None:
        plgpu.copy_gmem_to_smem(source.at[lax.axis_index("program")], buffer, self.q_loaded)
        plgpu.barrier_wait(self.q_loaded)


def _launch(kernel: Callable[..., None], name: str, q: _Queries, outputs: Any, scratch: Any) -> Callable[..., Any]:
    stages = mosaic.operand_buffer((_STAGES, *q.shape[1:]), q.dtype)
    barriers = plgpu.Barrier(), plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES)
    feed = _Feed(mosaic.operand_buffer(q.shape[1:], q.dtype), stages, stages, *barriers)
    return mosaic.launch(
        kernel, name=name, programs=len(q), warpgroups=1, outputs=outputs, scratch=scratch | {"feed": feed}
    )


def _forward_kernel(q: Ref, k: Ref, v: Ref, readers: Ref, out: Ref, lse: Ref, *, feed: _Feed, lse_buffer: Ref) -> None:
    item, scale = lax.axis_index("program"), LOG2E / math.sqrt(q.shape[-1])

    def add_points(points: pl.Slice, k: Ref, v: Ref, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        so_far, top, total = carry
        scores = mosaic.row_products(feed.q, k) * scale
        bits = along_columns(plgpu.load(readers.at[points], layout=PER_COLUMN, optimized=False), scores)
        scores = jnp.where(_reads(bits, query_axis=0), scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=1))
        weights, shrink = jnp.exp2(scores - along_rows(new_top, scores)), jnp.exp2(top - new_top)
        so_far = interpreter.add_product(so_far * along_rows(shrink, so_far), weights.astype(q.dtype), v)
        return so_far, new_top, total * shrink + weights.sum(axis=1)

    feed.load_queries(q, feed.q)
    nothing = (mosaic.filled((STEP,), value, PER_ROW) for value in (mosaic.LOWEST_SCORE, 0))
    summed, top, total = feed.walk(k, v, add_points, (mosaic.filled(feed.q.shape, 0, MATRIX), *nothing))
    mosaic.store(
        (summed * along_rows(1 / total, summed), feed.q, out.at[item]),
        (top + jnp.log(total) * LOG2E, lse_buffer, lse.at[item]),  # in base 2
    )


def _backward_kernel(*refs: Ref, feed: _Feed, d_out_buffer: Ref, d_scores_buffer: Ref, results: Ref) -> None:
    """Scores are [points, queries] here, so that dK and dV are products of what is already in registers."""
    q, k, v, readers, d_out, lse, delta, dq, dk, dv = refs
    item, scale = lax.axis_index("program"), 1 / math.sqrt(q.shape[-1])
    column_lse, column_delta = (plgpu.load(x.at[item], layout=PER_COLUMN, optimized=False) for x in (lse, delta))

    def product(a: Float[Array, "64 64"], b: Ref) -> Float[Array, "64 D"]:
        return interpreter.add_product(mosaic.filled(b.shape, 0, MATRIX), a, b).astype(q.dtype)

    def add_points(points: pl.Slice, k: Ref, v: Ref, total: Array) -> Array:
        scores = mosaic.row_products(k, feed.q) * (scale * LOG2E)
        reads = _reads(along_rows(mosaic.load_per_row(readers.at[points]), scores), query_axis=1)
        weights = jnp.where(reads, jnp.exp2(scores - along_columns(column_lse, scores)), 0)
        d_weights = mosaic.row_products(v, d_out_buffer) - along_columns(column_delta, scores)
        d_scores = (weights * d_weights * scale).astype(q.dtype)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last step's results
        results[0] = product(d_scores, feed.q)
        results[1] = product(weights.astype(q.dtype), d_out_buffer)
        d_scores_buffer[...] = d_scores
        plgpu.commit_smem()
        for index, destination in enumerate((dk, dv)):
            plgpu.copy_smem_to_gmem(results.at[index], destination.at[item, points])

        def multiply(accumulator: Ref) -> Array:
            plgpu.wgmma(accumulator, d_scores_buffer.transpose((1, 0)), k)
            return accumulator[...]

        return total + pl.run_scoped(multiply, plgpu.ACC(k.shape, jnp.float32))

    feed.load_queries(q, feed.q)
    feed.load_queries(d_out, d_out_buffer)
    mosaic.store((feed.walk(k, v, add_points, mosaic.filled(feed.q.shape, 0, MATRIX)), feed.q, dq.at[item]))


def _reads(readers: Int[Array, "64 64"], query_axis: int) -> Bool[Array, "64 64"]:
    query = mosaic.positions((STEP, STEP), query_axis)
    row, column = query >> (TILE_SIDE.bit_length() - 1), query & (TILE_SIDE - 1)
    return (readers >> row) & (readers >> (TILE_SIDE + column)) & 1 != 0

"""The Hopper dK/dV kernel: one program per tile of keys, which walks the query tiles that read it.

It works on transposed scores, 64 keys by 64 queries a warpgroup and step: two accumulators leave room for no more.
Each warpgroup takes half the keys. At head size 256 a program has 64 keys, and each takes half the columns instead.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import interpreter, mosaic
from pallas_kernels.interpreter import Ref
from pallas_kernels.mosaic import LOG2E, along_columns, along_rows
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.sparse_attention import hopper_pipeline as pipeline
from pallas_kernels.sparse_attention.backward_inputs import BackwardInputs
from pallas_kernels.sparse_attention.hopper_fused_dq import FusedDq
from pallas_kernels.sparse_attention.hopper_pipeline import HALF, Ring
from pallas_kernels.sparse_attention.readers import Readers, Schedule, schedule
from pallas_kernels.tiles import TILE

_WIDEST_ACCUMULATOR = 128

type _Transposed = Float[Array, "keys queries"]


class _Scratch(NamedTuple):
    k: Ref
    v: Ref
    loaded: Ref
    finished: Ref
    ring: Ring  # of q, d_out, lse and delta
    fused: FusedDq | None
    staging: Ref


def key_gradients(
    inputs: BackwardInputs, readers: Readers, with_dq: bool
) -> tuple[Float[Array, "B N H D"] | None, Float[Array, "B M H D"], Float[Array, "B M H D"]]:
    head_dim, dtype = inputs.q.shape[-1], inputs.q.dtype
    keys, stages = (TILE, 3) if head_dim <= _WIDEST_ACCUMULATOR else (HALF, 2)
    resident, matrices = (mosaic.operand_buffer((*rows, head_dim), dtype) for rows in ((keys,), (stages, HALF)))
    vectors = plgpu.SMEM((stages, HALF), jnp.float32)
    scratch = _Scratch(
        resident,
        resident,
        plgpu.Barrier(num_arrivals=2),
        plgpu.Barrier(num_arrivals=2),
        Ring.of(matrices, matrices, vectors, vectors),
        FusedDq.scratch(dtype) if with_dq else None,
        interpreter.staging_buffer((2, 2, HALF, HALF), dtype),
    )
    dq = interpreter.SharedSum(inputs.q.shape, writers=readers.counts.shape[-1]) if with_dq else None
    dk, dv = pipeline.launch(
        functools.partial(_kernel, dq),
        "sparse_attention_fused_backward" if with_dq else "sparse_attention_dkv",
        programs=readers.counts.size * TILE // keys,
        outputs=(jax.ShapeDtypeStruct(inputs.k.shape, dtype),) * 2,
        scratch=scratch,
    )(inputs, readers, schedule(readers.counts), _has_padding(readers))
    return None if dq is None else (dq.result() / math.sqrt(head_dim)).astype(dtype), dk, dv


def _has_padding(readers: Readers) -> Int[Array, "B H key_tiles"] | None:
    if readers.key_bits is None or readers.granule_bits is not None:
        return None
    return 1 - readers.key_bits.reshape(*readers.counts.shape, TILE).min(axis=-1)


@dataclasses.dataclass
class _ReaderList:
    """This program's list, as steps of 64 queries."""

    readers: Readers  # of refs, like the others
    plan: Schedule
    has_padding: Ref | None
    keys: int

    def __post_init__(self) -> None:
        number, part = mosaic.divide(lax.axis_index("program"), TILE // self.keys)
        self.row = mosaic.unravel(self.plan.order[number], *self.readers.counts.shape[1:])  # (item, head, key tile)
        self.first_key = self.row[2] * TILE + part * self.keys
        self.count, self.first_slot = self.readers.counts[self.row], self.plan.first_slots[self.row]
        self.steps = 2 * self.count
        self.padded = None if self.has_padding is None else self.has_padding[self.row]

    def queries(self, step: Int[Array, ""]) -> pl.Slice:
        return pl.ds(self.readers.tiles[*self.row, self._slot(step)] * TILE + (step & 1) * HALF, HALF)

    def masker(self, step: Int[Array, ""], my_keys: pl.Slice) -> Callable[..., tuple[_Transposed, ...]]:
        """Zeroes the rows of padding and of granules that this reader skips. Make it early: it starts a load."""
        granule_bits, key_bits = self.readers.granule_bits, self.readers.key_bits
        read = 1 if granule_bits is None else granule_bits[*self.row, self._slot(step)]

        def mask(*matrices: Array) -> tuple[Array, ...]:
            rows = pl.ds(self.first_key + my_keys.start, HALF)
            kept = mosaic.load_per_row(key_bits.at[*self.row[:2], rows]) & read  # type: ignore[union-attr]
            return tuple(jnp.where(along_rows(kept, x) != 0, x, 0) for x in matrices)

        if self.padded is not None:
            return lambda *matrices: lax.cond(self.padded != 0, mask, lambda *same: same, *matrices)
        return (lambda *same: same) if key_bits is None else mask

    def _slot(self, step: Int[Array, ""]) -> Int[Array, ""]:
        slot = self.first_slot + (step >> 1)
        return jnp.where(slot < self.count, slot, slot - self.count)


def _kernel(
    dq: interpreter.SharedSum | None,
    inputs: Ref,  # BackwardInputs, of refs
    readers: Readers,
    plan: Schedule,
    has_padding: Ref | None,
    dk: Ref,
    dv: Ref,
    *,
    scratch: _Scratch,
) -> None:
    reader_list = functools.partial(_ReaderList, readers, plan, has_padding, keys=scratch.k.shape[0])

    def copy() -> None:
        walk = reader_list()
        if dq is None or (fused := scratch.fused) is None:
            return _feed(inputs, walk, scratch)
        item, head, tile = walk.row

        def adder(step: Array, columns: pl.Slice) -> Callable[[Ref], None]:
            return functools.partial(dq.add, writer=tile, place=(item, walk.queries(step), head, columns))

        @plgpu.warp_map
        def _(warp: Array) -> None:
            pl.when(warp < 2)(lambda: fused.send(walk.steps, warp, adder))
            pl.when(warp == 2)(lambda: _feed(inputs, walk, scratch))

    pipeline.run_roles(lambda warpgroup: _compute(warpgroup, reader_list(), scratch, dk, dv), copy)


def _feed(inputs: Ref, walk: _ReaderList, scratch: _Scratch) -> None:
    item, head = walk.row[:2]
    for source, buffer in ((inputs.k, scratch.k), (inputs.v, scratch.v)):
        plgpu.copy_gmem_to_smem(source.at[item, pl.ds(walk.first_key, walk.keys), head], buffer, scratch.loaded)

    @pl.loop(0, walk.steps)
    def _(step: Array) -> None:
        rows = walk.queries(step)
        matrices = ([x.at[item, rows, head]] for x in (inputs.q, inputs.d_out))
        scratch.ring.fill(step, *matrices, *([x.at[item, head, rows]] for x in (inputs.lse, inputs.delta)))

    scratch.ring.drain(walk.steps)


def _compute(warpgroup: Int[Array, ""], walk: _ReaderList, scratch: _Scratch, dk: Ref, dv: Ref) -> None:
    head_dim, fused = dk.shape[-1], scratch.fused
    width = min(head_dim, _WIDEST_ACCUMULATOR)

    def share(warpgroup: Array) -> tuple[pl.Slice, pl.Slice]:
        """Its keys within the program's, and its columns."""
        if width == head_dim:
            return pl.ds(warpgroup * HALF, HALF), pl.ds(0, width)
        return pl.ds(0, HALF), pl.ds(warpgroup * width, width)

    def sum_over_readers(dk_ref: Ref, dv_ref: Ref) -> tuple[Array, Array]:
        @pl.loop(0, walk.steps)
        def _(step: Array) -> None:
            me = mosaic.unhoisted(warpgroup, step)
            keys, columns = share(me)
            mask = walk.masker(step, keys)
            q, d_out, lse, delta = scratch.ring.acquire(step)
            weights, d_scores = mask(*_transposed_weights(scratch.k.at[keys], scratch.v.at[keys], q, d_out, lse, delta))

            def start_products() -> None:
                interpreter.wgmma_from_registers(dv_ref, weights, d_out.at[:, columns], scratch.staging, (me, 0))
                interpreter.wgmma_from_registers(dk_ref, d_scores, q.at[:, columns], scratch.staging, (me, 1))

            if fused is None:
                start_products()
            else:
                fused.advance(step, me, scratch.k, d_scores, start_products)
            plgpu.wgmma_wait(0)
            scratch.ring.release(step)

        return (dk_ref[...] / math.sqrt(head_dim)).astype(dk.dtype), dv_ref[...].astype(dv.dtype)

    plgpu.barrier_wait(scratch.loaded)
    my_dk, my_dv = pl.run_scoped(sum_over_readers, *[plgpu.ACC((HALF, width), jnp.float32)] * 2)
    if fused is not None:
        fused.finish(walk.steps, warpgroup, scratch.k)
    # The results leave through the key and value buffers, which the other warpgroup may still be reading.
    mosaic.meet(scratch.finished)
    scratch.k[share(warpgroup)], scratch.v[share(warpgroup)] = my_dk, my_dv
    plgpu.commit_smem()
    mosaic.meet(scratch.finished)
    item, head = walk.row[:2]

    @pl.when(warpgroup == 0)
    def _() -> None:
        for buffer, gradient in ((scratch.k, dk), (scratch.v, dv)):
            plgpu.copy_smem_to_gmem(buffer, gradient.at[item, pl.ds(walk.first_key, walk.keys), head])
        plgpu.wait_smem_to_gmem(0)


def _transposed_weights(k: Ref, v: Ref, q: Ref, d_out: Ref, lse: Ref, delta: Ref) -> tuple[_Transposed, _Transposed]:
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

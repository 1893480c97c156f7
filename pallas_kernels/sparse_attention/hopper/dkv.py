"""Computes dK and dV on Hopper, with one program for each tile of keys, which walks the query tiles that read it.

It works on transposed scores, 64 keys by 64 queries a warpgroup and step: two accumulators leave room for no more.
Each warpgroup takes half the keys. At head size 256 a program has 64 keys, and each takes half the columns instead.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper_ops, mosaic
from pallas_kernels.mosaic import LOG2E, Ref, along_columns, along_rows
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.sparse_attention.backward_inputs import BackwardInputs
from pallas_kernels.sparse_attention.hopper import pipeline
from pallas_kernels.sparse_attention.hopper.fused_dq import FusedDq
from pallas_kernels.sparse_attention.hopper.pipeline import HALF, Ring
from pallas_kernels.sparse_attention.readers import Readers, Schedule, make_schedule, plain_schedule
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


def key_gradients(
    inputs: BackwardInputs,
    readers: Readers,
    temperature: float,
    dq: hopper_ops.SharedSum | None,
    bias: Float[Array, "B H tiles granules"] | None = None,
    first_writer: int = 0,
    added: tuple[Float[Array, "B key_tiles H D"], ...] | None = None,
) -> tuple[Float[Array, "B M H D"], Float[Array, "B M H D"]]:
    """Returns dK and dV. Given `dq`, the same kernel adds these keys' share of dQ to it, times the temperature.

    With a `bias`, the keys are `PooledCopies`. The tiles of keys write to `dq` as `first_writer` and those after it.
    `added` has two float32 vectors for each tile of keys, which are added to the dK and the dV of all its keys.
    """
    head_dim, dtype = inputs.q.shape[-1], inputs.q.dtype
    keys, stages = (TILE, 3) if head_dim <= _WIDEST_ACCUMULATOR else (HALF, 2)
    resident = mosaic.operand_buffer((keys, head_dim), dtype)
    matrices = mosaic.operand_buffer((stages, HALF, head_dim), dtype)
    vectors = plgpu.SMEM((stages, HALF), jnp.float32)
    scratch = _Scratch(
        resident,
        resident,
        plgpu.Barrier(num_arrivals=2),
        plgpu.Barrier(num_arrivals=2),
        Ring.of(matrices, matrices, vectors, vectors),
        None if dq is None else FusedDq.scratch(dtype),
    )
    name = "sparse_attention_dkv" if dq is None else "sparse_attention_fused_backward"
    schedule = make_schedule(readers.counts) if bias is None else plain_schedule(readers.counts)
    return pipeline.launch(
        functools.partial(_kernel, dq, first_writer, temperature),
        name if bias is None else f"{name}_pooled",
        programs=readers.counts.size * TILE // keys,
        outputs=(jax.ShapeDtypeStruct(inputs.k.shape, dtype),) * 2,
        scratch=scratch,
    )(inputs, readers, schedule, _has_padding(readers), bias, added)


def _has_padding(readers: Readers) -> Int[Array, "B H key_tiles"] | None:
    """Returns 1 for each key tile that has padding, or None if either no tile or every tile needs a mask."""
    if readers.key_bits is None or readers.granule_bits is not None:
        return None
    return 1 - readers.key_bits.reshape(*readers.counts.shape, TILE).min(axis=-1)


@dataclasses.dataclass
class _ReaderList:
    """Walks this program's list of query tiles, in steps of 64 queries."""

    readers: Readers  # of refs, like the others
    schedule: Schedule
    has_padding: Ref | None
    bias: Ref | None
    keys: int

    def __post_init__(self) -> None:
        number, part = mosaic.divide(lax.axis_index("program"), TILE // self.keys)
        self.row = mosaic.unravel(self.schedule.order[number], *self.readers.counts.shape[1:])  # (item, head, key tile)
        self.first_key = self.row[2] * TILE + part * self.keys
        self.count, self.first_slot = self.readers.counts[self.row], self.schedule.first_slots[self.row]
        self.steps = 2 * self.count
        self.padded = None if self.has_padding is None else self.has_padding[self.row]

    def queries(self, step: Int[Array, ""]) -> pl.Slice:
        return pl.ds(self.readers.tiles[*self.row, self._slot(step)] * TILE + (step & 1) * HALF, HALF)

    def load_bias(self, step: Int[Array, ""], my_keys: pl.Slice) -> Float[Array, " keys"] | None:
        """Returns what this step's reader adds to the scores of pooled keys. Call it early, since it starts a load."""
        if self.bias is None:
            return None
        _, first = mosaic.divide(self.first_key, self.bias.shape[-1])
        tile = self.readers.tiles[*self.row, self._slot(step)]
        return mosaic.load_per_row(self.bias.at[*self.row[:2], tile, pl.ds(first + my_keys.start, HALF)])

    def masker(self, step: Int[Array, ""], my_keys: pl.Slice) -> Callable[..., tuple[_Transposed, ...]]:
        """Returns a function that zeroes the rows of padding, and of the granules that this step's reader skips.

        Call it early in the step, since it starts a load.
        """
        granule_bits, key_bits = self.readers.granule_bits, self.readers.key_bits
        read = 1 if granule_bits is None else granule_bits[*self.row, self._slot(step)]

        def mask(*matrices: Array) -> tuple[Array, ...]:
            rows = pl.ds(self.first_key + my_keys.start, HALF)
            kept = mosaic.load_per_row(key_bits.at[*self.row[:2], rows]) & read  # type: ignore[union-attr]
            return tuple(jnp.where(along_rows(kept, x) != 0, x, 0) for x in matrices)

        def keep(*matrices: Array) -> tuple[Array, ...]:
            return matrices

        if self.padded is not None:
            return lambda *matrices: lax.cond(self.padded != 0, mask, keep, *matrices)
        return keep if key_bits is None else mask

    def _slot(self, step: Int[Array, ""]) -> Int[Array, ""]:
        slot = self.first_slot + (step >> 1)
        return jnp.where(slot < self.count, slot, slot - self.count)


def _kernel(
    dq: hopper_ops.SharedSum | None,
    first_writer: int,
    temperature: float,
    inputs: Ref,  # BackwardInputs, of refs
    readers: Readers,
    schedule: Schedule,
    has_padding: Ref | None,
    bias: Ref | None,
    added: tuple[Ref, Ref] | None,
    dk: Ref,
    dv: Ref,
    *,
    scratch: _Scratch,
) -> None:
    reader_list = functools.partial(_ReaderList, readers, schedule, has_padding, bias, keys=scratch.k.shape[0])

    def copy() -> None:
        walk = reader_list()
        fused = scratch.fused
        if dq is None or fused is None:
            _feed(inputs, walk, scratch)
            return
        item, head, tile = walk.row

        def adder(step: Array, columns: pl.Slice) -> Callable[[Ref], None]:
            place = item, walk.queries(step), head, columns
            return functools.partial(dq.add, writer=first_writer + tile, place=place)

        @plgpu.warp_map
        def _(warp: Array) -> None:
            pl.when(warp < 2)(lambda: fused.send(walk.steps, warp, adder))
            pl.when(warp == 2)(lambda: _feed(inputs, walk, scratch))

    pipeline.run_roles(lambda warpgroup: _compute(warpgroup, reader_list(), scratch, added, dk, dv, temperature), copy)


def _feed(inputs: Ref, walk: _ReaderList, scratch: _Scratch) -> None:
    """Copies the program's keys and values to shared memory, and then each step's queries."""
    item, head = walk.row[:2]
    for source, buffer in ((inputs.k, scratch.k), (inputs.v, scratch.v)):
        plgpu.copy_gmem_to_smem(source.at[item, pl.ds(walk.first_key, walk.keys), head], buffer, scratch.loaded)

    @pl.loop(0, walk.steps)
    def _(step: Array) -> None:
        rows = walk.queries(step)
        q, d_out = inputs.q.at[item, rows, head], inputs.d_out.at[item, rows, head]
        lse, delta = inputs.lse.at[item, head, rows], inputs.delta.at[item, head, rows]
        scratch.ring.fill(step, [q], [d_out], [lse], [delta])

    scratch.ring.drain(walk.steps)


def _compute(
    warpgroup: Int[Array, ""],
    walk: _ReaderList,
    scratch: _Scratch,
    added: tuple[Ref, Ref] | None,
    dk: Ref,
    dv: Ref,
    temperature: float,
) -> None:
    """Sums one warpgroup's share of dK and dV over the readers, and stores it."""
    head_dim, fused = dk.shape[-1], scratch.fused
    width = min(head_dim, _WIDEST_ACCUMULATOR)

    def share(warpgroup: Array) -> tuple[pl.Slice, pl.Slice]:
        """Returns a warpgroup's keys among the program's, and its columns."""
        if width == head_dim:
            return pl.ds(warpgroup * HALF, HALF), pl.ds(0, width)
        return pl.ds(0, HALF), pl.ds(warpgroup * width, width)

    def finished(total: Array, which: int) -> Array:
        if added is not None:
            item, head, tile = walk.row
            vector = added[which].at[item, tile, head, share(warpgroup)[1]]
            total += along_columns(plgpu.load(vector, layout=mosaic.PER_COLUMN, optimized=False), total)
        return total.astype(dk.dtype)

    def sum_over_readers(dk_ref: Ref, dv_ref: Ref) -> tuple[Array, Array]:
        @pl.loop(0, walk.steps)
        def _(step: Array) -> None:
            me = mosaic.unhoisted(warpgroup, step)
            keys, columns = share(me)
            mask, bias = walk.masker(step, keys), walk.load_bias(step, keys)
            q, d_out, lse, delta = scratch.ring.acquire(step)
            k, v = scratch.k.at[keys], scratch.v.at[keys]
            weights, d_scores = mask(*_transposed_weights(k, v, q, d_out, lse, delta, bias, temperature))

            def start_products() -> None:
                hopper_ops.wgmma_from_registers(dv_ref, weights, d_out.at[:, columns])
                hopper_ops.wgmma_from_registers(dk_ref, d_scores, q.at[:, columns])

            if fused is None:
                start_products()
            else:
                fused.advance(step, me, scratch.k, d_scores, start_products)
            plgpu.wgmma_wait(0)
            scratch.ring.release(step)

        return finished(dk_ref[...] / temperature, 0), finished(dv_ref[...], 1)

    plgpu.barrier_wait(scratch.loaded)
    my_dk, my_dv = pl.run_scoped(sum_over_readers, *[plgpu.ACC((HALF, width), jnp.float32)] * 2)
    if fused is not None:
        fused.finish(walk.steps, warpgroup, scratch.k)
    # The results leave through the key and value buffers, which the other warpgroup may still be reading.
    mosaic.barrier(scratch.finished)
    scratch.k[share(warpgroup)], scratch.v[share(warpgroup)] = my_dk, my_dv
    plgpu.commit_smem()
    mosaic.barrier(scratch.finished)
    item, head = walk.row[:2]

    @pl.when(warpgroup == 0)
    def _() -> None:
        for buffer, gradient in ((scratch.k, dk), (scratch.v, dv)):
            plgpu.copy_smem_to_gmem(buffer, gradient.at[item, pl.ds(walk.first_key, walk.keys), head])
        plgpu.wait_smem_to_gmem(0)


def _transposed_weights(
    k: Ref, v: Ref, q: Ref, d_out: Ref, lse: Ref, delta: Ref, bias: Float[Array, " keys"] | None, temperature: float
) -> tuple[_Transposed, _Transposed]:
    """Returns the attention weights and the scores' gradients, rounded for use as tensor-core operands."""

    def compute(scores_ref: Ref, d_weights_ref: Ref) -> tuple[Array, Array]:
        plgpu.wgmma(scores_ref, k, q.transpose((1, 0)))
        plgpu.wgmma(d_weights_ref, v, d_out.transpose((1, 0)))
        column_lse = plgpu.load(lse, layout=mosaic.PER_COLUMN)
        scores = plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)
        if bias is not None:
            scores += along_rows(bias, scores)
        weights = jnp.exp2(scores * (LOG2E / temperature) - along_columns(column_lse, scores))
        column_delta = plgpu.load(delta, layout=mosaic.PER_COLUMN)
        d_scores = weights * (d_weights_ref[...] - along_columns(column_delta, scores))
        return weights.astype(q.dtype), d_scores.astype(q.dtype)

    return pl.run_scoped(compute, *[plgpu.ACC((HALF, HALF), jnp.float32)] * 2)

"""The fused Hopper selection kernel: one program scores and selects for 64 query tiles.

Keys arrive ordered by their position within a granule. One product then scores that position in 64 granules, and the
log-sum-exp builds up element by element in registers. Only granule scores are written out. The same program reads them
back to find each row's threshold by bisection, and then the indices that pass it.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.interpreter import Ref
from pallas_kernels.mosaic import MATRIX, PER_ROW, along_rows
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import TILE, pad_to_multiple, split_runs

MAX_RANK = 128
_ROWS = mosaic.WARPGROUP_ROWS
_COLUMNS = 64  # granules scored at once
_BLOCK = (_ROWS, _COLUMNS)
_POSITIONS = 4  # key positions per copy
_STAGES = 3
_INT_MIN, _INT_MAX = -(2**31), 2**31 - 1


def input_obstacle(shape: tuple[int, ...], dtype: jnp.dtype, granule: int) -> str | None:
    """Why the kernel cannot take a k_low of this shape, or None."""
    if shape[-1] > MAX_RANK:
        return f"it takes ranks up to {MAX_RANK}, not {shape[-1]}"
    if granule != TILE:
        return f"it takes granule {TILE}, not {granule}"
    return mosaic.dtype_obstacle(dtype)


def select(
    q_low: Float[Array, "B tiles H rank"],
    k_low: Float[Array, "B N H rank"],
    budgets: Int[Array, " H"],
    slots: int,
    granule: int,
) -> Int[Array, "B H tiles slots"]:
    (batch, tiles, heads, _), tokens = q_low.shape, k_low.shape[1]
    q_low, k_low = (pad_to_multiple(x.swapaxes(1, 2), 16, axis=3) for x in (q_low, k_low))
    q_low, rank = pad_to_multiple(q_low, _ROWS, axis=2), q_low.shape[-1]
    by_position = split_runs(split_runs(k_low, granule, axis=2), _COLUMNS, axis=2).swapaxes(3, 4)
    rows, columns = q_low.shape[2], by_position.shape[2] * _COLUMNS
    indices, _ = mosaic.launch(
        functools.partial(_kernel, tokens=tokens, granule=granule),
        name="lowrank_topk",
        programs=batch * heads * rows // _ROWS,
        warpgroups=1,
        outputs=(
            jax.ShapeDtypeStruct((batch, heads, slots, rows), jnp.int32),
            jax.ShapeDtypeStruct((batch, heads, rows, columns), jnp.int32),
        ),
        scratch={
            "q_buffer": mosaic.operand_buffer((_ROWS, rank), q_low.dtype),
            "k_buffer": mosaic.operand_buffer((_STAGES, _POSITIONS * _COLUMNS, rank), q_low.dtype),
            "q_loaded": plgpu.Barrier(),
            "k_loaded": plgpu.Barrier(num_barriers=_STAGES),
        },
    )(q_low, by_position.reshape(batch, heads, -1, rank), budgets)
    return indices[..., :tiles].swapaxes(2, 3)


def _kernel(
    q: Ref,
    k: Ref,
    budgets: Ref,
    indices: Ref,
    scores: Ref,
    *,
    q_buffer: Ref,
    k_buffer: Ref,
    q_loaded: Ref,
    k_loaded: Ref,
    tokens: int,
    granule: int,
) -> None:
    item, head, block = mosaic.program_position(q.shape[1], q.shape[2] // _ROWS)
    rows = pl.ds(block * _ROWS, _ROWS)
    plgpu.copy_gmem_to_smem(q.at[item, head, rows], q_buffer, q_loaded)
    plgpu.barrier_wait(q_loaded)
    my_scores, budget = scores.at[item, head, rows], budgets[head]
    _score_granules(q_buffer, k.at[item, head], k_buffer, k_loaded, my_scores, tokens, granule)
    is_chosen = _find_threshold(my_scores, budget)

    def write_next_index(slot: Array, previous: Array) -> Array:
        def candidates(score: Array, column: Array) -> Array:
            return jnp.where(is_chosen(score, column) & (column > along_rows(previous, score)), column, _INT_MAX)

        index = _fold(my_scores, candidates, jnp.minimum, _INT_MAX).min(axis=1)
        indices[item, head, slot, rows] = index
        return index

    lax.fori_loop(0, budget, write_next_index, mosaic.filled((_ROWS,), -1, PER_ROW, jnp.int32))


def _score_granules(q: Ref, k: Ref, k_buffer: Ref, k_loaded: Ref, scores: Ref, tokens: int, granule: int) -> None:
    blocks, copies_per_block = scores.shape[1] // _COLUMNS, granule // _POSITIONS

    def start_copy(copy: Array | int, stage: Array | int) -> None:
        source = k.at[pl.ds(copy * k_buffer.shape[1], k_buffer.shape[1])]
        plgpu.copy_gmem_to_smem(source, k_buffer.at[stage], k_loaded.at[stage])

    for first_copy in range(_STAGES):
        start_copy(first_copy, first_copy)

    @pl.loop(0, blocks)
    def _(block: Array) -> None:
        real_keys = tokens - (block * _COLUMNS + mosaic.positions(_BLOCK, axis=1)) * granule

        def add_positions(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            top, total = carry
            copy = block * copies_per_block + step
            _, stage = mosaic.divide(copy, _STAGES)
            plgpu.barrier_wait(k_loaded.at[stage])
            for position in range(_POSITIONS):
                score, _ = mosaic.row_products(q, k_buffer.at[stage, pl.ds(position * _COLUMNS, _COLUMNS)])
                score = jnp.where(step * _POSITIONS + position < real_keys, score, -jnp.inf)
                # Either the sum or the new term shrinks, so one exponential serves both cases.
                shrink = jnp.exp2(jnp.abs(score - top) * -mosaic.LOG2E)
                top, total = jnp.maximum(top, score), jnp.where(score > top, total * shrink + 1, total + shrink)
            pl.when(copy + _STAGES < blocks * copies_per_block)(lambda: start_copy(copy + _STAGES, stage))
            return top, total

        start = mosaic.filled(_BLOCK, mosaic.LOWEST_SCORE, MATRIX), mosaic.filled(_BLOCK, 0, MATRIX)
        top, total = lax.fori_loop(0, copies_per_block, add_positions, start)
        # Padded granules score -inf and lose every tie, since their indices are the highest.
        scores[:, pl.ds(block * _COLUMNS, _COLUMNS)] = _sortable(jnp.where(total > 0, top + jnp.log(total), -jnp.inf))


def _sortable(x: Float[Array, "m n"]) -> Int[Array, "m n"]:
    """Integers in the same order as the floats."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, bits ^ _INT_MAX, bits)


def _find_threshold(scores: Ref, budget: Int[Array, ""]) -> Callable[[Array, Array], Array]:
    """A test of (score, column) that exactly `budget` granules of each row pass."""

    def count(test: Callable[[Array, Array], Array]) -> Int[Array, "64"]:
        return _fold(scores, lambda score, column: jnp.where(test(score, column), 1, 0), jnp.add, 0).sum(axis=1)

    threshold = _bisect(lambda limit: count(lambda score, _: score >= along_rows(limit, score)) >= budget, _INT_MIN, 32)

    def passes(end_of_ties: Array, score: Array, column: Array) -> Array:
        limit = along_rows(threshold, score)
        return (score > limit) | ((score == limit) & (column < along_rows(end_of_ties, score)))

    end_of_ties = _bisect(lambda end: count(functools.partial(passes, end)) <= budget, 0, scores.shape[1].bit_length())
    return functools.partial(passes, end_of_ties)


def _bisect(holds: Callable[[Array], Array], lowest: int, bits: int) -> Int[Array, "64"]:
    """For each row, the largest of the 2^bits integers from `lowest` on for which `holds` is still true."""

    def try_bit(step: Array, best: Array) -> Array:
        candidate = best ^ lax.shift_left(jnp.int32(1), bits - 1 - step)
        return jnp.where(holds(candidate), candidate, best)

    return lax.fori_loop(0, bits, try_bit, mosaic.filled((_ROWS,), lowest, PER_ROW, jnp.int32))


def _fold(
    scores: Ref, term: Callable[[Array, Array], Array], combine: Callable[[Array, Array], Array], start: int
) -> Int[Array, "64 64"]:
    """Combines term(score, column) over all blocks of columns, element by element."""
    blocks = scores.shape[1] // _COLUMNS
    unroll = math.gcd(blocks, 2)  # keeps more loads in flight

    def add_blocks(step: Array, total: Array) -> Array:
        for offset in range(unroll):
            first = (step * unroll + offset) * _COLUMNS
            score = plgpu.load(scores.at[:, pl.ds(first, _COLUMNS)], layout=MATRIX, optimized=False)
            total = combine(total, term(score, first + mosaic.positions(_BLOCK, axis=1)))
        return total

    return lax.fori_loop(0, blocks // unroll, add_blocks, mosaic.filled(_BLOCK, start, MATRIX, jnp.int32))

"""Inverts a selection for the kernels that sum dK and dV, by listing the query tiles that read each tile of keys.

Under finer granules a query tile counts as a reader if it lists any granule of the key tile, and bits say which.
"""

from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.backends import count_multiprocessors
from pallas_kernels.shapes import Array, Int
from pallas_kernels.sparse_attention.selection import Selection, selection_mask
from pallas_kernels.tiles import TILE, count_runs, pad_to_multiple

_EVEN = 0.3  # a head's lists are even if their lengths deviate by no more than this share of their mean


class Readers(NamedTuple):
    tiles: Int[Array, "B H key_tiles tiles"]  # in rising order
    counts: Int[Array, "B H key_tiles"]
    granule_bits: Int[Array, "B H key_tiles tiles"] | None  # what each of `tiles` reads. None: the whole key tile
    key_bits: Int[Array, "B H padded_keys"] | None  # each key's bit among those, or 0 for padding. None: all are 1


class Schedule(NamedTuple):
    order: Int[Array, " programs"]  # the flat (item, head, key tile) that each program takes
    first_slots: Int[Array, "B H key_tiles"]  # a program starts here in its list, and wraps around


def find_readers(selection: Selection, keys: int, granule: int) -> Readers:
    """Returns the query tiles that read each tile of keys, and which of its keys they read."""
    indices, counts, key_counts = selection
    key_tiles, tiles, pieces = count_runs(keys), counts.shape[-1], TILE // granule
    if pieces == 1:  # the pooled keys' bias needs the same mask, so XLA makes it once
        bits = selection_mask(selection, key_tiles).swapaxes(2, 3)
    else:
        item, head, tile, _ = jnp.indices(indices.shape, sparse=True)
        key_tile, bit = (jnp.where(selection.in_use(), x, 0) for x in (indices // pieces, 1 << (indices % pieces)))
        bits = jnp.zeros((*counts.shape[:2], key_tiles, tiles), jnp.int32).at[item, head, key_tile, tile].add(bit)
    readers = jnp.sort(jnp.where(bits != 0, jnp.arange(tiles, dtype=jnp.int32), tiles), axis=-1, stable=False)
    granule_bits = jnp.take_along_axis(bits, readers, axis=-1, mode="clip") if pieces > 1 else None

    key_bits = None
    if pieces > 1 or key_counts is not None:
        key = jnp.arange(key_tiles * TILE, dtype=jnp.int32)
        key_bits = jnp.broadcast_to(1 << (key % TILE // granule), (*counts.shape[:2], len(key)))
        if key_counts is not None:
            key_bits *= key % granule < pad_to_multiple(key_counts, pieces, axis=2).repeat(granule, axis=2)
    return Readers(readers, (bits != 0).sum(-1, dtype=jnp.int32), granule_bits, key_bits)


def make_schedule(counts: Int[Array, "B H key_tiles"]) -> Schedule:
    """Chooses the order of the dK/dV programs, and the place in its list at which each one starts.

    A long head's queries outgrow the L2 cache, so the programs that run together should be at the same queries. They
    stay together only if their lists are about as long. The schedule assumes that each multiprocessor takes the next
    program as it falls idle. If that is wrong it costs speed alone, though the first slots set the order in which dK
    and dV are rounded.
    """
    lengths = counts.reshape(-1, counts.shape[-1])  # by batch item and head
    heads, mean = len(lengths), lengths.mean(axis=1, keepdims=True)
    is_usual = lengths <= 2 * mean
    is_even = lengths.std(axis=1, keepdims=True, where=is_usual) <= _EVEN * lengths.mean(
        1, keepdims=True, where=is_usual
    )

    # Long lists go first, so that none starts late. Then come the heads that read the most.
    is_long = jnp.where(is_even, ~is_usual, lengths > mean)
    is_before = (mean < mean.T) | ((mean == mean.T) & jnp.tri(heads, k=-1, dtype=bool))
    group = jnp.where(is_long, 0, heads) + is_before.sum(axis=1, keepdims=True)
    # Even lists keep their order, and each joins the running ones where they have got to. The others go by length, so
    # that like ones start together, at their first slot.
    joins = is_even & ~is_long
    longest = lengths.max()
    order = jnp.argsort((group * (longest + 1) + jnp.where(joins, 0, longest - lengths)).ravel(), stable=True)
    lap = count_multiprocessors()  # in whole numbers, since a GPU's division can fall just short of a whole lap
    first_slots = jnp.where(joins, jnp.arange(counts.shape[-1]) % lap * lengths // lap, 0).astype(jnp.int32)
    return Schedule(order.astype(jnp.int32), first_slots.reshape(counts.shape))


def plain_schedule(counts: Int[Array, "B H key_tiles"]) -> Schedule:
    """Returns the schedule in which the programs run in order, each from its first slot."""
    return Schedule(jnp.arange(counts.size, dtype=jnp.int32), jnp.zeros_like(counts))

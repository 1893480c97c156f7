"""Which keys each query tile reads, and the inverse lists that the backward pass needs."""

from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.shapes import Array, Bool, Int


class Selection(NamedTuple):
    indices: Int[Array, "B H tiles slots"]
    counts: Int[Array, "B H tiles"]
    key_counts: Int[Array, "B H granules"] | None  # None: every granule is full


def selection_mask(selection: Selection, granules: int) -> Bool[Array, "B H tiles granules"]:
    batch, heads, tiles, slots = selection.indices.shape
    in_use = jnp.arange(slots) < selection.counts[..., None]
    item, head, tile, _ = jnp.indices((batch, heads, tiles, 1), sparse=True)
    mask = jnp.zeros((batch, heads, tiles, granules), bool)
    return mask.at[item, head, tile, jnp.where(in_use, selection.indices, granules)].set(True, mode="drop")


def transpose_selection(
    selection: Selection, granules: int
) -> tuple[Int[Array, "B H granules tiles"], Int[Array, "B H granules"]]:
    """The query tiles that read each granule, in rising order, and how many there are."""
    reads = selection_mask(selection, granules).swapaxes(2, 3)
    tiles = reads.shape[-1]
    readers = jnp.sort(jnp.where(reads, jnp.arange(tiles, dtype=jnp.int32), tiles), axis=-1, stable=False)
    return readers, reads.sum(-1, dtype=jnp.int32)

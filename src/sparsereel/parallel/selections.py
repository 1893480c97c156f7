"""Works out, from recorded selections, which key tiles each device must fetch under a placement."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.shapes import Float, Int
from sparsereel.parallel.plan import Split

# One layer's: bit j of a query tile's row says that it reads key tile j, as `np.packbits` orders them.
type Selections = Int[np.ndarray, "samples H tiles bytes"]
# How many of a device's query tiles read each key tile. The tiles are in the placement's order.
type Reads = Float[np.ndarray, "samples H devices padded_tiles"]


class Wants(NamedTuple):
    """Counts the key tiles that the members of a sequence group want of one another, under one split."""

    # What each reader wants of each of `Split.peers`. Where all readers want the same, one stands for them all.
    tiles: Float[np.ndarray, "H others readers"]
    local_share: float  # of all the reads, those that need no fetching

    def fetched(self, assignment: list[list[int]]) -> Float[np.ndarray, "others readers head_degree"]:
        """Returns the tiles that travel for a sample, if each device of a head group holds one of these lists."""
        return np.stack([self.tiles[held].sum(0) for held in assignment], axis=-1)


def count_reads(selections: Selections, placement: Sequence[int], devices: int) -> Reads:
    """Counts how many of each device's query tiles read each key tile."""
    tiles, order = selections.shape[2], np.array(placement)

    def count(own: np.ndarray) -> np.ndarray:
        return np.unpackbits(selections[:, :, own[own < tiles]], axis=-1, count=len(order)).sum(2, dtype=np.int32)

    return np.stack([count(own) for own in order.reshape(devices, -1)], axis=2)[..., order].astype(np.float32)


def recorded_wants(reads: Reads, split: Split) -> Wants:
    """Returns what these reads ask of a sequence group, each of whose members holds a whole head group's tiles."""
    samples, heads, devices, _ = reads.shape
    members = split.sequence_degree
    by_owner = reads[:, :, split.ranks].sum(3).reshape(samples, heads, members, devices, -1)
    between = by_owner[:, :, :, split.ranks].reshape(samples, heads, members, members, -1)  # readers, owners, tiles
    wanted = np.count_nonzero(between, axis=-1).mean(0)
    return Wants(wanted[:, np.arange(members), split.peers], between.trace(0, 2, 3).sum() / between.sum())


def scattered_wants(density: Float[np.ndarray, " H"], padded_tiles: int, split: Split) -> Wants:
    """Returns the worst case, for want of a recording: every device reads every tile."""
    members = split.sequence_degree
    of_each_owner = np.where(density > 0, padded_tiles // members, 0)
    return Wants(np.broadcast_to(of_each_owner[:, None, None], (len(density), members - 1, 1)), 1 / members)

"""Estimates what one layer's attention costs its busiest device, forward and backward, under a split."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from pallas_kernels import TILE
from pallas_kernels.shapes import Float, Int
from pallas_kernels.tiles import count_runs
from sparsereel.geometry.token_order import Grid
from sparsereel.parallel.config import ClusterConfig
from sparsereel.parallel.plan import Split
from sparsereel.parallel.selections import Wants
from sparsereel.parallel.shared_top_k import selecting_degree

# An array travels in the forward pass, again when the backward pass recomputes it, and then as its gradient.
_TRIPS = 3
_WRITE_GB_PER_SECOND = 2500  # to a device's own memory
_HIDDEN_AT_MOST = 0.6  # of the tiles' trips. The gradients' is not overlapped, and packing never is


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """Describes one micro-batch on the devices that share its videos."""

    grid: Grid
    devices: int
    samples: int
    heads: int
    head_dim: int
    value_bytes: int
    rank: int
    granule: int = TILE
    overhead: float = 0  # the density that would take as long as a sparse head's other work
    pools_keys: bool = False
    keeps_output: bool = True  # attention's, from the forward pass; or else the backward pass computes it again

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def padded_tiles(self) -> int:
        """Returns the number of tiles in a video, rounded up so that every device has equally many."""
        return self.devices * count_runs(count_runs(self.tokens), self.devices)

    @property
    def tile_bytes(self) -> int:
        """Returns the bytes in one tile of one head's queries, keys or values, for all the samples."""
        return self.samples * TILE * self.head_dim * self.value_bytes


class Cost(NamedTuple):
    """Holds the estimated time and memory of one layer's attention on one device."""

    seconds: float
    imbalance: float  # the busiest device's attention, over the mean
    sent_bytes: float
    saved_bytes: float  # kept from the forward pass until the backward
    working_bytes: float  # held only while this layer runs


def layer_cost(
    work: Workload,
    cluster: ClusterConfig,
    split: Split,
    assignment: list[list[int]],
    density: Float[np.ndarray, " H"],
    wants: Wants,
    list_slots: int,
) -> Cost:
    """Estimates the cost of one layer's attention under a split, with these heads on each device of a head group.

    `list_slots` is the length of the selection's lists, or 0 for a dense layer.
    """
    sparse, loads = list_slots > 0, np.array([density[own].sum() for own in assignment])
    tiles, ranks, tile_bytes = work.padded_tiles, split.ranks, work.tile_bytes
    held = tiles // split.sequence_degree * split.head_slots  # tiles of q, k or v on a device
    low_rank = work.rank / work.head_dim * sparse  # these keys travel once, beside the others

    def seconds(sent: np.ndarray | float, senders: Int[np.ndarray, "*peers devices"], receivers: np.ndarray) -> float:
        near = senders // cluster.devices_per_node == receivers // cluster.devices_per_node
        speeds = 1e9 * np.where(near, cluster.link_gb_per_second, cluster.network_gb_per_second)
        return float((sent / speeds).sum(axis=0).max())

    pools_keys = work.pools_keys and sparse
    means = 2 * _TRIPS / work.granule * pools_keys  # of keys and of values
    to_each = (4 * _TRIPS + low_rank + means) * held / split.head_degree * tile_bytes
    peers = (np.arange(split.head_degree) + np.arange(1, split.head_degree)[:, None]) % split.head_degree
    sent, waiting = to_each * len(peers), seconds(to_each, ranks.T[peers], ranks.T)

    others = split.sequence_degree - 1
    fetched = wants.fetched(assignment) if sparse else np.full((others, 1, 1), held)
    lists = 4 * work.samples * held * list_slots
    selecting = _selection_bytes(split, low_rank * held * tile_bytes, lists) / max(others, 1)
    traded = (2 * _TRIPS * fetched + means * held) * tile_bytes + selecting
    trading = seconds(traded, ranks[split.peers], ranks)
    # Packing writes a buffer with room for every remote tile, and unpacking another, however few of them travel.
    waiting += 2 * 2 * _TRIPS * others * held * tile_bytes / (1e9 * _WRITE_GB_PER_SECOND)
    flops = 12 * work.samples * (TILE * tiles) ** 2 / split.sequence_degree * work.head_dim
    # cuDNN works through empty slots too.
    computing = flops * (loads.max() if sparse else split.head_slots) / (1e12 * cluster.attention_tflops)
    hidden = min(wants.local_share * computing, _HIDDEN_AT_MOST * trading) if sparse else 0
    computing += flops * work.overhead * sparse * split.head_slots / (1e12 * cluster.attention_tflops)

    # A sparse layer holds the remote keys and values, and their gradients. The buffers are gone by then.
    keys = 4 * others * held if sparse else 5 * tiles * split.head_slots * (work.devices > 1)
    # Each query tile has a float32 bias for each pooled key.
    bias = 4 * work.samples * held * TILE * tiles / work.granule * pools_keys
    return Cost(
        seconds=computing + waiting + trading - hidden,
        imbalance=float(loads.max() / loads.mean()),
        sent_bytes=float(sent + traded.sum(axis=0).max()),
        saved_bytes=work.keeps_output * held * tile_bytes + lists,
        working_bytes=float(8 * held + keys) * tile_bytes + 2 * lists + bias,
    )


def _selection_bytes(split: Split, low_rank_keys: float, lists: float) -> float:
    """Returns what a member of a sequence group sends in order to select, given the bytes that it holds of each."""
    degree = selecting_degree(split.head_slots, split.sequence_degree)
    padding = degree * math.ceil(split.head_slots / degree) / split.head_slots
    return padding * ((low_rank_keys + lists) * (1 - 1 / degree) + low_rank_keys * (split.sequence_degree / degree - 1))

"""In shifted-window (Swin) attention, each token reads the tokens of its own box, in a partition of the grid."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Float, Int
from sparsereel.attention import costs
from sparsereel.attention.kind import AttentionKind, LayerContext
from sparsereel.attention.listed import attend_alike
from sparsereel.geometry.token_order import Grid, token_positions
from sparsereel.parallel import ClusterConfig
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.sparsity import AttentionInputs

type _Heads = Float[Array, "B N H D"]


@dataclasses.dataclass(frozen=True)
class Swin(AttentionKind):
    """Every second Swin layer shifts its boxes by half a side, with no wrapping."""

    swin_window: Grid  # the frames, rows and columns of tokens in a box
    shifted: bool = False

    shards_itself = True

    def in_turn(self, turn: int) -> Self:
        return dataclasses.replace(self, shifted=turn % 2 == 1)

    def attend(self, inputs: AttentionInputs, module: Any, context: LayerContext) -> _Heads:
        if math.prod(self.swin_window) == 1:  # each token reads itself alone, and need not be padded to a tile
            return inputs.v
        boxes = _pack_boxes(context.grid, self.swin_window, self.shifted)

        def pack(x: _Heads) -> _Heads:
            empty = jnp.zeros((len(x), TILE * len(boxes.counts), *x.shape[2:]), x.dtype)
            return empty.at[:, boxes.places].set(x, unique_indices=True)

        q, k, v = (pack(context.shard.spread(x)) for x in (inputs.q, inputs.k, inputs.v))
        out = attend_alike(q, k, v, boxes.indices, boxes.counts, key_counts=boxes.lengths, **context.kernel_options)
        return context.shard.collect(out.at[:, boxes.places].get(unique_indices=True), inputs.q.shape[2])

    def density(self, grid: Grid) -> float:
        return float((_box_sizes(grid, self.swin_window, self.shifted) ** 2).sum() / math.prod(grid) ** 2)

    def cost(self, work: Workload, cluster: ClusterConfig, planned: Cost) -> Cost:
        if math.prod(self.swin_window) == 1:
            return costs.attending_cost(work, cluster, 0, 0, 0)
        tiles, share = -(-_box_sizes(work.grid, self.swin_window, self.shifted) // TILE), costs.head_share(work)
        packed, density = share * int(tiles.sum()) * work.heads * work.tile_bytes, share * self.density(work.grid)
        attending = costs.attending_cost(work, cluster, density, packed, costs.LISTED_ARRAYS * packed)
        return costs.total(costs.spreading_cost(work, cluster, 4), attending)


class _PackedBoxes(NamedTuple):
    """Holds an order of the tokens in which each box has whole tiles of its own, and the lists for that order."""

    places: Int[np.ndarray, " N"]  # of the tokens
    lengths: Int[np.ndarray, " tiles"]
    indices: Int[np.ndarray, "tiles slots"]
    counts: Int[np.ndarray, " tiles"]


@functools.lru_cache(4)
def _pack_boxes(grid: Grid, window: Grid, shifted: bool) -> _PackedBoxes:
    numbers, sizes = _box_numbers(grid, window, shifted), _box_sizes(grid, window, shifted)
    by_axis = [axis[position] for axis, position in zip(numbers, token_positions(grid).T, strict=True)]
    boxes = np.ravel_multi_index(by_axis, [axis[-1] + 1 for axis in numbers])
    tiles = -(-sizes // TILE)
    first_tiles = tiles.cumsum() - tiles
    ranks = np.argsort(np.argsort(boxes, kind="stable"))
    places = ranks + (TILE * first_tiles - (sizes.cumsum() - sizes))[boxes]
    indices = first_tiles.repeat(tiles)[:, None] + np.arange(tiles.max())
    arrays = places, np.bincount(places // TILE), indices, tiles.repeat(tiles)
    return _PackedBoxes(*(x.astype(np.int32) for x in arrays))


def _box_sizes(grid: Grid, window: Grid, shifted: bool) -> Int[np.ndarray, " boxes"]:
    """Counts the tokens in each box."""
    return functools.reduce(np.multiply.outer, map(np.bincount, _box_numbers(grid, window, shifted))).ravel()


def _box_numbers(grid: Grid, window: Grid, shifted: bool) -> list[np.ndarray]:
    """Numbers the boxes along each axis. A shift is half a box, on the axes that have more than one."""
    return [
        (np.arange(size) + side // 2 * (shifted and size > side)) // side
        for size, side in zip(grid, window, strict=True)
    ]

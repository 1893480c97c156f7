"""Orders a video's tokens so that every tile, a run of 128 consecutive tokens, is a compact 3D region."""

import functools
import math

import jax
import numpy as np

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Float, Int

type Grid = tuple[int, int, int]  # frames, rows, columns

_SMALLEST_REGION = 8


@functools.lru_cache(maxsize=32)
def token_positions(grid: Grid, stretch: float = 1) -> Int[np.ndarray, "N 3"]:
    """Returns the (frame, row, column) of each token, in the model's order.

    The grid is cut across its longest side, again and again, always after a whole number of tiles. So no axis is padded
    and only the last tile is partial. The cuts go on inside tiles, which makes shorter runs compact too.

    A `stretch` gives another order, whose tiles are about that many times as long in frames as in rows or columns.
    """
    positions = np.indices(grid).reshape(3, -1).T.copy()
    regions = [positions]
    while regions:
        region = regions.pop()
        if len(region) <= _SMALLEST_REGION:
            continue
        longest_first = np.argsort(-np.ptp(region, axis=0) / (stretch, 1, 1), kind="stable")
        region[:] = region[np.lexsort(region.T[longest_first[::-1]])]
        unit = TILE if len(region) > TILE else 1 << ((len(region) - 1).bit_length() - 1)
        regions += np.split(region, [unit * (math.ceil(len(region) / unit) // 2)])
    positions.flags.writeable = False
    return positions


def run_centres(grid: Grid, run: int = TILE) -> Float[np.ndarray, "runs 3"]:
    """Returns the mean (frame, row, column) of each `run` consecutive tokens, such as a query tile or a key block."""
    positions = token_positions(grid)
    starts = np.arange(0, len(positions), run)
    return np.add.reduceat(positions, starts) / np.diff(starts, append=len(positions))[:, None]


def stretched_order(grid: Grid, stretch: int) -> Int[np.ndarray, " N"]:
    """Returns the place, in the model's order, of each token of the order with this stretch."""
    return np.argsort(raster_indices(grid))[raster_indices(grid, stretch)].astype(np.int32)


def to_tokens(video: Float[Array, "B T Y X C"], patch: Grid) -> Float[Array, "B N P"]:
    """Cuts a video into patches, each ordered (frame, row, column, channel), and puts them in the model's order."""
    batch, *size, channels = video.shape
    t, y, x = patch_grid(tuple(size), patch)
    patches = video.reshape(batch, t, patch[0], y, patch[1], x, patch[2], channels).transpose(0, 1, 3, 5, 2, 4, 6, 7)
    return patches.reshape(batch, t * y * x, -1)[:, raster_indices((t, y, x))]


def from_tokens(tokens: Float[Array, "B N P"], grid: Grid, patch: Grid) -> Float[Array, "B T Y X C"]:
    """Reassembles a video from patches in the model's order, which undoes `to_tokens`."""
    batch = tokens.shape[0]
    patches = tokens[:, np.argsort(raster_indices(grid))].reshape(batch, *grid, *patch, -1)
    size = (cells * side for cells, side in zip(grid, patch, strict=True))
    return patches.transpose(0, 1, 4, 2, 5, 3, 6, 7).reshape(batch, *size, -1)


def to_grid(x: Float[Array, "B N *rest"], grid: Grid) -> Float[Array, "B T Y X *rest"]:
    """Lays tokens that are in the model's order out on the (frame, row, column) grid."""
    return _reorder(x, grid, True).reshape(len(x), *grid, *x.shape[2:])


def from_grid(x: Float[Array, "B T Y X *rest"]) -> Float[Array, "B N *rest"]:
    """Flattens a (frame, row, column) grid of tokens into the model's order, which undoes `to_grid`."""
    batch, frames, rows, columns, *rest = x.shape
    return _reorder(x.reshape(batch, -1, *rest), (frames, rows, columns), False)


def patch_grid(size: tuple[int, ...], patch: Grid) -> Grid:
    """Returns how many patches a video of this size has along its frames, rows and columns."""
    if any(length % side for length, side in zip(size, patch, strict=True)):
        raise ValueError(f"the patch {patch} does not divide the video's (frames, height, width) = {size}")
    return size[0] // patch[0], size[1] // patch[1], size[2] // patch[2]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _reorder(x: Float[Array, "B N *rest"], grid: Grid, to_raster: bool) -> Float[Array, "B N *rest"]:
    """Permutes the tokens. Its gradient is the opposite gather, where JAX's own would add them into zeros."""
    return x[:, np.argsort(raster_indices(grid)) if to_raster else raster_indices(grid)]


_reorder.defvjp(
    lambda x, grid, to_raster: (_reorder(x, grid, to_raster), None),
    lambda grid, to_raster, _, d_out: (_reorder(d_out, grid, not to_raster),),
)


def raster_indices(grid: Grid, stretch: float = 1) -> Int[np.ndarray, " N"]:
    """Returns each token's place in raster order: by frame, row and column."""
    return np.ravel_multi_index(tuple(token_positions(grid, stretch).T), grid).astype(np.int32)

"""Where the sample points lie."""

import numpy as np

from pallas_kernels.shapes import Int
from pallas_kernels.tiles import count_runs

type Sides = tuple[int, int, int]  # frames, rows, columns

TILE_SIDE = 8  # a tile is a square of one frame: queries of two frames would each need the other's frame to move


def displacements(window: Sides) -> Int[np.ndarray, "points 3"]:
    """From a query to each point of its window, in row-major order."""
    return np.indices(window).reshape(3, -1).T - np.array(window) // 2


def tile_grid(grid: Sides) -> Sides:
    return grid[0], count_runs(grid[1], TILE_SIDE), count_runs(grid[2], TILE_SIDE)

"""Turns a placement of tiles on devices into the arrays that the compiled programs take."""

import math
from typing import NamedTuple

import numpy as np

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Int
from pallas_kernels.tokenwise.operands import Rotary
from sparsereel.geometry.rotary import rotary_at
from sparsereel.geometry.token_order import Grid, token_positions
from sparsereel.parallel.mesh import BY_TOKEN, SHARED, DeviceMesh


class Layout(NamedTuple):
    placement: Int[Array, " tiles"] | None  # None where each device has whole videos
    rotary: Rotary


def lay_out(mesh: DeviceMesh, grid: Grid, head_dim: int, placement: tuple[int, ...] | None) -> Layout:
    tokens, tiles = np.arange(math.prod(grid)), None
    if placement is not None:
        tiles = mesh.from_local_rows(np.array(placement, np.int32), len(placement), SHARED)
        tokens = np.minimum(TILE * np.array(placement)[:, None] + np.arange(TILE), tokens[-1]).ravel()
    rotary = rotary_at(token_positions(grid)[tokens[mesh.local_rows(len(tokens), BY_TOKEN)]], head_dim)
    return Layout(tiles, mesh.from_local_rows(rotary, len(tokens), BY_TOKEN))

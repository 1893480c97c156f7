"""Makes the tables of Wan's 3D rotary position embedding (RoPE)."""

import jax
import numpy as np

from pallas_kernels.shapes import Int
from pallas_kernels.tokenwise.operands import Rotary
from sparsereel.geometry.token_order import Grid, token_positions

_THETA = 10_000.0


def rotary_tables(grid: Grid, head_dim: int) -> Rotary:
    """Returns the RoPE tables of a whole token grid on the device, in the model's token order."""
    return jax.device_put(rotary_at(token_positions(grid), head_dim))


def rotary_at(positions: Int[np.ndarray, "N 3"], head_dim: int) -> Rotary:
    """Returns the RoPE tables of these positions, on the host.

    Rows and columns take 2 * (D // 6) channels each, and time takes the rest.
    """
    spatial = 2 * (head_dim // 6)
    frequencies = [_THETA ** (-np.arange(0, n, 2) / n) for n in (head_dim - 2 * spatial, spatial, spatial)]
    angles = np.concatenate(list(map(np.outer, positions.T, frequencies)), axis=1).repeat(2, axis=1)
    tables = np.cos(angles), np.sin(angles) * np.resize([-1, 1], head_dim)
    return Rotary(*(table.astype(np.float32) for table in tables))  # type: ignore[arg-type]

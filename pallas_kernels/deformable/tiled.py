"""What the backends of the tiled form share: which tokens a tile gathers, and which of its points each query reads."""

import abc

import jax.numpy as jnp
import numpy as np

from pallas_kernels.deformable.chunks import Form, gathered_attention
from pallas_kernels.deformable.points import TILE_SIDE, tile_grid
from pallas_kernels.shapes import Array, Bool, Float, Int
from pallas_kernels.tiles import split_runs

type _Heads = Float[Array, "B T Y X H D"]


class Tiled(Form, abc.ABC):
    """An item is one tile. In each frame it gathers its queries' windows, and one more row and column."""

    def attention(self, q: _Heads, k: _Heads, v: _Heads, offsets: Float[Array, "B T _ _ H frames 2"]) -> _Heads:
        batch, frames, rows, columns, heads, dim = q.shape
        tiles = split_runs(split_runs(q, TILE_SIDE, 3), TILE_SIDE, 2).transpose(0, 1, 2, 4, 6, 3, 5, 7)
        inputs = tiles.reshape(-1, TILE_SIDE**2, dim), k.reshape(-1, dim), v.reshape(-1, dim)
        out = gathered_attention(self, *inputs, offsets.reshape(-1, self.window[0], 2))
        out = out.reshape(tiles.shape).transpose(0, 1, 2, 5, 3, 6, 4, 7)
        return out.reshape(batch, frames, -1, tiles.shape[3] * TILE_SIDE, heads, dim)[:, :, :rows, :columns]

    def rows(self, item: Int[Array, ""], offsets: Float[Array, "frames 2"]) -> Int[Array, "frames rows columns"]:
        batch, frames, rows, columns, heads = self.shape
        sample, frame, *tile, head = jnp.unravel_index(item, (batch, *tile_grid((frames, rows, columns)), heads))
        first = TILE_SIDE * jnp.stack(tile) - np.array(self.window[1:]) // 2 + self.split(offsets)[0]
        t, y, x = np.indices((self.window[0], *(TILE_SIDE + side for side in self.window[1:])), sparse=True)
        top, left = first.T[..., None, None]
        return self.row(sample, frame + t - self.window[0] // 2, top + y, left + x, head)

    def reads(self) -> list[Bool[np.ndarray, "8 points"]]:
        """Which rows of points each row of queries reads, and the same for columns."""
        queries = np.arange(TILE_SIDE)[:, None]
        return [abs(np.arange(TILE_SIDE + side - 1) - side // 2 - queries) <= side // 2 for side in self.window[1:]]


def interpolate(x: Float[Array, "_ frames rows columns *rest"], down: Array, right: Array) -> Array:
    """Between each four neighbours, so a row and a column fewer."""
    x = (1 - down) * x[:, :, :-1] + down * x[:, :, 1:]
    return (1 - right) * x[:, :, :, :-1] + right * x[:, :, :, 1:]

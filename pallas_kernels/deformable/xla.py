"""Both forms in plain XLA, for any device.

Interpolation is linear, so no vector is interpolated. A query scores the tokens around its points, the scores are
interpolated, and the softmax's weights are spread back onto those tokens.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.deformable.chunks import gathered_attention
from pallas_kernels.deformable.points import TILE_SIDE, Sides, displacements, split_offsets, tile_grid
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import split_runs

type _Heads = Float[Array, "B T Y X H D"]

_CORNERS = np.indices((2, 2, 2)).reshape(3, -1).T


@functools.partial(jax.jit, static_argnums=4)
def attention(q: _Heads, k: _Heads, v: _Heads, offsets: Float[Array, "B T Y X H points 3"], window: Sides) -> _Heads:
    rows = (x.reshape(-1, q.shape[-1]) for x in (q, k, v))
    form = _Published(q.shape[:5], window)
    return gathered_attention(form, *rows, offsets.reshape(-1, *offsets.shape[-2:])).reshape(q.shape)


@functools.partial(jax.jit, static_argnums=4)
def tiled_attention(
    q: _Heads, k: _Heads, v: _Heads, offsets: Float[Array, "B T tiles_y tiles_x H frames 2"], window: Sides
) -> _Heads:
    batch, frames, rows, columns, heads, dim = q.shape
    tiles = split_runs(split_runs(q, TILE_SIDE, 3), TILE_SIDE, 2).transpose(0, 1, 2, 4, 6, 3, 5, 7)
    inputs = tiles.reshape(-1, TILE_SIDE**2, dim), k.reshape(-1, dim), v.reshape(-1, dim)
    out = gathered_attention(_Tiled(q.shape[:5], window), *inputs, offsets.reshape(-1, window[0], 2))
    out = out.reshape(tiles.shape).transpose(0, 1, 2, 5, 3, 6, 4, 7)
    return out.reshape(batch, frames, -1, tiles.shape[3] * TILE_SIDE, heads, dim)[:, :, :rows, :columns]


class _Published(NamedTuple):
    """An item is one query, which reads the eight tokens around each point."""

    shape: tuple[int, ...]  # B, T, Y, X, H
    window: Sides

    def rows(self, item: Int[Array, ""], offsets: Float[Array, "points 3"]) -> Int[Array, "points 8"]:
        sample, *centre, head = jnp.unravel_index(item, self.shape)
        first = jnp.stack(centre) + displacements(self.window) + _split(self, offsets)[0]
        return _row(self.shape, sample, *jnp.unstack(first[:, None] + _CORNERS, axis=-1), head)

    def attend(self, q: Float[Array, " D"], k: Array, v: Array, offsets: Array) -> Float[Array, " D"]:
        rest = _split(self, offsets)[1][:, None]
        t, y, x = jnp.unstack(jnp.where(_CORNERS, rest, 1 - rest), axis=-1)
        shares = t * y * x
        # Sums, and not matrix products, so that XLA can fuse the gathers into them.
        scores = (shares * (q.astype(jnp.float32) * k).sum(-1)).sum(-1) * len(q) ** -0.5
        return ((jax.nn.softmax(scores)[:, None] * shares)[..., None] * v).sum((0, 1)).astype(q.dtype)


class _Tiled(NamedTuple):
    """An item is one tile, which reads a rectangle in each frame: its queries' windows, and one more row and column."""

    shape: tuple[int, ...]
    window: Sides

    def rows(self, item: Int[Array, ""], offsets: Float[Array, "frames 2"]) -> Int[Array, "frames rows columns"]:
        batch, frames, rows, columns, heads = self.shape
        sample, frame, *tile, head = jnp.unravel_index(item, (batch, *tile_grid((frames, rows, columns)), heads))
        first = TILE_SIDE * jnp.stack(tile) - np.array(self.window[1:]) // 2 + _split(self, offsets)[0]
        t, y, x = np.indices((self.window[0], *(TILE_SIDE + side for side in self.window[1:])), sparse=True)
        top, left = first.T[..., None, None]
        return _row(self.shape, sample, frame + t - self.window[0] // 2, top + y, left + x, head)

    def attend(self, q: Float[Array, "64 D"], k: Array, v: Array, offsets: Array) -> Float[Array, "64 D"]:
        down, right = _split(self, offsets)[1].T[..., None, None]

        def interpolate(x: Float[Array, "64 frames rows columns"], down: Array, right: Array) -> Array:
            x = (1 - down) * x[:, :, :-1] + down * x[:, :, 1:]
            return (1 - right) * x[..., :-1] + right * x[..., 1:]

        scores = interpolate(_product("qd,tyxd->qtyx", q, k), down, right) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(self._in_window, scores, -jnp.inf), axis=(1, 2, 3))
        spread = interpolate(jnp.pad(weights, [(0, 0), (0, 0), (1, 1), (1, 1)]), 1 - down, 1 - right)
        return _product("qtyx,tyxd->qd", spread.astype(v.dtype), v).astype(q.dtype)

    @property
    def _in_window(self) -> np.ndarray:
        queries = np.divmod(np.arange(TILE_SIDE**2)[:, None], TILE_SIDE)
        y, x = (
            abs(np.arange(TILE_SIDE + side - 1) - side // 2 - query) <= side // 2
            for query, side in zip(queries, self.window[1:], strict=True)
        )
        return y[:, None, :, None] & x[:, None, None, :]


def _split(form: _Published | _Tiled, offsets: Array) -> tuple[Array, Array]:
    return split_offsets(offsets, reach=max(form.shape[1:4]) + max(form.window))


def _row(shape: tuple[int, ...], *index: Array) -> Array:
    """Clipping is what clamps a point to the grid."""
    return jnp.ravel_multi_index(index, shape, mode="clip")


def _product(subscripts: str, a: Array, b: Array) -> Array:
    precision = "highest" if a.dtype == jnp.float32 else None  # a GPU would otherwise round to TF32
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)

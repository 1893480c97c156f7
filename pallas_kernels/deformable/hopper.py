"""The tiled form on Hopper. XLA samples each tile's points, a chunk at a time, and a kernel attends over them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import mosaic
from pallas_kernels.backends import Obstacles
from pallas_kernels.deformable import tiled
from pallas_kernels.deformable.hopper_points import STEP, attend_points
from pallas_kernels.deformable.points import TILE_SIDE, Sides
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tiles import pad_to_multiple

_HEAD_SIZES = (64, 96, 128)


def input_obstacles(head_dim: int, dtype: jnp.dtype) -> Obstacles:
    size = None if head_dim in _HEAD_SIZES else f"it takes head sizes {_HEAD_SIZES}, not {head_dim}"
    return {"hopper": mosaic.dtype_obstacle(dtype) or size}


@functools.partial(jax.jit, static_argnums=4)
def tiled_attention(q: Array, k: Array, v: Array, offsets: Array, window: Sides) -> Array:
    return _OnHopper(q.shape[:5], window).attention(q, k, v, offsets)


class _OnHopper(tiled.Tiled):
    def attend(self, q: Float[Array, "items 64 D"], k: Array, v: Array, offsets: Array) -> Float[Array, "items 64 D"]:
        down, right = jnp.unstack(self.split(offsets)[1][..., None, None, None], axis=2)

        def sample(x: Float[Array, "items frames rows columns D"]) -> Float[Array, "items points D"]:
            points = tiled.interpolate(x, down, right).astype(q.dtype)
            return pad_to_multiple(lax.collapse(points, 1, 4), STEP, axis=1)

        rows, columns = ((reads << np.arange(TILE_SIDE)[:, None]).sum(0) for reads in self.reads())
        readers = np.tile((rows[:, None] | columns << TILE_SIDE).ravel(), self.window[0])
        return attend_points(q, sample(k), sample(v), pad_to_multiple(jnp.asarray(readers, jnp.int32), STEP, axis=0))

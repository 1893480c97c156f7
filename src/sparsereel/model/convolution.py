"""A depthwise 3D convolution, as sums of shifted copies: XLA's grouped convolution is very slow on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from pallas_kernels.shapes import Array, Float
from sparsereel.geometry.token_order import Grid

type _Video = Float[Array, "B T Y X W"]
type _Kernel = Float[Array, "frames rows columns W"]


class DepthwiseConvolution(nnx.Module):
    def __init__(self, sides: Grid, width: int, rngs: nnx.Rngs, *, zero: bool = False) -> None:
        scale = 0 if zero else np.prod(sides) ** -0.5
        self.kernel = nnx.Param(float(scale) * jax.random.normal(rngs.params(), (*sides, width)))

    def __call__(self, x: _Video) -> _Video:
        return convolve(x, self.kernel[...].astype(x.dtype))


@jax.custom_vjp
def convolve(x: _Video, kernel: _Kernel) -> _Video:
    """With zeros outside the grid, and summed in float32. The kernel's sides are odd."""
    padded = _pad(x, kernel)

    def add_frame(frame: Array, total: Array) -> Array:
        source, taps = lax.dynamic_slice_in_dim(padded, frame, x.shape[1], 1), kernel[frame].astype(jnp.float32)
        for row, column in np.ndindex(taps.shape[:2]):
            total += taps[row, column] * source[:, :, row : row + x.shape[2], column : column + x.shape[3]]
        return total

    return lax.fori_loop(0, len(kernel), add_frame, jnp.zeros_like(x, jnp.float32)).astype(x.dtype)


def _backward(inputs: tuple[_Video, _Kernel], d_out: _Video) -> tuple[_Video, _Kernel]:
    x, kernel = inputs
    padded, (frames, rows, columns, _) = _pad(x, kernel), kernel.shape

    def correlate(tap: Array) -> Float[Array, "columns W"]:
        source = lax.dynamic_slice(padded, (0, *jnp.divmod(tap, rows), 0, 0), (*x.shape[:3], *padded.shape[3:]))
        shifted = (source[:, :, :, column : column + x.shape[3]] for column in range(columns))
        return jnp.stack([(d_out.astype(jnp.float32) * copy).sum((0, 1, 2, 3)) for copy in shifted])

    d_kernel = lax.map(correlate, jnp.arange(frames * rows)).reshape(kernel.shape)
    return convolve(d_out, kernel[::-1, ::-1, ::-1]), d_kernel.astype(kernel.dtype)


def _pad(x: _Video, kernel: _Kernel) -> Array:
    return jnp.pad(x, [(0, 0), *((side // 2, side // 2) for side in kernel.shape[:3]), (0, 0)])


convolve.defvjp(lambda *inputs: (convolve(*inputs), inputs), _backward)

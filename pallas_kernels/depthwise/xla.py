"""Computes a depthwise 3D convolution, as a 2D one for each frame of the kernel.

cuDNN has fast kernels for those. Elsewhere they are sums of shifted copies, since XLA's own is very slow on a CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.backends import compute_capability
from pallas_kernels.shapes import Array, Float

type _Video = Float[Array, "B T Y X W"]
type _Kernel = Float[Array, "frames rows columns W"]
type _Frames = Float[Array, "frames Y X W"]
type _Taps = Float[Array, "rows columns W"]

# In a run of frames that is convolved at once. XLA times each of cuDNN's algorithms on it, and some are very slow.
RUN_VALUES = 2**23


def convolve(x: _Video, kernel: _Kernel) -> _Video:
    """Does what `reference.convolve` does."""
    padded, run, on_gpu = _pad_frames(x, kernel), _run_length(x), compute_capability() > 0
    convolve_frames = _convolve_grouped if on_gpu else _convolve_shifted

    def convolve_run(start: Array) -> _Video:
        def add_tap(tap: Array, total: Array) -> Array:
            return total + convolve_frames(_frames(padded, start + tap, run), kernel[tap])

        total = lax.fori_loop(0, len(kernel), add_tap, jnp.zeros_like(_frames(x, 0, run), jnp.float32), unroll=on_gpu)
        return total.astype(x.dtype).reshape(len(x), run, *x.shape[2:])

    return lax.map(convolve_run, jnp.arange(0, x.shape[1], run)).swapaxes(0, 1).reshape(x.shape)


def correlate(x: _Video, d_out: _Video, kernel: _Kernel) -> _Kernel:
    """Returns the gradient of `convolve` with respect to its kernel, in float32."""
    padded, run = _pad_frames(x, kernel), _run_length(x)
    correlate_frames = _correlate_grouped if compute_capability() else _correlate_shifted

    def correlate_run(start: Array) -> _Kernel:
        d_frames = _frames(d_out, start, run)
        taps = start + jnp.arange(len(kernel))
        return lax.map(lambda first: correlate_frames(_frames(padded, first, run), d_frames, kernel[0]), taps)

    return lax.map(correlate_run, jnp.arange(0, x.shape[1], run)).sum(0, dtype=jnp.float32)


def _convolve_grouped(x: _Frames, taps: _Taps) -> _Frames:
    precision = "highest" if x.dtype == jnp.float32 else None  # a GPU would otherwise round to TF32
    layouts = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, taps[:, :, None], (1, 1), "SAME", None, None, layouts, feature_group_count=x.shape[-1], precision=precision
    )


def _correlate_grouped(x: _Frames, d_out: _Frames, like: _Taps) -> _Taps:
    return jax.vjp(lambda taps: _convolve_grouped(x, taps), like)[1](d_out)[0]


def _convolve_shifted(x: _Frames, taps: _Taps) -> _Frames:
    padded, total = _pad_sides(x, taps), jnp.zeros_like(x, jnp.float32)
    for row, column in np.ndindex(taps.shape[:2]):
        total += taps[row, column].astype(jnp.float32) * padded[:, row : row + x.shape[1], column : column + x.shape[2]]
    return total


def _correlate_shifted(x: _Frames, d_out: _Frames, like: _Taps) -> _Taps:
    padded = _pad_sides(x, like)

    def correlate_row(row: Array) -> Float[Array, "columns W"]:
        source = lax.dynamic_slice_in_dim(padded, row, x.shape[1], 1)
        shifted = (source[:, :, column : column + x.shape[2]] for column in range(like.shape[1]))
        return jnp.stack([(d_out.astype(jnp.float32) * copy).sum((0, 1, 2)) for copy in shifted])

    return lax.map(correlate_row, jnp.arange(len(like)))


def _run_length(x: _Video) -> int:
    frames = x.shape[1]
    most = min(max(RUN_VALUES * frames // x.size, 1), frames)
    return next(run for run in range(most, 0, -1) if frames % run == 0)


def _frames(x: _Video, first: Array | int, count: int) -> _Frames:
    return lax.collapse(lax.dynamic_slice_in_dim(x, first, count, 1), 0, 2)


def _pad_frames(x: _Video, kernel: _Kernel) -> _Video:
    return jnp.pad(x, [(0, 0), (len(kernel) // 2,) * 2, (0, 0), (0, 0), (0, 0)])


def _pad_sides(x: _Frames, taps: _Taps) -> _Frames:
    return jnp.pad(x, [(0, 0), *((side // 2, side // 2) for side in taps.shape[:2]), (0, 0)])

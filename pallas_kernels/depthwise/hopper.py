"""Computes a depthwise 3D convolution on Hopper, with each thread holding a patch of its own channels in registers.

Channels do not mix, so the threads share nothing. A value that is loaded serves every point of the patch that reads
it, which makes the multiplications the limit, and not the loads.
"""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backends import UnsupportedReasons
from pallas_kernels.mosaic import WARPGROUP_THREADS, Ref
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import count_runs, pad_to_multiple

type _Video = Float[Array, "B T Y X W"]
type _Kernel = Float[Array, "frames rows columns W"]
type _Index = Int[Array, ""]
type _Point = tuple[int, ...]  # a row and a column
type _Vectors = dict[_Point, Float[Array, " channels"]]

_PATCH = (4, 8)  # rows and columns
_MOST_TAPS = 49  # in one frame of the kernel, so that they fit in the registers beside the patch
_PATCHES_A_SUMMING_PROGRAM = 16  # since each such program writes out its own sums
# The default lowering infers every value's layout, which takes a minute for so many. Here they all have the same one.
_launch = functools.partial(
    mosaic.launch,
    warpgroups=None,
    scratch={},
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    unsafe_no_auto_barriers=True,
)


def unsupported_reasons(x: _Video, kernel: _Kernel) -> UnsupportedReasons:
    """Returns the reason why the kernels cannot take these inputs, or None if they can, under the backend's name."""
    if x.shape[-1] % WARPGROUP_THREADS:
        return {"hopper": f"it takes widths that are multiples of {WARPGROUP_THREADS}, not {x.shape[-1]}"}
    if math.prod(kernel.shape[1:3]) > _MOST_TAPS:
        return {"hopper": f"it takes up to {_MOST_TAPS} taps in a frame, not {kernel.shape[1]} x {kernel.shape[2]}"}
    padded = jax.eval_shape(_with_border, x, kernel)
    return {"hopper": mosaic.unsupported_dtype_reason(x.dtype) or mosaic.unsupported_size_reason(padded.shape)}


@jax.jit
def convolve(x: _Video, kernel: _Kernel) -> _Video:
    """Does what `reference.convolve` does, with a program for each patch and block of channels."""
    like = jax.eval_shape(_in_whole_patches, x)
    out = _launch(
        _convolve_kernel,
        name="depthwise_convolution",
        programs=math.prod(_patch_grid(like)) * x.shape[-1] // _block_width(x),
        outputs=jax.ShapeDtypeStruct(like.shape, x.dtype),
    )(_with_border(x, kernel), kernel.astype(jnp.float32))
    return out[:, :, : x.shape[2], : x.shape[3]]


@jax.jit
def correlate(x: _Video, d_out: _Video, kernel: _Kernel) -> _Kernel:
    """Returns the gradient of `convolve` with respect to its kernel, in float32. Its sums have a fixed order."""
    d_out = _in_whole_patches(d_out)
    runs = count_runs(math.prod(_patch_grid(d_out)), _PATCHES_A_SUMMING_PROGRAM)
    return _launch(
        _correlate_kernel,
        name="depthwise_correlation",
        programs=runs * len(kernel) * x.shape[-1] // _block_width(x),
        outputs=jax.ShapeDtypeStruct((runs, *kernel.shape), jnp.float32),
    )(_with_border(x, kernel), d_out).sum(axis=0)


def _convolve_kernel(x: Ref, kernel: Ref, out: Ref) -> None:
    patch, channels = _own_channels(x)
    item, frame, top, left = _place(patch, out)

    def add_frame(kernel_frame: _Index, totals: _Vectors) -> _Vectors:
        taps = {tap: _load(kernel.at[kernel_frame, *tap, channels]) for tap in np.ndindex(kernel.shape[1:3])}
        source, totals = x.at[item, frame + kernel_frame], dict(totals)
        for value, point, tap in _terms(source, top, left, channels, kernel.shape[1:3]):
            totals[point] += value * taps[tap]
        return totals

    totals = lax.fori_loop(0, kernel.shape[0], add_frame, _zeros(_PATCH, channels))
    for (row, column), total in totals.items():
        out[item, frame, top + row, left + column, channels] = total.astype(out.dtype)


def _correlate_kernel(x: Ref, d_out: Ref, sums: Ref) -> None:
    rest, channels = _own_channels(x)
    run, kernel_frame = mosaic.divide(rest, sums.shape[1])

    def add_patch(patch: _Index, totals: _Vectors) -> _Vectors:
        item, frame, top, left = _place(patch, d_out)
        own = d_out.at[item, frame]
        d_points: _Vectors = {(y, x): _load(own.at[top + y, left + x, channels]) for y, x in np.ndindex(_PATCH)}
        source, totals = x.at[item, frame + kernel_frame], dict(totals)
        for value, point, tap in _terms(source, top, left, channels, sums.shape[2:4]):
            totals[tap] += value * d_points[point]
        return totals

    first = run * _PATCHES_A_SUMMING_PROGRAM
    end = jnp.minimum(first + _PATCHES_A_SUMMING_PROGRAM, math.prod(_patch_grid(d_out)))
    for tap, total in lax.fori_loop(first, end, add_patch, _zeros(sums.shape[2:4], channels)).items():
        sums[run, kernel_frame, *tap, channels] = total


def _terms(
    frame: Ref, top: _Index, left: _Index, channels: pl.Slice, sides: tuple[int, int]
) -> Iterator[tuple[Float[Array, " channels"], _Point, _Point]]:
    """Loads each value that a patch reads, once. Yields it with each point that reads it, and that point's tap."""
    for y, x in np.ndindex(_PATCH[0] + sides[0] - 1, _PATCH[1] + sides[1] - 1):
        value = _load(frame.at[top + y, left + x, channels])
        for row, column in np.ndindex(_PATCH):
            if 0 <= y - row < sides[0] and 0 <= x - column < sides[1]:
                yield value, (row, column), (y - row, x - column)


def _own_channels(x: Ref) -> tuple[_Index, pl.Slice]:
    """Returns the program's number among those that have its channels, and the channels."""
    width = _block_width(x)
    number, block = mosaic.divide(lax.axis_index("program"), x.shape[-1] // width)
    return number, pl.ds(block * width, width)  # type: ignore[return-value]


def _place(patch: _Index, video: Ref) -> tuple[_Index, _Index, _Index, _Index]:
    """Returns a patch's batch item, frame, top row and left column."""
    _, frames, rows, columns = _patch_grid(video)
    rest, row, column = mosaic.unravel(patch, rows, columns)
    return *mosaic.divide(rest, frames), row * _PATCH[0], column * _PATCH[1]


def _load(vector: Ref) -> Float[Array, " channels"]:
    return plgpu.load(vector, layout=mosaic.channel_layout(vector.shape[0]), optimized=False).astype(jnp.float32)


def _zeros(sides: tuple[int, int], channels: pl.Slice) -> _Vectors:
    width = int(channels.size)
    return {point: mosaic.filled((width,), 0, mosaic.channel_layout(width)) for point in np.ndindex(sides)}


def _block_width(x: _Video) -> int:
    return math.gcd(x.shape[-1], 2 * WARPGROUP_THREADS)


def _patch_grid(video: _Video) -> tuple[int, int, int, int]:
    batch, frames, rows, columns, _ = video.shape
    return batch, frames, rows // _PATCH[0], columns // _PATCH[1]


def _in_whole_patches(x: _Video) -> _Video:
    return pad_to_multiple(pad_to_multiple(x, _PATCH[0], axis=2), _PATCH[1], axis=3)


def _with_border(x: _Video, kernel: _Kernel) -> _Video:
    return jnp.pad(_in_whole_patches(x), [(0, 0), *((side // 2, side // 2) for side in kernel.shape[:3]), (0, 0)])

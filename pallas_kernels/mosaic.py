"""Defines the layouts, buffers and launch grid that the Hopper kernels share.

The kernels are written in Pallas's Mosaic GPU dialect. A program is one thread block, a warpgroup is 128 of its
threads, and the copy engine is the Tensor Memory Accelerator (TMA).
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.shapes import Array, Float, Int

type Ref = Any  # a Pallas reference to memory, an accumulator or a barrier

WARPGROUP_THREADS = 128
WARPGROUP_ROWS = 64  # the height of one tensor-core product
LOG2E = math.log2(math.e)
# A running maximum starts here and not at -inf, so that a fully masked step computes no -inf - -inf.
LOWEST_SCORE = -1e30

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)


def unsupported_dtype_reason(dtype: jnp.dtype) -> str | None:
    """Returns why the GPU kernels cannot take this type, or None if they can."""
    return None if dtype in (jnp.bfloat16, jnp.float16) else f"it takes bfloat16 or float16, not {dtype}"


def unsupported_size_reason(*shapes: tuple[int, ...]) -> str | None:
    """Returns why tensors of these shapes are too large for the kernels' 32-bit offsets, or None if they fit."""
    largest = max(shapes, key=math.prod)
    size = math.prod(largest)
    if size >= 2**31:
        return f"it takes tensors of under 2^31 elements, and {largest} has {size:,}"
    return None


def swizzled_values(width: int, dtype: Any) -> int:
    """Returns how many columns lie in each swizzled piece of an `operand_buffer` of this width."""
    return math.gcd(128 // jnp.dtype(dtype).itemsize, width)


def operand_buffer(shape: tuple[int, ...], dtype: Any, partner_width: int = 0) -> Any:
    """Declares shared memory that is tiled and swizzled as the tensor cores read it.

    A product's two operands need the same swizzle, so give `partner_width` if the other operand's width differs.
    """
    piece = swizzled_values(math.gcd(shape[-1], partner_width), dtype)
    transforms = (plgpu.TilingTransform((8, piece)), plgpu.SwizzleTransform(piece * jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def channels_together(width: int) -> int:
    """Returns how many adjacent channels a thread holds, in `channel_layout`."""
    return math.gcd(width // WARPGROUP_THREADS, 4)


def channel_layout(width: int) -> Any:
    """Returns the layout in which a warpgroup's threads share one vector of channels."""
    return plgpu.Layout.WG_STRIDED((width,), vec_size=channels_together(width))


def head_layout(head_dim: int, width: int) -> Any:
    """Returns the layout of one head's vector in which a thread has the channels that `channel_layout` gives it."""
    together = channels_together(width)
    lanes = min(head_dim // together, 32)
    warps = head_dim // together // lanes
    tiles = [(size,) for size in dict.fromkeys((head_dim, lanes * together, together))]
    warp_dims = [plgpu.Replicated(4 // warps)] * (warps < 4) + [-3] * (warps > 1)
    lane_dims = [plgpu.Replicated(32 // lanes)] * (lanes < 32) + [-2]
    return plgpu.Layout.TILED(plgpu.Tiling(tuple(tiles)), tuple(warp_dims), tuple(lane_dims), vector_dim=-1)


def filled(shape: tuple[int, ...], value: Any, layout: Any, dtype: Any = jnp.float32) -> Array:
    """Returns a constant array in registers, in the given layout."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def positions(shape: tuple[int, int], axis: int) -> Int[Array, "m n"]:
    """Returns a matrix in which each element is its own index along `axis`."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def along_rows(per_row: Float[Array, " m"], like: Array) -> Float[Array, "m n"]:
    """Broadcasts one value for each row to the shape of `like`."""
    return lax.broadcast_in_dim(per_row, like.shape, [0])


def along_columns(per_column: Float[Array, " n"], like: Array) -> Float[Array, "m n"]:
    """Broadcasts one value for each column to the shape of `like`."""
    return lax.broadcast_in_dim(per_column, like.shape, [1])


def load_per_row(vector: Ref) -> Float[Array, " m"]:
    """Loads a vector into registers, in the layout that `along_rows` takes."""
    return plgpu.load(vector, layout=PER_ROW, optimized=False)


def row_products(a: Ref, b: Ref) -> Float[Array, "m n"]:
    """Returns a @ b.T in float32."""

    def multiply(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, a, b.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32))


def store(*results: tuple[Array, Ref, Ref]) -> None:
    """Writes each (value, shared buffer, destination) to global memory, through the buffer and the copy engine."""
    for value, buffer, _ in results:
        buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    for _, buffer, destination in results:
        plgpu.copy_smem_to_gmem(buffer, destination)
    plgpu.wait_smem_to_gmem(0)


def barrier(arrivals: Ref) -> None:
    """Waits until every warpgroup that the `plgpu.Barrier` counts has got here."""
    plgpu.barrier_arrive(arrivals)
    plgpu.barrier_wait(arrivals)


def unhoisted(index: Int[Array, ""] | int, step: Int[Array, ""]) -> Int[Array, ""]:
    """Returns `index`, made to look as if it varied with `step`, which is any number from 0 to below 2^30.

    The compiler would otherwise work out every operand descriptor that depends on it before the loop, and spill them.
    """
    return index + (step >> 30)


def divide(x: Int[Array, ""], by: int) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """Returns the quotient and remainder of a non-negative scalar, without the sign corrections of `//` and `%`."""
    return lax.div(x, jnp.int32(by)), lax.rem(x, jnp.int32(by))


def unravel(number: Int[Array, ""], heads: int, blocks: int) -> tuple[Int[Array, ""], Int[Array, ""], Int[Array, ""]]:
    """Splits a flat number into (batch item, head, block).

    Blocks vary fastest, so that neighbouring programs share keys in the L2 cache.
    """
    item_and_head, block = divide(number, blocks)
    item, head = divide(item_and_head, heads)
    return item, head, block


def program_position(heads: int, blocks: int) -> tuple[Int[Array, ""], Int[Array, ""], Int[Array, ""]]:
    """Returns the (batch item, head, block) that this program works on."""
    return unravel(lax.axis_index("program"), heads, blocks)


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    programs: int,
    warpgroups: int | None,
    outputs: Any,
    scratch: Any,
    **params: Any,
) -> Callable[..., Any]:
    """Returns a function that runs `kernel` on a one-dimensional grid of programs.

    With `warpgroups=None` a program has one, which has no number. Only then can Pallas sum a vector over its threads.
    """
    return plgpu.kernel(
        kernel,
        out_type=outputs,
        scratch_types=scratch,
        grid=(programs,),
        grid_names=("program",),
        num_threads=warpgroups,
        thread_name=None if warpgroups is None else "warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True, **params),
    )

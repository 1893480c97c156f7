"""Provides the operations of the Hopper kernels that only a GPU can run.

Pallas's CPU interpreter has no rule for them, so the tests replace each of these names while they interpret a kernel.
Call them through the module, as `hopper_ops.add_product(...)`, so that the replacement is seen.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.shapes import Array, Bool, Float, Int


def wgmma_from_registers(accumulator: Ref, a: Float[Array, "m k"], b: Ref) -> None:
    """Starts accumulator += a @ b on the tensor cores, where `a` is in registers."""
    plgpu.wgmma(accumulator, a, b)


def add_product(total: Float[Array, "m n"], a: Float[Array, "m k"] | Ref, b: Ref) -> Float[Array, "m n"]:
    """Returns total + a @ b, once the tensor cores have finished it."""
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, a, b))(plgpu.ACC.init(total))


def with_writable_accumulator[T](body: Callable[[Ref], T], shape: tuple[int, int]) -> T:
    """Runs `body` on a zeroed float32 accumulator, which it may assign to and pass to `start_adding`."""
    return pl.run_scoped(body, plgpu.ACC(shape, jnp.float32))


def start_adding(total: Ref, a: Float[Array, "m k"], b: Ref) -> int:
    """Starts total += a @ b, and returns how many products that leaves in flight."""
    plgpu.wgmma(total, a, b)
    return 1


def two_views(boxes: Any, matrices: Any) -> Any:
    """Declares one buffer that can be read both as boxes of tokens and as matrices.

    The boxes are [count, rows, pieces, columns, piece], and the matrices [count, rows x columns, pieces x piece].
    """
    return plgpu.RefUnion(boxes, matrices)


def box_as_matrix(views: Ref, index: Any) -> Ref:
    """Returns the matrix view of one box in a `two_views` buffer."""
    _, matrices = views
    return matrices.at[index]


def write_box(views: Ref, index: int, matrix: Float[Array, "m n"]) -> None:
    """Writes a matrix to a `two_views` buffer, from which it can be copied out as a box."""
    _, matrices = views
    matrices[index] = matrix


def scatter_rows(table: Ref, columns: Int[Array, "m n"], values: Int[Array, "m n"], where: Bool[Array, "m n"]) -> None:
    """Sets table[i, columns[i, j]] = values[i, j] for each (i, j) at which `where` is true.

    Every warpgroup of a program must call it equally often.
    """
    rows = mosaic.positions((columns.shape[0], columns.shape[1]), axis=0)
    _store_elements(table, rows, jnp.where(where, columns, -1), values)


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[plgpu.Layout.WGMMA] * 3))
def _store_elements(_: Any, table: ir.Value, *operands: mgpu.FragmentedArray) -> None:
    """Makes each thread store the elements in its own registers, skipping negative columns. Pallas has no scatter."""
    for registers in zip(*(operand.registers.flat for operand in operands), strict=True):
        for lane in range(registers[0].type.shape[0]):
            row, column, value = (vector.extract(register, [], [lane]) for register in registers)
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, column, mgpu.c(0, column.type))):
                memref.store(value, table, [arith.index_castui(ir.IndexType.get(), x) for x in (row, column)])


def swap_pairs(x: Float[Array, " W"]) -> Float[Array, " W"]:
    """Exchanges each even channel with the next, in a vector that has `mosaic.channel_layout`."""
    layout = mosaic.channel_layout(len(x))

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout))
    def swap(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        partners = [lane ^ 1 for lane in range(mosaic.channels_together(len(x)))]
        return _strided([vector.shuffle(own, own, partners) for own in array.registers.flat], layout)

    return swap(x)


def load_repeated(source: Ref, width: int) -> Float[Array, " W"]:
    """Loads a head's vector, and repeats it to fill `width` channels in `mosaic.channel_layout`.

    Each thread needs the same few values for every head, so it loads them once.
    """
    layout, own = mosaic.channel_layout(width), mosaic.head_layout(source.shape[0], width)

    @plgpu.inline_mgpu(arg_types=(own,), return_type=plgpu.ShapeDtypeStruct((width,), source.dtype, layout))
    def repeat(_: Any, head: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        (count,) = layout.to_mgpu().registers_shape((width,))
        return _strided([head.registers.item()] * count, layout)

    return repeat(plgpu.load(source, layout=own, optimized=False))


def load_by_head(source: Ref, width: int) -> Int[Array, " W"]:
    """Loads a number for each head, and gives it to each of that head's channels in `mosaic.channel_layout`."""
    layout = mosaic.channel_layout(width)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=plgpu.ShapeDtypeStruct((width,), source.dtype, layout))
    def load(_: Any, numbers: ir.Value) -> mgpu.FragmentedArray:
        head_dim = mgpu.c(width // source.shape[0], ir.IndexType.get())
        own = [memref.load(numbers, [arith.divui(channel, head_dim)]) for channel in _first_channels(width)]
        register = ir.VectorType.get((mosaic.channels_together(width),), own[0].type)
        return _strided([vector.broadcast(register, number) for number in own], layout, is_signed=True)

    return load(source)


def store_in_rows(table: Ref, rows: Int[Array, " W"], values: Float[Array, " W"]) -> None:
    """Sets table[rows[i], i] = values[i], where the `rows` come from `load_by_head`."""
    layout = mosaic.channel_layout(len(values))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def store(_: Any, table: ir.Value, rows: mgpu.FragmentedArray, values: mgpu.FragmentedArray) -> None:
        for channel, row, own in zip(_first_channels(*values.shape), rows.registers, values.registers, strict=True):
            place = arith.index_castui(ir.IndexType.get(), vector.extract(row, [], [0])), channel
            vector.store(own, table, place, alignment=mgpu.bytewidth(own.type))

    store(table, rows, values)


def _first_channels(width: int) -> list[ir.Value]:
    """Returns the first channel in each of this thread's registers, under `mosaic.channel_layout`."""
    return list(mosaic.channel_layout(width).to_mgpu().linear_thread_idxs())


def _strided(registers: list[ir.Value], layout: Any, is_signed: bool | None = None) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray(_registers=np.array(registers, object), _layout=layout.to_mgpu(), _is_signed=is_signed)


class SharedSum:
    """Holds a float32 array in global memory, to which a kernel's programs add.

    Each addition names one of `writers` writers, and a writer adds to each place at most once. The GPU adds atomically
    and so ignores the writer, but a replacement without atomic additions needs it to keep them apart.
    """

    def __init__(self, shape: tuple[int, ...], writers: int) -> None:
        self._total = jax.new_ref(jnp.zeros(shape, jnp.float32))

    def add(self, part: Ref, writer: Int[Array, ""], place: tuple[Any, ...]) -> None:
        """Starts adding `part`, which is in shared memory, to the sum at `place`."""
        plgpu.copy_smem_to_gmem(part, self._total.at[place], reduction_op="add")

    def result(self) -> Float[Array, "*shape"]:
        """Returns the sum, after the kernel has run."""
        return jax.freeze(self._total)

"""Every allowance made for Pallas's GPU interpreter, which runs the Hopper kernels on a CPU.

It has no rule for `run_state` or inline code, its copies cannot add, its accumulators cannot be written, its
`wgmma` takes the left operand from shared memory only, and its buffers have no layout that a second view could share.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config  # Pallas has a public setter for the mode, but no getter
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector

from pallas_kernels.shapes import Array, Bool, Float, Int

type Ref = Any


def is_active() -> bool:
    """Whether tracing is under `plgpu.force_gpu_interpret_mode`."""
    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def staging_buffer(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    """Scratch for the stand-ins below. A GPU needs none."""
    return plgpu.SMEM(shape, dtype) if is_active() else None


def wgmma_from_registers(accumulator: Ref, a: Float[Array, "m k"], b: Ref, staging: Ref, place: Any) -> None:
    if staging is not None:
        staging[place] = a
        plgpu.commit_smem()
        a = staging.at[place]
    plgpu.wgmma(accumulator, a, b)


def add_product(total: Float[Array, "m n"], a: Float[Array, "m k"] | Ref, b: Ref) -> Float[Array, "m n"]:
    """total + a @ b, awaited."""
    if is_active():
        total += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)
        plgpu.commit_smem()
        return total
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, a, b))(plgpu.ACC.init(total))


def with_writable_accumulator[T](body: Callable[[Ref], T], shape: tuple[int, int], staging: Ref, place: Any) -> T:
    """Runs `body` on a zeroed float32 accumulator, for `start_adding`."""
    if staging is None:
        return pl.run_scoped(body, plgpu.ACC(shape, jnp.float32))
    staging[place] = jnp.zeros(shape, jnp.float32)
    return body(staging.at[place])


def start_adding(total: Ref, a: Float[Array, "m k"], b: Ref) -> int:
    """Starts total += a @ b. Returns how many products that leaves in flight."""
    if is_active():
        total[...] = add_product(total[...], a, b)
        return 0
    plgpu.wgmma(total, a, b)
    return 1


def two_views(boxes: Any, matrices: Any) -> Any:
    """Of one buffer: [count, rows, pieces, columns, piece], and [count, rows x columns, pieces x piece]."""
    return (boxes, matrices) if is_active() else plgpu.RefUnion(boxes, matrices)


def box_as_matrix(views: Ref, index: Any) -> Ref:
    boxes, matrices = views
    if is_active():
        matrices[index] = boxes[index].swapaxes(1, 2).reshape(matrices.shape[1:])
        plgpu.commit_smem()
    return matrices.at[index]


def write_box(views: Ref, index: int, matrix: Float[Array, "m n"]) -> None:
    boxes, matrices = views
    if is_active():
        _, rows, pieces, columns, piece = boxes.shape
        boxes[index] = matrix.reshape(rows, columns, pieces, piece).swapaxes(1, 2)
    else:
        matrices[index] = matrix


def scatter_rows(table: Ref, columns: Int[Array, "m n"], values: Int[Array, "m n"], where: Bool[Array, "m n"]) -> None:
    """Sets table[i, columns[i, j]] = values[i, j] where asked.

    In the interpreter this rewrites the whole table, so warpgroups that share it must go `in_turns`.
    """
    rows = plgpu.broadcasted_iota(jnp.int32, columns.shape, 0, layout=plgpu.Layout.WGMMA)
    columns = jnp.where(where, columns, -1)
    if is_active():
        table[...] = table[...].at[rows, columns].set(values, mode="drop", wrap_negative_indices=False)
    else:
        _store_elements(table, rows, columns, values)


def in_turns(warpgroups: int, barrier: Ref, work: Callable[[], object]) -> None:
    """Every warpgroup does `work`: all at once on a GPU, and one after another in the interpreter."""
    if not is_active():
        work()
        return

    @pl.loop(0, warpgroups)
    def _(turn: Array) -> None:
        @pl.when(turn == jax.lax.axis_index("warpgroup"))
        def _() -> None:
            work()

        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[plgpu.Layout.WGMMA] * 3))
def _store_elements(_: Any, table: ir.Value, *operands: mgpu.FragmentedArray) -> None:
    """Pallas has no scatter, so each thread stores the elements in its own registers, but for negative columns."""
    for registers in zip(*(operand.registers.flat for operand in operands), strict=True):
        for lane in range(registers[0].type.shape[0]):
            row, column, value = (vector.extract(register, [], [lane]) for register in registers)
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, column, mgpu.c(0, column.type))):
                memref.store(value, table, [arith.index_castui(ir.IndexType.get(), x) for x in (row, column)])


class SharedSum:
    """A float32 array that a kernel's programs add to. In the interpreter, each writer gets a copy of its own."""

    def __init__(self, shape: tuple[int, ...], writers: int) -> None:
        self._apart = is_active()
        self._total = jax.new_ref(jnp.zeros((writers, *shape) if self._apart else shape, jnp.float32))

    def add(self, part: Ref, writer: Int[Array, ""], place: tuple[Any, ...]) -> None:
        """Starts the copy from shared memory. A writer may add to each place once."""
        if self._apart:
            plgpu.copy_smem_to_gmem(part, self._total.at[writer, *place])
        else:
            plgpu.copy_smem_to_gmem(part, self._total.at[place], reduction_op="add")

    def result(self) -> Float[Array, "*shape"]:
        total = jax.freeze(self._total)
        return total.sum(axis=0) if self._apart else total

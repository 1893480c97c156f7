"""Runs the Hopper kernels on a CPU, in Pallas's interpreter and with its race detection.

The interpreter has no rule for `run_state` or inline code, its copies cannot add, its accumulators cannot be written,
its `wgmma` takes the left operand from shared memory only, and its buffers have no layout that a second view could
share. So each operation in `pallas_kernels.hopper_ops` is replaced by a form that it can run.
"""

import contextlib
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import backends, hopper_ops, mosaic

ROWS = mosaic.WARPGROUP_ROWS


def add_product(total, a, b):
    total += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)
    plgpu.commit_smem()
    return total


def start_adding(total, a, b):
    total[...] = add_product(total[...], a, b)
    return 0


def two_views(boxes, matrices):
    return boxes, matrices


def box_as_matrix(views, index):
    boxes, matrices = views
    matrices[index] = boxes[index].swapaxes(1, 2).reshape(matrices.shape[1:])
    plgpu.commit_smem()
    return matrices.at[index]


def write_box(views, index, matrix):
    boxes, _ = views
    _, rows, pieces, columns, piece = boxes.shape
    boxes[index] = matrix.reshape(rows, columns, pieces, piece).swapaxes(1, 2)


def swap_pairs(x):
    return x.reshape(-1, 2)[:, ::-1].reshape(x.shape)


def load_repeated(source, width):
    return jnp.tile(source[...], width // source.shape[0])


def load_by_head(source, width):
    return jnp.repeat(source[...], width // source.shape[0])


def store_in_rows(table, rows, values):
    """Stores the runs of 64 channels in turn, since no tested head is shorter."""
    for first in range(0, len(values), 64):
        table[rows[first], first : first + 64] = values[first : first + 64]


class SharedSum:
    """Gives each writer a copy of the array, and adds the copies up at the end."""

    def __init__(self, shape, writers):
        self._copies = jax.new_ref(jnp.zeros((writers, *shape), jnp.float32))

    def add(self, part, writer, place):
        plgpu.copy_smem_to_gmem(part, self._copies.at[writer, *place])

    def result(self):
        return jax.freeze(self._copies).sum(axis=0)


class FormsWithScratch:
    """Holds the replacements that need shared memory or a barrier, which `launch` adds to the kernel's own scratch."""

    def __init__(self, launch):
        self._launch = launch
        self._operand_slots = itertools.cycle(range(2))  # a warpgroup has at most two such products in flight

    def launch(self, kernel, *, name, warpgroups, outputs, scratch, **options):
        def with_scratch(*refs, interpreter_scratch, **own_scratch):
            self._scratch, self._warpgroups = interpreter_scratch, warpgroups
            kernel(*refs, **own_scratch)

        first_output, extra = jax.tree.leaves(outputs)[0], {}
        if name == "sparse_attention_forward":
            extra["accumulators"] = plgpu.SMEM((2, ROWS, first_output.shape[-1]), jnp.float32)
        elif name.startswith(("sparse_attention_dkv", "sparse_attention_fused_backward")):
            extra["operands"] = plgpu.SMEM((2, 2, ROWS, ROWS), first_output.dtype)
        elif name == "lowrank_topk":
            extra["turn_over"] = plgpu.Barrier(num_arrivals=warpgroups)
        scratch = dict(scratch, interpreter_scratch=extra)
        return self._launch(with_scratch, name=name, warpgroups=warpgroups, outputs=outputs, scratch=scratch, **options)

    def wgmma_from_registers(self, accumulator, a, b):
        operands, place = self._scratch["operands"], (jax.lax.axis_index("warpgroup"), next(self._operand_slots))
        operands[place] = a
        plgpu.commit_smem()
        plgpu.wgmma(accumulator, operands.at[place], b)

    def with_writable_accumulator(self, body, shape):
        accumulators, warpgroup = self._scratch["accumulators"], jax.lax.axis_index("warpgroup")
        accumulators[warpgroup] = jnp.zeros(shape, jnp.float32)
        return body(accumulators.at[warpgroup])

    def scatter_rows(self, table, columns, values, where):
        """Rewrites the whole table, so the warpgroups that share it take turns."""
        rows, columns = mosaic.positions(columns.shape, axis=0), jnp.where(where, columns, -1)

        @pl.loop(0, self._warpgroups)
        def _(turn):
            @pl.when(turn == jax.lax.axis_index("warpgroup"))
            def _():
                table[...] = table[...].at[rows, columns].set(values, mode="drop", wrap_negative_indices=False)

            mosaic.barrier(self._scratch["turn_over"])


@contextlib.contextmanager
def interpreted():
    """Interprets every Hopper kernel that is traced meanwhile, and fails if none was or if one had a race."""
    # The interpreter makes a detector for each kernel and forgets the last, so collect them all.
    detectors, make_detector = [], gpu_callbacks.GPURaceDetectionState

    def collect(**arguments):
        detectors.append(make_detector(**arguments))
        return detectors[-1]

    with_scratch = FormsWithScratch(mosaic.launch)
    with (
        mock.patch.multiple(
            hopper_ops,
            add_product=add_product,
            start_adding=start_adding,
            two_views=two_views,
            box_as_matrix=box_as_matrix,
            write_box=write_box,
            swap_pairs=swap_pairs,
            load_repeated=load_repeated,
            load_by_head=load_by_head,
            store_in_rows=store_in_rows,
            SharedSum=SharedSum,
            wgmma_from_registers=with_scratch.wgmma_from_registers,
            with_writable_accumulator=with_scratch.with_writable_accumulator,
            scatter_rows=with_scratch.scatter_rows,
        ),
        mock.patch.object(mosaic, "launch", with_scratch.launch),
        mock.patch.object(backends, "_has_hopper_gpu", lambda: True),
        mock.patch.object(gpu_callbacks, "GPURaceDetectionState", collect),
        # This mode is part of jit's cache key, so no program traced with the replacements is reused outside it.
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield
        jax.effects_barrier()
    assert detectors, "no kernel was interpreted"
    assert not any(detector.races_found for detector in detectors), "the interpreter found a race"

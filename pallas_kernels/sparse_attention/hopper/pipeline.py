"""Defines the warpgroups' roles in the Hopper attention kernels, and the ring buffer through which tiles arrive.

A program has three warpgroups. Two compute, on 64 rows each, and the third only issues copies.
Tensors stay [batch, tokens, heads, dim]: the copy engine reads zeros past the last token and drops writes there.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import TILE, pad_to_multiple

HALF = mosaic.WARPGROUP_ROWS
_COPIER = 2


def align_tokens(x: Float[Array, "B N H D"]) -> Float[Array, "B aligned H D"]:
    """Pads the tokens for the copy engine, which moves groups of 8 rows and no more rows than the tensor has."""
    return pad_to_multiple(x, 8 if x.shape[1] >= TILE else TILE, axis=1)


def run_roles(compute: Callable[[Int[Array, ""]], None], copy: Callable[[], None]) -> None:
    """Runs `compute(warpgroup)` on two warpgroups, which get nearly all the registers, and `copy` on the third."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup < _COPIER)
    def _() -> None:
        plgpu.set_max_registers(232, action="increase")
        compute(warpgroup)

    @pl.when(warpgroup == _COPIER)
    def _() -> None:
        plgpu.set_max_registers(40, action="decrease")
        copy()


class Ring(NamedTuple):
    """Holds buffers with a leading axis of stages, which the copier fills and both compute warpgroups read."""

    buffers: Sequence[Ref]
    full: Ref
    free: Ref

    @classmethod
    def of(cls, *buffers: Any, pieces: int = 1) -> "Ring":
        """Declares a ring in which each stage of a buffer is gathered from `pieces` runs of rows."""
        stages = buffers[0].shape[0]
        full = plgpu.Barrier(num_arrivals=len(buffers) * pieces, num_barriers=stages)
        return cls(buffers, full, plgpu.Barrier(num_arrivals=2, num_barriers=stages))

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def fill(self, step: Int[Array, ""], *sources: Sequence[Ref]) -> None:
        """Waits for a free stage, and starts copying a step into it. `sources` lists each buffer's pieces."""
        stage = self._number(step)
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.free.at[stage]))
        for pieces, buffer in zip(sources, self.buffers, strict=True):
            for number, piece in enumerate(pieces):
                rows = pl.ds(number * piece.shape[0], piece.shape[0])
                plgpu.copy_gmem_to_smem(piece, buffer.at[stage, rows], self.full.at[stage])

    def acquire(self, step: Int[Array, ""]) -> list[Ref]:
        """Waits until a step has arrived, and returns its buffers."""
        plgpu.barrier_wait(self.full.at[self._number(step)])
        return self.stage(step)

    def stage(self, step: Int[Array, ""]) -> list[Ref]:
        """Returns the buffers of a step that has been acquired."""
        return [buffer.at[self._number(step)] for buffer in self.buffers]

    def release(self, step: Int[Array, ""]) -> None:
        """Tells the copier that this warpgroup has finished with a step's buffers."""
        plgpu.barrier_arrive(self.free.at[self._number(step)])

    def drain(self, steps: Int[Array, ""]) -> None:
        """Awaits the last releases: a barrier must not end with an arrival that nobody saw."""
        for stage in range(self.stages):
            pl.when(stage < steps)(functools.partial(plgpu.barrier_wait, self.free.at[stage]))

    def _number(self, step: Int[Array, ""]) -> Int[Array, ""]:
        return lax.rem(step, jnp.int32(self.stages))


def launch(kernel: Callable[..., None], name: str, programs: int, outputs: Any, **scratch: Any) -> Callable[..., Any]:
    # The rings order every access to shared memory, so Pallas's own barriers would only cost time.
    return mosaic.launch(
        kernel,
        name=name,
        programs=programs,
        warpgroups=3,
        outputs=outputs,
        scratch=scratch,
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=0,
    )

"""What the three Hopper attention kernels share: their limits, and the ring through which tiles reach them.

A program has three warpgroups. Two compute, on 64 rows of its tile each, and the third only issues copies.
Tensors stay [batch, tokens, heads, dim]: the copy engine reads zeros past the last token and drops writes there.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.interpreter import Ref
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import TILE, pad_to_multiple

HEAD_SIZES = (64, 128)
HALF = mosaic.WARPGROUP_ROWS
COPIER = 2  # the warpgroup that issues copies
STAGES = 2


def input_obstacle(shape: tuple[int, ...], dtype: jnp.dtype, granule: int) -> str | None:
    """Why the kernels cannot take a q, k or v of this shape, or None."""
    if shape[-1] not in HEAD_SIZES:
        return f"it takes head sizes {HEAD_SIZES}, not {shape[-1]}"
    if granule != TILE:
        return f"it takes granule {TILE}, not {granule}"
    if math.prod(shape) > mosaic.MAX_ELEMENTS:
        return f"it takes tensors of under 2^31 elements, and {shape} has {math.prod(shape):,}"
    return mosaic.dtype_obstacle(dtype)


def align_tokens(x: Float[Array, "B N H D"]) -> Float[Array, "B aligned H D"]:
    """The copy engine moves groups of 8 rows, and at most as many rows as the tensor has."""
    return pad_to_multiple(x, 8 if x.shape[1] >= TILE else TILE, axis=1)


class Ring(NamedTuple):
    """Buffers of STAGES slots that the copier fills and both compute warpgroups drain."""

    buffers: Sequence[Ref]
    full: Ref
    free: Ref

    @classmethod
    def of(cls, *buffers: Any) -> "Ring":
        full = plgpu.Barrier(num_arrivals=len(buffers), num_barriers=STAGES)
        return cls(buffers, full, plgpu.Barrier(num_arrivals=2, num_barriers=STAGES))

    def fill(self, step: Int[Array, ""], *sources: Ref) -> None:
        slot = _slot(step)
        pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(self.free.at[slot]))
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[slot], self.full.at[slot])

    def acquire(self, step: Int[Array, ""]) -> list[Ref]:
        slot = _slot(step)
        plgpu.barrier_wait(self.full.at[slot])
        return [buffer.at[slot] for buffer in self.buffers]

    def release(self, step: Int[Array, ""]) -> None:
        plgpu.barrier_arrive(self.free.at[_slot(step)])

    def drain(self, steps: Int[Array, ""]) -> None:
        """Awaits the last releases: a barrier must not end with an arrival that nobody saw."""
        for slot in range(STAGES):
            pl.when(slot < steps)(functools.partial(plgpu.barrier_wait, self.free.at[slot]))


def _slot(step: Int[Array, ""]) -> Int[Array, ""]:
    return lax.rem(step, jnp.int32(STAGES))


class KeyList(NamedTuple):
    """One query tile's selection, seen from inside a kernel."""

    selection: Selection  # of refs
    item: Int[Array, ""]
    head: Int[Array, ""]
    tile: Int[Array, ""]

    def length(self) -> Int[Array, ""]:
        return self.selection.counts[self.item, self.head, self.tile]

    def key_tile(self, step: Int[Array, ""]) -> Int[Array, ""]:
        return self.selection.indices[self.item, self.head, self.tile, step]

    def real_keys(self, step: Int[Array, ""]) -> Int[Array, ""] | None:
        key_counts = self.selection.key_counts
        return None if key_counts is None else key_counts[self.item, self.head, self.key_tile(step)]

    def feed(self, k: Ref, v: Ref, k_ring: Ring, v_ring: Ring) -> None:
        """The copier's whole job in a query-major kernel."""
        plgpu.set_max_registers(40, action="decrease")
        steps = self.length()

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            rows = pl.ds(self.key_tile(step) * TILE, TILE)
            k_ring.fill(step, k.at[self.item, rows, self.head])
            v_ring.fill(step, v.at[self.item, rows, self.head])

        k_ring.drain(steps)
        v_ring.drain(steps)


def key_value_rings(head_dim: int, dtype: jnp.dtype) -> dict[str, Ring]:
    """Separate rings, so that the next keys load while the values are still in use."""
    return {name: Ring.of(mosaic.operand_buffer((STAGES, TILE, head_dim), dtype)) for name in ("k_ring", "v_ring")}


def mask_padding(
    scores: Float[Array, "64 128"], real_keys: Int[Array, ""] | None, fill: float
) -> Float[Array, "64 128"]:
    if real_keys is None:
        return scores
    # A branch, so that full tiles, nearly all of them, pay nothing for the mask.
    return lax.cond(
        real_keys < TILE,
        lambda: jnp.where(mosaic.positions((HALF, TILE), axis=1) < real_keys, scores, fill),
        lambda: scores,
    )


def store(*results: tuple[Array, Ref, Ref]) -> None:
    """Writes each (value, shared buffer, destination), through the copy engine."""
    for value, buffer, _ in results:
        buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    for _, buffer, destination in results:
        plgpu.copy_smem_to_gmem(buffer, destination)
    plgpu.wait_smem_to_gmem(0)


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
    )

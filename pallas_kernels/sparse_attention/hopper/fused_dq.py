"""Computes dQ inside the dK/dV kernel, which saves two of the backward pass's seven products.

The compute warpgroups pool their score gradients in shared memory, and each multiplies them into half of dQ's columns.
They do so a step late, so neither waits for the other. Two spare warps of the copier add the results to a float32 sum
in global memory, in whatever order the programs get there: this is the part that is not deterministic.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.sparse_attention.hopper.pipeline import HALF
from pallas_kernels.tiles import TILE

FUSED_HEAD_SIZE = 2 * HALF


class FusedDq(NamedTuple):
    """Holds the buffers and barriers through which the dK/dV kernel computes dQ."""

    d_scores: Ref  # [2, keys, queries], by the parity of the step
    results: Ref  # [warpgroup, queries, columns]
    d_scores_ready: Ref
    result_ready: Ref
    result_sent: Ref

    @classmethod
    def scratch(cls, dtype: jnp.dtype) -> "FusedDq":
        return cls(
            mosaic.operand_buffer((2, TILE, HALF), dtype),
            mosaic.operand_buffer((2, HALF, HALF), jnp.dtype(jnp.float32)),
            plgpu.Barrier(num_arrivals=2, num_barriers=2),
            plgpu.Barrier(num_barriers=2),
            plgpu.Barrier(num_barriers=2),
        )

    def advance(
        self,
        step: Int[Array, ""],
        warpgroup: Int[Array, ""],
        k: Ref,
        d_scores: Float[Array, "64 64"],
        start_two_products: Callable[[], None],
    ) -> None:
        """Finishes the previous step's dQ ahead of the caller's own products, and shares this step's `d_scores`."""
        # Step 0 multiplies whatever the buffer holds and sends nothing: a branch here would cost registers.
        self._multiply(step - 1, warpgroup, k, start_two_products, products_after=2)
        self.d_scores[step & 1, pl.ds(warpgroup * HALF, HALF)] = d_scores
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.d_scores_ready.at[step & 1])
        pl.when(step > 0)(lambda: plgpu.barrier_arrive(self.result_ready.at[warpgroup]))

    def finish(self, steps: Int[Array, ""], warpgroup: Int[Array, ""], k: Ref) -> None:
        @pl.when(steps > 0)
        def _() -> None:
            self._multiply(steps - 1, warpgroup, k, lambda: None, products_after=0)
            plgpu.commit_smem()
            plgpu.barrier_arrive(self.result_ready.at[warpgroup])

    def send(
        self,
        steps: Int[Array, ""],
        warpgroup: Int[Array, ""],
        adder: Callable[[Array, pl.Slice], Callable[[Ref], None]],
    ) -> None:
        """Adds each of a warpgroup's results to the sum in global memory, which is all that a spare warp does.

        `adder(step, columns)` returns the function that adds one result.
        """

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            add = adder(step, pl.ds(warpgroup * HALF, HALF))
            plgpu.barrier_wait(self.result_ready.at[warpgroup])
            add(self.results.at[warpgroup])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            pl.when(step + 1 < steps)(lambda: plgpu.barrier_arrive(self.result_sent.at[warpgroup]))

        plgpu.wait_smem_to_gmem(0)

    def _multiply(
        self, step: Array, warpgroup: Array, k: Ref, start_products: Callable[[], None], products_after: int
    ) -> None:
        def multiply(result: Ref) -> None:
            pl.when(step >= 0)(lambda: plgpu.barrier_wait(self.d_scores_ready.at[step & 1]))
            plgpu.wgmma(result, self.d_scores.at[step & 1].transpose((1, 0)), k.at[:, pl.ds(warpgroup * HALF, HALF)])
            start_products()
            pl.when(step > 0)(lambda: plgpu.barrier_wait(self.result_sent.at[warpgroup]))
            self.results[warpgroup] = plgpu.wgmma_accumulator_load(result, wait_n=products_after)

        pl.run_scoped(multiply, plgpu.ACC((HALF, HALF), jnp.float32))

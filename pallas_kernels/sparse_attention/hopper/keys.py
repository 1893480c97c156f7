"""Walks a query tile's list for the forward and dQ kernels, in steps that each gather one or more granules.

Any pooled keys follow the list, as further steps of the same size.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.sparse_attention.hopper.pipeline import Ring
from pallas_kernels.sparse_attention.pooled_keys import PooledKeys
from pallas_kernels.sparse_attention.selection import Selection, count_full_slots, split_granules
from pallas_kernels.tiles import TILE


class Walk(NamedTuple):
    """Describes the size of a step through a list."""

    granule: int
    pieces: int  # granules a step
    pooled_steps: int

    @property
    def keys(self) -> int:
        return self.granule * self.pieces

    def rings(self, head_dim: int, dtype: jnp.dtype, value_stages: int) -> dict[str, Ring | None]:
        """Declares one ring for keys and one for values, so that the next keys load while the values are in use."""
        return {
            "k_ring": Ring.of(mosaic.operand_buffer((2, self.keys, head_dim), dtype), pieces=self.pieces),
            "v_ring": Ring.of(mosaic.operand_buffer((value_stages, self.keys, head_dim), dtype), pieces=self.pieces),
            "bias_ring": Ring.of(plgpu.SMEM((2, self.keys), jnp.float32)) if self.pooled_steps else None,
        }


class KeyLists(NamedTuple):
    selection: Selection
    full_steps: Int[Array, "B H tiles"] | None  # the leading steps that need no mask. None: all do without
    pooled: PooledKeys | None


def plan_walk(selection: Selection, pooled: PooledKeys | None, granule: int, head_dim: int) -> tuple[Walk, KeyLists]:
    """Chooses the size of a step, and returns it with the lists. Any pooled keys must have been through `for_gpu`."""
    step_keys = TILE if head_dim <= 128 else TILE // 2  # wider heads leave no room for more
    if granule > step_keys:
        selection, granule = split_granules(selection, granule, step_keys), step_keys
    walk = Walk(granule, step_keys // granule, 0 if pooled is None else pooled.k.shape[1] // step_keys)
    if walk.pieces == 1 and selection.key_counts is None:
        return walk, KeyLists(selection, None, pooled)
    return walk, KeyLists(selection, count_full_slots(selection, granule) // walk.pieces, pooled)


@dataclasses.dataclass
class KeyList:
    """Walks this program's list. It reads the lengths once, so make it inside the warpgroup that uses it."""

    walk: Walk
    lists: KeyLists  # of refs
    bias_ring: Ring | None

    def __post_init__(self) -> None:
        counts, full_steps = self.lists.selection.counts, self.lists.full_steps
        self.row = mosaic.program_position(*counts.shape[1:])  # (item, head, tile)
        self.count = counts[self.row]
        self.listed_steps, _ = mosaic.divide(self.count + self.walk.pieces - 1, self.walk.pieces)
        self.steps = self.listed_steps + self.walk.pooled_steps
        self.full_steps = None if full_steps is None else full_steps[self.row]

    def feed(self, k: Ref, v: Ref, k_ring: Ring, v_ring: Ring) -> None:
        """Copies each step's keys and values into the rings, which is all that the copying warpgroup does."""
        item, head = self.row[:2]

        @pl.loop(0, self.listed_steps)
        def _(step: Array) -> None:
            runs = [pl.ds(self._granule(slot) * self.walk.granule, self.walk.granule) for slot in self._slots(step)]
            k_ring.fill(step, [k.at[item, rows, head] for rows in runs])
            v_ring.fill(step, [v.at[item, rows, head] for rows in runs])

        if self.walk.pooled_steps:
            self._feed_pooled_keys(k_ring, v_ring)
        k_ring.drain(self.steps)
        v_ring.drain(self.steps)

    def add_bias(self, step: Int[Array, ""], scores: Float[Array, "64 keys"]) -> Float[Array, "64 keys"]:
        """Adds the bias to the scores of pooled keys, and returns those of listed keys as they are."""
        ring = self.bias_ring
        if ring is None:
            return scores

        def biased() -> Array:
            (bias,) = ring.acquire(step - self.listed_steps)
            result = scores + mosaic.along_columns(plgpu.load(bias, layout=mosaic.PER_COLUMN), scores)
            plgpu.commit_smem()  # or the copy engine could overwrite the buffer before these loads have read it
            ring.release(step - self.listed_steps)
            return result

        return lax.cond(step >= self.listed_steps, biased, lambda: scores)

    def mask(self, step: Int[Array, ""], scores: Float[Array, "64 keys"], fill: float) -> Float[Array, "64 keys"]:
        """Replaces the scores of padding and of unused slots by `fill`."""
        if self.full_steps is None:
            return scores

        def masked() -> Array:
            key_counts, granule = self.lists.selection.key_counts, self.walk.granule
            column = mosaic.positions((scores.shape[0], scores.shape[1]), axis=1)
            real = column < (self.count - step * self.walk.pieces) * granule
            if key_counts is not None:
                for piece, slot in enumerate(self._slots(step)):
                    real_keys = key_counts[*self.row[:2], self._granule(slot)]
                    real &= (column < piece * granule + real_keys) | (column >= (piece + 1) * granule)
            return jnp.where(real, scores, fill)

        return lax.cond((step >= self.full_steps) & (step < self.listed_steps), masked, lambda: scores)

    def _feed_pooled_keys(self, k_ring: Ring, v_ring: Ring) -> None:
        item, head = self.row[:2]
        pooled, bias_ring, walk = self.lists.pooled, self.bias_ring, self.walk
        assert pooled is not None and bias_ring is not None

        @pl.loop(0, walk.pooled_steps)
        def _(step: Array) -> None:
            runs = [pl.ds(slot * walk.granule, walk.granule) for slot in self._slots(step)]
            k_ring.fill(self.listed_steps + step, [pooled.k.at[item, rows, head] for rows in runs])
            bias_ring.fill(step, [pooled.bias.at[*self.row, pl.ds(step * walk.keys, walk.keys)]])
            v_ring.fill(self.listed_steps + step, [pooled.v.at[item, rows, head] for rows in runs])

        bias_ring.drain(jnp.int32(walk.pooled_steps))

    def _slots(self, step: Int[Array, ""]) -> list[Int[Array, ""]]:
        return [step * self.walk.pieces + piece for piece in range(self.walk.pieces)]

    def _granule(self, slot: Int[Array, ""]) -> Int[Array, ""]:
        """Returns the granule in a slot. An unused slot repeats the last used one, since its own may hold NaN."""
        return self.lists.selection.indices[*self.row, jnp.minimum(slot, self.count - 1)]

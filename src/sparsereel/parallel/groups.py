"""Names the mesh's axes, and runs collectives among some devices of the context axis, inside `shard_map`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Int
from pallas_kernels.tiles import count_runs
from sparsereel.parallel.moves import move_rows

DATA, CONTEXT = "data", "context"


class Group(NamedTuple):
    """Runs collectives among the devices in this device's row of `ranks`. Every row does so at once."""

    ranks: Int[np.ndarray, "groups members"]

    @property
    def size(self) -> int:
        return self.ranks.shape[1]

    @property
    def member(self) -> Int[Array, ""]:
        """Returns this device's position in its group."""
        return jnp.asarray(np.argsort(self.ranks, axis=None) % self.size)[lax.axis_index(CONTEXT)]

    @property
    def others(self) -> Int[Array, " others"]:
        """Returns the other members, in order."""
        places = jnp.arange(self.size - 1)
        return places + (places >= self.member)

    def place_among_others(self, member: Array, seen_from: Array) -> Array:
        """Returns where `member` stands in another's `others`. For a member seen from itself, it is any valid place."""
        return jnp.minimum(member - (member > seen_from), self.size - 2)

    def swap(self, x: Array) -> Array:
        """Sends `x[m]` to member m, and stacks what each member sent. XLA overlaps it only on this leading axis."""
        return x if self.size == 1 else lax.all_to_all(x, CONTEXT, 0, 0, axis_index_groups=self.groups, tiled=True)

    def whole_video(self, x: Array, tiles: Int[Array, "members tiles"], run: int, length: int) -> Array:
        """Joins the members' `x` along axis 1, in the model's order. Each holds `tiles`, in rows of `run` tokens."""
        parts = x[None] if self.size == 1 else lax.all_gather(x, CONTEXT, axis_index_groups=self.groups)
        return in_model_order(parts, tiles, run, length)

    @property
    def groups(self) -> list[list[int]] | None:
        return self.ranks.tolist() if len(self.ranks) > 1 else None


def in_model_order(parts: Array, tiles: Int[Array, "members tiles"], run: int, length: int) -> Array:
    """Joins the members' parts, stacked as [members, B, rows, ...], into the whole video with no padding."""
    by_tile = parts.swapaxes(0, 1).reshape(parts.shape[1], tiles.size, TILE // run, *parts.shape[3:])
    in_order = move_rows(by_tile, tiles.ravel(), count_runs(length), 1)
    return lax.collapse(in_order, 1, 3)[:, : count_runs(length, run)]


def real_tokens(tiles: Int[Array, "*tiles"], length: int) -> Int[Array, "*tiles"]:
    """Returns how many tokens of each of these tiles are not padding, in a video of `length` tokens."""
    return jnp.clip(length - TILE * tiles, 0, TILE)

"""Implements sequence-wise parallelism: each device fetches the key tiles that it reads straight from their owners.

There is room for every tile, so no shape depends on what is wanted, and only the wanted tiles travel. Both ends of a
transfer work out its layout from the same table of requests.
"""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Bool, Float, Int
from sparsereel.parallel.groups import Group
from sparsereel.parallel.moves import invert, move_rows
from sparsereel.parallel.plan import Split
from sparsereel.parallel.ragged import ragged_swap

type _Buffer = Float[Array, "others*items 2 128 D"]
type _RemoteKeys = Float[Array, "B others*N H D"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileExchange:
    """Routes keys and values among a sequence group's devices. An item is one tile of one head of one sample."""

    split: Split = dataclasses.field(metadata={"static": True})
    packing: Int[Array, "others items"]  # where each of this device's items goes in the buffer that it sends
    unpacking: Int[Array, " others*items"]  # which of the others' items each row of the received buffer is
    sent: Int[Array, " members"]  # how many items go to each member
    received: Int[Array, " members"]

    @classmethod
    def request(cls, wanted: Bool[Array, "B H all_tiles"], split: Split) -> "TileExchange":
        """Tells each owner which of its tiles are wanted, and returns the routes that deliver them.

        `wanted` numbers the tiles member by member, and holds none of this member's own.
        """
        (batch, heads, _), group = wanted.shape, Group(split.ranks.T)
        incoming = wanted.reshape(batch * heads, group.size, -1).swapaxes(0, 1).reshape(group.size, -1)
        outgoing = group.swap(incoming)
        arrivals = _pack(incoming[group.others]).ravel()
        unpacking = invert(arrivals, len(arrivals))
        return cls(split, _pack(outgoing[group.others]), unpacking, outgoing.sum(-1), incoming.sum(-1))

    def pack(self, k: Float[Array, "B N H D"], v: Float[Array, "B N H D"]) -> _Buffer:
        """Returns the buffer that this device sends."""
        items = jnp.stack([x.swapaxes(1, 2).reshape(-1, TILE, x.shape[-1]) for x in (k, v)], axis=1)
        return move_rows(items, self.packing, self.packing.size, 0)

    def send(self, buffer: _Buffer, *, back: bool = False) -> _Buffer:
        """Sends a buffer, and returns the one received. With `back` it travels the other way."""
        sizes = (self.received, self.sent) if back else (self.sent, self.received)
        return ragged_swap(Group(self.split.ranks.T), buffer, *sizes)

    def unpack(self, received: _Buffer, like: Float[Array, "B N H D"]) -> tuple[_RemoteKeys, _RemoteKeys]:
        """Returns the keys and values of each other member in turn. The tiles that were not fetched hold 0."""
        batch, tokens, heads, dim = like.shape
        items = move_rows(received, self.unpacking, len(received), 0)
        by_member = (x.reshape(-1, batch, heads, tokens, dim) for x in jnp.unstack(items, axis=1))
        k, v = (x.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, dim) for x in by_member)
        return k, v


def _pack(chosen: Bool[Array, "others items"]) -> Int[Array, "others items"]:
    """Returns each item's place in a buffer: the chosen fill their segment in order, and the rest go past the end."""
    starts = jnp.arange(0, chosen.size, chosen.shape[1])
    return jnp.where(chosen, starts[:, None] + chosen.cumsum(-1) - 1, chosen.size)

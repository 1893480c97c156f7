"""Counts the bytes that each scheme's exchange sends in one layer's forward pass.

Collectives of a fixed size are compiled on CPU devices. Our ragged exchange is run there, on tiles that hold their own
numbers, and must deliver every tile that is wanted. Its bytes are those of the sizes that it gives the collective.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from pallas_kernels import TILE
from pallas_kernels.lowrank_topk.api import lowrank_topk
from pallas_kernels.shapes import Array, Bool, Int
from sparsereel.experiments.benchmarks import collectives
from sparsereel.parallel.groups import CONTEXT, Group
from sparsereel.parallel.head_exchange import HeadExchange
from sparsereel.parallel.plan import Split
from sparsereel.parallel.selections import Selections, count_reads
from sparsereel.parallel.shared_top_k import select_in_group
from sparsereel.parallel.tile_exchange import TileExchange

type _Wanted = Bool[np.ndarray, "samples readers H owners tiles"]

_TAG = np.int16  # as wide as bfloat16, which a CPU's collectives may widen


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Counts the bytes that a device sends on average, with a method for each scheme of context parallelism."""

    devices: int
    heads: int
    tiles: int  # on each device
    head_dim: int

    def selection(self, rank: int, slots: int) -> int:
        """Returns the bytes of the low-rank vectors and the lists, which either sparse scheme trades to select."""
        tiles, budgets = jnp.arange(self.devices * self.tiles).reshape(self.devices, -1), jnp.full(self.heads, slots)

        def select(q_low: Array, k_low: Array, budgets: Array) -> tuple[Array, Array]:
            return lowrank_topk(q_low.astype(float), k_low.astype(float), budgets, slots=slots, backend="xla")

        def exchange(k_low: Array) -> tuple[Array, Array]:
            return select_in_group(select, k_low[:, ::TILE], k_low, budgets, self._group, tiles, TILE * tiles.size)

        return self._count(exchange, self._keys(rank))

    def pooled_keys(self, granule: int) -> int:
        """Returns the bytes of the granules' mean keys and values, which either sparse scheme gathers too."""
        means = self._keys(self.head_dim)[:, :, ::granule]
        return self._count(lambda *means: lax.all_gather(means, CONTEXT), means, means)

    def ulysses(self) -> int:
        def exchange(*qkv: Array) -> list[Array]:
            heads = HeadExchange(self._group, math.ceil(self.heads / self.devices), jnp.arange(self.heads))
            q, k, v = map(heads.spread, qkv)
            return [heads.collect(q), k, v]

        return self._count(exchange, *[self._keys(self.head_dim)] * 3)

    def dense_ring(self) -> int:
        def exchange(k: Array, v: Array) -> list[Array]:
            held = [jnp.stack([k, v])]
            for _ in range(1, self.devices):
                held.append(lax.ppermute(held[-1], CONTEXT, [(n, (n + 1) % self.devices) for n in range(self.devices)]))
            return held

        return self._count(exchange, *[self._keys(self.head_dim)] * 2)

    def sparse_ring(self, selections: Selections, placement: Sequence[int]) -> float:
        """Returns the bytes of an ideal ring, in which a tile goes only as far as its last reader, with no padding."""
        wanted, devices = self._wanted(selections, placement), np.arange(self.devices)
        either_way = ((way * (devices[:, None] - devices) % self.devices)[:, None, :, None] for way in (1, -1))
        hops = min((wanted * distance).max(axis=1).sum() for distance in either_way)
        return self._tile_bytes * hops / (len(wanted) * self.devices) + self._requests(wanted)

    def routed(self, selections: Selections, placement: Sequence[int]) -> float:
        """Returns the bytes of the exchange that training and sampling use."""

        def exchange(k: Array, own: Array) -> tuple[Array, Array]:
            routes = self._request(own)
            remote = jnp.concatenate(routes.unpack(routes.send(routes.pack(k, k)), k), axis=-1)
            by_tile = remote.reshape(self.devices - 1, self.tiles, TILE, self.heads, 2).transpose(3, 0, 1, 2, 4)
            places = self._group.place_among_others(jnp.arange(self.devices), self._group.member)
            return jnp.stack([by_tile.min((-2, -1)), by_tile.max((-2, -1))], axis=-1)[:, places], routes.sent.sum()

        program, wanted, sent = self._on_devices(exchange), self._wanted(selections, placement), []
        for sample in wanted:
            delivered, items = jax.device_get(program(self._keys(1), sample))
            if not (delivered == self._tags()[..., None])[sample].all():
                raise SystemExit("sparsereel: an exchange did not deliver a tile that was wanted")
            sent.append(items)
        return self._tile_bytes * float(np.mean(sent)) + self._requests(wanted)

    @property
    def _group(self) -> Group:
        return Group(np.arange(self.devices)[None])

    @property
    def _tile_bytes(self) -> int:
        return 2 * TILE * self.head_dim * np.dtype(_TAG).itemsize

    def _request(self, own: Bool[Array, "H owners tiles"]) -> TileExchange:
        return TileExchange.request(own.reshape(1, self.heads, -1), Split(1, self.devices, self.heads))

    def _requests(self, wanted: _Wanted) -> int:
        return self._count(self._request, wanted[0])

    def _wanted(self, selections: Selections, placement: Sequence[int]) -> _Wanted:
        read = count_reads(selections, placement, self.devices).swapaxes(1, 2) > 0
        return read.reshape(*read.shape[:3], self.devices, -1) & ~np.eye(self.devices, dtype=bool)[:, None, :, None]

    def _tags(self) -> Int[np.ndarray, "H owners tiles"]:
        return (np.arange(self.heads * self.devices * self.tiles) % 32749 + 1).reshape(self.heads, self.devices, -1)

    def _keys(self, dim: int) -> Int[np.ndarray, "owners 1 N H D"]:
        by_token = self._tags().astype(_TAG).transpose(1, 2, 0).repeat(TILE, axis=1)
        return np.broadcast_to(by_token[:, None, :, :, None], (self.devices, 1, *by_token.shape[1:], dim))

    def _count(self, function: Callable[..., Any], *by_device: np.ndarray) -> int:
        return collectives.bytes_sent(self._on_devices(function).lower(*by_device).compile().as_text(), self.devices)

    def _on_devices(self, function: Callable[..., Any]) -> Any:
        def on_device(*arrays: Array) -> Any:
            return jax.tree.map(lambda x: x[None], function(*(x[0] for x in arrays)))

        mesh, spec = Mesh(np.array(jax.devices("cpu")[: self.devices]), (CONTEXT,)), PartitionSpec(CONTEXT)
        return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))

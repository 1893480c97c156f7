"""Compiles each scheme's exchange for one layer's forward pass on CPU devices, and counts the bytes that it sends.

The sparse schemes are run too, on tiles that hold their own numbers, and must deliver every tile that is wanted.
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
from sparsereel.parallel.moves import invert, move_rows
from sparsereel.parallel.plan import Split, round_capacity
from sparsereel.parallel.selecting import select_in_group
from sparsereel.parallel.selections import Selections, count_reads, measure_demand
from sparsereel.parallel.tile_exchange import TileExchange

type _Wanted = Bool[np.ndarray, "samples readers H owners tiles"]

_TAG = np.int16  # as wide as bfloat16, which a CPU's collectives may widen


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Counts the bytes that one device sends, with a method for each scheme of context parallelism."""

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
                held.append(self._pass_on(held[-1]))
            return held

        return self._count(exchange, *[self._keys(self.head_dim)] * 2)

    def sparse_ring(self, selections: Selections, placement: Sequence[int]) -> int:
        """Returns the bytes of a ring whose hops carry what later devices want, turning the way that sends less."""
        either_way = (
            self._wanted(selections, np.reshape(placement, (self.devices, -1))[::way].ravel()) for way in (1, -1)
        )
        wanted = min(either_way, key=lambda wanted: sum(self._ring_capacities(wanted)))
        capacities, count = self._ring_capacities(wanted), self.devices

        def exchange(k: Array, v: Array, own: Array) -> Array:
            everyones, me = lax.all_gather(own, CONTEXT), lax.axis_index(CONTEXT)

            def places(owner: Array, hop: int) -> Array:
                later = everyones[(owner + jnp.arange(hop, count)) % count, :, owner].any(axis=0).ravel()
                return jnp.where(later, later.cumsum() - 1, len(later))

            held = [jnp.stack([x.swapaxes(1, 2).reshape(-1, TILE, x.shape[-1]) for x in (k, v)], axis=1)]
            for hop, size in enumerate(capacities, start=1):
                received = self._pass_on(move_rows(held[-1], places((me - hop + 1) % count, hop), size, 0))
                held.append(move_rows(received, invert(places((me - hop) % count, hop), size), len(held[0]), 0))
            by_owner = jnp.stack(held)[(me - jnp.arange(count)) % count]
            return by_owner.reshape(count, self.heads, self.tiles, -1).swapaxes(0, 1)

        return self._deliver(exchange, wanted)

    def routed(self, selections: Selections, placement: Sequence[int]) -> int:
        """Returns the bytes of the exchange that training and sampling use."""
        wanted, split = self._wanted(selections, placement), Split(1, self.devices, self.heads)
        demand = measure_demand(wanted.sum(-1).swapaxes(1, 2), split, [list(range(self.heads))])
        split = split.fitted_to(demand, len(placement))

        def exchange(k: Array, v: Array, own: Array) -> Array:
            routes = TileExchange.request(own.reshape(1, self.heads, -1), split)
            remote = jnp.concatenate(routes.unpack(routes.send(routes.pack(k, v)), k), axis=-1)
            by_head = remote[0].swapaxes(0, 1).reshape(self.heads, split.capacities[0], -1)
            return by_head[jnp.arange(self.heads)[:, None], routes.positions[0]].reshape(*own.shape, -1)

        return self._deliver(exchange, wanted)

    @property
    def _group(self) -> Group:
        return Group(np.arange(self.devices)[None])

    def _pass_on(self, x: Array) -> Array:
        return self._group.receive(x, np.roll(np.arange(self.devices), 1))

    def _wanted(self, selections: Selections, placement: Any) -> _Wanted:
        read = count_reads(selections, placement, self.devices).swapaxes(1, 2) > 0
        return read.reshape(*read.shape[:3], self.devices, -1) & ~np.eye(self.devices, dtype=bool)[:, None, :, None]

    def _ring_capacities(self, wanted: _Wanted) -> list[int]:
        def carried(owner: int, hop: int) -> int:
            later = (owner + np.arange(hop, self.devices)) % self.devices
            return int(wanted[:, :, :, owner][:, later].any(axis=1).sum(axis=(1, 2)).max())

        most = self.heads * self.tiles
        return [
            round_capacity(max(carried(owner, hop) for owner in range(self.devices)), most)
            for hop in range(1, self.devices)
        ]

    def _tags(self) -> Int[np.ndarray, "H owners tiles"]:
        return (np.arange(self.heads * self.devices * self.tiles) % 32749 + 1).reshape(self.heads, self.devices, -1)

    def _keys(self, dim: int) -> Int[np.ndarray, "owners 1 N H D"]:
        by_token = self._tags().astype(_TAG).transpose(1, 2, 0).repeat(TILE, axis=1)
        return np.broadcast_to(by_token[:, None, :, :, None], (self.devices, 1, *by_token.shape[1:], dim))

    def _deliver(self, exchange: Callable[..., Array], wanted: _Wanted) -> int:
        def extremes(*arguments: Array) -> Array:
            tiles = exchange(*arguments)
            return jnp.stack([tiles.min(-1), tiles.max(-1)], axis=-1)

        program, keys = self._on_devices(extremes), self._keys(1)
        for sample in wanted:
            if not (np.asarray(program(keys, keys, sample)) == self._tags()[..., None])[sample].all():
                raise SystemExit("sparsereel: an exchange did not deliver a tile that was wanted")
        return self._count(exchange, *[self._keys(self.head_dim)] * 2, wanted[0])

    def _count(self, function: Callable[..., Any], *by_device: np.ndarray) -> int:
        return collectives.bytes_sent(self._on_devices(function).lower(*by_device).compile().as_text(), self.devices)

    def _on_devices(self, function: Callable[..., Any]) -> Any:
        def on_device(*arrays: Array) -> Any:
            return jax.tree.map(lambda x: x[None], function(*(x[0] for x in arrays)))

        mesh, spec = Mesh(np.array(jax.devices("cpu")[: self.devices]), (CONTEXT,)), PartitionSpec(CONTEXT)
        return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))

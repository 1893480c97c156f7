"""Describes one device's share of a batch, inside `shard_map`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Int
from pallas_kernels.tiles import count_runs, pad_to_multiple, run_means, split_runs
from sparsereel.parallel.groups import CONTEXT, DATA, Group, in_model_order, real_tokens
from sparsereel.parallel.moves import move_rows
from sparsereel.sparsity.shard import Shard


class SampleShard(Shard):
    """Stands for a device that holds some of the samples, each of them whole."""

    def own_samples(self, x: Array) -> Array:
        return x.reshape(lax.axis_size(DATA), -1, *x.shape[1:])[lax.axis_index(DATA)]

    def mean(self, tree: Any) -> Any:
        return lax.pmean(tree, (DATA, CONTEXT))


@dataclasses.dataclass(frozen=True)
class TileShard(SampleShard):
    """Stands for a device that holds some of the samples, and some of their tiles."""

    tokens: int
    placement: Int[Array, "devices tiles"]

    def length(self, x: Array, axis: int = 1) -> int:
        return self.tokens

    def run_lengths(self, x: Array, run: int = TILE) -> Int[Array, " runs"]:
        return jnp.clip(real_tokens(self._tiles, self.tokens)[:, None] - jnp.arange(0, TILE, run), 0, run).ravel()

    def run_means(self, x: Array, run: int) -> Array:
        return run_means(x, run, self.run_lengths(x, run)[None])

    def mask(self, x: Array, fill: float, axis: int) -> Array:
        real = (jnp.arange(TILE) < self.run_lengths(x)[:, None]).ravel()
        return jnp.where(real.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)), x, fill)

    def part(self, x: Array, run: int = 1) -> Array:
        tiles = pad_to_multiple(split_runs(x, TILE // run, axis=1), self.placement.size, axis=1)
        return lax.collapse(tiles[:, self._tiles], 1, 3)

    def whole(self, x: Array, run: int = 1, axis: int = 1) -> Array:
        return self._everyone.whole_video(x.swapaxes(1, axis), self.placement, run, self.tokens).swapaxes(1, axis)

    def spread(self, x: Array) -> Array:
        x = pad_to_multiple(x, len(self.placement), axis=2)
        shares = jnp.moveaxis(x.reshape(*x.shape[:2], len(self.placement), -1, *x.shape[3:]), 2, 0)
        return in_model_order(self._everyone.swap(shares), self.placement, 1, self.tokens)

    def collect(self, x: Array, heads: int) -> Array:
        places = jnp.argsort(self.placement, axis=None)[: count_runs(self.tokens)]
        by_tile = move_rows(split_runs(x, TILE, axis=1), places, self.placement.size, 1)
        by_device = self._everyone.swap(by_tile.reshape(len(x), len(self.placement), -1, *x.shape[2:]).swapaxes(0, 1))
        return lax.collapse(jnp.moveaxis(by_device, 0, 2), 2, 4)[:, :, :heads]

    def own_heads(self, x: Array, axis: int) -> Array:
        share = count_runs(x.shape[axis], len(self.placement))
        padded = pad_to_multiple(x, len(self.placement), axis=axis)
        return lax.dynamic_slice_in_dim(padded, share * lax.axis_index(CONTEXT), share, axis)

    def all_heads(self, x: Array, heads: int, axis: int) -> Array:
        return lax.slice_in_dim(lax.all_gather(x, CONTEXT, axis=axis, tiled=True), 0, heads, axis=axis)

    def pick(self, x: Array, rows: Int[Array, "*rows"]) -> Array:
        per_tile = x.shape[1] // len(self._tiles)
        matches = rows[..., None] // per_tile == self._tiles
        here = jnp.where(matches.any(-1), matches.argmax(-1) * per_tile + rows % per_tile, x.shape[1])
        return self.sum(jnp.take(x, here, axis=1, mode="fill", fill_value=0))

    def sum(self, x: Array) -> Array:
        return lax.psum(x, CONTEXT)

    def max(self, x: Array) -> Array:
        return lax.pmax(jax.lax.stop_gradient(x), CONTEXT)

    @property
    def _everyone(self) -> Group:
        return Group(np.arange(len(self.placement))[None])

    @property
    def _tiles(self) -> Int[Array, " tiles"]:
        return self.placement[lax.axis_index(CONTEXT)]

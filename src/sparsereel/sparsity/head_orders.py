"""Gives each head its own order of the tokens, and so its own shape of tiles."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.permutation import Permutation, permuted
from pallas_kernels.shapes import Array, Float, Int
from sparsereel.geometry.token_order import Grid, raster_indices
from sparsereel.sparsity.shard import WHOLE, Shard

type _Heads = Float[Array, "B N H D"]
type _Table = Int[Array | np.ndarray, "shapes N"]


class HeadOrders(NamedTuple):
    """Moves tokens between the order in which a model holds them and each head's own. Which head has which is data."""

    sources: _Table  # for each shape of tile, where the model holds each token of that shape's order
    places: _Table  # the inverse
    shapes: Int[Array | np.ndarray, " H"] | None = None  # each head's row in those, or None if there is only one

    def entering(self, x: _Heads, shard: Shard = WHOLE) -> _Heads:
        """Puts each head's tokens in its own order. A video that is split among devices is traded for heads first."""
        return shard.collect(permuted(shard.spread(x), self.permutation(shard)), x.shape[2])

    def leaving(self, x: _Heads, shard: Shard = WHOLE) -> _Heads:
        """Undoes `entering`."""
        return shard.collect(permuted(shard.spread(x), self.permutation(shard).inverse()), x.shape[2])

    def permutation(self, shard: Shard = WHOLE) -> Permutation:
        """Returns the orders of the heads that `shard.spread` gives this device."""
        shapes = slice(1) if self.shapes is None else shard.own_heads(jnp.asarray(self.shapes), axis=0)
        return Permutation(jnp.asarray(self.sources)[shapes].T, jnp.asarray(self.places)[shapes].T)


@functools.lru_cache(16)
def order_tables(grid: Grid, stretches: tuple[float, ...], held: float | None = None) -> HeadOrders:
    """Returns the orders with these stretches, for tokens that are held with the stretch `held`, or in raster order."""
    sources = np.stack([raster_indices(grid, stretch) for stretch in stretches])
    if held is not None:
        sources = np.argsort(raster_indices(grid, held))[sources]
    return HeadOrders(sources.astype(np.int32), np.argsort(sources).astype(np.int32))

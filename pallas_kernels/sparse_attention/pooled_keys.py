"""Defines pooled keys: each granule that a query tile does not list joins its softmax as one mean key and value."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels.backends import count_multiprocessors
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.sparse_attention.readers import Readers
from pallas_kernels.sparse_attention.selection import Selection, selection_mask
from pallas_kernels.tiles import TILE, count_runs, pad_to_multiple, run_means

type _Means = Float[Array, "B granules H D"]

_MOST_COPIES = 32
_START_COST = 2  # of a dK/dV program, in query tiles that it could have read meanwhile


class PooledKeys(NamedTuple):
    """Holds each granule's mean key and value, and what each query tile adds to their scores."""

    k: _Means
    v: _Means
    # The logarithm of the granule's number of real keys, or -inf if the tile lists the granule or it is empty.
    bias: Float[Array, "B H tiles granules"]

    @classmethod
    def of(cls, k: _Means, v: _Means, key_counts: Int[Array, "*#B_H granules"], lists: Selection) -> "PooledKeys":
        """Takes the granules' means and sizes, and leaves out the granules that each of the lists names."""
        log_counts = jnp.log(key_counts.astype(jnp.float32))[..., None, :]
        return cls(k, v, jnp.where(selection_mask(lists, k.shape[1]), -jnp.inf, log_counts))

    def for_gpu(self, temperature: float) -> "PooledKeys":
        """Pads the granules to whole tiles, and scales the bias so that it can be added to q . k itself."""
        k, v = (pad_to_multiple(x, TILE, axis=1) for x in (self.k, self.v))
        return PooledKeys(k, v, pad_to_multiple(self.bias * temperature, TILE, axis=3, fill=-jnp.inf))


def granule_means(x: Float[Array, "B M H D"], granule: int, key_counts: Int[Array, "B H granules"] | None) -> _Means:
    """Averages each granule's real keys or values. With no `key_counts`, only the last granule may be short."""
    return run_means(x, granule, None if key_counts is None else key_counts.swapaxes(1, 2)).astype(x.dtype)


class PooledCopies(NamedTuple):
    """Holds copies of the pooled keys, for the kernels that sum dK and dV with one program for each tile of keys.

    Every query tile reads the pooled keys, so their few programs would be far too long. Each copy has its own
    programs, and a share of the query tiles.
    """

    k: Float[Array, "B copies_x_granules H D"]
    v: Float[Array, "B copies_x_granules H D"]
    readers: Readers
    copies: int

    @classmethod
    def of(cls, pooled: PooledKeys) -> "PooledCopies":
        """Copies pooled keys that have been padded by `for_gpu`."""
        batch, heads, tiles, granules = pooled.bias.shape
        key_tiles = granules // TILE
        copies = _count_copies(batch * heads * key_tiles, tiles)
        share = count_runs(tiles, copies)
        first = share * jnp.arange(copies, dtype=jnp.int32).repeat(key_tiles)
        readers = jnp.minimum(first[:, None] + jnp.arange(tiles, dtype=jnp.int32), tiles - 1)
        lists = (jnp.broadcast_to(x, (batch, heads, *x.shape)) for x in (readers, jnp.clip(tiles - first, 0, share)))
        k, v = (jnp.tile(x, (1, copies, 1, 1)) for x in (pooled.k, pooled.v))
        return cls(k, v, Readers(*lists, granule_bits=None, key_bits=None), copies)  # type: ignore[misc]

    def summed(self, gradients: Float[Array, "B copies_x_granules H D"], granules: int) -> _Means:
        """Adds up the copies' gradients, and drops the padding."""
        by_copy = gradients.reshape(len(gradients), self.copies, -1, *gradients.shape[2:])
        return lax.slice_in_dim(by_copy.sum(axis=1, dtype=jnp.float32), 0, granules, axis=1).astype(gradients.dtype)


def _count_copies(programs: int, tiles: int) -> int:
    """Returns the number of copies with which the programs, in waves of one on each multiprocessor, end soonest."""

    def duration(copies: int) -> int:
        return count_runs(programs * copies, count_multiprocessors()) * (count_runs(tiles, copies) + _START_COST)

    return min(range(1, min(tiles, _MOST_COPIES) + 1), key=duration)

"""Computes exact attention for a sample of queries, from which the predictor learns and the profiler measures."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import TILE, tile_scores
from pallas_kernels.backends import choose_backend
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import count_runs, run_lengths, split_runs
from sparsereel.sparsity.shard import WHOLE, Shard

_SCORES_AT_ONCE = 2**27  # 512 MB of float32
PADDING_SCORE = -1e30  # finite, so that a granule of nothing but padding has a finite gradient


def sample_queries(
    tokens: int, tiles: int, queries: int, offset: Float[Array, ""]
) -> tuple[Int[Array, " S"], Int[Array, "S Q"]]:
    """Picks evenly spaced query tiles, and evenly spaced queries in each. A random `offset` in [0, 1) shifts both."""

    def spread(count: int, over: Array | int, shift: Array) -> Array:
        return (jnp.arange(count) * over + jnp.minimum(jnp.int32(shift * over), over - 1)) // count

    available = count_runs(tokens)
    chosen = spread(min(tiles, available), available, offset)
    # The queries take the offset's lower digits, so that a tile does not always get the same ones.
    within = spread(queries, run_lengths(tokens)[chosen, None], offset * available * 7 % 1)
    return chosen, chosen[:, None] * TILE + within


def map_sampled_scores[T](
    measure: Callable[[Float[Array, "B H Q N"]], T],
    q: Float[Array, "B N H D"],
    k: Float[Array, "B N H D"],
    queries: Int[Array, "S Q"],
    shard: Shard = WHOLE,
) -> T:
    """Stacks `measure` of each sampled tile's exact scores on this device's keys, a few tiles at a time."""

    def measure_tile(rows: Int[Array, " Q"]) -> T:
        return measure(shard.mask(exact_scores(shard.pick(q, rows), k), PADDING_SCORE, axis=-1))

    return lax.map(measure_tile, queries, batch_size=_tiles_at_once(queries, k))


def sampled_mass(
    q: Float[Array, "B N H D"],
    k: Float[Array, "B N H D"],
    queries: Int[Array, "S Q"],
    granule: int,
    shard: Shard = WHOLE,
    backend: str = "auto",
) -> Float[Array, "S B H granules"]:
    """Returns the share of attention that each granule gets from each row of these queries."""
    reasons = tile_scores.unsupported_reasons(k)
    if granule != TILE or backend in ("xla", "triton") or choose_backend("tile_scores", "auto", reasons) != "hopper":
        return map_sampled_scores(lambda scores: granule_mass(scores, granule, shard), q, k, queries, shard)

    def measure_tiles(rows: Int[Array, "tiles Q"]) -> Float[Array, "tiles B H granules"]:
        mass = shard.softmax(tile_scores.hopper(shard.pick(q, rows.ravel()), k, shard.run_lengths(k)))
        by_tile = mass.reshape(*mass.shape[:2], *rows.shape, -1).mean(axis=3)
        return jnp.moveaxis(shard.whole(by_tile, granule, axis=3), 2, 0)

    together = _tiles_at_once(queries, k[:, ::TILE])
    return lax.collapse(lax.map(measure_tiles, queries.reshape(-1, together, queries.shape[1])), 0, 2)


def tile_mass(
    q: Float[Array, "B N H D"], k: Float[Array, "B N H D"], tiles: Int[Array, " S"], granule: int
) -> Float[Array, "S B H granules"]:
    """Returns the share of attention that each granule gets from all the real queries of each of these tiles."""

    def measure_tile(rows: Int[Array, " Q"]) -> Float[Array, "B H granules"]:
        mass = jax.nn.softmax(granule_scores(exact_scores(jnp.take(q, rows, axis=1, mode="clip"), k), granule))
        return mass.mean(axis=2, where=rows[:, None] < q.shape[1])

    queries = tiles[:, None] * TILE + jnp.arange(TILE)
    return lax.map(measure_tile, queries, batch_size=_tiles_at_once(queries, k))


def exact_scores(q: Float[Array, "B Q H D"], k: Float[Array, "B N H D"]) -> Float[Array, "B H Q N"]:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest", preferred_element_type=jnp.float32)
    return scores / math.sqrt(q.shape[-1])


def granule_scores(scores: Float[Array, "*rows N"], granule: int) -> Float[Array, "*rows granules"]:
    return jax.nn.logsumexp(split_runs(scores, granule, axis=-1, fill=-jnp.inf), axis=-1)


def granule_mass(scores: Float[Array, "B H Q N"], granule: int, shard: Shard = WHOLE) -> Float[Array, "B H granules"]:
    """Returns the share of these queries' attention that each granule of keys gets."""
    return shard.whole(shard.softmax(granule_scores(scores, granule)).mean(axis=2), granule, axis=2)


def mass_by_budget(
    mass: Float[Array, "S B H granules"], ranking: Float[Array, "S B H granules"]
) -> Float[Array, "H granules"]:
    """Returns, as entry b, the mean mass in the b + 1 granules that `ranking` puts highest."""
    _, best_first = lax.sort_key_val(-ranking, mass)
    return best_first.mean(axis=(0, 1)).cumsum(axis=-1)


def _tiles_at_once(queries: Int[Array, "S Q"], k: Float[Array, "B N H D"]) -> int:
    fitting = max(1, _SCORES_AT_ONCE // (queries.shape[1] * math.prod(k.shape[:3])))
    return max(n for n in range(1, len(queries) + 1) if n <= fitting and len(queries) % n == 0)

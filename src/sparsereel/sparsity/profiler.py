"""Measures how sparse one layer's attention is, and how well its predictor ranks, on a share of the query tiles."""

import math

import jax.numpy as jnp
from jax import lax

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Bool, Float
from pallas_kernels.tiles import count_runs
from sparsereel.sparsity.config import SparsityConfig
from sparsereel.sparsity.mass import map_sampled_scores, mass_by_budget, sample_queries, sampled_mass
from sparsereel.sparsity.measured import Profile
from sparsereel.sparsity.predictor import Predictor
from sparsereel.sparsity.rules import AttentionInputs
from sparsereel.sparsity.shard import WHOLE, Shard

_FEWEST_TILES = 4
_CRITICAL_QUERIES = _FEWEST_TILES * TILE  # at any length, since the bisection reads their scores a dozen times
_BISECTIONS = 12


def profile_attention(
    predictor: Predictor, inputs: AttentionInputs, offset: Float[Array, ""], config: SparsityConfig
) -> Profile:
    """Measures exact attention on the query tiles that `offset`, in [0, 1), picks."""
    shard = predictor.context.shard
    q, k, tokens = inputs.q, inputs.k, shard.length(inputs.q)
    tile_count = max(_FEWEST_TILES, math.ceil(config.profile_share * count_runs(tokens)))
    tiles, queries = sample_queries(tokens, tile_count, TILE, offset)
    mass = sampled_mass(q, k, queries, config.granule, shard, predictor.context.backend)
    _, few = sample_queries(tokens, tile_count, count_runs(_CRITICAL_QUERIES, max(len(tiles), _FEWEST_TILES)), offset)
    critical = map_sampled_scores(lambda scores: critical_share(scores, config.mass, shard), q, k, few, shard)
    best = mass_by_budget(mass, mass)
    if predictor.rule.fills_budgets:
        predicted = mass_by_budget(mass, predictor.scores(inputs, tiles))
    else:
        predicted = best * _recall(mass, predictor.listed(inputs, tiles))[:, None]
    return shard.mean(Profile(critical.mean(axis=(0, 1, 3)), best, predicted))


def _recall(mass: Float[Array, "S B H granules"], listed: Bool[Array, "S B H granules"]) -> Float[Array, " H"]:
    """Returns the mass in each head's lists, over that in the best lists of the same lengths."""
    is_among_best = jnp.arange(mass.shape[-1]) < listed.sum(-1, keepdims=True)
    most = (jnp.sort(mass, descending=True) * is_among_best).sum((0, 1, 3))
    return (mass * listed).sum((0, 1, 3)) / jnp.maximum(most, jnp.finfo(mass.dtype).tiny)


def critical_share(scores: Float[Array, "*rows N"], mass: float, shard: Shard = WHOLE) -> Float[Array, "*rows"]:
    """Returns the share of keys, most probable first, that holds `mass`. It bisects, so that no row is sorted."""
    keys, weights = shard.length(scores, axis=-1), shard.softmax(scores)

    def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = jnp.sqrt(low * high)
        enough = shard.sum(jnp.where(weights > middle[..., None], weights, 0).sum(-1)) >= mass
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    # All keys below the lower bound together hold less than 1 - mass.
    largest = shard.max(weights.max(-1))
    _, threshold = lax.fori_loop(0, _BISECTIONS, bisect, (jnp.full_like(largest, max(1 - mass, 1e-6) / keys), largest))
    above = weights > threshold[..., None]
    at_threshold = jnp.ceil((mass - shard.sum(jnp.where(above, weights, 0).sum(-1))) / threshold)
    return jnp.minimum((shard.sum(above.sum(-1)) + at_threshold) / keys, 1)

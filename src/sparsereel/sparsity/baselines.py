"""Defines the selection rules that learn nothing, against which the learned ones are judged."""

import dataclasses
import math

import jax.numpy as jnp

from pallas_kernels.shapes import Array, Float, Int
from sparsereel.sparsity.mass import tile_mass
from sparsereel.sparsity.rules import AttentionInputs, LowRank, LowRankRule, SelectionContext, SelectionRule, Weights


@dataclasses.dataclass(frozen=True)
class PooledRule(LowRankRule):
    """Scores a granule by its mean key against the tile's mean query, at full rank."""

    def project(self, weights: Weights, inputs: AttentionInputs, context: SelectionContext) -> LowRank:
        q, k = inputs.q, inputs.k
        means = context.granule_means(k).astype(k.dtype).repeat(context.granule, axis=1)
        return (context.tile_means(q) / math.sqrt(q.shape[-1])).astype(q.dtype), means[:, : k.shape[1]]


@dataclasses.dataclass(frozen=True)
class OracleRule(SelectionRule):
    """Ranks by exact attention mass, so no choice keeps more. It costs more than dense attention."""

    def scores(
        self, weights: Weights, inputs: AttentionInputs, tiles: Int[Array, " S"], context: SelectionContext
    ) -> Float[Array, "B H S granules"]:
        mass = jnp.moveaxis(tile_mass(inputs.q, inputs.k, tiles, context.granule), 0, 2)
        return jnp.log(jnp.maximum(mass, jnp.finfo(mass.dtype).tiny))


@dataclasses.dataclass(frozen=True)
class EveryKeyRule(LowRankRule):
    """Scores a granule by each of its keys against the tile's mean query, so that a sharp match is not lost."""

    def project(self, weights: Weights, inputs: AttentionInputs, context: SelectionContext) -> LowRank:
        return (context.tile_means(inputs.q) / math.sqrt(inputs.q.shape[-1])).astype(inputs.q.dtype), inputs.k

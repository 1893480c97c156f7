"""The low-rank predictor of one layer's attention.

It projects the rotated queries and keys, so it sees positions, and learns by cross-entropy against each query tile's
true mass. DSV's own projects the layer's input and fits the scores' direction, which cannot express rotary positions.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import run_lengths, split_runs
from sparsereel.sparsity.config import PredictorConfig
from sparsereel.sparsity.mass import map_sampled_scores, mass_by_budget, sample_queries, tile_mass, tile_scores


class Predictor(NamedTuple):
    query: Float[Array, "H D rank"]
    key: Float[Array, "H D rank"]


class Lesson(NamedTuple):
    """What one step's sample of exact attention says about a predictor."""

    gradients: Predictor
    loss: Float[Array, ""]  # the divergence from the true mass: 0 is perfect
    mass_kept: Float[Array, ""]  # at the current budgets


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def init_predictor(key: Array, heads: int, head_dim: int, rank: int) -> Predictor:
    """One random projection on both sides, whose product already correlates with the true scores."""
    projection = jax.random.rademacher(key, (heads, head_dim, rank), jnp.float32) / math.sqrt(head_dim)
    return Predictor(projection, projection)


def project(
    predictor: Predictor, q: Float[Array, "B N H D"], k: Float[Array, "B N H D"]
) -> tuple[Float[Array, "B tiles H rank"], Float[Array, "B N H rank"]]:
    """The inputs of `lowrank_topk`."""
    tile_means = split_runs(q, TILE, axis=1).sum(axis=2, dtype=jnp.float32) / run_lengths(q.shape[1])[:, None, None]
    q_low = jnp.einsum("bthd,hdr->bthr", tile_means, predictor.query, precision="highest") / math.sqrt(q.shape[-1])
    return q_low.astype(q.dtype), jnp.einsum("bnhd,hdr->bnhr", k, predictor.key.astype(k.dtype), precision="highest")


def predicted_scores(
    q_low: Float[Array, "B tiles H rank"], k_low: Float[Array, "B N H rank"], tiles: Int[Array, " S"]
) -> Float[Array, "S B H tiles"]:
    """What `lowrank_topk` ranks, for these query tiles."""
    scores = jnp.einsum(
        "bshr,bnhr->bhsn", q_low[:, tiles], k_low, precision="highest", preferred_element_type=jnp.float32
    )
    return jnp.moveaxis(tile_scores(scores), 2, 0)


def teach(
    predictor: Predictor,
    q: Float[Array, "B N H D"],
    k: Float[Array, "B N H D"],
    budgets: Int[Array, " H"],
    phase: Float[Array, ""],
    config: PredictorConfig,
) -> Lesson:
    tiles, queries = sample_queries(q.shape[1], config.tiles, config.queries, phase)
    mass = map_sampled_scores(tile_mass, q, k, queries)

    def divergence(predictor: Predictor) -> tuple[Array, Array]:
        scores = predicted_scores(*project(predictor, q, k), tiles)
        return (jax.scipy.special.xlogy(mass, mass) - mass * jax.nn.log_softmax(scores)).sum(-1).mean(), scores

    (loss, scores), gradients = jax.value_and_grad(divergence, has_aux=True)(predictor)
    return Lesson(gradients, loss, mass_by_budget(mass, scores)[jnp.arange(len(budgets)), budgets - 1].mean())

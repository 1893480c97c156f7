"""Defines the base classes of selection rules, which choose the key granules that each query tile reads.

A tile is a run of 128 queries, and a granule is a block of keys that is kept or dropped as one. Both are counted in the
model's token order, in which each run is a compact region of the video.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import TILE, lowrank_topk
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import count_runs, split_runs
from sparsereel.errors import InputError
from sparsereel.extensions import overrides
from sparsereel.geometry.token_order import Grid
from sparsereel.sparsity.mass import PADDING_SCORE, granule_scores
from sparsereel.sparsity.shard import WHOLE, Shard

_KEY_BATCHES = 64

type Weights = dict[str, Array]
type Lists = tuple[Int[Array, "B H tiles slots"], Int[Array, "B H tiles"]]  # indices, and how many of them count
type LowRank = tuple[Float[Array, "B tiles H rank"], Float[Array, "B N H rank"]]  # of the query tiles, and of the keys


class AttentionInputs(NamedTuple):
    """Holds what a block hands to its self-attention."""

    q: Float[Array, "B N H D"]  # after the RMSNorm and RoPE, like k
    k: Float[Array, "B N H D"]
    v: Float[Array, "B N H D"]
    source: Float[Array, "B N W"]  # the normalised and modulated input from which the three were projected


class SampledAttention(NamedTuple):
    """Holds the exact attention of a few queries, from which a rule learns."""

    tiles: Int[Array, " S"]
    queries: Int[Array, "S Q"]  # the tokens that stand for each of those tiles
    mass: Float[Array, "B H S granules"]  # the share of their attention that each granule gets


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectionContext:
    """Tells a rule about the layer that it selects for."""

    budgets: Int[Array, " H"]  # the granules that each head may read, from the profiler or `sparsity.density`
    slots: int  # a static length for the lists, which no budget exceeds
    granule: int = TILE  # the keys in a granule
    grid: Grid | None = None  # the video's frames, rows and columns of tokens
    backend: str = "auto"
    shard: Shard = WHOLE  # only a low-rank rule is ever given less than the whole video

    def count_tiles(self, inputs: AttentionInputs) -> int:
        """Returns the number of query tiles in the whole video."""
        return count_runs(self.shard.length(inputs.q))

    def count_granules(self, inputs: AttentionInputs) -> int:
        """Returns the number of key granules in the whole video."""
        return count_runs(self.shard.length(inputs.k), self.granule)

    def tile_means(self, x: Float[Array, "B N *features"]) -> Float[Array, "B tiles *features"]:
        """Averages each tile's real tokens, in float32."""
        return self.shard.run_means(x, TILE)

    def granule_means(self, x: Float[Array, "B N *features"]) -> Float[Array, "B granules *features"]:
        """Averages each granule's real tokens, in float32."""
        return self.shard.run_means(x, self.granule)


@dataclasses.dataclass(frozen=True)
class SelectionRule:
    """Chooses the keys of a DSV layer. Subclass it as a frozen dataclass, and define `scores`, `select` or both.

    Its methods are traced by `jax.jit`. No gradient passes between a rule and the model.
    """

    # Set this if the rule uses neither `context.grid` nor `inputs.source`. Its tiles are then shaped as ours are.
    takes_any_order: ClassVar[bool] = False

    def init(self, key: Array, heads: int, head_dim: int) -> Weights:
        """Returns one layer's weights as a flat dict, which Adam trains on `loss`. By default there are none."""
        return {}

    def scores(
        self, weights: Weights, inputs: AttentionInputs, tiles: Int[Array, " S"], context: SelectionContext
    ) -> Float[Array, "B H S granules"]:
        """Ranks the granules for these query tiles. A score estimates the logarithm of the granule's attention mass."""
        raise InputError(f"the selection rule {type(self).__name__} must define scores or select")

    def select(self, weights: Weights, inputs: AttentionInputs, context: SelectionContext) -> Lists:
        """Returns every query tile's granules, and how many leading ones it reads. By default, its budget's best.

        The granules that a tile reads must be distinct. The counts may differ from row to row.
        """
        scores = self.scores(weights, inputs, jnp.arange(context.count_tiles(inputs)), context)
        counts = jnp.broadcast_to(context.budgets[:, None], scores.shape[:3]).astype(jnp.int32)
        best = jax.lax.top_k(scores, context.slots)[1]
        in_use = jnp.arange(context.slots) < counts[..., None]
        return jnp.sort(jnp.where(in_use, best, scores.shape[-1] - 1)), counts

    def loss(
        self, weights: Weights, inputs: AttentionInputs, exact: SampledAttention, context: SelectionContext
    ) -> Float[Array, ""]:
        """Returns the KL divergence of the scores' softmax from the exact mass, or 0 for a rule with no scores."""
        if not self.has_scores:
            return jnp.zeros(())
        log_mass = jax.nn.log_softmax(self.scores(weights, inputs, exact.tiles, context))
        # A granule of no mass adds nothing, even if its score is -inf.
        cross_entropy = jnp.where(exact.mass > 0, -exact.mass * log_mass, 0)
        return (jax.scipy.special.xlogy(exact.mass, exact.mass) + cross_entropy).sum(-1).mean()

    @property
    def has_weights(self) -> bool:
        return overrides(self, "init", of=SelectionRule)

    @property
    def has_scores(self) -> bool:
        return overrides(self, "scores", of=SelectionRule)

    @property
    def fills_budgets(self) -> bool:
        """Whether every list has exactly its head's budget of valid granules, and so need not be counted or checked."""
        return not overrides(self, "select", of=SelectionRule)

    @property
    def is_low_rank(self) -> bool:
        """Whether `lowrank_topk` makes its lists, so that devices need exchange only low-rank keys."""
        return False


@dataclasses.dataclass(frozen=True)
class LowRankRule(SelectionRule, abc.ABC):
    """Scores a granule by the log-sum-exp of its keys' products with the query tile, after a projection of both.

    Subclass it and define `project`, and `init` if that has weights. Selection then runs in one fused kernel.
    """

    @abc.abstractmethod
    def project(self, weights: Weights, inputs: AttentionInputs, context: SelectionContext) -> LowRank:
        """Returns a vector for each query tile and one for each key, in the type of `inputs.q`.

        Under a mesh it sees one device's tokens, so it may mix tokens only through `context.tile_means` and
        `context.granule_means`.
        """

    def scores(
        self, weights: Weights, inputs: AttentionInputs, tiles: Int[Array, " S"], context: SelectionContext
    ) -> Float[Array, "B H S granules"]:
        q_low, k_low = self.project(weights, inputs, context)
        shard, granule = context.shard, context.granule
        products = _products(shard.pick(q_low, tiles), k_low)
        scores = granule_scores(shard.mask(products, PADDING_SCORE, axis=-1), granule)
        return shard.whole(scores, granule, axis=3)

    def select(self, weights: Weights, inputs: AttentionInputs, context: SelectionContext) -> Lists:
        if overrides(self, "scores", of=LowRankRule):
            return super().select(weights, inputs, context)
        return top_granules(*self.project(weights, inputs, context), context.budgets, context)

    @property
    def fills_budgets(self) -> bool:
        return not overrides(self, "select", of=LowRankRule)

    @property
    def is_low_rank(self) -> bool:
        return self.fills_budgets and not overrides(self, "scores", of=LowRankRule)


def _products(q_low: Float[Array, "B S H rank"], k_low: Float[Array, "B N H rank"]) -> Float[Array, "B H S N"]:
    """Multiplies a few tiles' vectors by every key's, in float32.

    The keys are split into batches. Otherwise the queries' gradient would be one long sum for each head, and a GPU
    would run it on a few of its cores.
    """
    keys = split_runs(k_low, count_runs(k_low.shape[1], _KEY_BATCHES), axis=1)
    queries = jnp.broadcast_to(q_low[:, None], (*keys.shape[:2], *q_low.shape[1:])).astype(jnp.float32)
    products = jnp.einsum("bcshr,bcnhr->bhscn", queries, keys.astype(jnp.float32), precision="highest")
    return jax.lax.collapse(products, 3)[..., : k_low.shape[1]]


def top_granules(
    q_low: Float[Array, "B tiles H rank"],
    k_low: Float[Array, "B N H rank"],
    budgets: Int[Array, " H"],
    context: SelectionContext,
) -> Lists:
    """Selects each head's budget of granules from low-rank vectors."""
    backend = selection_backend(context.backend)
    return lowrank_topk(q_low, k_low, budgets, slots=context.slots, granule=context.granule, backend=backend)


def selection_backend(attention_backend: str) -> str:
    """Returns the backend that selects for this one. Selection has no Triton kernel."""
    return "xla" if attention_backend == "triton" else attention_backend

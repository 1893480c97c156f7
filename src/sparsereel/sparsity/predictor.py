"""Runs a layer's predictor, which is a selection rule with that layer's weights."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Bool, Float, Int
from pallas_kernels.tiles import count_runs
from sparsereel.errors import InputError
from sparsereel.sparsity.baselines import OracleRule, PooledRule
from sparsereel.sparsity.head_orders import HeadOrders
from sparsereel.sparsity.learned import PaperRule, RotaryRule
from sparsereel.sparsity.lists import ListCheck, check_values, clipped, listed_mask, require_shapes
from sparsereel.sparsity.mass import mass_by_budget, sample_queries, sampled_mass
from sparsereel.sparsity.rules import (
    AttentionInputs,
    Lists,
    LowRank,
    SampledAttention,
    SelectionContext,
    SelectionRule,
    Weights,
)
from sparsereel.sparsity.shard import WHOLE

RULES: dict[str, type] = {"rotary": RotaryRule, "paper": PaperRule, "pooled": PooledRule, "oracle": OracleRule}
SELECTION = "selection"  # the remat name of a layer's lists


class PredictorGradients(NamedTuple):
    """Holds the predictor's loss and gradients, on one step's sample of exact attention."""

    gradients: Weights
    loss: Float[Array, ""]  # 0 is perfect
    mass_kept: Float[Array, ""]  # the share of that attention which its lists hold


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def init_predictor(rule: SelectionRule, key: Array, heads: int, head_dim: int) -> Weights:
    """Draws one layer's weights, and checks that checkpoints and predictor files can hold them."""
    weights = rule.init(key, heads, head_dim)
    if not (isinstance(weights, dict) and all(hasattr(x, "dtype") for x in weights.values())):
        raise InputError(f"{type(rule).__name__}.init must return a flat dict of arrays")
    for name in weights:
        if not str(name).isidentifier():
            raise InputError(f"{type(rule).__name__}.init cannot name a weight {name!r}: choose another identifier")
    return weights


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Selects, ranks, and gives its own gradients. Under a mesh it gathers the video for a rule that needs that."""

    rule: SelectionRule
    weights: Weights
    context: SelectionContext
    orders: HeadOrders | None = None  # if the heads have their own shapes of tile
    is_given_tiles: bool = False  # whether the block has already put q, k and v in those orders

    def in_tiles(self, inputs: AttentionInputs) -> AttentionInputs:
        """Returns a layer's inputs with each head's tokens in its own order, as the other methods take them."""
        if self.orders is None or self.is_given_tiles:
            return inputs
        q, k, v = (self.orders.entering(x, self.context.shard) for x in (inputs.q, inputs.k, inputs.v))
        return AttentionInputs(q, k, v, source=None)  # type: ignore[arg-type]

    def from_tiles(self, out: Float[Array, "B N H D"]) -> Float[Array, "B N H D"]:
        """Returns the heads' outputs in the order in which the layers hold the tokens."""
        return out if self.orders is None else self.orders.leaving(out, self.context.shard)

    def on_whole_video(self) -> "Predictor":
        """Returns this predictor for inputs that have been gathered."""
        return dataclasses.replace(self, context=dataclasses.replace(self.context, shard=WHOLE))

    def project(self, inputs: AttentionInputs) -> LowRank:
        """Returns the vectors of this device's tiles and keys, for a rule that `is_low_rank`."""
        return self.rule.project(self.weights, jax.lax.stop_gradient(inputs), self.context)  # type: ignore[attr-defined]

    def select(self, inputs: AttentionInputs) -> tuple[Lists, ListCheck | None]:
        """Returns the whole video's lists, and their check unless the rule is known to fill its budgets."""
        inputs = jax.tree.map(self.context.shard.whole, jax.lax.stop_gradient(inputs))
        with jax.named_scope("select_keys"):
            lists = self.rule.select(self.weights, inputs, self.on_whole_video().context)
        if self.rule.fills_budgets:
            return kept_for_backward(lists), None
        batch, tokens, heads, _ = inputs.q.shape
        owner, granules = f"{type(self.rule).__name__}.select", count_runs(tokens, self.context.granule)
        require_shapes(lists, (batch, heads, count_runs(tokens)), "batch, heads, query tiles", owner)
        lists = jnp.asarray(lists[0]), jnp.asarray(lists[1])
        return kept_for_backward(clipped(lists, granules)), check_values(lists, granules)

    def scores(self, inputs: AttentionInputs, tiles: Int[Array, " S"]) -> Float[Array, "S B H granules"]:
        """Ranks the granules for these query tiles. A rule with no scores ranks those that it lists above the rest."""
        if not self.rule.has_scores:
            return self.listed(inputs, tiles).astype(jnp.float32)
        inputs, context = self._for_rule(inputs)
        scores = self.rule.scores(self.weights, inputs, tiles, context)
        batch, _, heads, _ = inputs.q.shape
        wanted = batch, heads, len(tiles), context.count_granules(inputs)
        if jnp.shape(scores) != wanted:
            raise InputError(
                f"{type(self.rule).__name__}.scores must give [batch, heads, the given tiles, granules] = {wanted}, "
                f"not {jnp.shape(scores)}"
            )
        return jnp.moveaxis(scores, 2, 0)

    def listed(self, inputs: AttentionInputs, tiles: Int[Array, " S"]) -> Bool[Array, "S B H granules"]:
        """Marks the granules that these query tiles read."""
        (indices, counts), _ = self.select(inputs)
        granules = self.context.count_granules(inputs)
        return jnp.moveaxis(listed_mask((indices[:, :, tiles], counts[:, :, tiles]), granules), 2, 0)

    def sample_attention(self, inputs: AttentionInputs, offset: Array, tiles: int, queries: int) -> SampledAttention:
        """Computes exact attention for so many tiles, and so many queries in each. `offset`, in [0, 1), picks them."""
        shard, granule = self.context.shard, self.context.granule
        chosen, rows = sample_queries(shard.length(inputs.q), tiles, queries, offset)
        mass = sampled_mass(inputs.q, inputs.k, rows, granule, shard, self.context.backend)
        return SampledAttention(chosen, rows, jnp.moveaxis(mass, 0, 2))

    def gradients(self, inputs: AttentionInputs, offset: Array, tiles: int, queries: int) -> PredictorGradients:
        """Returns the rule's loss and gradients on a sample of exact attention, averaged over the devices."""
        inputs, budgets = jax.lax.stop_gradient(inputs), self.context.budgets
        exact = self.sample_attention(inputs, offset, tiles, queries)
        mass = jnp.moveaxis(exact.mass, 2, 0)
        if self.rule.fills_budgets:
            kept = mass_by_budget(mass, self.scores(inputs, exact.tiles))[jnp.arange(len(budgets)), budgets - 1]
        else:
            kept = (mass * self.listed(inputs, exact.tiles)).sum(-1)
        rule_inputs, context = self._for_rule(inputs)
        loss, gradients = jax.value_and_grad(self.rule.loss)(self.weights, rule_inputs, exact, context)
        return self.context.shard.mean(PredictorGradients(gradients, loss, kept.mean()))

    def own_rows(self, lists: Lists) -> tuple[Int[Array, "B tiles H slots"], Int[Array, "B tiles H 1"]]:
        """Returns this device's tiles of the whole video's lists, with their axes in the order of the queries'."""
        indices, counts = (self.context.shard.part(x.swapaxes(1, 2), TILE) for x in (lists[0], lists[1][..., None]))
        return indices, counts

    def _for_rule(self, inputs: AttentionInputs) -> tuple[AttentionInputs, SelectionContext]:
        if self.rule.is_low_rank:
            return inputs, self.context
        return jax.tree.map(self.context.shard.whole, inputs), self.on_whole_video().context


def kept_for_backward(lists: Lists) -> Lists:
    """Names the lists for remat. Made again, a near-tie could give the backward pass other keys."""
    indices, counts = lists
    return checkpoint_name(indices, SELECTION), checkpoint_name(counts, SELECTION)

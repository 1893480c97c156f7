"""Gives sparse attention to any JAX or Flax video model, in the place of `jax.nn.dot_product_attention`."""

import functools

import jax
from flax import nnx

from pallas_kernels.shapes import Array, Float
from sparsereel.errors import InputError
from sparsereel.geometry.token_order import Grid
from sparsereel.sparsity.config import PredictorConfig
from sparsereel.sparsity.drop_in_arguments import GlobalTokens, call_for, check_settings, with_predictor
from sparsereel.sparsity.layer_pattern import LayerPattern
from sparsereel.sparsity.learned import RotaryRule
from sparsereel.sparsity.predictor import init_predictor
from sparsereel.sparsity.raster_attention import ByHead, Call, Heads, Mask, orders_of, predictor_for, rule_inputs
from sparsereel.sparsity.sharded_attention import attend_on_shards, for_each_query_head


def sparse_attention(
    q: Float[Array, "B N H D"],
    k: Float[Array, "B N key_heads D"],
    v: Float[Array, "B N key_heads D"],
    *,
    grid: Grid,
    density: float | None = None,
    pattern: LayerPattern | None = None,
    global_tokens: GlobalTokens = 0,
    global_mask: Mask = None,
    scale: float | None = None,
    dropped_keys: str | None = None,
) -> Float[Array, "B N H D"]:
    """Attends to the share of a video's keys that matters most to each region of it. It needs no training.

    The video is cut into compact tiles of 128 tokens. Each tile of queries reads the tiles of keys whose mean best
    matches its own mean. It is differentiable in reverse mode, and at density 1 it is dense attention.

    Args:
      q, k, v: The video's tokens in raster order, by frame, row and column, between any global ones. Apply any RoPE
        first. k and v may have fewer heads than q (GQA). They may be sharded by batch and by heads.
      grid: The video's frames, rows and columns of tokens.
      density: The share of the video's key tiles that each query tile reads, rounded up to whole tiles.
      pattern: What `calibrate` found for this layer, in the place of `density`.
      global_tokens: How many tokens, such as text, read everything and are read by all: a count of those before the
        video, or (before, after).
      global_mask: [batch, before + after], and False for padding, which no query reads.
      scale: The factor on the scores, which is D ** -0.5 by default.
      dropped_keys: With "pooled", the default, each tile that is not read joins the softmax as its mean key and
        value. "first_order" also corrects for how the query would lean within those tiles. With "ignored", the
        softmax covers only the tiles that are read. Under a pattern the default is "first_order", with its gains.
    """
    layout = {"grid": grid, "global_tokens": global_tokens, "scale": scale}
    call, heads = call_for(q, k, v, global_mask, density=density, pattern=pattern, dropped_keys=dropped_keys, **layout)  # type: ignore[arg-type]
    return attend_on_shards(call, heads, global_mask, q, k, v)


class SparseAttention(nnx.Module):
    """Attends as `sparse_attention` does, with a predictor that learns which keys matter.

    No gradient passes between the predictor and the model. Train it on `loss`, by adding that to the model's own or
    with an optimizer of its own: Adam at a rate of 3e-3 to 1e-2 suits it.
    """

    def __init__(
        self,
        heads: int,
        head_dim: int,
        *,
        density: float,
        rngs: nnx.Rngs,
        rank: int = PredictorConfig.rank,
        global_tokens: GlobalTokens = 0,
        scale: float | None = None,
        dropped_keys: str = "pooled",
    ) -> None:
        """`heads` counts the query heads, and `rank` is that of the predictor's projections in each."""
        if min(heads, head_dim, rank) < 1:
            raise InputError(f"heads, head_dim and rank must be 1 or more, not {heads}, {head_dim} and {rank}")
        self.density, self.global_tokens, self.scale, self.dropped_keys = density, global_tokens, scale, dropped_keys
        check_settings(density, None, global_tokens, scale, dropped_keys)
        weights = init_predictor(RotaryRule(rank), rngs.params(), heads, head_dim)
        self.query, self.key = nnx.Param(weights["query"]), nnx.Param(weights["key"])

    def __call__(self, q: Heads, k: Heads, v: Heads, *, grid: Grid, global_mask: Mask = None) -> Heads:
        """Attends as `sparse_attention` does, to the keys that the predictor chooses."""
        return attend_on_shards(*self._call_for(q, k, v, global_mask, grid), global_mask, q, k, v)

    def loss(self, q: Heads, k: Heads, *, grid: Grid, key: Array) -> Float[Array, ""]:
        """Returns the predictor's KL divergence from exact attention, on a few queries that the random `key` picks."""
        return _loss(*self._call_for(q, k, k, None, grid), *jax.lax.stop_gradient((q, k)), key)

    def _call_for(self, q: Heads, k: Heads, v: Heads, mask: Mask, grid: Grid) -> tuple[Call, ByHead]:
        settings = {name: getattr(self, name) for name in ("density", "global_tokens", "scale", "dropped_keys")}
        call, heads = call_for(q, k, v, mask, grid=grid, **settings)
        if q.shape[2:] != self.query.shape[:2]:
            raise InputError(f"this module is for (heads, head_dim) = {self.query.shape[:2]}, and q has {q.shape[2:]}")
        return with_predictor(call, heads, {"query": self.query[...], "key": self.key[...]})


@functools.partial(jax.jit, static_argnums=0)
def _loss(call: Call, heads: ByHead, q: Heads, k: Heads, key: Array) -> Float[Array, ""]:
    video = (orders_of(call, None).entering(x[:, call.video]) for x in (q, for_each_query_head(k, q)))
    inputs, predictor = rule_inputs(call, *video), predictor_for(call, heads)
    exact = predictor.sample_attention(inputs, jax.random.uniform(key), PredictorConfig.tiles, PredictorConfig.queries)
    return call.rule.loss(heads.weights, inputs, exact, predictor.context)

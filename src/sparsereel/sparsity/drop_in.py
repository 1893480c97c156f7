"""Gives sparse attention to any JAX or Flax video model, in the place of `jax.nn.dot_product_attention`."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_kernels import TILE, block_sparse_attention
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tiles import count_runs
from sparsereel.errors import InputError
from sparsereel.geometry.token_order import Grid, from_grid, to_grid
from sparsereel.sparsity.attention import SparseOptions, count_slots, listed_attention, with_scale_folded
from sparsereel.sparsity.baselines import PooledRule
from sparsereel.sparsity.config import DROPPED_KEYS, PredictorConfig
from sparsereel.sparsity.learned import RotaryRule
from sparsereel.sparsity.pattern import budget_for
from sparsereel.sparsity.predictor import Predictor, init_predictor
from sparsereel.sparsity.rules import AttentionInputs, SelectionContext, SelectionRule, Weights

type _Heads = Float[Array, "B N H D"]


class _Options(NamedTuple):
    rule: SelectionRule
    density: float
    global_tokens: int
    scale: float | None
    dropped_keys: str


def sparse_attention(
    q: Float[Array, "B N H D"],
    k: Float[Array, "B N key_heads D"],
    v: Float[Array, "B N key_heads D"],
    *,
    grid: Grid,
    density: float,
    global_tokens: int = 0,
    scale: float | None = None,
    dropped_keys: str = "pooled",
) -> Float[Array, "B N H D"]:
    """Attends to the share of a video's keys that matters most to each region of it. It needs no training.

    The video is cut into compact tiles of 128 tokens. Each tile of queries reads the tiles of keys whose mean best
    matches its own mean. It is differentiable in reverse mode, and at density 1 it is dense attention.

    Args:
      q, k, v: `global_tokens` tokens, and then the video's in raster order: by frame, row and column. Apply any RoPE
        first. k and v may have fewer heads than q, as in grouped-query attention (GQA).
      grid: The video's frames, rows and columns of tokens.
      density: The share of the video's key tiles that each query tile reads, rounded up to whole tiles.
      global_tokens: The leading tokens, such as text or a class token, which read everything and are read by all.
      scale: The factor on the scores, which is D ** -0.5 by default.
      dropped_keys: With "pooled", each tile that is not read joins the softmax as its mean key and value, weighted by
        its number of keys. "first_order" also corrects for how the query would lean within those tiles. With
        "ignored", the softmax covers only the tiles that are read.
    """
    options = _checked(PooledRule(), density, global_tokens, scale, dropped_keys)
    return _attend(options, _check_inputs(q, k, v, grid, global_tokens), {}, q, k, v)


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
        global_tokens: int = 0,
        scale: float | None = None,
        dropped_keys: str = "pooled",
    ) -> None:
        """`heads` counts the query heads, and `rank` is that of the predictor's projections in each."""
        if min(heads, head_dim, rank) < 1:
            raise InputError(f"heads, head_dim and rank must be 1 or more, not {heads}, {head_dim} and {rank}")
        self.density, self.global_tokens, self.scale, self.dropped_keys = density, global_tokens, scale, dropped_keys
        self.rank = rank
        weights = init_predictor(self._options().rule, rngs.params(), heads, head_dim)
        self.query, self.key = nnx.Param(weights["query"]), nnx.Param(weights["key"])

    def __call__(self, q: _Heads, k: _Heads, v: _Heads, *, grid: Grid) -> _Heads:
        """Attends as `sparse_attention` does, to the keys that the predictor chooses."""
        grid = _check_inputs(q, k, v, grid, self.global_tokens)
        return _attend(self._options(), grid, self._weights(q), q, k, v)

    def loss(self, q: _Heads, k: _Heads, *, grid: Grid, key: Array) -> Float[Array, ""]:
        """Returns the predictor's KL divergence from exact attention, on a few queries that the random `key` picks."""
        grid = _check_inputs(q, k, k, grid, self.global_tokens)
        return _loss(self._options(), grid, self._weights(q), *jax.lax.stop_gradient((q, k)), key)

    def _options(self) -> _Options:
        return _checked(RotaryRule(self.rank), self.density, self.global_tokens, self.scale, self.dropped_keys)

    def _weights(self, q: _Heads) -> Weights:
        if q.shape[2:] != self.query.shape[:2]:
            raise InputError(f"this module is for (heads, head_dim) = {self.query.shape[:2]}, and q has {q.shape[2:]}")
        return {"query": self.query[...], "key": self.key[...]}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend(options: _Options, grid: Grid, weights: Weights, q: _Heads, k: _Heads, v: _Heads) -> _Heads:
    leading, scale = options.global_tokens, options.scale
    k, v = (_for_each_query_head(x, q) for x in (k, v))
    video_q, video_k, video_v = (_in_tile_order(x[:, leading:], grid) for x in (q, k, v))
    predictor = _predictor(options, grid, weights, q)
    lists, _ = predictor.select(_rule_inputs(video_q, video_k, scale)._replace(v=video_v))
    tiles = count_runs(math.prod(grid))
    dropped_keys = options.dropped_keys if budget_for(options.density, tiles) < tiles else "ignored"
    sparse = SparseOptions("auto", TILE, predictor.context.slots, dropped_keys=dropped_keys)
    always = (k[:, :leading], v[:, :leading]) if leading else None
    out = listed_attention(video_q, video_k, video_v, lists, sparse, always, scale)
    out = to_grid(out, grid).reshape(out.shape)
    return jnp.concatenate([_read_everything(q[:, :leading], k, v, scale), out], axis=1) if leading else out


@functools.partial(jax.jit, static_argnums=(0, 1))
def _loss(options: _Options, grid: Grid, weights: Weights, q: _Heads, k: _Heads, key: Array) -> Float[Array, ""]:
    video_q, video_k = (_in_tile_order(x[:, options.global_tokens :], grid) for x in (q, _for_each_query_head(k, q)))
    inputs, predictor = _rule_inputs(video_q, video_k, options.scale), _predictor(options, grid, weights, q)
    exact = predictor.sample_attention(inputs, jax.random.uniform(key), PredictorConfig.tiles, PredictorConfig.queries)
    return options.rule.loss(weights, inputs, exact, predictor.context)


def _predictor(options: _Options, grid: Grid, weights: Weights, q: _Heads) -> Predictor:
    tiles = count_runs(math.prod(grid))
    budget = int(budget_for(options.density, tiles))
    context = SelectionContext(budgets=jnp.full(q.shape[2], budget), slots=count_slots(tiles, budget), grid=grid)
    return Predictor(options.rule, weights, context)


def _rule_inputs(q: _Heads, k: _Heads, scale: float | None) -> AttentionInputs:
    return AttentionInputs(with_scale_folded(q, scale), k, None, None)  # type: ignore[arg-type]


def _read_everything(q: _Heads, k: _Heads, v: _Heads, scale: float | None) -> _Heads:
    rows, key_tiles = (len(q), q.shape[2], count_runs(q.shape[1])), count_runs(k.shape[1])
    every_tile = jnp.broadcast_to(jnp.arange(key_tiles), (*rows, key_tiles))
    return block_sparse_attention(q, k, v, every_tile, jnp.full(rows, key_tiles), scale=scale)


def _in_tile_order(x: _Heads, grid: Grid) -> _Heads:
    return from_grid(x.reshape(len(x), *grid, *x.shape[2:]))


def _for_each_query_head(x: Float[Array, "B N key_heads D"], q: _Heads) -> _Heads:
    return jnp.repeat(x, q.shape[2] // x.shape[2], axis=2)


def _checked(
    rule: SelectionRule, density: float, global_tokens: int, scale: float | None, dropped_keys: str
) -> _Options:
    if any(isinstance(x, jax.core.Tracer) for x in (density, global_tokens, scale)):
        raise InputError("density, global_tokens and scale must be Python numbers: under jit, make them static")
    if not 0 < density <= 1:
        raise InputError(f"density must lie in (0, 1], not {density}")
    if not isinstance(global_tokens, int | np.integer) or global_tokens < 0:
        raise InputError(f"global_tokens must be a whole number of 0 or more, not {global_tokens}")
    if scale is not None and not 0 < scale < math.inf:
        raise InputError(f"scale must be positive and finite, not {scale}")
    if dropped_keys not in DROPPED_KEYS:
        raise InputError(f"dropped_keys must be one of {', '.join(DROPPED_KEYS)}, not {dropped_keys!r}")
    return _Options(rule, float(density), int(global_tokens), None if scale is None else float(scale), dropped_keys)


def _check_inputs(q: _Heads, k: _Heads, v: _Heads, grid: Grid, global_tokens: int) -> Grid:
    """Returns the grid as a tuple of Python integers."""
    if len(grid) != 3 or not all(isinstance(side, int | np.integer) and side > 0 for side in grid):
        raise InputError(f"grid must be three positive, static sizes (frames, rows, columns), not {grid}")
    frames, rows, columns = map(int, grid)
    if not (q.ndim == k.ndim == 4 and k.shape == v.shape and (*q.shape[:2], q.shape[3]) == (*k.shape[:2], k.shape[3])):
        raise InputError(
            "q, k and v must be [batch, tokens, heads, dim], and only q's heads may differ; "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    if q.shape[2] % k.shape[2]:
        raise InputError(f"q's {q.shape[2]} heads must be a multiple of the {k.shape[2]} of k and v")
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise InputError(f"q, k and v must share one floating type; got {q.dtype}, {k.dtype} and {v.dtype}")
    if q.shape[1] != (wanted := global_tokens + frames * rows * columns):
        raise InputError(
            f"{global_tokens} global tokens and the grid {grid} make {wanted} tokens, and q has {q.shape[1]}"
        )
    return frames, rows, columns

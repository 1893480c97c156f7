"""Computes sparse attention on tokens as other models hold them: a video in raster order, between global tokens."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels import TILE, block_sparse_attention
from pallas_kernels.shapes import Array, Bool, Float, Int
from pallas_kernels.tiles import count_runs, pad_to_multiple, run_lengths
from sparsereel.geometry.token_order import Grid
from sparsereel.sparsity import first_order
from sparsereel.sparsity.attention import pooled_shares
from sparsereel.sparsity.head_orders import HeadOrders, order_tables
from sparsereel.sparsity.predictor import Predictor
from sparsereel.sparsity.rules import AttentionInputs, Lists, SelectionContext, SelectionRule, Weights

type Heads = Float[Array, "B N H D"]
type Mask = Bool[Array, "B before_and_after"] | None


class Call(NamedTuple):
    """Holds what is static in a call. Each value compiles once."""

    rule: SelectionRule
    grid: Grid
    global_tokens: tuple[int, int]  # before the video, and after it
    scale: float | None
    dropped_keys: str
    slots: int
    stretches: tuple[float, ...]  # that the heads' tiles may have

    @property
    def video(self) -> slice:
        return slice(self.global_tokens[0], self.global_tokens[0] + math.prod(self.grid))


class ByHead(NamedTuple):
    """Holds each head's settings as arrays, so that all of a model's layers share one compilation."""

    budgets: Int[Array, " H"]
    shapes: Int[Array, " H"] | None  # places in `Call.stretches`, or None if that has only one
    gains: Float[Array, " H"]
    weights: Weights  # of the rule, each with the heads first


class Keys(NamedTuple):
    """Holds the global keys, in tiles of their own, and then the video's."""

    k: Heads
    v: Heads
    counts: Int[Array, "B 1 tiles"] | None  # of the real keys at the start of each tile
    global_tiles: int


def attend(call: Call, heads: ByHead, mask: Mask, q: Heads, k: Heads, v: Heads) -> Heads:
    """Attends sparsely within the video, and densely to and from the global tokens. All have the same heads."""
    orders = orders_of(call, heads.shapes)
    video_q, video_k, video_v = (orders.entering(x[:, call.video]) for x in (q, k, v))
    keys = with_global_keys(call, mask, (k, v), (video_k, video_v))
    out, shares = attend_in_tiles(call, heads, video_q, video_k, keys)
    if shares is not None:
        out = first_order.corrected(out, scaled(video_q, call), video_k, video_v, shares * heads.gains, TILE)
    out = orders.leaving(out)
    if not keys.global_tiles:
        return out
    before, after = jnp.split(read_everything(_global_part(q, call), keys, call), [call.video.start], axis=1)
    return jnp.concatenate([before, out, after], axis=1)


def attend_in_tiles(
    call: Call, heads: ByHead, q: Heads, k: Heads, keys: Keys
) -> tuple[Heads, Float[Array, "B tiles H"] | None]:
    """Returns the output without the first-order term, and any shares that it needs. q and k are the video's."""
    lists, _ = predictor_for(call, heads).select(rule_inputs(call, q, k))
    dropped_keys = "ignored" if call.dropped_keys == "ignored" else "pooled"
    options: dict[str, Any] = {"key_counts": keys.counts, "scale": call.scale, "dropped_keys": dropped_keys}
    indices, counts = _after_global_tiles(lists, keys.global_tiles)
    out, lse = block_sparse_attention(q, keys.k, keys.v, indices, counts, return_lse=True, **options)
    return out, pooled_shares(scaled(q, call), k, lse, lists, TILE) if call.dropped_keys == "first_order" else None


def read_everything(q: Heads, keys: Keys, call: Call) -> Heads:
    rows, tiles = (len(q), q.shape[2], count_runs(q.shape[1])), count_runs(keys.k.shape[1])
    lists = jnp.broadcast_to(jnp.arange(tiles), (*rows, tiles)), jnp.full(rows, tiles)
    return block_sparse_attention(q, keys.k, keys.v, *lists, key_counts=keys.counts, scale=call.scale)


def with_global_keys(call: Call, mask: Mask, whole: tuple[Heads, Heads], video: tuple[Heads, Heads]) -> Keys:
    """Puts the global keys and values of `whole` before the video's, with each sample's padding at their end."""
    if not (length := sum(call.global_tokens)):
        return Keys(*video, None, 0)
    own, lengths = [_global_part(x, call) for x in whole], jnp.full(len(video[0]), length)
    if mask is not None:
        real_first, lengths = jnp.argsort(~mask, axis=1)[..., None, None], mask.sum(axis=1)
        own = [jnp.take_along_axis(jnp.where(mask[..., None, None], x, 0), real_first, axis=1) for x in own]
    k, v = (jnp.hstack([pad_to_multiple(x, TILE, axis=1), rest]) for x, rest in zip(own, video, strict=True))
    in_video = jnp.tile(run_lengths(video[0].shape[1]), (len(k), 1))
    counts = jnp.clip(lengths[:, None] - TILE * jnp.arange(count_runs(length)), 0, TILE)
    return Keys(k, v, jnp.hstack([counts, in_video])[:, None], count_runs(length))


def predictor_for(call: Call, heads: ByHead) -> Predictor:
    return Predictor(call.rule, heads.weights, SelectionContext(budgets=heads.budgets, slots=call.slots))


def rule_inputs(call: Call, q: Heads, k: Heads) -> AttentionInputs:
    return AttentionInputs(scaled(q, call), k, None, None)  # type: ignore[arg-type]


def scaled(q: Heads, call: Call) -> Heads:
    """Returns the queries that give the same scores under the usual scale."""
    return q if call.scale is None else q * (call.scale * math.sqrt(q.shape[-1]))


def orders_of(call: Call, shapes: Int[Array, " H"] | None) -> HeadOrders:
    return order_tables(call.grid, call.stretches)._replace(shapes=shapes)


def _global_part(x: Heads, call: Call) -> Heads:
    return jnp.hstack([x[:, : call.video.start], x[:, call.video.stop :]])


def _after_global_tiles(lists: Lists, tiles: int) -> Lists:
    indices, counts = lists
    first = jnp.broadcast_to(jnp.arange(tiles), (*counts.shape, tiles))
    return jnp.concatenate([first, tiles + indices], axis=-1), tiles + counts

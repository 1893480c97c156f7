"""Computes a layer's attention across the context axis, inside `shard_map`.

Its two extremes are head-wise parallelism (Ulysses) and sequence-wise parallelism, in which devices trade key tiles.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import TILE
from pallas_kernels.dense import dense_attention
from pallas_kernels.scatter import scatter
from pallas_kernels.shapes import Array, Bool, Float, Int
from pallas_kernels.sparse_attention.pooled_keys import PooledKeys
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import count_runs, run_lengths, run_means
from sparsereel.parallel.groups import Group, real_tokens
from sparsereel.parallel.head_exchange import HeadExchange
from sparsereel.parallel.mesh_shards import TileShard
from sparsereel.parallel.plan import Split
from sparsereel.parallel.shared_top_k import select_in_group
from sparsereel.parallel.tile_exchange import TileExchange
from sparsereel.parallel.two_part_attention import Part, attend_to_part, two_part_attention
from sparsereel.sparsity import first_order
from sparsereel.sparsity.attention import SparseOptions
from sparsereel.sparsity.lists import ListCheck, listed_mask
from sparsereel.sparsity.predictor import Predictor, kept_for_backward
from sparsereel.sparsity.rules import AttentionInputs, Lists, top_granules

type _Heads = Float[Array, "B N H D"]


class ParallelAttention(NamedTuple):
    """Computes one device's share of a layer's attention, under a split."""

    heads: HeadExchange
    sequence: Group
    split: Split
    tiles: Int[Array, "members tiles"]  # that each member of the sequence group holds, once the heads are exchanged
    shard: TileShard

    @classmethod
    def create(cls, shard: TileShard, split: Split, head_places: Int[Array, " H"]) -> "ParallelAttention":
        heads = HeadExchange(Group(split.ranks), split.head_slots, head_places)
        return cls(heads, Group(split.ranks.T), split, lax.collapse(shard.placement[split.ranks], 1), shard)

    def dense(self, inputs: AttentionInputs) -> Float[Array, "B N H D"]:
        """Computes dense attention on gathered keys. cuDNN's log-sum-exp has no gradient with which to merge parts."""
        q, k, v = map(self.heads.spread, (inputs.q, inputs.k, inputs.v))
        return self.heads.collect(dense_attention(q, self._whole_video(k), self._whole_video(v)))

    def predicted(
        self,
        inputs: AttentionInputs,
        predictor: Predictor,
        options: SparseOptions,
        gains: Float[Array, " H"] | float = 1,
    ) -> tuple[Float[Array, "B N H D"], ListCheck | None]:
        """Returns the output, and any check of the lists."""
        (indices, counts), check = self._select(inputs, predictor)
        q, k, v = map(self.heads.spread, (inputs.q, inputs.k, inputs.v))
        lengths = real_tokens(self.tiles[self.sequence.member], self.shard.tokens)
        lists = indices, counts * (lengths > 0)
        pooled = self._pooled_keys(inputs, lists, options.granule) if options.dropped_keys != "ignored" else None
        out, lse = self._listed(q, k, v, lists, pooled, options)
        out = self.heads.collect(out)
        if pooled is not None and options.dropped_keys == "first_order":
            mean_q, mean_lse = (run_means(x, TILE, lengths[None]) for x in (q, lse[..., None]))
            shares = first_order.pooled_shares(mean_q, mean_lse, pooled) * (lengths > 0)[:, None]
            shares = self.heads.collect(shares[..., None])[..., 0]
            out = first_order.corrected(out, inputs.q, inputs.k, inputs.v, gains * shares, options.granule, self.shard)
        return out, check

    def _pooled_keys(self, inputs: AttentionInputs, lists: Lists, granule: int) -> PooledKeys:
        """Gathers the means of the whole video's granules, for the heads that this device holds."""
        own_means = (self.shard.run_means(x, granule).astype(x.dtype) for x in (inputs.k, inputs.v))
        k, v = (self._whole_video(self.heads.spread(x), granule) for x in own_means)
        return PooledKeys.of(k, v, run_lengths(self.shard.tokens, granule), Selection(*lists, key_counts=None))

    def _select(self, inputs: AttentionInputs, predictor: Predictor) -> tuple[Lists, ListCheck | None]:
        """Returns the lists of the tiles and heads that this device holds, once the heads are exchanged."""
        if not predictor.rule.is_low_rank:
            whole, check = predictor.select(inputs)
            indices, counts = (self.heads.spread(x).swapaxes(1, 2) for x in predictor.own_rows(whole))
            return (indices, counts[..., 0]), check
        context = predictor.context
        with jax.named_scope("select_keys"):
            q_low, k_low = map(self.heads.spread, predictor.project(inputs))
            select, budgets = functools.partial(top_granules, context=context), self.heads.held(context.budgets)
            lists = select_in_group(select, q_low, k_low, budgets, self.sequence, self.tiles, self.shard.tokens)
        return kept_for_backward(lists), None

    def _listed(
        self, q: _Heads, k: _Heads, v: _Heads, lists: Lists, pooled: PooledKeys | None, options: SparseOptions
    ) -> tuple[_Heads, Float[Array, "B N H"]]:
        """Attends to the listed granules (key blocks), numbered in the model's order, and to any pooled keys."""
        lengths, pieces = real_tokens(self.tiles, self.shard.tokens), TILE // options.granule
        (indices, counts), own_lengths = lists, lengths[self.sequence.member]
        tiles, within = jnp.argsort(self.tiles, axis=None)[indices // pieces], indices % pieces

        def key_counts(lengths: Int[Array, " tiles"]) -> Int[Array, " granules"]:
            return jnp.clip(lengths[:, None] - options.granule * jnp.arange(pieces), 0, options.granule).ravel()

        if self.sequence.size == 1:
            everything = Part((tiles * pieces + within, counts), key_counts(own_lengths), pooled)
            return attend_to_part(options, q, k, v, everything)

        in_use = jnp.arange(indices.shape[-1]) < counts[..., None]
        owners, own_tiles = jnp.divmod(tiles, len(own_lengths))
        local, remote = in_use & (owners == self.sequence.member), in_use & (owners != self.sequence.member)
        wanted = scatter(True, lax.collapse(jnp.where(remote, tiles, lengths.size), 2), lengths.size)
        exchange = TileExchange.request(wanted, self.split)

        def part(tiles: Array, kept: Array, lengths: Array) -> Part:
            return Part(_keep(tiles * pieces + within, kept, lengths.shape[-1] * pieces), key_counts(lengths))

        far_tiles = self.sequence.place_among_others(owners, self.sequence.member) * len(own_lengths) + own_tiles
        far = part(far_tiles, remote, lengths[self.sequence.others].ravel())
        far = far._replace(pooled=pooled)  # like the remote keys, they have to travel first
        return two_part_attention(options, q, k, v, part(own_tiles, local, own_lengths), far, exchange)

    def _whole_video(self, x: Float[Array, "B rows H D"], run: int = 1) -> Float[Array, "B runs H D"]:
        return self.sequence.whole_video(x, self.tiles, run, self.shard.tokens)


def _keep(indices: Int[Array, "B H tiles slots"], kept: Bool[Array, "B H tiles slots"], granules: int) -> Lists:
    """Returns the kept entries, moved to the front of lists with no more slots than there are granules."""
    slots = min(indices.shape[-1], granules)
    return scatter(indices, jnp.where(kept, kept.cumsum(-1) - 1, slots), slots), kept.sum(-1)


def tiles_read(inputs: AttentionInputs, predictor: Predictor) -> Int[Array, "B H tiles bytes"]:
    """Returns the whole video's selections, as `Selections` holds them."""
    context = predictor.context
    shard, is_own = context.shard, predictor.rule.is_low_rank
    if is_own:
        q_low, k_low = predictor.project(inputs)
        indices, counts = top_granules(q_low, shard.whole(k_low), context.budgets, context)
    else:
        (indices, counts), _ = predictor.select(inputs)
    read = listed_mask((indices // (TILE // context.granule), counts), count_runs(shard.length(inputs.k)))
    packed = jnp.packbits(read, axis=-1)
    return shard.whole(packed, TILE, axis=2) if is_own else packed

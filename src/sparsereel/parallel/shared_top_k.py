"""Lets a sequence group select keys without every member receiving every low-rank key.

The members trade their tokens of all heads for the whole video's of a few, select for those, and trade the lists back.
Each head's selection then sees just what it would on one device.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp

from pallas_kernels.shapes import Array, Float, Int
from sparsereel.parallel.groups import Group
from sparsereel.parallel.head_exchange import HeadExchange
from sparsereel.sparsity.rules import Lists

_MOST_PADDING = 1.5  # times the heads. An empty slot takes as long to select for as a head does


def selecting_degree(heads: int, members: int) -> int:
    """Returns among how many members the heads are divided. Members with the same heads gather their keys."""
    divisors = (n for n in range(1, members + 1) if members % n == 0)
    return max(n for n in divisors if n * math.ceil(heads / n) <= _MOST_PADDING * heads)


def select_in_group(
    select: Callable[[Array, Array, Array], Lists],
    q_low: Float[Array, "B own_tiles H rank"],
    k_low: Float[Array, "B N H rank"],
    budgets: Int[Array, " H"],
    group: Group,
    tiles: Int[Array, "members own_tiles"],
    tokens: int,
) -> Lists:
    """Returns this member's rows of `select(q_low, k_low, budgets)` on the whole video of so many `tokens`."""
    degree = selecting_degree(len(budgets), group.size)
    ranks = group.ranks.reshape(len(group.ranks), -1, degree)
    heads = HeadExchange(Group(ranks.reshape(-1, degree)), math.ceil(len(budgets) / degree), jnp.arange(len(budgets)))
    same_heads = Group(ranks.swapaxes(1, 2).reshape(-1, ranks.shape[1]))
    # The keys come in the model's order, so that ties are broken as on one device.
    keys = same_heads.whole_video(heads.spread(k_low), tiles.reshape(same_heads.size, -1), 1, tokens)
    indices, counts = select(heads.spread(q_low), keys, heads.held(budgets))
    indices, counts = (heads.collect(x.swapaxes(1, 2)).swapaxes(1, 2) for x in (indices, counts[..., None]))
    return indices, counts[..., 0]

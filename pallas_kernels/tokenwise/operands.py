"""Defines what a token-wise function may be given besides plain arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_kernels.fp8 import Scaled
from pallas_kernels.shapes import Array, Float

type Tree = Any
type Channels = Float[Array, " W"]  # of one token
# Takes one token's share of each input. Returns that token's results, and its terms of any sums over a sample's tokens.
type Body = Callable[[Tree], tuple[Tree, list[Channels]]]


class Rotary(NamedTuple):
    """Holds RoPE's cosine and sine for each token and channel of a head."""

    cos: Float[Array, "N D"]
    signed_sin: Float[Array, "N D"]  # negative on the first channel of each pair


class Projection(NamedTuple):
    """Holds a linear layer's product, and leaves its bias and any scales to the pass that reads it next."""

    product: Float[Array, "B N W"] | Scaled
    bias: Float[Array, " W"] | None
    channel_scales: Float[Array, " W"] | None = None  # of FP8 weights


def is_rotary(node: Tree) -> bool:
    return isinstance(node, Rotary)


def count_tokens(inputs: Tree) -> int:
    """Returns N, for inputs among which the values of a `Scaled` are padded and its scales are not."""
    arrays = [x for x in jax.tree.leaves(inputs, is_leaf=is_rotary) if not is_rotary(x)]
    return max(x.shape[1] for x in [x for x in arrays if x.ndim == 2] or arrays)

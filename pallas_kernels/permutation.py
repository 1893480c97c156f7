"""Permutes the tokens, in each head by itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.shapes import Array, Float, Int


class Permutation(NamedTuple):
    """Holds a new order of the tokens for each head, or one for all of them."""

    sources: Int[Array, "N H_or_1"]  # where each token of the new order comes from
    places: Int[Array, "N H_or_1"]  # where each token of the old order goes

    def inverse(self) -> "Permutation":
        return Permutation(self.places, self.sources)


@jax.custom_vjp
def permuted(x: Float[Array, "B N *channels"], order: Permutation) -> Float[Array, "B N *channels"]:
    """Permutes every head's tokens in one gather. Its gradient is the opposite gather, and not a sum into zeros."""
    heads = order.sources.shape[1]
    by_row, rows = x.reshape(len(x), x.shape[1] * heads, -1), order.sources * heads + jnp.arange(heads)
    return by_row.at[:, rows].get(mode="promise_in_bounds", wrap_negative_indices=False).reshape(x.shape)


permuted.defvjp(
    lambda x, order: (permuted(x, order), order), lambda order, d_out: (permuted(d_out, order.inverse()), None)
)

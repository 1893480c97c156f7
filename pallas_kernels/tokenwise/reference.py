"""Runs a token-wise function in plain JAX, on any device. XLA fuses what it can of it."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.fp8 import FP8, TOKEN_UNIT
from pallas_kernels.permutation import Permutation, permuted
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tiles import pad_to_multiple
from pallas_kernels.tokenwise.operands import Body, Channels, Rotary, Tree, count_tokens, is_rotary


def map_tokens(body: Body, inputs: Tree, order: Permutation | None) -> tuple[Tree, list[Float[Array, "B 1 W"]]]:
    """Calls `body` on every token, and returns its results, stacked in any `order`, and its sums.

    An input is [B, N, W], or [B, N], or [B, 1, W] if a sample's tokens share it. `body` gets a `Rotary` as a function
    that rotates the token's channels, or with `back=True` undoes that. Results in FP8 are padded as in a `Scaled`.
    """
    leaves, structure = jax.tree.flatten(inputs, is_leaf=is_rotary)
    tokens = count_tokens(inputs)
    is_shared = [not is_rotary(x) and x.shape[1] < tokens for x in leaves]

    def one_token(*own: Tree) -> Tree:
        return body(jax.tree.unflatten(structure, [functools.partial(_rotate, x) if is_rotary(x) else x for x in own]))

    def real_part(x: Tree, shared: bool) -> Tree:
        return x if is_rotary(x) else x[:, 0] if shared else x[:, :tokens]

    one_sample = jax.vmap(one_token, [None if shared else 0 for shared in is_shared])
    arguments = map(real_part, leaves, is_shared)
    results, terms = jax.vmap(one_sample, [None if is_rotary(x) else 0 for x in leaves])(*arguments)
    results = jax.tree.map(lambda x: pad_to_multiple(x, TOKEN_UNIT, axis=1) if x.dtype == FP8 else x, results)
    if order is not None:
        results = jax.tree.map(lambda x: permuted(x, order), results)
    return results, [x.sum(axis=1, keepdims=True) for x in terms]


def _rotate(rotary: Rotary, x: Channels, *, back: bool = False) -> Channels:
    """Rotates adjacent pairs of channels, in each head."""
    heads = x.reshape(-1, len(rotary.cos))
    partners = jnp.flip(heads.reshape(len(heads), -1, 2), axis=-1).reshape(heads.shape)
    turn = partners * rotary.signed_sin
    return (heads * rotary.cos + (-turn if back else turn)).reshape(x.shape)

"""Keeps matrices in bfloat16. Vectors stay in float32: they take no room, and a gain near 1 would round coarsely."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import fp8
from pallas_kernels.shapes import Array, Float, Int
from sparsereel.model.parts import Tree

type RoundingSeed = Int[Array, ""] | np.uint32  # chooses the random bits of one rounding


def is_matrix(path: tuple[Tree, ...]) -> bool:
    return getattr(path[-1], "key", None) == "kernel"


def cast_matrices(weights: Tree, dtype: DTypeLike) -> Tree:
    """Rounds the matrices of some weights, or of their gradients, to the nearest. Nothing is widened."""
    return jax.tree.map_with_path(
        lambda path, x: x.astype(dtype) if is_matrix(path) and x.dtype == jnp.float32 else x, weights
    )


def quantise_matrices(block: Tree) -> Tree:
    """Returns a block's weights with its linear layers' matrices in FP8. Its attention kind's stay as they are."""
    return jax.tree.map_with_path(
        lambda path, x: fp8.Weights.of(x) if is_matrix(path) and path[0].key != "local" else x, block
    )


def widen[T](tree: T) -> T:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, tree)


def round_like[T](tree: T, like: T, seed: RoundingSeed) -> T:
    """Casts to the types of `like` with stochastic rounding, so that changes below the last bit count on average."""
    leaves, structure = jax.tree.flatten(tree)
    rounded = [
        _round_at_random(x, _scramble(jnp.uint32(seed) + index)) if old.dtype == jnp.bfloat16 else x
        for index, (x, old) in enumerate(zip(leaves, jax.tree.leaves(like), strict=True))
    ]
    return jax.tree.unflatten(structure, rounded)


def _round_at_random(x: Float[Array, "*shape"], seed: Int[Array, ""]) -> Float[Array, "*shape"]:
    # A hash of the position fuses into the update. `jax.random` would cost several times the update's own arithmetic.
    position = lax.iota(np.uint32, x.size).reshape(x.shape)
    bits = lax.bitcast_convert_type(x, np.uint32) + (_scramble(position + seed) >> 16)
    rounded = lax.bitcast_convert_type((bits >> 16).astype(np.uint16), jnp.bfloat16)
    return jnp.where(jnp.isnan(x), jnp.nan, rounded)  # the carry could turn a NaN into 0


def _scramble(x: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Hashes each integer, with MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)

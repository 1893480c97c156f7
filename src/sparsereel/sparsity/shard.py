"""Defines how a device reaches the tokens that others hold. `parallel.mesh_shards` has the forms for a mesh."""

from typing import Any

import jax.numpy as jnp

from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import TILE, run_lengths, run_means


class Shard:
    """Stands for one device's part of a batch, which in this base class is all of it. Tokens lie along axis 1."""

    def length(self, x: Array, axis: int = 1) -> int:
        """Returns the number of tokens in the whole video."""
        return x.shape[axis]

    def run_lengths(self, x: Array, run: int = TILE) -> Int[Array, " runs"]:
        """Counts the real tokens in each of this device's tiles, or in each of its granules."""
        return run_lengths(x.shape[1], run)

    def run_means(self, x: Float[Array, "B N *features"], run: int) -> Float[Array, "B runs *features"]:
        """Averages the real tokens of each of those, in float32."""
        return run_means(x, run)

    def own_samples(self, x: Array) -> Array:
        """Returns this device's rows of an array that has one for each sample of the whole batch."""
        return x

    def mask(self, x: Array, fill: float, axis: int) -> Array:
        """Replaces the padding with `fill`."""
        return x

    def part(self, x: Array, run: int = 1) -> Array:
        """Returns this device's share of a whole video, which has an entry every `run` tokens."""
        return x

    def whole(self, x: Array, run: int = 1, axis: int = 1) -> Array:
        """Gathers the whole video from every device's share, which undoes `part`."""
        return x

    def spread(self, x: Float[Array, "B rows H *rest"]) -> Float[Array, "B N own_heads *rest"]:
        """Trades this device's tokens of every head for the whole video of its share of the heads, or of channels.

        Heads of zeros fill up the last shares.
        """
        return x

    def collect(self, x: Float[Array, "B N own_heads *rest"], heads: int) -> Float[Array, "B rows H *rest"]:
        """Undoes `spread`."""
        return x

    def own_heads(self, x: Array, axis: int) -> Array:
        """Returns the share of the heads or channels that `spread` gives this device, of an array that has them all."""
        return x

    def all_heads(self, x: Array, heads: int, axis: int) -> Array:
        """Gathers every device's share of the heads or channels, which undoes `own_heads`."""
        return x

    def pick(self, x: Array, rows: Int[Array, "*rows"]) -> Array:
        """Returns some of the whole video's tokens or tiles, wherever they are held."""
        return x[:, rows]

    def sum(self, x: Array) -> Array:
        """Sums over the devices that share these samples."""
        return x

    def max(self, x: Array) -> Array:
        """Takes the maximum over the devices that share these samples."""
        return x

    def mean(self, tree: Any) -> Any:
        """Averages a pytree over all devices."""
        return tree

    def softmax(self, scores: Float[Array, "*rows keys"]) -> Float[Array, "*rows keys"]:
        """Takes the softmax over all devices' keys."""
        weights = jnp.exp(scores - self.max(scores.max(-1, keepdims=True)))
        return weights / self.sum(weights.sum(-1, keepdims=True))


WHOLE = Shard()

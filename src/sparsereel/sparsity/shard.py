"""What a device asks of the others to see a whole batch. This one holds it all; `parallel` has those that do not."""

from typing import Any

import jax.numpy as jnp

from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import run_lengths


class Shard:
    """Unless an axis is given, `x` has this device's tokens along axis 1."""

    def length(self, x: Array, axis: int = 1) -> int:
        """The tokens of the whole video."""
        return x.shape[axis]

    def tile_lengths(self, x: Array) -> Int[Array, " tiles"]:
        """The real tokens in each of this device's tiles."""
        return run_lengths(x.shape[1])

    def mask(self, x: Array, fill: float, axis: int) -> Array:
        """Replaces the padding."""
        return x

    def part(self, x: Array, run: int = 1) -> Array:
        """This device's share of a whole video, which has an entry every `run` tokens."""
        return x

    def whole(self, x: Array, run: int = 1, axis: int = 1) -> Array:
        """The inverse of `part`."""
        return x

    def pick(self, x: Array, rows: Int[Array, "*rows"]) -> Array:
        """Some of the whole video's tokens or tiles, wherever they are held."""
        return x[:, rows]

    def sum(self, x: Array) -> Array:
        """Over the devices that share these samples, like `max`."""
        return x

    def max(self, x: Array) -> Array:
        return x

    def mean(self, tree: Any) -> Any:
        """Over all devices."""
        return tree

    def softmax(self, scores: Float[Array, "*rows keys"]) -> Float[Array, "*rows keys"]:
        """Over all devices' keys."""
        weights = jnp.exp(scores - self.max(scores.max(-1, keepdims=True)))
        return weights / self.sum(weights.sum(-1, keepdims=True))


WHOLE = Shard()

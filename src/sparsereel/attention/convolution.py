"""Holds the weights of a depthwise 3D convolution, and runs it on a device's share of the channels."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_kernels.depthwise.api import depthwise_convolution
from pallas_kernels.shapes import Array, Float
from sparsereel.geometry.token_order import Grid, to_grid
from sparsereel.sparsity.shard import Shard


class DepthwiseConvolution(nnx.Module):
    def __init__(self, sides: Grid, width: int, rngs: nnx.Rngs, *, zero: bool = False) -> None:
        scale = 0 if zero else np.prod(sides) ** -0.5
        self.kernel = nnx.Param(float(scale) * jax.random.normal(rngs.params(), (*sides, width)))

    def __call__(
        self, x: Float[Array, "B rows W"], grid: Grid, shard: Shard, gain: Float[Array, " W"] | int = 1
    ) -> Float[Array, "B T Y X own_channels"]:
        """Returns the whole video's convolution in this device's share of the channels, from its tokens of all."""
        kernel = shard.own_heads((self.kernel[...].astype(jnp.float32) * gain).astype(x.dtype), axis=3)
        return depthwise_convolution(to_grid(shard.spread(x), grid), kernel)

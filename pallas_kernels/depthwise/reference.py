"""States the depthwise 3D convolution plainly, as XLA's grouped convolution in float32."""

import jax.numpy as jnp
from jax import lax

from pallas_kernels.shapes import Array, Float


def convolve(x: Float[Array, "B T Y X W"], kernel: Float[Array, "frames rows columns W"]) -> Float[Array, "B T Y X W"]:
    """Convolves each channel with its own centred kernel. Values outside the grid are zero."""
    return lax.conv_general_dilated(
        x.astype(jnp.float32),
        kernel.astype(jnp.float32)[..., None, :],
        window_strides=(1, 1, 1),
        padding="SAME",
        dimension_numbers=("NDHWC", "DHWIO", "NDHWC"),
        feature_group_count=x.shape[-1],
        precision="highest",
    ).astype(x.dtype)

"""Multiplies tokens by weights in FP8 (e4m3), with a scale for each token and for each output channel.

Every scale is the power of two that suits its own values, so nothing is kept from one call to the next. cuBLAS takes no
such scales, so a product comes back unscaled, and `tokenwise` applies them in the pass that reads it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.backends import compute_capability
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tiles import pad_to_multiple

FP8 = jnp.float8_e4m3fn
TOKEN_UNIT = 16  # cuBLAS takes multiples of it, and XLA would copy every other operand and result
_HEADROOM = 128  # the largest value becomes 128 to 256, and e4m3 holds up to 448
_SMALLEST_PEAK = 2.0**-100  # so that zeros have a scale too
_EXPONENT_BITS = np.int32(0x7F800000)


class Scaled(NamedTuple):
    """Stands for `values * scales`. The values are in FP8 before a product, and in 16 bits or more after it.

    Its gradient has a scale for each token too, but the other dtype: FP8 for a product's result. JAX gives a gradient
    the types of its primal, so the gradient's values travel in `carrier`, and its scales in `scales`. Two such
    gradients cannot be added, so each `Scaled` may be used only once, by `product` or by `tokenwise`.
    """

    values: Float[Array, "B padded W"]  # with zeros after the N tokens, up to a multiple of `TOKEN_UNIT`
    scales: Float[Array, "B N"]
    carrier: Float[Array, "B padded W"]  # zeros that nothing reads, and so take no memory

    @classmethod
    def of(cls, values: Array, scales: Array, gradient_dtype: DTypeLike) -> "Scaled":
        return cls(values, scales, jnp.zeros(values.shape, gradient_dtype))


class Weights(NamedTuple):
    """Holds a matrix in FP8, which stands for `values.T * scales`. cuBLAS multiplies FP8 only along the last axes."""

    values: Float[Array, "outputs inputs"]
    scales: Float[Array, " outputs"]

    @classmethod
    def of(cls, matrix: Float[Array, "inputs outputs"]) -> "Weights":
        """Quantises a matrix, with no gradient."""
        return cls(*jax.vmap(quantise, 1)(lax.stop_gradient(matrix).astype(jnp.float32)))


def unsupported_device_reason() -> str | None:
    """Returns why this process's device cannot multiply in FP8, or None if it can."""
    if compute_capability() >= 8.9:
        return None
    device = jax.local_devices()[0].device_kind
    return (
        f"it needs an NVIDIA GPU of compute capability 8.9 or more (L40S, RTX 4090, H100), and this device is {device}"
    )


def quantise(x: Float[Array, " W"]) -> tuple[Float[Array, " W"], Float[Array, ""]]:
    """Returns a float32 vector in FP8, and its scale. If a value is not finite, nor is the scale."""
    powers = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & _EXPONENT_BITS, jnp.float32)
    power_of_two = jnp.maximum(powers.max(), _SMALLEST_PEAK)
    return (x * (_HEADROOM / power_of_two)).astype(FP8), power_of_two / _HEADROOM


def product(
    x: Scaled,
    weights: Weights,
    matrix: Float[Array, "inputs outputs"] | None = None,
    adapter: tuple[Float[Array, "inputs rank"], Float[Array, "rank outputs"]] | None = None,
) -> Scaled:
    """Returns x @ (weights + down @ up), still to be multiplied by `weights.scales`.

    The gradient of the weights goes to `matrix`, from which they were quantised. A LoRA's `adapter`, (down, up), is
    multiplied apart from them, since FP8 would round its update away.
    """
    scales = lax.stop_gradient(weights.scales)
    unscaled = None if matrix is None else matrix.astype(jnp.float32) / scales
    return _product(x, weights.values.T, unscaled, None if adapter is None else (adapter[0], adapter[1] / scales))


type _Adapter = tuple[Array, Array] | None


@jax.custom_vjp
def _product(x: Scaled, weights: Array, matrix: Array | None, adapter: _Adapter) -> Scaled:
    return _forward(x, weights, matrix, adapter)[0]


def _forward(x: Scaled, weights: Array, matrix: Array | None, adapter: _Adapter) -> tuple[Scaled, tuple]:
    values, low_rank = _multiply(x.values, weights, adapter, x.carrier.dtype)
    # An empty array tells the backward pass a dtype, and whether there is a matrix, without keeping either.
    like_gradient, trains = jnp.zeros(0, x.carrier.dtype), None if matrix is None else ()
    return Scaled.of(values, x.scales, FP8), (x.values, x.scales, weights, adapter, low_rank, like_gradient, trains)


def _backward(residuals: tuple, d_y: Scaled) -> tuple[Scaled, None, Array | None, _Adapter]:
    x, x_scales, weights, adapter, low_rank, like_gradient, trains = residuals
    transposed = None if adapter is None else (adapter[1].T, adapter[0].T)
    d_x, d_low_rank = _multiply(d_y.carrier, weights.T, transposed, like_gradient.dtype)
    both_scales = pad_to_multiple(x_scales * d_y.scales, TOKEN_UNIT, axis=1)
    d_matrix = None if trains is None else _sum_over_tokens(x, d_y.carrier, both_scales)
    d_adapter = None
    if low_rank is not None and d_low_rank is not None:
        (low_rank, scales), (d_low_rank, d_scales) = map(jax.vmap(jax.vmap(quantise)), (low_rank, d_low_rank))
        d_adapter = (
            _sum_over_tokens(x, d_low_rank, both_scales * d_scales),
            _sum_over_tokens(low_rank, d_y.carrier, both_scales * scales),
        )
    return Scaled(jnp.zeros_like(x), d_y.scales, d_x), None, d_matrix, d_adapter


_product.defvjp(_forward, _backward)


def _multiply(x: Array, weights: Array, adapter: _Adapter, dtype: DTypeLike) -> tuple[Array, Array | None]:
    """Returns x @ (weights + down @ up) for FP8 values, and x @ down."""
    y = jnp.matmul(x, weights, preferred_element_type=dtype)
    if adapter is None:
        return y, None
    down = Weights.of(adapter[0])
    low_rank = jnp.matmul(x, down.values.T, preferred_element_type=jnp.float32) * down.scales
    return y + low_rank.astype(dtype) @ adapter[1].astype(dtype), low_rank


def _sum_over_tokens(a: Float[Array, "B N I"], b: Float[Array, "B N O"], scales: Float[Array, "B N"]) -> Array:
    """Returns the sum of each token's scaled outer product, for FP8 values.

    The scales vary along the summed axis, so they go into the narrower operand. That rounds nothing, as they are powers
    of two, except in tokens that count for thousands of times less than the largest.
    """
    if a.shape[-1] > b.shape[-1]:
        return _sum_over_tokens(b, a, scales).T
    largest = jnp.maximum(scales.max(), _SMALLEST_PEAK)
    a = (a.astype(jnp.float32) * (scales / largest)[..., None]).astype(FP8)
    # "highest" turns off cuBLAS's fast accumulation, which loses too much in so long a sum.
    return largest * jnp.einsum("bni,bno->io", a, b, precision="highest", preferred_element_type=jnp.float32)

"""Defines what a block does to each token between its products: the norms, adaLN, RoPE, the gates and the residuals.

Each function here is one pass over memory, forward and backward, and computes in float32. Under `model.fp8` the pass
also quantises whatever a product will read next.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.fp8 import Scaled
from pallas_kernels.permutation import Permutation
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tokenwise.api import tokenwise
from pallas_kernels.tokenwise.operands import Channels, Projection, Rotary
from sparsereel.model.config import ModelConfig

type Tokens = Float[Array, "B N W"]
type Operand = Tokens | Scaled  # what a product reads
type Modulation = Float[Array, "B N_or_1 W"] | Float[Array, " W"]


def layer_norm(x: Tokens, shift: Modulation, gain: Modulation, eps: float) -> Tokens:
    """Applies LayerNorm with the given shift and gain, which is adaLN when they depend on the timestep."""

    def of_token(x: Channels, shift: Channels, gain: Channels) -> tuple[Channels]:
        return (_standardised(x, eps) * gain + shift,)

    return tokenwise(of_token, x, shift, gain, name="layer_norm", dtype=x.dtype, backend=_backend(shift))[0]


def norm_for_branch(
    config: ModelConfig, x: Tokens, shift: Modulation, gain: Modulation, products: int = 1
) -> tuple[Any, ...]:
    """Returns `layer_norm` as an operand for each of so many products, and last `x` for the residual connection.

    Only one array is written. Returning them all lets one backward pass add up their gradients.
    """

    def of_token(x: Channels, shift: Channels, gain: Channels) -> tuple[Channels, ...]:
        return (_standardised(x, config.eps) * gain + shift,) * products

    options: dict[str, Any] = {"operands": tuple(range(products)), "passes_on": True, "backend": _backend(shift)}
    return _fused(config, of_token, x, shift, gain, name="layer_norm", **options)


def qk_norm(
    config: ModelConfig,
    y: Projection,
    gain: Float[Array, " W"],
    rotary: Rotary | None,
    order: Permutation | None = None,
) -> Tokens:
    """Applies RMSNorm to queries or keys, and then any RoPE. Wan normalises across the whole width, not by head."""

    def of_token(y: Channels, gain: Channels, rotate: Any) -> tuple[Channels]:
        normalised = y * jax.lax.rsqrt(jnp.square(y).mean() + config.eps) * gain
        return (normalised if rotate is None else rotate(normalised),)

    return _fused(config, of_token, y, gain, rotary, name="qk_norm", order=order)[0]


def add_and_norm(
    config: ModelConfig, x: Tokens, y: Projection, gate: Modulation | None, shift: Modulation, gain: Modulation
) -> tuple[Operand, Tokens]:
    """Adds a gated branch to the residual stream. Returns the sum's `layer_norm`, and the sum."""

    def of_token(x: Channels, y: Channels, gate: Channels | None, shift: Channels, gain: Channels) -> tuple:
        total = x + (y if gate is None else gate * y)
        return _standardised(total, config.eps) * gain + shift, total

    backend = _backend(shift if gate is None else gate)
    return _fused(config, of_token, x, y, gate, shift, gain, name="add_and_norm", operands=(0,), backend=backend)


def add(config: ModelConfig, x: Tokens, y: Projection, gate: Modulation) -> Tokens:
    """Adds a gated branch to the residual stream."""
    backend = _backend(gate) if config.fp8 else "xla"  # with nothing to quantise, XLA needs only one pass too
    return _fused(config, lambda x, y, gate: (x + gate * y,), x, y, gate, name="add", backend=backend)[0]


def quantised_gelu(config: ModelConfig, y: Projection) -> Operand:
    """Applies GELU to an FP8 product, for the next one."""
    return _fused(config, lambda y: (jax.nn.gelu(y),), y, name="gelu", operands=(0,))[0]


def finished(config: ModelConfig, y: Projection, order: Permutation | None = None) -> Tokens:
    """Applies a product's bias and any scales, for a reader that cannot, and puts the heads in any `order`."""
    backend = "auto" if config.fp8 else "xla"  # with nothing to quantise, XLA needs no pass for the gradient
    return _fused(config, lambda y: (y,), y, name="finish", order=order, backend=backend)[0]


def operands(config: ModelConfig, x: Tokens, count: int = 1) -> tuple[Operand, ...]:
    """Returns `x` ready for so many products. Under FP8 that takes a pass of its own."""
    if not config.fp8:
        return (x,) * count
    return _fused(config, lambda x: (x,) * count, x, name="quantise", operands=tuple(range(count)))


def _fused(config: ModelConfig, *call: Any, operands: tuple[int, ...] = (), **options: Any) -> Any:
    """Calls `tokenwise` in the model's precision. `operands` are the places of the results that products read."""
    return tokenwise(*call, dtype=config.dtype, in_fp8=operands if config.fp8 else (), **options)


def _backend(modulation: Modulation) -> str:
    """Leaves a modulation for each token to XLA, which looks it up in its table where a kernel would need it stored."""
    return "xla" if modulation.ndim == 3 and modulation.shape[1] > 1 else "auto"


def _standardised(x: Channels, eps: float) -> Channels:
    centred = x - x.mean()
    return centred * jax.lax.rsqrt(jnp.square(centred).mean() + eps)

"""Defines the layers that hold the DiT's weights."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from pallas_kernels import fp8
from pallas_kernels.permutation import Permutation
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tokenwise.operands import Projection, Rotary
from sparsereel.model import norms
from sparsereel.model.config import ModelConfig
from sparsereel.model.lora import LoraConfig
from sparsereel.model.norms import Modulation, Operand, Tokens
from sparsereel.model.remat import HIDDEN, PROJECTION


def linear(inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs, *, zero: bool = False) -> nnx.Linear:
    """Returns a linear layer with Xavier or zero weights."""
    return nnx.Linear(inputs, outputs, rngs=rngs, **_linear_options(dtype, zero))


def _linear_options(dtype: DTypeLike, zero: bool = False) -> dict[str, Any]:
    initializer = nnx.initializers.zeros if zero else nnx.initializers.xavier_uniform()
    precision = "highest" if jnp.dtype(dtype) == jnp.float32 else None  # a GPU would otherwise round to TF32
    return {"dtype": dtype, "precision": precision, "kernel_init": initializer}


class BlockLinear(nnx.Linear):
    """Applies one of a block's linear layers, with any LoRA adapter. It multiplies in FP8 if its input is quantised.

    Training never merges the adapter into the matrix, as bfloat16 would round a small update away.
    """

    def __init__(self, inputs: int, outputs: int, config: ModelConfig, rngs: nnx.Rngs, lora: LoraConfig) -> None:
        super().__init__(inputs, outputs, rngs=rngs, **_linear_options(config.dtype))
        self.config, self.lora = config, lora
        if lora.rank:
            bound = 1 / math.sqrt(inputs)
            down = jax.random.uniform(rngs.params(), (inputs, lora.rank), minval=-bound, maxval=bound)
            self.lora_down, self.lora_up = nnx.Param(down), nnx.Param(jnp.zeros((lora.rank, outputs)))

    def project(self, x: Operand, remat_name: str = PROJECTION) -> Projection:
        """Returns the product, for one of the functions of `norms` to finish."""
        bias = self.bias[...]  # type: ignore[index]
        if not isinstance(x, fp8.Scaled):
            return Projection(checkpoint_name(self._affine(x, bias=None), remat_name), bias)
        held = self.kernel.get_value()
        matrix = None if isinstance(held, fp8.Weights) else self._matrix()
        weights: Any = held if matrix is None else fp8.Weights.of(matrix)
        y = fp8.product(x, weights, matrix, self._adapter())
        return Projection(y._replace(values=checkpoint_name(y.values, remat_name)), bias, weights.scales)

    def __call__(self, x: Operand, remat_name: str = PROJECTION) -> Tokens:  # type: ignore[override]
        if isinstance(x, fp8.Scaled):
            return norms.finished(self.config, self.project(x, remat_name))
        return checkpoint_name(self._affine(x, self.bias[...].astype(self.dtype)), remat_name)  # type: ignore[index]

    def residual(self, x: Tokens, branch: Operand, gate: Modulation | None) -> Tokens:
        """Returns x + gate * self(branch)."""
        if not self._adds_in_product(gate):
            return norms.add(self.config, x, self.project(branch), gate)  # type: ignore[arg-type]
        gain = 1 if gate is None else gate.ravel()
        bias = (self.bias[...] * gain).astype(self.dtype)  # type: ignore[index]
        return self._affine(branch, bias, gain, onto=x)  # type: ignore[arg-type]

    def residual_and_norm(
        self, x: Tokens, branch: Operand, gate: Modulation | None, shift: Modulation, gain: Modulation
    ) -> tuple[Operand, Tokens]:
        """Returns the LayerNorm of `residual`, for the next branch, and `residual` itself."""
        if not self._adds_in_product(gate):
            return norms.add_and_norm(self.config, x, self.project(branch), gate, shift, gain)
        total = checkpoint_name(self.residual(x, branch, gate), PROJECTION)
        return norms.norm_for_branch(self.config, total, shift, gain)  # type: ignore[return-value]

    def _adds_in_product(self, gate: Modulation | None) -> bool:
        """Returns whether cuBLAS can add the residual as it multiplies. A gate must then go into the matrix."""
        return not self.config.fp8 and (gate is None or gate.size == self.out_features)

    def _affine(self, x: Tokens, bias: Array | None, gain: Array | int = 1, onto: Tokens | None = None) -> Tokens:
        """Returns onto + (x @ matrix) * gain + bias, in the order in which XLA makes it all one call of cuBLAS."""

        def multiply(a: Array, b: Array) -> Array:
            return jnp.matmul(a.astype(self.dtype), b.astype(self.dtype), precision=self.precision)

        shape, x = (*x.shape[:2], -1), jax.lax.collapse(x, 0, 2)
        onto = None if onto is None else jax.lax.collapse(onto, 0, 2)
        if adapter := self._adapter():
            update = multiply(checkpoint_name(multiply(x, adapter[0]), PROJECTION), adapter[1] * gain)
            onto = update if onto is None else onto + update
        y = multiply(x, self._matrix() * gain)
        y = y if bias is None else y + bias
        return (y if onto is None else y + onto).reshape(shape)

    def _matrix(self) -> Array:
        """Returns the matrix at the computation's precision, so that its float32 and its rounded copy give one result.

        XLA would skip a cast that more arithmetic follows.
        """
        precision = jnp.finfo(self.dtype)
        return jax.lax.reduce_precision(self.kernel[...].astype(jnp.float32), precision.nexp, precision.nmant)

    def _adapter(self) -> tuple[Array, Array] | None:
        return (self.lora_down[...], self.lora.scale * self.lora_up[...]) if self.lora.rank else None


def modulation_table(rows: int, width: int, rngs: nnx.Rngs) -> nnx.Param:
    """Returns a layer's learned adaLN table, which is added to the modulation that comes from the timestep."""
    return nnx.Param(jax.random.normal(rngs.params(), (rows, width)) / width**0.5)


@jax.custom_jvp
def gelu(x: Array) -> Array:
    """Applies GELU in the input's dtype, so that XLA fuses it into the matmul before it, where cuBLAS uses float32."""
    return jax.nn.gelu(x)


@gelu.defjvp
def _gelu_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The slope is computed apart from the value, in float32, since XLA would store a shared tanh in memory.
    (x,), (tangent,) = primals, tangents
    _, result = jax.jvp(jax.nn.gelu, (x.astype(jnp.float32),), (tangent.astype(jnp.float32),))
    return gelu(x), result.astype(x.dtype)


class MLP(nnx.Module):
    """Applies two linear layers with an activation between them, as the stem's embeddings do."""

    def __init__(
        self, sizes: tuple[int, int, int], activation: Callable[[Array], Array], dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.up = linear(sizes[0], sizes[1], dtype, rngs)
        self.down = linear(sizes[1], sizes[2], dtype, rngs)
        self.activation = activation

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        return self.down(self.activation(self.up(x)))


class FeedForward(nnx.Module):
    """Holds a block's two linear layers, which have GELU between them."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, lora: LoraConfig) -> None:
        self.up = BlockLinear(config.width, config.ffn_dim, config, rngs, lora)
        self.down = BlockLinear(config.ffn_dim, config.width, config, rngs, lora)
        self.config = config

    def hidden(self, x: Operand) -> Operand:
        """Returns what the second layer reads."""
        if self.config.fp8:
            return norms.quantised_gelu(self.config, self.up.project(x, HIDDEN))
        return gelu(self.up(x, HIDDEN))


class AttentionProjections(nnx.Module):
    """Holds an attention layer's q, k, v and output projections and its QK-norm. The caller supplies the attention."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, lora: LoraConfig) -> None:
        width = config.width
        self.query, self.key, self.value, self.out = (BlockLinear(width, width, config, rngs, lora) for _ in range(4))
        self.query_norm, self.key_norm = (nnx.RMSNorm(width, epsilon=config.eps, rngs=rngs) for _ in range(2))
        self.config = config

    def inputs(
        self,
        for_q: Operand,
        for_k: Operand,
        for_v: Operand,
        rotary: Rotary | None = None,
        order: Permutation | None = None,
    ) -> tuple[Float[Array, "B N H D"], Float[Array, "B M H D"], Float[Array, "B M H D"]]:
        """Returns the queries, keys and values of these three inputs, after QK-norm and any RoPE, in any `order`."""
        q = norms.qk_norm(self.config, self.query.project(for_q), self.query_norm.scale[...], rotary, order)  # type: ignore[index]
        k = norms.qk_norm(self.config, self.key.project(for_k), self.key_norm.scale[...], rotary, order)  # type: ignore[index]
        v = self.value(for_v) if order is None else norms.finished(self.config, self.value.project(for_v), order)
        q, k, v = (y.reshape(*y.shape[:2], self.config.heads, -1) for y in (q, k, v))
        return q, k, v

    def joined(self, attended: Float[Array, "B N H D"]) -> Operand:
        """Returns the heads side by side, as the output projection reads them."""
        return norms.operands(self.config, jax.lax.collapse(attended, 2))[0]


class ImageProjections(nnx.Module):
    """Holds the projections with which cross-attention's queries also read an image, in a softmax of their own."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, lora: LoraConfig) -> None:
        self.key, self.value = (BlockLinear(config.width, config.width, config, rngs, lora) for _ in range(2))
        self.key_norm = nnx.RMSNorm(config.width, epsilon=config.eps, rngs=rngs)
        self.config = config

    def __call__(self, image: Float[Array, "B M W"]) -> tuple[Float[Array, "B M H D"], Float[Array, "B M H D"]]:
        """Returns the image's keys and values."""
        for_k, for_v = norms.operands(self.config, image, count=2)
        k = norms.qk_norm(self.config, self.key.project(for_k), self.key_norm.scale[...], None)  # type: ignore[index]
        k, v = (y.reshape(*y.shape[:2], self.config.heads, -1) for y in (k, self.value(for_v)))
        return k, v

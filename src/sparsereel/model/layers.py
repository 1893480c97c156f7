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
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tokenwise.operands import Projection, Rotary
from sparsereel.model import norms
from sparsereel.model.config import ModelConfig
from sparsereel.model.lora import LoraConfig
from sparsereel.model.norms import Operand, Tokens

# Rematerialisation policies save activations by these names: those of the model's width, and the feed-forward's hidden.
PROJECTION = "projection"
HIDDEN = "hidden"


def linear(inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs, *, zero: bool = False) -> nnx.Linear:
    """Returns a linear layer with Xavier or zero weights."""
    return nnx.Linear(inputs, outputs, rngs=rngs, **_linear_options(dtype, zero))


def _linear_options(dtype: DTypeLike, zero: bool = False) -> dict[str, Any]:
    initializer = nnx.initializers.zeros if zero else nnx.initializers.xavier_uniform()
    precision = "highest" if jnp.dtype(dtype) == jnp.float32 else None  # a GPU would otherwise round to TF32
    return {"dtype": dtype, "precision": precision, "kernel_init": initializer}


class BlockLinear(nnx.Linear):
    """Is one of a block's linear layers, with any LoRA adapter. It multiplies in FP8 if its input is quantised.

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
            return Projection(checkpoint_name(self._product(x), remat_name), bias)
        held = self.kernel.get_value()
        matrix = None if isinstance(held, fp8.Weights) else held.astype(self.dtype)
        weights: Any = held if matrix is None else fp8.Weights.of(matrix)
        y = fp8.product(x, weights, matrix, self._adapter())
        return Projection(y._replace(values=checkpoint_name(y.values, remat_name)), bias, weights.scales)

    def __call__(self, x: Operand, remat_name: str = PROJECTION) -> Tokens:  # type: ignore[override]
        if isinstance(x, fp8.Scaled):
            return norms.finished(self.config, self.project(x, remat_name))
        y = self._product(x) + self.bias[...].astype(self.dtype)  # type: ignore[index]
        return checkpoint_name(y, remat_name)

    def _product(self, x: Tokens) -> Tokens:
        def multiply(a: Array, b: Array) -> Array:
            return jnp.matmul(a.astype(self.dtype), b.astype(self.dtype), precision=self.precision)

        y, adapter = multiply(x, self.kernel[...]), self._adapter()
        if adapter is None:
            return y
        down, up = adapter
        return y + multiply(checkpoint_name(multiply(x, down), PROJECTION), up)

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
    """Applies a block's two linear layers, with GELU between them."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, lora: LoraConfig) -> None:
        self.up = BlockLinear(config.width, config.ffn_dim, config, rngs, lora)
        self.down = BlockLinear(config.ffn_dim, config.width, config, rngs, lora)
        self.config = config

    def __call__(self, x: Operand) -> Projection:
        if self.config.fp8:
            return self.down.project(norms.quantised_gelu(self.config, self.up.project(x, HIDDEN)))
        return self.down.project(gelu(self.up(x, HIDDEN)))


class AttentionProjections(nnx.Module):
    """Holds an attention layer's q, k, v and output projections and its QK-norm. The caller supplies the attention."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, lora: LoraConfig) -> None:
        width = config.width
        self.query, self.key, self.value, self.out = (BlockLinear(width, width, config, rngs, lora) for _ in range(4))
        self.query_norm, self.key_norm = (nnx.RMSNorm(width, epsilon=config.eps, rngs=rngs) for _ in range(2))
        self.config = config

    def inputs(
        self, for_q: Operand, for_k: Operand, for_v: Operand, rotary: Rotary | None = None
    ) -> tuple[Float[Array, "B N H D"], Float[Array, "B M H D"], Float[Array, "B M H D"]]:
        """Returns the queries, keys and values of these three inputs, after QK-norm and any RoPE."""
        q = norms.qk_norm(self.config, self.query.project(for_q), self.query_norm.scale[...], rotary)  # type: ignore[index]
        k = norms.qk_norm(self.config, self.key.project(for_k), self.key_norm.scale[...], rotary)  # type: ignore[index]
        q, k, v = (y.reshape(*y.shape[:2], self.config.heads, -1) for y in (q, k, self.value(for_v)))
        return q, k, v

    def output(self, attended: Float[Array, "B N H D"]) -> Projection:
        return self.out.project(*norms.operands(self.config, jax.lax.collapse(attended, 2)))  # type: ignore[arg-type]

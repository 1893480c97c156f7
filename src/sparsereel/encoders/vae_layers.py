"""Defines the layers of Wan's VAEs. They are causal in time, and run on one chunk of frames after another.

A chunk is one latent frame, or the four frames that it stands for. A video's first chunk has only one real frame, its
last. The others are masked wherever they could be read, so that one compiled program serves every chunk.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_kernels.shapes import Array, Bool, Float
from sparsereel.encoders.tensors import Tensors

type Chunk = Float[Array, "B T Y X C"]


class History:
    """Gives each layer in turn the frames that came before this chunk, and collects those for the next."""

    def __init__(self, earlier: list[Array] | None, is_first: Bool[Array, ""] | bool) -> None:
        """Takes the frames that the layers kept from the last chunk. If `earlier` is None, zeros stand for them."""
        self._earlier, self.is_first = earlier, is_first
        self.kept: list[Array] = []

    def masked(self, x: Chunk) -> Chunk:
        """Returns the chunk with zeros in the place of any frames before the video's start."""
        is_early = self.is_first & (jnp.arange(x.shape[1]) < x.shape[1] - 1)
        return jnp.where(is_early[:, None, None, None], 0, x)

    def extended(self, x: Chunk, frames: int) -> Chunk:
        """Returns the chunk after so many earlier frames."""
        zeros = jnp.zeros_like(x, shape=(len(x), frames, *x.shape[2:]))
        x = jnp.hstack([zeros if self._earlier is None else self._earlier[len(self.kept)], self.masked(x)])
        self.kept.append(x[:, -frames:])
        return x


class Conv(nnx.Module):
    """Convolves each frame, with the frames that it reads in time side by side as channels.

    XLA keeps a 2D convolution's channels last, as tensor cores want them, and would transpose those of a 3D one.
    """

    def __init__(self, tensors: Tensors) -> None:
        weight = tensors.array("weight")
        self.weight = nnx.Param(weight if weight.ndim == 5 else weight[:, :, None])  # [out, in, T, Y, X]
        self.bias = nnx.Param(tensors.array("bias"))

    def __call__(self, x: Chunk, history: History) -> Chunk:
        earlier = self.weight.shape[2] - 1
        return self.over(history.extended(x, earlier) if earlier else x)

    def over(self, x: Chunk, *, step: int = 1, stride: int = 1, padding: tuple[int, int] | None = None) -> Chunk:
        """Convolves every `step`-th whole window of frames. By default the picture keeps its size."""
        _, _, window, side, _ = self.weight.shape
        count = x.shape[1] - window + 1
        x = jnp.concatenate([x[:, first : first + count : step] for first in range(window)], axis=-1)
        kernel = jax.lax.collapse(self.weight[...].transpose(0, 3, 4, 2, 1), 3)
        return self._each_frame(x, kernel, stride, padding or (side // 2, side // 2))

    def after_doubling(self, x: Chunk) -> Chunk:
        """Convolves the pictures as if each pixel were repeated 2 x 2 first, in under half of the operations.

        The four new pixels around each corner between old pixels read only the four old ones that meet there.
        """
        batch, frames, rows, columns, _ = x.shape
        taps = jnp.float32([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])  # [new pixel, old pixel, tap]
        kernel = jnp.einsum("oiyx,aby,cdx->acobdi", self.weight[:, :, 0], taps, taps, precision="highest")
        corners = self._each_frame(x, jax.lax.collapse(kernel, 0, 3).astype(x.dtype), 1, (1, 1))
        corners = corners.reshape(batch, frames, rows + 1, columns + 1, 2, -1).swapaxes(3, 4)
        return corners.reshape(batch, frames, 2 * rows + 2, 2 * columns + 2, -1)[:, :, 1:-1, 1:-1]

    def _each_frame(self, x: Chunk, kernel: Array, stride: int, padding: tuple[int, int]) -> Chunk:
        layouts = "NHWC", "OHWI", "NHWC"
        out = jax.lax.conv_general_dilated(
            jax.lax.collapse(x, 0, 2), kernel, (stride, stride), (padding, padding), dimension_numbers=layouts
        )
        out += jnp.tile(self.bias[...], len(kernel) // len(self.bias))
        return out.reshape(*x.shape[:2], *out.shape[1:])


class Norm(nnx.Module):
    """Applies RMSNorm over the channels, in float32, and then SiLU unless it is told not to."""

    def __init__(self, tensors: Tensors) -> None:
        self.gain = nnx.Param(tensors.array("gamma", jnp.float32).ravel())

    def __call__(self, x: Chunk, *, activate: bool = True) -> Chunk:
        wide = x.astype(jnp.float32)
        squares = jnp.maximum(jnp.square(wide).sum(axis=-1, keepdims=True), 1e-24)
        wide = wide * jax.lax.rsqrt(squares) * (math.sqrt(x.shape[-1]) * self.gain[...])
        return (jax.nn.silu(wide) if activate else wide).astype(x.dtype)


class Residual(nnx.Module):
    def __init__(self, tensors: Tensors) -> None:
        self.norm1, self.conv1 = Norm(tensors["norm1"]), Conv(tensors["conv1"])
        self.norm2, self.conv2 = Norm(tensors["norm2"]), Conv(tensors["conv2"])
        width, before = self.conv1.weight.shape[:2]
        self.shortcut = None if width == before else Conv(tensors["conv_shortcut"])

    def __call__(self, x: Chunk, history: History) -> Chunk:
        branch = self.conv2(self.norm2(self.conv1(self.norm1(x), history)), history)
        return branch + (x if self.shortcut is None else self.shortcut.over(x))


class Attention(nnx.Module):
    """Attends within each frame, with one head."""

    def __init__(self, tensors: Tensors) -> None:
        self.norm, self.qkv, self.out = Norm(tensors["norm"]), Conv(tensors["to_qkv"]), Conv(tensors["proj"])

    def __call__(self, x: Chunk, history: History) -> Chunk:
        qkv = self.qkv.over(self.norm(x, activate=False))
        q, k, v = jnp.split(qkv.reshape(len(x) * x.shape[1], -1, 1, qkv.shape[-1]), 3, axis=-1)
        return x + self.out.over(jax.nn.dot_product_attention(q, k, v).reshape(x.shape))


class Downsample(nnx.Module):
    """Halves the picture, and then the frames if it has a convolution in time. The video's first frame skips that."""

    def __init__(self, tensors: Tensors) -> None:
        self.in_space = Conv(tensors["resample"][1])
        self.in_time = Conv(tensors["time_conv"]) if "time_conv" in tensors else None

    def __call__(self, x: Chunk, history: History) -> Chunk:
        x = self.in_space.over(x, stride=2, padding=(0, 1))
        if self.in_time is None:
            return x
        return jnp.where(history.is_first, x[:, 1::2], self.in_time.over(history.extended(x, 1), step=2))


class Upsample(Downsample):
    """Doubles the frames if it has a convolution in time, and then the picture. The first frame stays out of that."""

    def __call__(self, x: Chunk, history: History) -> Chunk:
        if self.in_time is not None:
            batch, frames, rows, columns, width = x.shape
            pairs = self.in_time(jnp.where(history.is_first, 0, x), history).reshape(*x.shape[:-1], 2, width)
            doubled = jnp.moveaxis(pairs, 4, 2).reshape(batch, 2 * frames, rows, columns, width)
            x = jnp.where(history.is_first, x.repeat(2, axis=1), doubled)
        return self.in_space.after_doubling(x)


def averaged_to(shape: tuple[int, ...], x: Chunk) -> Chunk:
    """Returns Wan 2.2's shortcut around a stage of the encoder: it folds cells into channels, and averages groups."""
    batch, frames, rows, columns, width = shape
    cells = x.reshape(batch, frames, -1, rows, x.shape[2] // rows, columns, x.shape[3] // columns, x.shape[4])
    return cells.transpose(0, 1, 3, 5, 7, 2, 4, 6).reshape(*shape[:-1], width, -1).mean(axis=-1)


def repeated_to(shape: tuple[int, ...], x: Chunk) -> Chunk:
    """Returns Wan 2.2's shortcut around a stage of the decoder: it repeats channels, and unfolds them into cells."""
    cell = [new // old for new, old in zip(shape[1:4], x.shape[1:4], strict=True)]
    repeated = x.repeat(shape[4] * math.prod(cell) // x.shape[4], axis=-1).reshape(*x.shape[:-1], shape[4], *cell)
    return repeated.transpose(0, 1, 5, 2, 6, 3, 7, 4).reshape(shape)

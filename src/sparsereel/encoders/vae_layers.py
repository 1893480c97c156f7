"""Defines the layers of Wan's VAEs. They are causal in time, and run on one chunk of frames after another.

A chunk is one latent frame, or the four frames that it stands for. A video's first chunk has only one real frame, its
last. The others are masked wherever they could be read, so that one compiled program serves every chunk.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_kernels.shapes import Array, Bool, Float
from sparsereel.encoders.tensors import Tensors

type Chunk = Float[Array, "B T Y X C"]

_COLOURS = 3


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

    def extended(self, x: Chunk, frames: int, of_pixel: Callable[[Array], Array] = lambda x: x) -> Chunk:
        """Returns the chunk after so many earlier frames, with `of_pixel` applied to each pixel's channels."""
        (batch, count, rows, columns, width), number = x.shape, len(self.kept)
        earlier = jnp.zeros_like(x[:, [0] * frames]) if self._earlier is None else self._earlier[number]
        # On rows of pixels, XLA joins the two and applies the function in one pass over memory.
        pixels = of_pixel(jnp.hstack([part.reshape(batch, -1, width) for part in (earlier, x)]))
        is_early = self.is_first & (jnp.arange(pixels.shape[1]) < (frames + count - 1) * rows * columns)
        joined = jnp.where(is_early[:, None], 0, pixels).reshape(batch, -1, rows, columns, width)
        joined, x = jax.lax.optimization_barrier((joined, x))  # so that the new history can overwrite the old
        self.kept.append(jnp.hstack([earlier[:, count:], self.masked(x)[:, -frames:]]))
        return joined


class Conv(nnx.Module):
    """Convolves the frames, after any of their history that it reads."""

    def __init__(self, tensors: Tensors) -> None:
        weight = tensors.on_host("weight")
        kernel = np.moveaxis(weight if weight.ndim == 5 else weight[:, :, None], 1, -1)
        self.kernel = nnx.Param(jax.device_put(kernel.astype(tensors.dtype, order="C")))  # [out, T, Y, X, in]
        self.bias = nnx.Param(jax.device_put(tensors.on_host("bias").astype(tensors.dtype)))

    def __call__(self, x: Chunk, history: History, norm: Callable[[Array], Array] = lambda x: x) -> Chunk:
        """Convolves the chunk, after any `norm`, which must leave zeros as they are."""
        if len(self.bias) == _COLOURS:
            return self._summed_over_time(norm(x), history)
        return self.over(history.extended(x, self.kernel.shape[1] - 1, norm))

    def over(self, x: Chunk, *, step: int = 1, stride: int = 1, padding: tuple[int, int] | None = None) -> Chunk:
        """Convolves every `step`-th whole window of frames. By default the picture keeps its size."""
        return _convolved(x, self.kernel[...], (step, stride, stride), padding) + self.bias[...]

    def after_doubling(self, x: Chunk) -> Chunk:
        """Convolves the pictures as if each pixel were repeated 2 x 2 first, in under half of the operations.

        The four new pixels around each corner between old pixels read only the four old ones that meet there.
        """
        batch, frames, rows, columns, _ = x.shape
        taps = np.float32([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])  # [new pixel, old pixel, tap]
        kernel = jnp.einsum("otyxi,aby,cdx->acotbdi", self.kernel[...], taps, taps, precision="highest")
        corners = _convolved(x, jax.lax.collapse(kernel, 0, 3).astype(x.dtype)) + jnp.tile(self.bias[...], 4)
        corners = corners.reshape(batch, frames, rows + 1, columns + 1, 2, -1).swapaxes(3, 4)
        return corners.reshape(batch, frames, 2 * rows + 2, 2 * columns + 2, -1)[:, :, 1:-1, 1:-1]

    def _summed_over_time(self, x: Chunk, history: History) -> Chunk:
        """Gives the kernel's frames as further outputs, which cost nothing while there are so few, and adds them up."""
        window, count = self.kernel.shape[1], x.shape[1]
        terms = _convolved(x, jax.lax.collapse(self.kernel[...].swapaxes(0, 1), 0, 2)[:, None])
        by_tap = jnp.split(history.extended(terms, window - 1).astype(jnp.float32), window, axis=-1)
        return sum((term[:, tap : tap + count] for tap, term in enumerate(by_tap)), start=self.bias[...])


def _convolved(
    x: Chunk, kernel: Array, strides: tuple[int, ...] = (1, 1, 1), padding: tuple[int, int] | None = None
) -> Chunk:
    padding, layouts = padding or (kernel.shape[2] // 2, kernel.shape[2] // 2), ("NTYXC", "OTYXI", "NTYXC")
    return jax.lax.conv_general_dilated(x, kernel, strides, [(0, 0), padding, padding], dimension_numbers=layouts)


class Norm(nnx.Module):
    """Applies RMSNorm over the channels, in float32, and then SiLU unless it is told not to."""

    def __init__(self, tensors: Tensors) -> None:
        self.gain = nnx.Param(jax.device_put(tensors.on_host("gamma").ravel()))

    def __call__(self, x: Chunk, *, activate: bool = True) -> Chunk:
        wide = x.astype(jnp.float32)
        squares = jnp.maximum(jnp.square(wide).sum(axis=-1, keepdims=True), 1e-24)
        wide = wide * jax.lax.rsqrt(squares) * (math.sqrt(x.shape[-1]) * self.gain[...])
        return (jax.nn.silu(wide) if activate else wide).astype(x.dtype)


class Residual(nnx.Module):
    def __init__(self, tensors: Tensors) -> None:
        self.norm1, self.conv1 = Norm(tensors["norm1"]), Conv(tensors["conv1"])
        self.norm2, self.conv2 = Norm(tensors["norm2"]), Conv(tensors["conv2"])
        width, *_, before = self.conv1.kernel.shape
        self.shortcut = None if width == before else Conv(tensors["conv_shortcut"])

    def __call__(self, x: Chunk, history: History) -> Chunk:
        branch = self.conv2(self.conv1(x, history, self.norm1), history, self.norm2)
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

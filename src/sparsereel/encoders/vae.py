"""Encodes videos to latents, and decodes them, with the VAE of Wan 2.1 or that of Wan 2.2's 5B model."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels.shapes import Array, Float
from sparsereel.compiler_options import JitWithOptions
from sparsereel.encoders.folders import Vae
from sparsereel.encoders.tensors import Tensors
from sparsereel.encoders.vae_layers import (
    Attention,
    Chunk,
    Conv,
    Downsample,
    History,
    Norm,
    Residual,
    Upsample,
    averaged_to,
    repeated_to,
)
from sparsereel.errors import InputError

type Video = Float[Array | np.ndarray, "B T Y X C"]


def load_vae(path: str | Path, dtype: DTypeLike = jnp.float32, *, precision: str = "highest") -> "WanVae":
    """Returns the VAE in a folder, a diffusers pipeline, a Hub model or one file.

    Under float32, a `precision` of "default" lets a GPU use TF32, as PyTorch's convolutions do.
    """
    return WanVae(Vae(str(path)), dtype, precision)


class WanVae:
    """Encodes and decodes a latent frame at a time, so that its working memory does not grow with a video's length."""

    def __init__(self, files: Vae, dtype: DTypeLike, precision: str) -> None:
        self._files, self._tensors, self._precision = files, files.fetched().tensors(dtype), precision
        self.stride, self.channels = files.stride, files.channels

    def encode(self, frames: Video) -> Float[Array, "B t y x C"]:
        """Returns the mean of the posterior for 4n + 1 frames, normalised as the transformer takes it.

        The frames are floats in [-1, 1], or uint8.
        """
        step, side, _ = self.stride
        if (
            frames.ndim != 5
            or frames.shape[4] != 3
            or (frames.shape[1] - 1) % step
            or any(np.mod(frames.shape[2:4], side))
        ):
            raise InputError(
                f"frames must be [batch, {step}n + 1, height, width, 3], with sides that are multiples of {side}, and "
                f"not {frames.shape}"
            )
        later = (frames[:, start : start + step] for start in range(1, frames.shape[1], step))
        return jnp.hstack(list(self._scan(self._encoder, [frames[:, [0] * step], *later])))

    def decode(self, latents: Video) -> Float[Array, "B T Y X 3"]:
        """Returns the frames, in [-1, 1], of latents as the transformer gives them."""
        return jnp.hstack(list(self.decoded_chunks(latents)))[:, self.stride[0] - 1 :]

    def decoded_chunks(self, latents: Video) -> Iterator[Float[Array, "B 4 Y X 3"]]:
        """Yields each latent frame's frames. Of the first chunk, only the last frame is the video's."""
        if latents.ndim != 5 or latents.shape[4] != self.channels or not latents.size:
            raise InputError(f"latents must be [batch, frames, height, width, {self.channels}], not {latents.shape}")
        return self._scan(self._decoder, (latents[:, frame : frame + 1] for frame in range(latents.shape[1])))

    @functools.cached_property
    def _encoder(self) -> "_Encoder":
        return _Encoder(self._tensors, self._files)

    @functools.cached_property
    def _decoder(self) -> "_Decoder":
        return _Decoder(self._tensors, self._files)

    def _scan(self, half: nnx.Module, chunks: Iterable[Video]) -> Iterator[Chunk]:
        """Runs the chunks in turn. The loop is Python's, so that one compilation serves videos of every length."""
        earlier = None
        for chunk in chunks:
            if is_first := earlier is None:
                earlier = _no_history(half, chunk)
            out, earlier = _step(half, chunk, earlier, is_first, self._precision)
            yield out


def _run(half: Any, chunk: Chunk, earlier: list[Array] | None, is_first: Any, precision: str) -> tuple[Chunk, Any]:
    with jax.default_matmul_precision(precision):
        return half(chunk, history := History(earlier, is_first)), history.kept


# XLA would transpose the channels around every 3D convolution.
_step = JitWithOptions(_run, {"xla_gpu_force_conv_nhwc": True}, static_argnums=4, donate_argnums=2)


@jax.jit
def _no_history(half: Any, chunk: Chunk) -> list[Array]:
    return [jnp.zeros_like(x) for x in _run(half, chunk, None, True, "default")[1]]


class _Stage(nnx.Module):
    """Runs numbered layers in turn. What each one is follows from its tensors."""

    def __init__(self, tensors: Tensors, resample: type[Downsample]) -> None:
        def layers(tensors: Tensors) -> Iterator[Any]:
            kinds: dict[str, Any] = {"resample": resample, "to_qkv": Attention, "norm": Attention, "bias": Conv}
            kinds |= dict.fromkeys(("norm1", "norm2", "conv1", "conv2"), Residual)
            if kind := next((kind for name, kind in kinds.items() if name in tensors), None):
                yield kind(tensors)
                return
            for name in sorted(tensors.children, key=lambda name: name != "resnets") or [tensors.stored("0").name]:
                yield from layers(tensors[name])

        self.layers = nnx.List(layers(tensors))

    def __call__(self, x: Chunk, history: History) -> Chunk:
        for layer in self.layers:
            x = layer(x, history)
        return x


class _Half(nnx.Module):
    """Holds what the encoder and the decoder have in common."""

    def __init__(self, tensors: Tensors, files: Vae, stages: str, resample: type[Downsample]) -> None:
        self.conv_in, self.conv_out = Conv(tensors["conv_in"]), Conv(tensors["conv_out"])
        self.norm_out = Norm(tensors["norm_out"])
        self.middle = _Stage(tensors["middle"], resample)
        self.stages = nnx.List([_Stage(tensors[stages][name], resample) for name in tensors[stages].children])
        self.mean, self.std = (nnx.Param(jax.device_put(np.float32(values))) for values in files.latent_statistics)
        self.has_shortcuts, self.patch = files.has_shortcuts, files.patch


class _Encoder(_Half):
    def __init__(self, tensors: Tensors, files: Vae) -> None:
        super().__init__(tensors["encoder"], files, "down_blocks", Downsample)
        self.to_latents = Conv(tensors["quant_conv"])

    def __call__(self, frames: Chunk, history: History) -> Chunk:
        (batch, count, height, width, _), patch = frames.shape, self.patch
        x = frames / np.float32(127.5) - 1 if frames.dtype == jnp.uint8 else frames
        x = x.reshape(batch, count, height // patch, patch, width // patch, patch, 3)
        x = jax.lax.collapse(x.transpose(0, 1, 2, 4, 6, 5, 3), 4)  # A patch goes by colour, column and row.
        x = self.conv_in(x.astype(self.conv_in.bias.dtype), history)
        for stage in self.stages:
            out = stage(x, history)
            x = out + averaged_to(out.shape, history.masked(x)) if self.has_shortcuts else out
        x = self.to_latents.over(self.conv_out(self.middle(x, history), history, self.norm_out))
        return (x[..., : len(self.mean)] - self.mean[...]) / self.std[...]


class _Decoder(_Half):
    def __init__(self, tensors: Tensors, files: Vae) -> None:
        super().__init__(tensors["decoder"], files, "up_blocks", Upsample)
        self.from_latents = Conv(tensors["post_quant_conv"])

    def __call__(self, latents: Chunk, history: History) -> Chunk:
        x = (latents * self.std[...] + self.mean[...]).astype(self.conv_in.bias.dtype)
        x = self.middle(self.conv_in(self.from_latents.over(x), history), history)
        for stage in self.stages:
            out = stage(x, history)
            x = out + repeated_to(out.shape, x) if self.has_shortcuts and out.shape[2] > x.shape[2] else out
        x = self.conv_out(x, history, self.norm_out)
        (batch, count, rows, columns, _), patch = x.shape, self.patch
        x = x.reshape(batch, count, rows, columns, 3, patch, patch).transpose(0, 1, 2, 6, 3, 5, 4)
        return x.reshape(batch, count, rows * patch, columns * patch, 3).astype(jnp.float32).clip(-1, 1)

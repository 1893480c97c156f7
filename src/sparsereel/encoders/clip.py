"""Encodes images with CLIP's vision transformer, as Wan 2.1's image-to-video models take them."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from PIL import Image

from pallas_kernels.shapes import Array, Float, Int
from sparsereel.encoders.folders import ImageEncoder
from sparsereel.encoders.tensors import Tensors
from sparsereel.errors import InputError

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}
# CLIP's own, for any that a processor's settings leave out.
_PROCESSOR: dict[str, Any] = {
    "size": {"shortest_edge": 224},
    "do_center_crop": True,
    "resample": Image.Resampling.BICUBIC,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}


def load_image_encoder(path: str | Path, dtype: DTypeLike = jnp.float32) -> "Clip":
    """Returns the image encoder in a folder, a diffusers pipeline, a Hub model or one file."""
    return Clip(ImageEncoder(str(path)), dtype)


class Clip:
    """Gives the tokens before the last layer, on which Wan was trained."""

    def __init__(self, files: ImageEncoder, dtype: DTypeLike) -> None:
        tensors, settings = files.fetched().tensors(dtype), files.settings
        if (activation := settings.get("hidden_act", "quick_gelu")) not in _ACTIVATIONS:
            raise InputError(f"{files.source} has hidden_act={activation}, and not {' or '.join(_ACTIVATIONS)}")
        self._processor, self._stem = _PROCESSOR | files.processor, _Stem(tensors, settings)
        layers = range(settings["num_hidden_layers"] - 1)
        self._layers = [_Layer(tensors["encoder.layers"][layer], settings, activation) for layer in layers]

    def __call__(self, images: Sequence[Int[np.ndarray, "Y X 3"]] | np.ndarray) -> Float[Array, "B M W"]:
        """Returns the tokens of each uint8 image, in float32."""
        x = jnp.asarray(np.stack([self._pixels(image) for image in images]))
        for module in (self._stem, *self._layers):
            x = _apply(module, x)
        return x

    def _pixels(self, image: Int[np.ndarray, "Y X 3"]) -> Float[np.ndarray, "side side 3"]:
        settings, side, shape = self._processor, self._stem.side, image.shape[:2]
        size = settings["size"] if isinstance(settings["size"], dict) else {"shortest_edge": settings["size"]}
        short = size.get("shortest_edge")
        height, width = (short * own // min(shape) for own in shape) if short else (size["height"], size["width"])
        if min(height, width) < side or not (settings["do_center_crop"] or height == width == side):
            raise InputError(
                f"the image processor gives {height} x {width} pixels, and its encoder takes {side} x {side}"
            )
        scaled = np.asarray(Image.fromarray(image).resize((width, height), settings["resample"]))
        top, left = (height - side) // 2, (width - side) // 2
        pixels = scaled[top : top + side, left : left + side] / 255
        return ((pixels - settings["image_mean"]) / settings["image_std"]).astype(np.float32)


class _Linear(nnx.Module):
    def __init__(self, tensors: Tensors) -> None:
        self.weight, self.bias = nnx.Param(tensors.array("weight")), nnx.Param(tensors.array("bias", jnp.float32))

    def __call__(self, x: Array) -> Array:
        return x.astype(self.weight.dtype) @ self.weight[...].T + self.bias[...]


class _LayerNorm(_Linear):
    def __init__(self, tensors: Tensors, settings: dict[str, Any]) -> None:
        super().__init__(tensors)
        self.eps = settings.get("layer_norm_eps", 1e-5)

    def __call__(self, x: Array) -> Array:
        variance = x.var(axis=-1, keepdims=True)
        return jax.nn.standardize(x, variance=variance, epsilon=self.eps) * self.weight[...] + self.bias[...]


class _Stem(nnx.Module):
    """Embeds the patches, after a class token, with their positions."""

    def __init__(self, tensors: Tensors, settings: dict[str, Any]) -> None:
        self.patches = nnx.Param(tensors.array("embeddings.patch_embedding.weight", jnp.float32))
        self.first = nnx.Param(tensors.array("embeddings.class_embedding", jnp.float32))
        self.positions = nnx.Param(tensors.array("embeddings.position_embedding.weight", jnp.float32))
        self.norm = _LayerNorm(tensors["pre_layrnorm"], settings)  # as transformers spells it
        self.side = self.patches.shape[-1] * round((len(self.positions) - 1) ** 0.5)

    def __call__(self, pixels: Float[Array, "B side side 3"]) -> Float[Array, "B M W"]:
        patch = self.patches.shape[-1]
        cells = pixels.reshape(len(pixels), self.side // patch, patch, self.side // patch, patch, 3)
        x = jax.lax.collapse(jnp.einsum("briskc,wcik->brsw", cells, self.patches[...]), 1, 3)
        return self.norm(jnp.hstack([jnp.tile(self.first[...], (len(x), 1, 1)), x]) + self.positions[...])


class _Layer(nnx.Module):
    def __init__(self, tensors: Tensors, settings: dict[str, Any], activation: str) -> None:
        self.norms = nnx.List([_LayerNorm(tensors[f"layer_norm{number}"], settings) for number in (1, 2)])
        self.qkv = nnx.List([_Linear(tensors[f"self_attn.{name}_proj"]) for name in "qkv"])
        self.out = _Linear(tensors["self_attn.out_proj"])
        self.up, self.down = _Linear(tensors["mlp.fc1"]), _Linear(tensors["mlp.fc2"])
        self.heads, self.activation = settings["num_attention_heads"], activation

    def __call__(self, x: Float[Array, "B M W"]) -> Float[Array, "B M W"]:
        q, k, v = (linear(self.norms[0](x)).reshape(*x.shape[:2], self.heads, -1) for linear in self.qkv)
        x += self.out(jax.nn.dot_product_attention(q, k, v).reshape(x.shape))
        return x + self.down(_ACTIVATIONS[self.activation](self.up(self.norms[1](x))))


@jax.jit
def _apply(module: Any, x: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return module(x)

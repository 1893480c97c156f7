"""Encodes prompts with T5 or umT5, a layer at a time, so that the weights need not all be on the device."""

import functools
import html
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import ftfy
import jax
import jax.numpy as jnp
import numpy as np
import sentencepiece
import tokenizers
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels.shapes import Array, Float, Int
from sparsereel.encoders.folders import TextEncoder
from sparsereel.encoders.tensors import Tensors
from sparsereel.errors import InputError
from sparsereel.prefetch import prefetch, read_ahead

MOST_TOKENS = 512
_LAYERS_AT_ONCE = 6  # One thread reads a quarter as fast as the bus takes them.
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"gated-gelu": jax.nn.gelu, "relu": jax.nn.relu}
_logger = logging.getLogger(__name__)
_matmul = functools.partial(jnp.matmul, precision="highest")


def load_text_encoder(path: str | Path, dtype: DTypeLike = jnp.float32, *, stream: bool = False) -> "T5":
    """Returns the text encoder in a folder, a diffusers pipeline, a Hub model or one file.

    With `stream`, every call brings the layers to the device in turn, and none stays there.
    """
    return T5(TextEncoder(str(path)), dtype, stream=stream)


class T5:
    """Gives prompts to the model as Wan's pipelines do. A prompt's result does not depend on the others in its call."""

    def __init__(self, files: TextEncoder, dtype: DTypeLike, *, stream: bool) -> None:
        self._tensors, self._settings = files.fetched().tensors(dtype), files.settings
        self._tokenize, self._source = _tokenizer(files, self._tensors), files.source
        if (activation := files.settings.get("feed_forward_proj", "gated-gelu")) not in _ACTIVATIONS:
            raise InputError(f"{files.source} has feed_forward_proj={activation}, and not {' or '.join(_ACTIVATIONS)}")
        self._embedding = self._tensors.stored("shared.weight" if "shared" in self._tensors else "embed_tokens.weight")
        self._last_gain = self._tensors.array("encoder.final_layer_norm.weight", jnp.float32)
        self._stream, self._kept = stream, dict[int, _Layer]()

    def __call__(self, prompts: Sequence[str], length: int = MOST_TOKENS) -> Float[Array, "B L W"]:
        """Returns each prompt's tokens in float32, with zeros after them."""
        if isinstance(prompts, str) or not prompts or length < 1:
            raise InputError(f"give a list of prompts and a length of 1 or more, not {prompts!r:.60} and {length}")
        return jnp.stack([x for x, _ in self.encode(prompts, length)])

    def encode(self, prompts: Sequence[str], length: int = MOST_TOKENS) -> list[tuple[Float[Array, "L W"], int]]:
        """Returns each prompt's padded tokens, and how many of them are real."""
        numbers = [self._token_numbers(prompt, length) for prompt in prompts]
        states = [jnp.asarray(self._embedded(np.pad(own, (0, length - len(own))))) for own in numbers]
        for layer in self._layers():
            states = [_apply(layer, x, len(own)) for x, own in zip(states, numbers, strict=True)]
            if self._stream:  # or the host would send every layer before the first had run
                jax.block_until_ready(states)
        eps = self._settings.get("layer_norm_epsilon", 1e-6)
        return [(_finish(x, self._last_gain, len(own), eps), len(own)) for x, own in zip(states, numbers, strict=True)]

    def _token_numbers(self, prompt: str, length: int) -> list[int]:
        *words, end = self._tokenize(" ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split()))
        if len(words) >= length:
            _logger.warning("only the first %d tokens count in %.60r", length, prompt)
        if max(words, default=end) >= self._embedding.shape[0]:
            raise InputError(f"the tokenizer of {self._source} is another model's: it has more tokens than the encoder")
        return [*words[: length - 1], end]

    def _embedded(self, numbers: Int[np.ndarray, " L"]) -> Float[np.ndarray, "L W"]:
        """Looks the tokens up in the file. The table is a fifth of umT5's weights, and never goes to the device."""
        table, scale = self._embedding, self._embedding.scale
        rows = table.mapped()[numbers].astype(np.float32)
        return rows if scale is None else rows * np.broadcast_to(scale.read().ravel(), table.shape[:1])[numbers, None]

    def _layers(self) -> Iterator["_Layer"]:
        """Yields the layers, and reads the next ones meanwhile: one if they stream, and otherwise several."""
        count = self._settings.get("num_layers") or len(self._tensors["encoder.block"].children)
        if self._stream:
            return read_ahead(map(self._layer, range(count)))
        return prefetch(self._layer, range(count), ahead=_LAYERS_AT_ONCE)

    def _layer(self, number: int) -> "_Layer":
        if number in self._kept:
            return self._kept[number]
        # umT5 has a table of positions in every layer, and T5 has one for all.
        blocks, has_own = self._tensors["encoder.block"], self._settings["model_type"] == "umt5"
        table = blocks[number * has_own].array("layer.0.SelfAttention.relative_attention_bias.weight", jnp.float32)
        layer = _Layer(blocks[number]["layer"], table, self._settings)
        return layer if self._stream else self._kept.setdefault(number, layer)


class _Layer(nnx.Module):
    """Applies self-attention, with a learned bias by distance and no scale, and then a feed-forward."""

    def __init__(self, tensors: Tensors, positions: Float[Array, "buckets H"], settings: dict) -> None:
        attention, feed_forward = tensors["0.SelfAttention"], tensors["1.DenseReluDense"]
        self.activation = settings.get("feed_forward_proj", "gated-gelu")
        self.eps = settings.get("layer_norm_epsilon", 1e-6)
        self.reach = settings.get("relative_attention_max_distance", 128)
        self.gains = nnx.Param([tensors[part].array("layer_norm.weight", jnp.float32) for part in (0, 1)])
        self.attention = nnx.Param([attention.array(f"{name}.weight") for name in "qkvo"])
        names = ("wi_0", "wi_1", "wo") if self.activation.startswith("gated") else ("wi", "wo")
        self.feed_forward = nnx.Param([feed_forward.array(f"{name}.weight") for name in names])
        self.positions = nnx.Param(positions)

    def __call__(self, x: Float[Array, "L W"], real: Int[Array, ""]) -> Float[Array, "L W"]:
        (*to_heads, from_heads), (*ups, down) = self.attention.get_value(), self.feed_forward.get_value()
        gains, (buckets, heads) = self.gains.get_value(), self.positions.shape
        normalised = _rms_norm(x, gains[0], self.eps).astype(down.dtype)
        q, k, v = (_matmul(normalised, weight.T).reshape(len(x), heads, -1).swapaxes(0, 1) for weight in to_heads)
        scores = _matmul(q, k.mT, preferred_element_type=jnp.float32)
        scores += jnp.moveaxis(self.positions[_buckets(len(x), buckets, self.reach)], 2, 0)
        weights = jax.nn.softmax(scores, where=jnp.arange(len(x)) < real).astype(v.dtype)
        x += _matmul(_matmul(weights, v).swapaxes(0, 1).reshape(len(x), -1), from_heads.T)
        hidden, *gates = (_matmul(_rms_norm(x, gains[1], self.eps).astype(down.dtype), up.T) for up in ups)
        return x + _matmul(math.prod(gates, start=_ACTIVATIONS[self.activation](hidden)), down.T)


_apply = jax.jit(_Layer.__call__)


@jax.jit
def _finish(x: Float[Array, "L W"], gain: Array, real: Int[Array, ""], eps: float) -> Float[Array, "L W"]:
    return jnp.where(jnp.arange(len(x))[:, None] < real, _rms_norm(x, gain, eps), 0)


def _rms_norm(x: Float[Array, "L W"], gain: Float[Array, " W"], eps: float) -> Float[Array, "L W"]:
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + eps) * gain


def _buckets(length: int, buckets: int, reach: int) -> Int[Array, "L L"]:
    """Returns each pair's row in the table: half for each direction, exact when near, and logarithmic when far."""
    offsets, half = np.arange(1 - length, length), buckets // 2
    distances, exact = np.abs(offsets), half // 2
    far = exact + (np.log(np.maximum(distances, exact) / exact) / math.log(reach / exact) * (half - exact) + 1e-9)
    rows = half * (offsets > 0) + np.where(distances < exact, distances, np.minimum(far.astype(int), half - 1))
    return jnp.asarray(rows)[jnp.arange(length) - jnp.arange(length)[:, None] + length - 1]


def _tokenizer(files: TextEncoder, tensors: Tensors) -> Callable[[str], list[int]]:
    """Returns the function that gives a text's token numbers, with the one that ends it."""
    found = {file.name: file for file in files.tokenizer_files}
    try:
        if "tokenizer.json" in found:
            tokenizer = tokenizers.Tokenizer.from_file(str(found["tokenizer.json"]))
            tokenizer.no_padding()
            tokenizer.no_truncation()
            return lambda text: tokenizer.encode(text).ids
        model = found["spiece.model"].read_bytes() if found else tensors.stored("spiece_model").mapped().tobytes()
        return sentencepiece.SentencePieceProcessor(model_proto=model, add_eos=True).encode
    except Exception as error:  # which is all that `tokenizers` raises
        raise InputError(f"the tokenizer of {files.source} cannot be read: {error}") from error

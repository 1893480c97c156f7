"""Defines the DiT's stem, block and output layer. Training compiles each as a program of its own."""

import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_kernels.dense import dense_attention, text_attention
from pallas_kernels.fp8 import Scaled
from pallas_kernels.permutation import Permutation
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tokenwise.operands import Rotary
from sparsereel.conditions import IMAGE_TOKENS, Conditions
from sparsereel.geometry.token_order import Grid, to_tokens
from sparsereel.model import norms
from sparsereel.model.config import ModelConfig
from sparsereel.model.layers import (
    MLP,
    AttentionProjections,
    FeedForward,
    ImageProjections,
    gelu,
    linear,
    modulation_table,
)
from sparsereel.model.lora import NO_LORA, LoraConfig
from sparsereel.sparsity import AttentionInputs

type TimestepIndex = Int[Array, "B N"] | None


class ModelInputs(NamedTuple):
    """Holds what the model is given, with the tokens in its own order."""

    tokens: Float[Array, "B N P"]
    # From 0, clean, to 1000. With an index they are a table of K. Samples on one device may all share a single one.
    timesteps: Float[Array, " #B"] | Float[Array, "B K"]
    conditions: Conditions
    timestep_index: TimestepIndex = None  # each token's entry in that table, where a sample's tokens differ in noise


def in_patches(conditions: Conditions, patch: Grid) -> Conditions:
    """Returns a batch's conditions as the model takes them: those of each position are cut into tokens."""
    return Conditions(conditions.per_sample, {name: to_tokens(x, patch) for name, x in conditions.per_token.items()})


class Embeddings(NamedTuple):
    """Holds what the stem gives every block, in float32, since the gradients are summed over all the blocks."""

    time: Float[Array, "B K W"]
    modulation: Float[Array, "B K 6 W"]  # adaLN's shift, scale and gate, for self-attention and for the feed-forward
    text: Float[Array, "B L W"]
    image: Float[Array, "B M W"] | None = None


class Positions(NamedTuple):
    """Says where each token lies in the video, and in the table of timesteps. It takes no gradient."""

    rotary: Rotary
    timestep_index: TimestepIndex = None
    head_order: Permutation | None = None  # in which self-attention takes q, k and v, if not as the layers hold them


class AttentionBuilder(Protocol):
    def build(self, model: ModelConfig, rngs: nnx.Rngs) -> Any:
        """Returns a block's self-attention: a module with the two methods of `DenseAttention`."""


class WordEmbedding(nnx.Module):
    """Embeds words by a small learned table, for a model that has no text encoder."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.words = nnx.Param(jax.random.normal(rngs.params(), (config.vocabulary, config.text_dim)))
        self.positions = nnx.Param(0.1 * jax.random.normal(rngs.params(), (config.text_length, config.text_dim)))

    def __call__(self, words: Int[Array, "B L"]) -> Float[Array, "B L text_dim"]:
        # A product, since a lookup's gradient is a scatter, which a GPU sums in no fixed order.
        one_hot = jax.nn.one_hot(words, self.words.shape[0])
        return jnp.matmul(one_hot, self.words[...], precision="highest") + self.positions[...]


class ImageEmbedding(nnx.Module):
    """Embeds an image encoder's tokens. Unlike the rest of Wan, it uses the exact GELU and torch's default epsilon."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        sizes = config.image_dim, config.image_dim, config.width
        self.norm_in, self.norm_out = (nnx.LayerNorm(size, epsilon=1e-5, rngs=rngs) for size in sizes[1:])
        self.mlp = MLP(sizes, _exact_gelu, config.dtype, rngs)
        shape = config.image_positions, config.image_dim
        self.positions = nnx.Param(jnp.zeros(shape)) if config.image_positions else None

    def __call__(self, tokens: Float[Array, "B M image_dim"]) -> Float[Array, "B M W"]:
        if self.positions is not None:
            tokens = tokens + self.positions[...]
        return self.norm_out(self.mlp(self.norm_in(tokens)).astype(jnp.float32))


class Stem(nnx.Module):
    """Embeds the patches, the timesteps, the text and any image tokens."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        width = config.width
        self.patch_embedding = linear(config.input_values, width, config.dtype, rngs)
        self.time_embedding = MLP((config.freq_dim, width, width), jax.nn.silu, jnp.float32, rngs)
        self.time_modulation = linear(width, 6 * width, jnp.float32, rngs)
        self.text_embedding = MLP((config.text_dim, width, width), gelu, config.dtype, rngs)
        self.word_embedding = WordEmbedding(config, rngs) if config.vocabulary else None
        self.image_embedding = ImageEmbedding(config, rngs) if config.image_dim else None
        self.freq_dim, self.patch_size = config.freq_dim, math.prod(config.patch)

    @jax.named_scope("stem")
    def __call__(self, inputs: ModelInputs) -> tuple[Float[Array, "B N W"], Embeddings]:
        half = self.freq_dim // 2
        timesteps = inputs.timesteps.astype(jnp.float32).reshape(len(inputs.timesteps), -1, 1)
        angles = timesteps * np.exp(-math.log(10_000) * np.arange(half) / half)
        time = self.time_embedding(jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1))
        modulation = self.time_modulation(jax.nn.silu(time)).reshape(*time.shape[:2], 6, -1)
        text = inputs.conditions.per_sample["text"]
        text = self.text_embedding(text if self.word_embedding is None else self.word_embedding(text))
        image = (
            None if self.image_embedding is None else self.image_embedding(inputs.conditions.per_sample[IMAGE_TOKENS])
        )
        embeddings = Embeddings(time, modulation, text.astype(jnp.float32), image)
        return self.patch_embedding(self._all_channels(inputs)), embeddings

    def _all_channels(self, inputs: ModelInputs) -> Float[Array, "B N input_values"]:
        """Joins the conditions' channels to the video's, at each position within a patch."""
        arrays = [inputs.tokens, *jax.tree.leaves(inputs.conditions.per_token)]
        by_position = [x.reshape(*x.shape[:2], self.patch_size, -1) for x in arrays]
        return jax.lax.collapse(jnp.concatenate(by_position, axis=-1), 2)


class Block(nnx.Module):
    """Applies self-attention, cross-attention to the text, and a feed-forward, with adaLN on the first and last."""

    def __init__(
        self, config: ModelConfig, rngs: nnx.Rngs, attention: AttentionBuilder | None = None, lora: LoraConfig = NO_LORA
    ) -> None:
        """Builds a block, whose self-attention is dense if no `attention` is given."""
        self.modulation = modulation_table(6, config.width, rngs)
        self.self_attention = AttentionProjections(config, rngs, lora)
        self.cross_norm = nnx.LayerNorm(config.width, epsilon=config.eps, dtype=config.dtype, rngs=rngs)
        self.cross_attention = AttentionProjections(config, rngs, lora)
        self.feed_forward = FeedForward(config, rngs, lora)
        # Checkpoints hold the attention module's weights under this name: they are local to a layer's kind.
        self.local: Any = nnx.data(DenseAttention() if attention is None else attention.build(config, rngs))
        self.image_attention = ImageProjections(config, rngs, lora) if config.image_dim else None
        self.config = config

    def __call__(
        self, x: Float[Array, "B N W"], embeddings: Embeddings, positions: Positions, context: Any = None
    ) -> tuple[Float[Array, "B N W"], AttentionInputs]:
        """Returns the output, and what self-attention was given. `context` goes unread to the attention module."""
        own, cross, feed_forward = self.self_attention, self.cross_attention, self.feed_forward
        _, _, attention_gate, shift, scale, gate = self._modulation(embeddings, positions)
        # XLA adds a residual in place, to a copy, unless it sees that the same matrix of tokens has another reader.
        x = jax.lax.optimization_barrier(jax.lax.collapse(x, 0, 2)).reshape(x.shape)
        with jax.named_scope("self_attention"):
            inputs, x = self.attention_inputs(x, embeddings, positions)
            attended = own.joined(self.local(inputs, context))
            beside = self.local.beside(inputs.source, attention_gate, context)
            if beside is not None:
                x = (x + beside).astype(x.dtype)
            cross_norm = self.cross_norm.bias[...], self.cross_norm.scale[...]  # type: ignore[index]
            normalised, x = own.out.residual_and_norm(x, attended, attention_gate, *cross_norm)
        with jax.named_scope("cross_attention"):
            text = norms.operands(self.config, embeddings.text, count=2)
            q, k, v = cross.inputs(normalised, text[0], text[1])
            read = text_attention(q, k, v)
            if self.image_attention is not None and embeddings.image is not None:
                read += text_attention(q, *self.image_attention(embeddings.image))
            normalised, x = cross.out.residual_and_norm(x, cross.joined(read), None, shift, 1 + scale)
        with jax.named_scope("feed_forward"):
            x = feed_forward.down.residual(x, feed_forward.hidden(normalised), gate)
        return x, inputs

    def attention_inputs(
        self, x: Float[Array, "B N W"], embeddings: Embeddings, positions: Positions
    ) -> tuple[AttentionInputs, Float[Array, "B N W"]]:
        """Returns what self-attention is given, and `x` for the residual connection."""
        shift, scale, *_ = self._modulation(embeddings, positions)
        for_q, for_k, for_v, residual = norms.norm_for_branch(self.config, x, shift, 1 + scale, products=3)
        # Most kinds of attention never read the source, and then it is not computed.
        source = norms.layer_norm(x, shift, 1 + scale, self.config.eps) if isinstance(for_q, Scaled) else for_q
        q, k, v = self.self_attention.inputs(for_q, for_k, for_v, positions.rotary, positions.head_order)
        return AttentionInputs(q, k, v, source), residual

    def _modulation(self, embeddings: Embeddings, positions: Positions) -> list[Float[Array, "B N_or_1 W"]]:
        tables = jnp.unstack(embeddings.modulation + self.modulation[...], axis=2)
        return [_for_each_token(table, positions.timestep_index) for table in tables]


class DenseAttention(nnx.Module):
    """Attends densely, in a block that is given no other self-attention."""

    def __call__(self, inputs: AttentionInputs, context: Any) -> Float[Array, "B N H D"]:
        return dense_attention(inputs.q, inputs.k, inputs.v)

    def beside(
        self, source: Float[Array, "B N W"], gate: Float[Array, "B N_or_1 W"], context: Any
    ) -> Float[Array, "B N W"] | None:
        """Returns anything to add to the attention's projected output, times the gate that they share."""
        return None


class OutputLayer(nnx.Module):
    """Turns each token into its patch of the prediction, after a last adaLN. Wan calls it the head."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.modulation = modulation_table(2, config.width, rngs)
        self.out = linear(config.width, config.patch_values, config.dtype, rngs, zero=True)
        self.eps = config.eps

    @jax.named_scope("output_layer")
    def __call__(
        self,
        x: Float[Array, "B N W"],
        embeddings: Embeddings,
        timestep_index: TimestepIndex = None,
        features: bool = False,
    ) -> Float[Array, "B N P"]:
        """Returns each token's prediction. With `features`, the vector that it was projected from follows it."""
        tables = jnp.unstack(embeddings.time[:, :, None] + self.modulation[...], axis=2)
        shift, scale = (_for_each_token(table, timestep_index) for table in tables)
        x = norms.layer_norm(x, shift, 1 + scale, self.eps)
        return jnp.concatenate([self.out(x), x], axis=-1) if features else self.out(x)


def _exact_gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def _for_each_token(table: Float[Array, "B K W"], index: TimestepIndex) -> Float[Array, "B N_or_1 W"]:
    """Returns each token's row of the table. With no index the table has one row, which broadcasts."""
    if index is None:
        return table
    if table.shape[1] == 2:  # a choice's gradient is a plain sum, where a lookup's is a slow scatter
        return jnp.where(index[..., None] == 0, table[:, :1], table[:, 1:])
    return jnp.take_along_axis(table, index[..., None], axis=1, mode="clip")

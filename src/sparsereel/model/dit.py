"""Defines the whole diffusion transformer (DiT) as one Flax NNX module, for notebooks and for other programs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_kernels.shapes import Array, Float, Int
from sparsereel.conditions import IMAGE_TOKENS, Conditions
from sparsereel.errors import InputError
from sparsereel.geometry.rotary import rotary_tables
from sparsereel.geometry.token_order import (
    Grid,
    from_grid,
    from_tokens,
    patch_grid,
    to_grid,
    to_tokens,
    token_positions,
)
from sparsereel.model.blocks import Block, DenseAttention, Embeddings, ModelInputs, OutputLayer, Positions, Stem
from sparsereel.model.config import ModelConfig
from sparsereel.sparsity import AttentionInputs, SparseAttention
from sparsereel.sparsity.drop_in_arguments import call_for, with_predictor
from sparsereel.sparsity.predictor_file import PredictorFile
from sparsereel.sparsity.sharded_attention import attend_on_shards

type Text = Float[Array, "B L text_dim"] | Int[Array, "B L"]  # a text encoder's output, or word numbers
type ImageTokens = Float[Array, "B M image_dim"] | None
type Timesteps = Float[Array, " B"] | Float[Array, "B T"]


class DiT(nnx.Module):
    """Runs a video diffusion transformer with Wan's architecture, at any size. It attends densely until `sparsify`."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.stem = Stem(config, rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.head = OutputLayer(config, rngs)

    def __call__(
        self, latents: Float[Array, "B T Y X C"], timesteps: Timesteps, text: Text, image_tokens: ImageTokens = None
    ) -> Float[Array, "B T Y X channels"]:
        """Returns the velocity, which is noise - clean.

        `latents` has any condition channels after its own. Timesteps run from 0, clean, to 1000, and there is one for
        each sample or for each of its frames. `image_tokens` are the image encoder's, for a model that has one.
        """
        grid, x, embeddings, positions = self._embed(latents, timesteps, text, image_tokens)
        for block in self.blocks:
            x, _ = block(x, embeddings, positions, grid)
        return from_tokens(self.head(x, embeddings, positions.timestep_index), grid, self.config.patch)

    def sparsify(
        self,
        density: float | None = None,
        *,
        rngs: nnx.Rngs | None = None,
        pattern: str | Path | None = None,
        **options: Any,
    ) -> None:
        """Gives every block DSV's attention.

        With a `density` and `rngs`, that is a `SparseAttention` with these options, and an untrained predictor. With a
        run's predictor file as the `pattern`, the blocks attend as that run's did, at any size.
        """
        if pattern is not None and (density, rngs, options) == (None, None, {}):
            file = PredictorFile.read(pattern, "pattern")
            file.check_for_drop_in(len(self.blocks))
            layers: list[DenseAttention] = [_LearnedLayer(file, layer) for layer in range(len(self.blocks))]
        elif pattern is None and density is not None and rngs is not None:
            shape = self.config.heads, self.config.head_dim
            layers = [_SparseLayer(SparseAttention(*shape, density=density, rngs=rngs, **options)) for _ in self.blocks]
        else:
            raise InputError("give sparsify either a density and rngs, or a predictor file as its pattern alone")
        for block, layer in zip(self.blocks, layers, strict=True):
            block.local = nnx.data(layer)

    def predictor_loss(
        self,
        latents: Float[Array, "B T Y X C"],
        timesteps: Timesteps,
        text: Text,
        image_tokens: ImageTokens = None,
        *,
        key: Array,
    ) -> Float[Array, ""]:
        """Returns the mean of the predictors' losses, after `sparsify`. Its gradient reaches no other weight."""
        if not all(isinstance(block.local, _SparseLayer) for block in self.blocks):
            raise InputError("this model has no predictors to train: call sparsify first, with a density")
        grid, x, embeddings, positions = self._embed(latents, timesteps, text, image_tokens)
        losses = []
        for block in self.blocks:
            x, inputs = block(x, embeddings, positions, grid)
            q, k, _ = _in_raster_order(inputs, grid)
            losses.append(block.local.attention.loss(q, k, grid=grid, key=key))
        return jnp.stack(losses).mean()

    def _embed(
        self, latents: Array, timesteps: Array, text: Array, image: ImageTokens
    ) -> tuple[Grid, Array, Embeddings, Positions]:
        latents, timesteps, text = map(jnp.asarray, (latents, timesteps, text))
        self._check_shapes(latents, timesteps, text)
        self._check_image(image, len(latents))
        conditions = Conditions({"text": text} if image is None else {"text": text, IMAGE_TOKENS: jnp.asarray(image)})
        patch = self.config.patch
        grid = patch_grid(latents.shape[1:4], patch)
        index = None
        if timesteps.ndim == 2:
            index = jnp.asarray(np.tile(patch[0] * token_positions(grid)[:, 0], (len(latents), 1)))
        x, embeddings = self.stem(ModelInputs(to_tokens(latents, patch), timesteps, conditions))
        return grid, x, embeddings, Positions(rotary_tables(grid, self.config.head_dim), index)

    def _check_image(self, image: ImageTokens, batch: int) -> None:
        width, found = self.config.image_dim, None if image is None else np.shape(image)
        if not width and found is not None:
            raise InputError("this model takes no image_tokens")
        count = self.config.image_positions or (found[1] if found and len(found) == 3 else "tokens")
        if width and found != (batch, count, width):
            raise InputError(f"this model needs image_tokens of shape [{batch}, {count}, {width}], not {found}")

    def _check_shapes(self, latents: Array, timesteps: Array, text: Array) -> None:
        config, batch = self.config, len(latents)
        channels = config.channels + config.condition_channels
        if latents.ndim != 5 or latents.shape[-1] != channels:
            raise InputError(f"latents must be [batch, frames, height, width, {channels}], not {latents.shape}")
        text_shape = (batch, config.text_length) if config.vocabulary else (batch, *text.shape[1:2], config.text_dim)
        if timesteps.shape not in ((batch,), latents.shape[:2]) or text.shape != text_shape:
            raise InputError(
                f"timesteps must be {(batch,)} or {latents.shape[:2]}, and text {text_shape}, "
                f"not {timesteps.shape} and {text.shape}"
            )


class _SparseLayer(DenseAttention):
    def __init__(self, attention: SparseAttention) -> None:
        self.attention = attention

    def __call__(self, inputs: AttentionInputs, grid: Grid) -> Float[Array, "B N H D"]:
        out = self.attention(*_in_raster_order(inputs, grid), grid=grid)
        return from_grid(out.reshape(len(out), *grid, *out.shape[2:]))


class _LearnedLayer(DenseAttention):
    def __init__(self, file: PredictorFile, layer: int) -> None:
        self.file, self.layer = file, layer

    def __call__(self, inputs: AttentionInputs, grid: Grid) -> Float[Array, "B N H D"]:
        learned = self.file.layers_for(jax.ShapeDtypeStruct(inputs.q.shape, inputs.q.dtype)).get(self.layer)
        if learned is None:
            return super().__call__(inputs, grid)
        q, k, v = _in_raster_order(inputs, grid)
        settings = call_for(q, k, v, None, grid=grid, pattern=learned.pattern, dropped_keys=learned.dropped_keys)
        out = attend_on_shards(*with_predictor(*settings, learned.weights), None, q, k, v)
        return from_grid(out.reshape(len(out), *grid, *out.shape[2:]))


def _in_raster_order(inputs: AttentionInputs, grid: Grid) -> Iterator[Float[Array, "B N H D"]]:
    return (jax.lax.collapse(to_grid(x, grid), 1, 4) for x in (inputs.q, inputs.k, inputs.v))

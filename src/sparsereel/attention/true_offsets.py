"""Gives deformable attention the true motion of the generated motion set, as a control for offsets that are learned."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_kernels.deformable.points import tile_grid
from pallas_kernels.shapes import Array, Float, Int
from sparsereel.attention.deformable import Deformable, Offsets
from sparsereel.attention.kind import LayerContext
from sparsereel.data.motion import VELOCITIES
from sparsereel.data.words import encode_words
from sparsereel.errors import InputError
from sparsereel.model import ModelConfig


class CaptionReader(nnx.Module):
    """Looks up the velocity that a caption of the motion set names. Any other caption gives zero."""

    def __init__(self, model: ModelConfig) -> None:
        self.heads, self.vocabulary = model.heads, model.vocabulary

    def __call__(self, words: Int[Array, "B L"]) -> Float[Array, "B 2"]:
        known = np.stack([encode_words(caption, words.shape[1], self.vocabulary) for caption in VELOCITIES])
        is_named = (words[:, None] == known).all(-1, keepdims=True)
        return (is_named * np.array(list(VELOCITIES.values()), np.float32)).sum(1)


@dataclasses.dataclass(frozen=True)
class TrueOffsets(Deformable):
    """Moves every window by the clip's true motion, which shows what offsets could gain on the motion set."""

    def module(self, model: ModelConfig, rngs: nnx.Rngs) -> CaptionReader:
        if not (model.vocabulary and self.is_tiled):
            raise InputError("the true offsets need attention.deformable_form=tiled, and a model with no text encoder")
        return CaptionReader(model)

    def offsets(self, source: Float[Array, "B N W"], module: CaptionReader, context: LayerContext) -> Offsets:
        assert context.words is not None
        frames, window = np.arange(context.grid[0])[:, None], self.deformable_window[0]
        steps = np.clip(frames + np.arange(window) - window // 2, 0, len(frames) - 1) - frames  # as the window clamps
        offsets = steps[:, None, None, None, :, None] * module(context.words).reshape(-1, 1, 1, 1, 1, 1, 2)
        shape = len(offsets), *tile_grid(context.grid), module.heads, window, 2
        return context.shard.own_heads(jnp.broadcast_to(offsets, shape), axis=4)

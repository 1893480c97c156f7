"""Defines what the model is told about a video besides its noisy tokens, such as its caption."""

import dataclasses
from typing import Any

import jax

# The names of the conditions that come from images. The last is per token, and the others are per sample.
IMAGE_TOKENS = "image"  # [B, M, image_dim], from an image encoder
FIRST_FRAME = "first_frame"  # [B, 1, Y, X, channels], clean latents that take the place of the first frame's
GIVEN_FRAMES = "given_frames"  # a mask, and the latents of a video that is grey but for the given frames


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Conditions:
    """Holds a pytree of named arrays, each with the batch as its first axis. Only the model's stem reads them."""

    per_sample: dict[str, Any]  # "text" is [B, L] word numbers, or [B, L, text_dim] from a text encoder
    # In a batch these are [B, T, Y, X, channels], like its video. In the model's inputs they are cut into patches, like
    # its tokens. The stem joins them to the video's channels, in the order of their names.
    per_token: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_text(cls, text: Any) -> "Conditions":
        return cls({"text": text})

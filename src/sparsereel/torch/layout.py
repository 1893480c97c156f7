"""Works out, from a model's input and its calls of attention, where the video's tokens lie and which are padding."""

from typing import Any

import torch
from torch import Tensor

from pallas_kernels.shapes import Bool
from sparsereel.errors import InputError
from sparsereel.geometry.token_order import Grid

# Nothing in a call of attention tells on which side of the video a model puts its other tokens.
_TEXT_SIDES = {"CogVideoX": "before", "HunyuanVideo": "after"}
_MASKED = -1e4  # An additive mask hides a key with this or less.


def grid_of(model: torch.nn.Module, arguments: tuple[Any, ...]) -> Grid:
    """Returns the grid of tokens, from the video among a call's arguments and the patch in the model's config."""

    def setting(*names: str) -> Any:
        config = getattr(model, "config", None)
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    video = next((x for x in arguments if isinstance(x, Tensor) and x.ndim == 5), None)
    patch, channels = setting("patch_size"), setting("in_channels", "in_chans", "num_channels")
    if video is None or patch is None or channels not in video.shape[1:3]:
        raise InputError(f"cannot find the grid of tokens of {type(model).__name__}: give sparsify a grid")
    if isinstance(patch, int):
        patch = setting("patch_size_t", "tubelet_size") or 1, patch, patch
    frames = video.shape[2 if video.shape[1] == channels else 1]
    return max(frames // patch[0], 1), video.shape[3] // patch[1], video.shape[4] // patch[2]


def text_side(model: torch.nn.Module) -> str | None:
    """Returns whether a known model's text comes "before" or "after" the video."""
    names = [type(module).__name__ for module in model.modules()]
    return next((side for family, side in _TEXT_SIDES.items() if any(n.startswith(family) for n in names)), None)


def padding_of(mask: Tensor, batch: int, video: slice) -> tuple[Bool[Tensor, "B G"], Bool[Tensor, "B N"] | None]:
    """Returns the global keys that are real, and the queries that read any if those can differ, or else raises."""
    is_plain = mask.dtype == torch.bool or bool(((mask == 0) | (mask <= _MASKED)).all())
    mask = (mask if mask.dtype == torch.bool else mask == 0)[(None,) * (4 - mask.ndim)]
    keys, queries = mask[:, 0].any(dim=1), mask[:, 0].any(dim=2)
    is_padding = torch.equal(mask, (queries[:, :, None] & keys[:, None])[:, None].expand_as(mask))
    if not (is_plain and is_padding and keys[:, video].all()):
        raise InputError("sparse attention can mask the padding of text, and this attention has another mask or a bias")
    real = torch.cat([keys[:, : video.start], keys[:, video.stop :]], dim=1).expand(batch, -1)
    return real, queries if mask.shape[2] > 1 else None

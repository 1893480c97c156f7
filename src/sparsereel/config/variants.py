"""Lists the size, and the sampler's settings, that each of Wan's models is published with."""

import re
from pathlib import Path
from typing import NamedTuple

from sparsereel.diffusion.config import DEFAULT_SHIFT
from sparsereel.model import ModelConfig

PIXELS_AT_480P = 480 * 832
_AT_480P = {"frames": 81, "height": 480, "width": 832, "fps": 16.0}
_AT_720P = _AT_480P | {"height": 720, "width": 1280}
_OF_5B = {"frames": 121, "height": 704, "width": 1280, "fps": 24.0}


class Variant(NamedTuple):
    """Holds a model's own settings. The last two are for a model with two experts."""

    steps: int
    shift: float
    guidance: float
    low_noise_guidance: float = 0
    boundary: float = 0


def variant_of(model: ModelConfig, pixels: int) -> Variant:
    """Returns the settings of the Wan model that has this architecture, for frames of so many pixels."""
    if model.expert:
        return Variant(40, 5, 3.5, 3.5, 0.9) if model.condition_channels else Variant(40, 12, 4, 3, 0.875)
    if model.image_positions:
        return Variant(50, 16, 5)
    if model.image_dim:
        return Variant(40, 3 if pixels <= PIXELS_AT_480P else 5, 5)
    is_wans = model.takes_latents and (model.pretrained or (pixels > PIXELS_AT_480P and not model.vocabulary))
    return Variant(50, 5 if is_wans or model.pins_first_frame else DEFAULT_SHIFT, 5)


def size_of(model: ModelConfig) -> dict[str, float]:
    """Returns the `data` keys for the video that this model makes. Where it makes two sizes, that is the smaller."""
    if model.pins_first_frame:
        return _OF_5B
    return _AT_720P if model.image_positions or _only_height(model) == 720 else _AT_480P


def _only_height(model: ModelConfig) -> int:
    """Returns 480 or 720 for Wan 2.1's image model, which has a checkpoint for each, if its name says. Otherwise 0."""
    for name in Path(model.pretrained).parts[:-4:-1] if model.image_dim else ():  # a file may be two folders down
        if heights := set(re.findall(r"(?<!\d)(480|720)p", name, re.IGNORECASE)):
            return int(heights.pop()) if len(heights) == 1 else 0
    return 0

"""Lists the sampler's settings that each of Wan's models is published with."""

from typing import NamedTuple

from sparsereel.diffusion.config import DEFAULT_SHIFT
from sparsereel.model import ModelConfig

_PIXELS_AT_480P = 480 * 832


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
        return Variant(40, 3 if pixels <= _PIXELS_AT_480P else 5, 5)
    return Variant(50, 5 if model.pins_first_frame else DEFAULT_SHIFT, 5)

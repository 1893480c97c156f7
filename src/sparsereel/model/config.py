"""Defines the `model` section of a config."""

import dataclasses
import math

from sparsereel.errors import InputError, require_at_least, require_one_of, require_positive
from sparsereel.settings import AT_ANY_TIME, ON_RESUMING, ON_SAMPLING, setting

REMAT_POLICIES = ("inputs", "attention", "projections", "products")  # each keeps more than the last


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Sets the DiT's architecture, its precision and the weights that it starts from."""

    layers: int = 8
    heads: int = 4
    head_dim: int = 128
    ffn_dim: int = 2048
    channels: int = 3  # These channels of the video are noised and predicted.
    condition_channels: int = 0  # Conditions with a value at each position add this many channels to the input.
    patch: tuple[int, int, int] = (1, 8, 8)  # One token covers this many frames, rows and columns.
    latent_stride: tuple[int, int, int] = (1, 1, 1)  # This is the VAE's stride, or all ones for a model of pixels.
    text_dim: int = 256
    text_length: int = 32
    vocabulary: int = 8192  # Words are hashed into this many embeddings. 0 takes a text encoder's output instead.
    image_dim: int = 0  # Cross-attention also reads an image encoder's tokens of this width. 0 has none.
    image_positions: int = 0  # So many image tokens each get a learned position, as for a first and a last frame.
    freq_dim: int = 256  # The timestep's sinusoidal embedding has this width.
    eps: float = 1e-6  # Every LayerNorm and RMSNorm uses this epsilon.
    dtype: str = setting("bfloat16", ON_SAMPLING)  # The model computes in this dtype.
    fp8: bool = setting(False, ON_RESUMING)  # The blocks' linear layers multiply in FP8.
    remat: str = setting("auto", ON_RESUMING)  # A block saves these activations, and recomputes the rest.
    pretrained: str = setting("", ON_RESUMING)  # This names a Wan checkpoint to start from.
    loras: tuple[str, ...] = ()  # These LoRA files, each FILE or FILE:STRENGTH, are merged into the pretrained model.
    init_from: str = setting("", AT_ANY_TIME)  # This names another run, or a file of weights, to start from.

    def __post_init__(self) -> None:
        require_at_least(1, "model", self, "layers", "heads", "ffn_dim", "channels", "text_dim", "text_length")
        require_at_least(6, "model", self, "head_dim", "freq_dim")
        require_at_least(0, "model", self, "condition_channels", "image_dim", "image_positions")
        if (self.image_positions and not self.image_dim) or (self.image_dim and not self.condition_channels):
            raise InputError("model.image_positions needs model.image_dim, which needs model.condition_channels")
        require_positive("model", self, "eps")
        require_one_of(("bfloat16", "float32"), "model", self, "dtype")
        if self.remat != "auto" and not set(self.remat_pattern) <= set(REMAT_POLICIES):
            choices = ", ".join(REMAT_POLICIES)
            raise InputError(
                f"model.remat must be auto, or one or more of {choices} between commas, not {self.remat!r}"
            )
        if len(self.remat_pattern) > self.layers:
            raise InputError(f"model.remat lists {len(self.remat_pattern)} layers, and model.layers is {self.layers}")
        if self.loras and not self.pretrained:
            raise InputError("model.loras are merged into model.pretrained, which is not set")
        if self.fp8 and self.dtype != "bfloat16":
            raise InputError(f"model.fp8 needs model.dtype=bfloat16, not {self.dtype}")
        for name in ("head_dim", "freq_dim"):
            if getattr(self, name) % 2:
                raise InputError(f"model.{name} must be even, not {getattr(self, name)}")
        for name in ("patch", "latent_stride"):
            sides = getattr(self, name)
            if len(sides) != 3 or min(sides) < 1:
                raise InputError(f"model.{name} must be three positive sizes (frames, height, width), not {sides}")
        if self.vocabulary < 0 or self.vocabulary == 1:
            raise InputError(f"model.vocabulary must be 0, or 2 or more, not {self.vocabulary}")

    @property
    def remat_pattern(self) -> list[str]:
        return [policy.strip() for policy in self.remat.split(",")]

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def takes_latents(self) -> bool:
        return self.latent_stride != (1, 1, 1)

    @property
    def patch_values(self) -> int:
        """Returns how many values the model predicts for each token."""
        return math.prod(self.patch) * self.channels

    @property
    def input_values(self) -> int:
        """Returns how many values each token has on input, with those of the conditions."""
        return math.prod(self.patch) * (self.channels + self.condition_channels)

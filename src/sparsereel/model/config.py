"""Defines the `model` section of a config."""

import dataclasses
import math

from sparsereel.errors import InputError, require_at_least, require_between, require_one_of, require_positive
from sparsereel.model.remat import REMAT_POLICIES
from sparsereel.settings import AT_ANY_TIME, ON_RESUMING, ON_SAMPLING, setting

EXPERTS = ("high", "low")  # named for their noise levels, in the order in which sampling needs them
_STRIDE_OF_5B = (4, 16, 16)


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
    init_from: str = setting("", AT_ANY_TIME)  # This names another run, or a file of weights or a LoRA, to start from.
    expert: str = ""  # Of a model with two experts, the run trains this one: high, low or both.
    boundary: float = 0.0  # The high-noise expert serves this noise level and those above it. 0 takes the model's own.

    def __post_init__(self) -> None:
        require_at_least(1, "model", self, "layers", "heads", "ffn_dim", "channels", "text_dim", "text_length")
        require_at_least(6, "model", self, "head_dim", "freq_dim")
        require_at_least(0, "model", self, "condition_channels", "image_dim", "image_positions")
        if (self.image_positions and not self.image_dim) or (self.image_dim and not self.condition_channels):
            raise InputError("model.image_positions needs model.image_dim, which needs model.condition_channels")
        require_positive("model", self, "eps")
        require_between(0, 1, "model", self, "boundary", ends="[)")
        if self.expert:
            require_one_of((*EXPERTS, "both"), "model", self, "expert")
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
    def precision(self) -> str:
        """Returns the type in which the blocks' matrices are multiplied: fp8, bfloat16 or float32."""
        return "fp8" if self.fp8 else self.dtype

    @property
    def takes_latents(self) -> bool:
        return self.latent_stride != (1, 1, 1)

    @property
    def computation(self) -> "ModelConfig":
        """Returns these settings without those that say only where the weights come from, and when they are used."""
        return dataclasses.replace(self, pretrained="", loras=(), init_from="", expert="", boundary=0)

    @property
    def pins_first_frame(self) -> bool:
        """Returns whether an image takes the place of the first latent frame, as in Wan 2.2's 5B model."""
        return self.latent_stride == _STRIDE_OF_5B and not self.condition_channels

    @property
    def given_frames(self) -> tuple[str, ...]:
        """Returns which frames of a video this model can be given as images. The first choice is the usual one."""
        if self.image_dim:
            return ("first_last",) if self.image_positions else ("first",)
        if self.condition_channels == self.latent_stride[0] + self.channels and self.takes_latents:
            return ("first", "first_last")
        return ("none", "first") if self.pins_first_frame else ("none",)

    @property
    def level_range(self) -> tuple[float, float]:
        """Returns the lowest and the highest noise level that these weights serve."""
        return {"high": (self.boundary, 1.0), "low": (0.0, self.boundary)}.get(self.expert, (0.0, 1.0))

    @property
    def patch_values(self) -> int:
        """Returns how many values the model predicts for each token."""
        return math.prod(self.patch) * self.channels

    @property
    def input_values(self) -> int:
        """Returns how many values each token has on input, with those of the conditions."""
        return math.prod(self.patch) * (self.channels + self.condition_channels)

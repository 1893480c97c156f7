"""Defines the `data` section of a config."""

import dataclasses
import re
from fractions import Fraction

from sparsereel.errors import InputError, require_at_least, require_between, require_one_of, require_positive
from sparsereel.settings import AT_ANY_TIME, ON_RESUMING, ON_SAMPLING, setting

GIVEN_FRAMES_BY_COUNT = ("none", "first", "first_last")
_MOST_WEIGHT = 1000
SIZE_KEYS = ("frames", "height", "width", "fps")  # 0 in any of them takes a Wan model's own
DATA_VERSION = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Names the training clips and their encoders, and sets the size of a crop and of a batch.

    The paths of the clips and the encoders may change when a run resumes, since their contents are compared.
    """

    videos: str = setting("", ON_RESUMING)
    more_videos: tuple[str, ...] = setting((), ON_RESUMING)  # Each is FOLDER or FOLDER:WEIGHT, and `videos` weighs 1.
    prompts: str = setting("", ON_RESUMING)  # In the place of `videos`, the starting model samples this file's prompts.
    frames: int = setting(16, ON_SAMPLING)
    height: int = setting(128, ON_SAMPLING)
    width: int = setting(128, ON_SAMPLING)
    fps: float = setting(16.0, ON_SAMPLING)
    batch_size: int = 8
    zoom: float = 1.125  # Pixels are stored this much larger than the crop, which leaves room for random crops.
    pan: float = 0.0  # A crop moves through that room at a random speed, of up to so many pixels a frame.
    validation_share: float = 0.1  # This share of the source clips is held out of training.
    caption_dropout: float = 0.1  # This share of crops gets the empty caption, for classifier-free guidance.
    require_captions: bool = setting(True, ON_RESUMING)
    vae: str = setting("", ON_RESUMING)
    text_encoder: str = setting("", ON_RESUMING)
    image_encoder: str = setting("", ON_RESUMING)
    given_frames: str = ""  # The model is given these frames of each clip as images. "" takes the model's usual ones.
    # With a VAE, each clip goes to a bucket: one of these lengths or `frames`, at the nearest aspect ratio.
    frame_buckets: tuple[int, ...] = (17, 33, 49, 65)
    aspect_ratios: tuple[float, ...] = (16 / 9, 4 / 3, 1.0, 3 / 4, 9 / 16)
    # With a VAE, "all" cuts each clip into windows of frames that cover it, and "first" keeps only its start.
    windows: str = setting("all", ON_RESUMING)
    deinterlace: bool = setting(True, ON_RESUMING)  # This applies only to footage that is flagged as interlaced.
    # The rules by which clips are read and held out. A run records them, so that it resumes on the same clips.
    version: int = setting(DATA_VERSION, AT_ANY_TIME)

    def __post_init__(self) -> None:
        require_at_least(0, "data", self, "frames", "height", "width", "pan")
        require_at_least(1, "data", self, "batch_size")
        if self.fps:
            require_between(0.01, 1000, "data", self, "fps")
        require_between(1, DATA_VERSION, "data", self, "version")
        require_between(1, 16, "data", self, "zoom")
        require_between(0, 1, "data", self, "validation_share", ends="[)")
        require_between(0, 1, "data", self, "caption_dropout")
        require_one_of(("all", "first"), "data", self, "windows")
        if self.given_frames:
            require_one_of(GIVEN_FRAMES_BY_COUNT, "data", self, "given_frames")
        _ = self.folders
        if min(self.frame_buckets, default=1) < 1:
            raise InputError(f"data.frame_buckets must all be 1 or more, not {self.frame_buckets}")
        if not all(0.1 <= ratio <= 10 for ratio in self.aspect_ratios):
            raise InputError(f"data.aspect_ratios must all lie in [0.1, 10], not {self.aspect_ratios}")

    @property
    def has_size(self) -> bool:
        """Returns whether the size and the rate are all numbers, with none left to the model."""
        return all(getattr(self, name) for name in SIZE_KEYS)

    def require_size(self) -> None:
        require_positive("data", self, *SIZE_KEYS)

    @property
    def given_count(self) -> int:
        """Returns how many of a clip's frames are given as images."""
        return GIVEN_FRAMES_BY_COUNT.index(self.given_frames or "none")

    @property
    def folders(self) -> list[tuple[str, Fraction]]:
        """Returns each folder of clips, with how often its clips are seen in an epoch."""
        return [(self.videos, Fraction(1)), *map(_weighted_folder, self.more_videos)]


def _weighted_folder(text: str) -> tuple[str, Fraction]:
    """Reads FOLDER or FOLDER:WEIGHT."""
    match = re.fullmatch(r"(.*):\s*([-+]?[0-9.,]+)", text, re.DOTALL)
    folder, weight = match.groups() if match else (text, "1")
    if not (folder and re.fullmatch(r"[0-9]+\.?[0-9]{0,2}|\.[0-9]{1,2}", weight) and 0 < float(weight) <= _MOST_WEIGHT):
        raise InputError(
            f"data.more_videos takes FOLDER or FOLDER:WEIGHT, with a weight from 0.01 to {_MOST_WEIGHT} and at most "
            f"two decimals, not {text!r}"
        )
    return folder, Fraction(weight)

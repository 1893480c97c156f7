"""The `data` section of a config."""

import dataclasses

from sparsereel.errors import require_at_least, require_between


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    videos: str = ""
    frames: int = 16
    height: int = 128
    width: int = 128
    fps: float = 16.0
    batch_size: int = 8
    zoom: float = 1.125  # clips are stored this much larger than the crop, which leaves it room to move
    validation_share: float = 0.1
    caption_dropout: float = 0.1

    def __post_init__(self) -> None:
        require_at_least(1, "data", self, "frames", "height", "width", "batch_size")
        require_between(0.01, 1000, "data", self, "fps")
        require_between(1, 16, "data", self, "zoom")
        require_between(0, 1, "data", self, "validation_share", ends="[)")
        require_between(0, 1, "data", self, "caption_dropout")

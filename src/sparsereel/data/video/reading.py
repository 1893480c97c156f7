"""Defines the options that decide which pictures a clip gives, besides its size and rate."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from sparsereel.data.config import DataConfig
from sparsereel.data.video import media_files

_PNG_SIGNATURE = b"\x89PNG"


class Reading(NamedTuple):
    """Holds the options for decoding a clip.

    The last two give exactly the clips that an earlier `data.version` gave, so that a run on those can resume.
    """

    deinterlace: bool = True
    as_format_1: bool = False
    reads_avif: bool = True

    @classmethod
    def of(cls, config: DataConfig) -> "Reading":
        return cls(config.deinterlace, as_format_1=config.version == 1, reads_avif=config.version >= 3)

    def is_still(self, path: Path) -> bool:
        """Returns whether the clip is taken for one picture."""
        if self.as_format_1 and path.suffix.lower() == ".png" and path.is_file():
            with contextlib.suppress(OSError), path.open("rb") as file:
                head = file.read(4096)  # format 1 looked no further for the mark of an animation
                if head.startswith(_PNG_SIGNATURE):
                    return b"\0\0\0\x08acTL" not in head.partition(b"IDAT")[0]
        return media_files.is_still(path)


USUAL_READING = Reading()

"""Reads a video, a still image or a folder of frames as upright RGB frames, picked by timestamp."""

import contextlib
import itertools
import math
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.data.decoding import Stored, stored_frames
from sparsereel.data.limits import MAX_ASPECT
from sparsereel.data.media_files import frame_files, is_still
from sparsereel.data.pictures import Orientation, Painter, orientation, shown_size
from sparsereel.data.unusable import UnusableClipError
from sparsereel.errors import InputError

__all__ = [
    "UnusableClipError",
    "count_frames",
    "decode_frames",
    "display_size",
    "is_still",
    "read_clip",
    "too_short_error",
]

_TIMESTAMP_ROUNDING = 1.001e-3  # seconds; WebM and Matroska store whole milliseconds
_SAME_SHAPE = 0.02  # a clip's frames may change in size, but their aspect ratio by no more than this share


class _Shown(NamedTuple):
    frame: av.VideoFrame
    turn: Orientation
    size: tuple[float, float]
    ticks: int  # at how many it is on show, which may be none


def read_clip(
    path: str | Path, *, frames: int, height: int, width: int, fps: float
) -> Int[np.ndarray, "frames height width 3"]:
    """The clip's first frames at this rate, as uint8, scaled to cover the size and cropped at the centre."""
    if not all(0 < value < math.inf for value in (frames, height, width, fps)):
        raise InputError(f"frames, height, width and fps must be positive, not {(frames, height, width, fps)}")
    path = Path(path).expanduser()
    with contextlib.closing(decode_frames(path, height, width, fps)) as decoded:
        clip = list(itertools.islice(decoded, frames))
    if len(clip) < frames:
        raise too_short_error(path, frames, fps)
    top, left = (clip[0].shape[0] - height) // 2, (clip[0].shape[1] - width) // 2
    return np.stack([frame[top : top + height, left : left + width] for frame in clip])


def decode_frames(path: Path, height: int, width: int, fps: float) -> Generator[Int[np.ndarray, "Y X 3"]]:
    """The picture on show at each tick of `fps`, scaled to the smallest size that covers (height, width)."""
    painter = None
    with contextlib.closing(_shown_frames(path, fps)) as frames:
        for frame, turn, (shown_height, shown_width), ticks in frames:
            if painter is None:
                scale = max(height / shown_height, width / shown_width)
                painter = Painter(round(shown_height * scale), round(shown_width * scale))
            if ticks:
                try:
                    picture = painter.paint(frame, turn)
                except av.FFmpegError as error:
                    reason = f"its {frame.format.name} frames cannot be converted to RGB: {error.strerror}"
                    raise UnusableClipError(path, reason) from error
                yield from itertools.repeat(picture, ticks)


def display_size(path: Path) -> tuple[int, int]:
    """The height and width of the upright picture, in square pixels. It costs the decoding of a frame or two."""
    with contextlib.closing(_shown_frames(path, 1)) as frames:
        height, width = next(frames).size
    return max(round(height), 1), max(round(width), 1)


def count_frames(path: Path, fps: float, at_most: int) -> int:
    """How many frames `decode_frames` gives, up to `at_most`. It decodes no further, and scales nothing."""
    count = 0
    with contextlib.closing(_shown_frames(path, fps)) as frames:
        for shown in frames:
            if (count := count + shown.ticks) >= at_most:
                return at_most
    return count


def too_short_error(path: Path, needed: int, fps: float) -> UnusableClipError:
    """The error for a clip that proved too short, with both its own frame count and its count at `fps`."""
    ticks = [shown.ticks for shown in _shown_frames(path, fps)]
    return UnusableClipError.too_short(path, sum(ticks), needed, fps, len(ticks))


def _shown_frames(path: Path, fps: float) -> Generator[_Shown]:
    if path.is_dir():
        frames = _folder_frames(path)
    else:
        frames = _image_frames(path) if is_still(path) else _video_frames(path, fps)
    first = None
    with contextlib.closing(frames):
        for number, shown in enumerate(frames, 1):
            height, width = shown.size
            first = first or shown.size
            if not 1 / MAX_ASPECT <= width / height <= MAX_ASPECT:
                limit = f"the limit is {MAX_ASPECT} to 1"
                raise UnusableClipError(path, f"too thin: it is {width:.0f} x {height:.0f}, and {limit}")
            if not math.isclose(width / height, first[1] / first[0], rel_tol=_SAME_SHAPE):
                change = f"from {first[1]:.0f} x {first[0]:.0f} to {width:.0f} x {height:.0f}"
                raise UnusableClipError(path, f"its shape changes {change} at frame {number}")
            yield shown


def _folder_frames(folder: Path) -> Generator[_Shown]:
    for file in frame_files(folder):
        try:
            yield from _image_frames(file)
        except UnusableClipError as error:
            raise UnusableClipError(folder, f"its frame {file.name} is unusable: {error.reason}") from error


def _image_frames(path: Path) -> Generator[_Shown]:
    with contextlib.closing(stored_frames(path)) as frames:
        stored = next(frames)
    yield _shown(stored, orientation(stored.frame), 1)


def _video_frames(path: Path, fps: float) -> Generator[_Shown]:
    turn, ticks_done = None, 0
    with contextlib.closing(stored_frames(path)) as frames:
        for stored, following in itertools.pairwise(itertools.chain(frames, [None])):
            assert stored is not None
            turn = turn or orientation(stored.frame)
            # The last frame's duration is rounded as well as its start.
            end = following.start if following else stored.start + stored.duration - _TIMESTAMP_ROUNDING
            ticks = max(math.ceil((end - _TIMESTAMP_ROUNDING) * fps) - ticks_done, 0)
            ticks_done += ticks
            yield _shown(stored, turn, ticks)


def _shown(stored: Stored, turn: Orientation, ticks: int) -> _Shown:
    return _Shown(stored.frame, turn, shown_size(stored.frame, stored.pixel_aspect, turn), ticks)

"""Decodes a video to upright RGB frames, picked by timestamp."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation

from pallas_kernels.shapes import Int
from sparsereel.errors import InputError

_TIMESTAMP_ROUNDING = 1e-3  # seconds; WebM and Matroska store whole milliseconds
_UNTAGGED = 2  # FFmpeg's "unspecified" colour matrix
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.BITEXACT


class UnusableClipError(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason

    @classmethod
    def too_short(cls, path: Path, found: int, needed: int, fps: float) -> "UnusableClipError":
        return cls(path, f"too short: it gives {found} frames at {fps:g} fps, and {needed} are needed")


def read_clip(
    path: str | Path, *, frames: int, height: int, width: int, fps: float
) -> Int[np.ndarray, "frames height width 3"]:
    """The clip's first frames at this rate, as uint8, scaled to cover the size and cropped at the centre."""
    if not min(frames, height, width, fps) > 0:
        raise InputError(f"frames, height, width and fps must be positive, not {(frames, height, width, fps)}")
    with contextlib.closing(decode_frames(Path(path).expanduser(), height, width, fps)) as decoded:
        clip = list(itertools.islice(decoded, frames))
    if len(clip) < frames:
        raise UnusableClipError.too_short(Path(path), len(clip), frames, fps)
    top, left = (clip[0].shape[0] - height) // 2, (clip[0].shape[1] - width) // 2
    return np.stack([frame[top : top + height, left : left + width] for frame in clip])


def is_still(path: Path) -> bool:
    return path.suffix.lower() in (".png", ".jpg", ".jpeg")


def display_size(path: Path) -> tuple[int, int]:
    """The height and width of the upright picture, in square pixels."""
    with contextlib.closing(decode_frames(path, 256, 256, 16)) as decoded:
        return next(decoded).shape[:2]


def decode_frames(path: Path, height: int, width: int, fps: float) -> Generator[Int[np.ndarray, "Y X 3"]]:
    """The picture on show at each tick of `fps`, scaled to the smallest size that covers (height, width)."""
    try:
        # The whitelist keeps a playlist that is named like a video from opening anything but local files.
        with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}) as container:
            if not container.streams.video:
                raise UnusableClipError(path, "it has no video stream")
            stream, size = container.streams.video[0], None
            for frame, ticks in _frames_on_show(container.decode(stream), fps, float(stream.guessed_rate or 25)):
                size = size or _covering_size(frame, float(stream.sample_aspect_ratio or 1), height, width)
                yield from itertools.repeat(_upright_rgb(frame, *size), ticks)
    except av.FFmpegError as error:
        raise UnusableClipError(path, f"it cannot be decoded: {error.strerror}") from error


def _frames_on_show(
    frames: Iterator[av.VideoFrame], fps: float, source_rate: float
) -> Iterator[tuple[av.VideoFrame, int]]:
    """Each frame that is on show at one tick or more, and at how many."""
    start, end, ticks_done = None, 0.0, 0
    for frame, following in itertools.pairwise(itertools.chain(frames, [None])):
        assert frame is not None
        start = (frame.time or 0.0) if start is None else start
        if following is not None and following.time is not None:
            end = following.time - start
        else:  # the last frame, or a raw stream with no timestamps
            end += float(frame.duration * frame.time_base if frame.duration and frame.time_base else 1 / source_rate)
        if (ticks := int(np.ceil((end - _TIMESTAMP_ROUNDING) * fps)) - ticks_done) > 0:
            ticks_done += ticks
            yield frame, ticks


def _quarter_turns(frame: av.VideoFrame) -> int:
    return round(frame.rotation / 90) % 4


def _covering_size(frame: av.VideoFrame, pixel_aspect: float, height: int, width: int) -> tuple[int, int]:
    shown = frame.height, frame.width * pixel_aspect
    shown_height, shown_width = shown[::-1] if _quarter_turns(frame) % 2 else shown
    scale = max(height / shown_height, width / shown_width)
    return round(shown_height * scale), round(shown_width * scale)


def _upright_rgb(frame: av.VideoFrame, height: int, width: int) -> Int[np.ndarray, "Y X 3"]:
    turns = _quarter_turns(frame)
    height, width = (width, height) if turns % 2 else (height, width)
    # As players do, take untagged HD footage for BT.709 and smaller footage for BT.601.
    untagged_hd = frame.colorspace == _UNTAGGED and min(frame.height, frame.width) >= 720
    matrix = Colorspace.ITU709 if untagged_hd else None
    rgb = frame.reformat(width, height, "rgb24", src_colorspace=matrix, interpolation=_SCALING, threads=1)
    return np.rot90(rgb.to_ndarray(), turns)

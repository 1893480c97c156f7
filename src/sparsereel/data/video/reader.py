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
from sparsereel.data.video.decoding import StoredFrame, UndecodableError, stored_frames
from sparsereel.data.video.deinterlacing import deinterlaced
from sparsereel.data.video.media_files import frame_files
from sparsereel.data.video.pictures import FrameConverter, Orientation, orientation, shown_size
from sparsereel.data.video.pillow_images import AVIF_SUFFIX, TIFF_SUFFIXES, read_image
from sparsereel.data.video.reading import USUAL_READING, Reading
from sparsereel.data.video.unusable import UnusableClipError
from sparsereel.errors import InputError

MAX_ASPECT = 32  # a thinner picture would be enormous once scaled to cover a crop
MAX_HOLD = 10  # seconds for which one frame may stay on show
MAX_USUAL_HOLD = 2  # seconds for which frame after frame may stay on show

_TIMESTAMP_ROUNDING = 1.001e-3  # seconds; WebM and Matroska store whole milliseconds
_SAME_SHAPE = 0.02  # a clip's frames may change in size, but their aspect ratio by no more than this share


class _Shown(NamedTuple):
    frame: av.VideoFrame
    transform: Orientation
    size: tuple[float, float]
    ticks: int  # how many frames it gives at the requested rate, which may be none
    interlaced: bool  # as it was stored


class Picture(NamedTuple):
    pixels: Int[np.ndarray, "Y X 3"]
    was_interlaced: bool


class Survey(NamedTuple):
    height: int  # of the upright picture, in square pixels
    width: int
    frames: int
    interlaced: bool  # whether any of those frames is interlaced


def read_clip(
    path: str | Path, *, frames: int, height: int, width: int, fps: float, start: int = 0, deinterlace: bool = True
) -> Int[np.ndarray, "frames height width 3"]:
    """Returns uint8 frames at this rate, from frame `start` on, scaled to cover the size and cropped at the centre."""
    if not all(0 < value < math.inf for value in (frames, height, width, fps)):
        raise InputError(f"frames, height, width and fps must be positive, not {(frames, height, width, fps)}")
    if start < 0:
        raise InputError(f"start must be 0 or more, not {start}")
    path = Path(path).expanduser()
    with contextlib.closing(decode_frames(path, height, width, fps, Reading(deinterlace))) as decoded:
        clip = list(itertools.islice(decoded, start, start + frames))
    if len(clip) < frames:
        raise too_short_error(path, start + frames, fps)
    top, left = (clip[0].shape[0] - height) // 2, (clip[0].shape[1] - width) // 2
    return np.stack([frame[top : top + height, left : left + width] for frame in clip])


def decode_frames(
    path: Path, height: int, width: int, fps: float, reading: Reading = USUAL_READING
) -> Generator[Int[np.ndarray, "Y X 3"]]:
    """Yields a clip's RGB frames at `fps`, scaled to the smallest size that covers (height, width)."""
    with contextlib.closing(pictures(path, height, width, fps, reading)) as shown:
        yield from (picture.pixels for picture in shown)


def pictures(path: Path, height: int, width: int, fps: float, reading: Reading) -> Generator[Picture]:
    """Yields the picture on show at each tick of `fps`, scaled to the smallest size that covers (height, width)."""
    converter = None
    with contextlib.closing(_shown_frames(path, fps, reading)) as frames:
        for frame, transform, (shown_height, shown_width), ticks, interlaced in frames:
            if converter is None:
                scale = max(height / shown_height, width / shown_width)
                converter = FrameConverter(round(shown_height * scale), round(shown_width * scale))
            if ticks:
                try:
                    pixels = converter.convert(frame, transform)
                except av.FFmpegError as error:
                    reason = f"its {frame.format.name} frames cannot be converted to RGB: {error.strerror}"
                    raise UnusableClipError(path, reason) from error
                yield from itertools.repeat(Picture(pixels, interlaced), ticks)


def survey(path: Path, fps: float, at_most: int | None = None, reading: Reading = USUAL_READING) -> Survey:
    """Returns a clip's size and its length at `fps`, counting up to `at_most` frames. It scales nothing."""
    count, interlaced, limit = 0, False, math.inf if at_most is None else at_most
    with contextlib.closing(_shown_frames(path, fps, reading._replace(deinterlace=False))) as frames:
        first = next(frames)
        for shown in itertools.chain([first], frames):
            count, interlaced = count + shown.ticks, interlaced or (shown.interlaced and shown.ticks > 0)
            if count >= limit:
                break
    height, width = (max(round(side), 1) for side in first.size)
    return Survey(height, width, int(min(count, limit)), interlaced)


def too_short_error(path: Path, needed: int, fps: float, reading: Reading = USUAL_READING) -> UnusableClipError:
    """Returns the error for a clip that proved too short, with both its own frame count and its count at `fps`."""
    ticks = [shown.ticks for shown in _shown_frames(path, fps, reading._replace(deinterlace=False))]
    return UnusableClipError.too_short(path, sum(ticks), needed, fps, len(ticks))


def _shown_frames(path: Path, fps: float, reading: Reading) -> Generator[_Shown]:
    if path.is_dir():
        frames = _folder_frames(path, reading)
    else:
        frames = _image_frames(path, reading) if reading.is_still(path) else _video_frames(path, fps, reading)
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


def _folder_frames(folder: Path, reading: Reading) -> Generator[_Shown]:
    for file in frame_files(folder):
        try:
            yield from _image_frames(file, reading)
        except UnusableClipError as error:
            raise UnusableClipError(folder, f"its frame {file.name} is unusable: {error.reason}") from error


def _image_frames(path: Path, reading: Reading) -> Generator[_Shown]:
    stored = _stored_image(path, reading)
    yield _shown(stored, orientation(stored.frame), 1)


def _stored_image(path: Path, reading: Reading) -> StoredFrame:
    if path.suffix.lower() == AVIF_SUFFIX:
        if not reading.reads_avif:
            raise UnusableClipError(path, "AVIF images were not read when this run began")
        return read_image(path)
    try:
        with contextlib.closing(stored_frames(path, still=True)) as frames:
            return next(frames)
    except UndecodableError:
        if path.suffix.lower() not in TIFF_SUFFIXES or reading.as_format_1:
            raise
        return read_image(path)


def _video_frames(path: Path, fps: float, reading: Reading) -> Generator[_Shown]:
    transform, ticks_done, overdue = None, 0, 0.0
    with contextlib.closing(stored_frames(path, still=False)) as decoded:
        frames = deinterlaced(path, decoded) if reading.deinterlace else decoded
        for number, (stored, following) in enumerate(itertools.pairwise(itertools.chain(frames, [None])), start=1):
            assert stored is not None
            transform = transform or orientation(stored.frame)
            # The last frame's duration is rounded as well as its start.
            end = following.start if following else stored.start + stored.duration - _TIMESTAMP_ROUNDING
            # Many short gaps cost as much as one long one, so they add up.
            overdue = max(overdue + end - stored.start - MAX_USUAL_HOLD, 0)
            if overdue > MAX_HOLD - MAX_USUAL_HOLD + _TIMESTAMP_ROUNDING and not reading.as_format_1:
                raise _gap_error(path, number, end - stored.start)
            ticks = max(math.ceil((end - _TIMESTAMP_ROUNDING) * fps) - ticks_done, 0)
            ticks_done += ticks
            yield _shown(stored, transform, ticks)


def _gap_error(path: Path, frame: int, seconds: float) -> UnusableClipError:
    if seconds > MAX_HOLD:
        fault = f"a gap of {seconds:,.0f} seconds after frame {frame}, and the limit is {MAX_HOLD}: cut it there"
    else:
        fault = f"gaps of over {MAX_USUAL_HOLD} seconds between frame after frame, up to frame {frame}: speed it up"
    return UnusableClipError(path, f"its timestamps have {fault}")


def _shown(stored: StoredFrame, transform: Orientation, ticks: int) -> _Shown:
    size = shown_size(stored.frame, stored.pixel_aspect, transform)
    return _Shown(stored.frame, transform, size, ticks, interlaced=stored.field_order is not None)

"""Decodes the frames of a file as they are stored, and refuses a file that is damaged or beyond the limits."""

import contextlib
import stat
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from sparsereel.data.video.damage import is_cut_short, marked_packets
from sparsereel.data.video.media_files import UNREAD_IMAGE_SUFFIXES, animation_format, is_still
from sparsereel.data.video.unusable import UnusableClipError

# Each limit is far above real use.
MAX_SIDE = 16_384  # pixels
MAX_PIXELS = 128_000_000
MAX_SECONDS = 3600

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the alpha plane
_CLOCK_RESET = 0.5  # seconds; a step back this long is two recordings joined end to end
_FIELD_ORDERS = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}  # FFmpeg's AVFieldOrder, of which 0 and 1 are not interlaced
_FLAGGED_BY_FRAME = ("h264", "hevc", "mpeg2video")  # these may mix both kinds, so the stream's flag says too much
_IMAGE_CODECS = ("png", "apng", "gif")  # their "interlacing" is an order of loading, within one picture


class UndecodableError(UnusableClipError):
    """Reports a file that FFmpeg itself cannot decode."""


class StoredFrame(NamedTuple):
    """Holds a decoded frame as the file stores it, with its timing."""

    frame: av.VideoFrame
    start: float  # seconds from the first frame
    duration: float  # as the file states it, which counts for the last frame alone
    pixel_aspect: float
    field_order: str | None = None  # if it is interlaced: "tff", "bff", or "auto" where the frame says which


def frame_rate(path: Path) -> float:
    """Returns a video's own mean number of frames a second."""
    with contextlib.closing(stored_frames(path, still=False)) as frames:
        first = next(frames)  # this gives the reason if the file is unusable
    with _open(path) as container:
        return float(_video_stream(path, container).average_rate or 1 / first.duration)


def stored_frames(path: Path, *, still: bool) -> Generator[StoredFrame]:
    """Yields every frame in the order shown, or the one picture of a `still`. There is at least one."""
    try:
        check_file(path)
        with _open(path) as container:
            stream = _video_stream(path, container)
            check_size(path, stream.codec_context.height, stream.codec_context.width)
            if is_cut_short(path, stream):
                raise UnusableClipError(path, "it is damaged: the file is cut short, as by an unfinished copy")
            if (container.duration or 0) > MAX_SECONDS * av.time_base:
                _check_long_file(path)
            if still:
                stream.codec_context.options = {"err_detect": "explode"}  # or half a JPEG would pass
            yield from _timed(path, stream, _decode(path, container, stream), still)
    except (av.FFmpegError, OSError) as error:
        damaged = "is damaged or is not footage, and " if isinstance(error, av.InvalidDataError | av.EOFError) else ""
        raise UndecodableError(path, f"it {damaged}cannot be decoded: {error.strerror}") from error


def _open(path: Path) -> InputContainer:
    # The whitelist keeps a playlist that is named like a video from opening anything but local files.
    name, options = str(path.absolute()), {"protocol_whitelist": "file"}
    if animation_format(path) == "PNG":  # FFmpeg's own guess does not look past a long header
        return av.open(name, "r", format="apng", container_options=options)
    if "%" in name and is_still(path):  # or "50%d.png" would stand for a numbered sequence
        return av.open(name, "r", format="image2pipe", container_options=options)
    return av.open(name, "r", container_options=options)


def check_file(path: Path) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise UnusableClipError(path, "it is not a regular file")
    if not status.st_size:
        raise UnusableClipError(path, "it is empty (0 bytes), and cannot be decoded")
    if path.suffix.lower() in UNREAD_IMAGE_SUFFIXES:
        raise UnusableClipError(path, f"{path.suffix} images are not read: convert it to PNG or JPEG")
    if status.st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        raise UnusableClipError(path, "it is a Git LFS pointer: run `git lfs pull`")


def _video_stream(path: Path, container: InputContainer) -> VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:  # cover art
            if stream.codec_context is None:
                raise UnusableClipError(path, "it cannot be decoded: PyAV has no decoder for its codec")
            return stream
    raise UnusableClipError(path, "it has no video stream")


def check_size(path: Path, height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        limit = f"{MAX_SIDE:,} pixels a side and {MAX_PIXELS:,} in all"
        raise UnusableClipError(path, f"too large: its frames are {width} x {height}, and the limit is {limit}")


def _too_long(path: Path) -> UnusableClipError:
    return UnusableClipError(path, f"too long: the limit is {MAX_SECONDS // 60} minutes, so cut it into clips")


def _check_long_file(path: Path) -> None:
    """Raises if a frame lies beyond the limit on length. A header's duration may be wrong, so packets decide."""
    with _open(path) as container:
        stream = _video_stream(path, container)
        limit = (stream.start_time or 0) + int(MAX_SECONDS / float(stream.time_base))
        with contextlib.suppress(av.FFmpegError):  # a file that cannot seek is read from its start
            container.seek(limit, stream=stream)
        if any(packet.pts is not None and packet.pts > limit for packet in container.demux(stream)):
            raise _too_long(path)


def _decode(path: Path, container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    decoder = stream.codec_context
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        decoder = _alpha_decoder(decoder)
    count, started, last, longest_step = 0, False, None, 0
    may_end_anywhere = container.format.name in ("mpegts", "mpeg")
    for packet in marked_packets(container, stream):
        started = started or packet.is_keyframe  # a cut can begin with frames whose references are gone
        # An empty packet ends the decoding. Only the last has no time: the others stand for a repeated frame.
        if not started or (not packet.size and packet.pts is not None):
            continue
        frames = decoder.decode(packet)
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise UnusableClipError(path, f"it is damaged: its data is broken after {count} frames")
        for frame in frames:
            step = 0 if frame.pts is None or last is None else frame.pts - last
            if may_end_anywhere and not packet.size and 0 < 1.5 * longest_step < step:
                return  # the B-frames before this one were cut off, and their gap would be filled with repeats
            count, last, longest_step = count + 1, frame.pts, max(longest_step, step)
            yield frame
    if not count:
        raise UnusableClipError(path, "it is damaged or is not footage: no frame can be decoded")


def _alpha_decoder(plain: av.VideoCodecContext) -> av.VideoCodecContext:
    decoder = av.CodecContext.create(_ALPHA_DECODERS[plain.name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.colorspace, decoder.color_range = plain.colorspace, plain.color_range
    return decoder


def _field_order(stream: VideoStream, frame: av.VideoFrame) -> str | None:
    codec = stream.codec_context
    if codec.name in _IMAGE_CODECS:
        return None
    if frame.interlaced_frame:
        return "auto"
    return None if codec.name in _FLAGGED_BY_FRAME else _FIELD_ORDERS.get(codec.field_order)


def _timed(path: Path, stream: VideoStream, frames: Iterator[av.VideoFrame], still: bool) -> Iterator[StoredFrame]:
    unit, usual_duration = float(stream.time_base), 1 / float(stream.guessed_rate or 25)
    # A photo's unequal print resolutions are reported as a pixel shape, which viewers ignore.
    pixel_aspect = 1.0 if still else float(stream.sample_aspect_ratio or 1)
    in_decoding_order = stream.container.format.name == "avi"  # it stores no other times
    origin, start, duration = None, 0.0, 0.0
    for frame in frames:
        check_size(path, frame.height, frame.width)
        stamp = frame.dts if in_decoding_order else frame.pts
        if stamp is None:
            start += duration
        else:
            if origin is None or stamp * unit - origin < start - _CLOCK_RESET:
                origin = stamp * unit - start - duration
            start = stamp * unit - origin
        duration = frame.duration * unit if frame.duration and frame.duration > 0 else usual_duration
        if start + duration > MAX_SECONDS + 1:
            raise _too_long(path)
        yield StoredFrame(frame, start, duration, pixel_aspect, None if still else _field_order(stream, frame))
        if still:  # a second picture is a preview or a depth map
            return

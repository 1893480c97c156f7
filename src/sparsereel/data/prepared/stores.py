"""Turns a source into its stored arrays. An array is named by all that it depends on, so none is made twice."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.data.buckets import Buckets, Size, window_starts
from sparsereel.data.captions.sources import Source
from sparsereel.data.config import DataConfig
from sparsereel.data.prepared import arrays
from sparsereel.data.prepared.holding import Held, hold
from sparsereel.data.prepared.index import FORMAT_VERSION, Clip, Window, frame_settings
from sparsereel.data.video.media_files import frame_files
from sparsereel.data.video.reader import Survey, decode_frames, pictures, survey, too_short_error
from sparsereel.data.video.reading import Reading
from sparsereel.data.video.unusable import UnusableClipError
from sparsereel.digests import digest, files_digest
from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.encoders.running import Encoders
from sparsereel.errors import InputError
from sparsereel.files import read_json, write_json
from sparsereel.progress_bars import progress_bar

type _Unencoded = tuple[Path, Int[np.ndarray, "T Y X 3"]]

_held_prompts: dict[Path, Held] = {}


class Decoded(NamedTuple):
    """Holds a decoded clip, with any of its windows that the VAE has yet to encode."""

    clip: Clip
    notes: Path  # a file that spares decoding it next time
    unencoded: Iterable[_Unencoded] = ()  # the arrays that the VAE has yet to make, each with its pixels


def store_pixels(source: Source, folder: Path, config: DataConfig) -> Decoded:
    """Stores a whole clip as pixels, `data.zoom` times as large as a crop."""
    content, reading = _content_digest(source), Reading.of(config)
    name = _name(content, frame_settings(config, latents=False), reading[:2])
    array, notes = folder / f"{name}{arrays.SUFFIX}", folder / f"{name}.json"
    deinterlaced = _read_notes(notes)

    def frames() -> Iterator[Int[np.ndarray, "Y X 3"]]:
        height, width = round(config.height * config.zoom), round(config.width * config.zoom)
        nonlocal deinterlaced
        count, interlaced = 0, False
        for picture in pictures(source.file, height, width, config.fps, reading):
            count, interlaced = count + 1, interlaced or picture.was_interlaced
            yield picture.pixels
        if count < config.frames:
            raise too_short_error(source.file, config.frames, config.fps, reading)
        deinterlaced = interlaced and config.deinterlace

    count = 0 if deinterlaced is None else arrays.intact_length(array)
    if not count:
        count = arrays.write_array(array, frames())
        _write_notes(notes, deinterlaced)
    if count < config.frames:
        raise too_short_error(source.file, config.frames, config.fps, reading)
    clip = Clip(source.path, content, source.caption, count, (Window(0, array),), deinterlaced=deinterlaced)
    return Decoded(clip, notes)


def decode_windows(source: Source, folder: Path, config: DataConfig, vae: Vae) -> Decoded:
    """Cuts the clip into windows of its bucket, cropped at the centre. Those with no intact array are decoded."""
    buckets, content, reading = Buckets(config, vae.stride), _content_digest(source), Reading.of(config)
    at_most = config.frames if config.windows == "first" else None
    notes = folder / f"{_name(content, config.fps, at_most, reading.as_format_1)}.json"
    noted = _read_notes(notes)
    if noted is None:
        noted = survey(source.file, config.fps, at_most, reading)
        _write_notes(notes, noted)
    found = Survey(*noted)
    length = 1 if reading.is_still(source.file) else buckets.length(found.frames)
    if length is None:
        raise too_short_error(source.file, buckets.lengths[0], config.fps, reading)
    if length == 1 and config.given_count:
        raise UnusableClipError(
            source.file, "it has one frame, which this model would be given, and so teaches nothing"
        )

    size = Size(length, *buckets.shape(found.height, found.width))
    deinterlaced = found.interlaced and config.deinterlace
    inputs = content, config.fps, size, vae.digest
    starts = window_starts(found.frames, length) if config.windows == "all" else [0]
    windows = [Window(start, folder / f"{_name(*inputs, start, deinterlaced)}{arrays.SUFFIX}") for start in starts]
    clip = Clip(source.path, content, source.caption, length, tuple(windows), size, deinterlaced=deinterlaced)
    if not deinterlaced:
        _adopt_format_1(clip.array, *inputs)
    missing = [
        window
        for window in windows
        if not arrays.intact_length(window.array)
        or (config.given_count and not arrays.intact_length(ends_of(window.array)))
    ]
    if not missing:
        return Decoded(clip, notes)
    unencoded = _window_pixels(source.file, missing, size, config)
    # The first is decoded now, on this thread. The others wait for their turn, so that a long clip is never held whole.
    return Decoded(clip, notes, itertools.chain([next(unencoded)], unencoded))


def ends_of(window: Path) -> Path:
    """Returns the file for a window's first and last frames, from which its conditions are made."""
    return window.with_name(f"{_name(window.name, 'ends')}{arrays.SUFFIX}")


def store_captions(texts: Iterable[str], folder: Path, encoder: TextEncoder, encoders: Encoders) -> dict[str, Path]:
    """Returns the file of the encoder's output for each text, which is made unless an intact one is there."""
    files = {text: folder / f"{_name(text, encoder.digest)}{arrays.SUFFIX}" for text in texts}
    for text, array in files.items():
        _adopt_format_1(array, text, encoder.digest)
    missing = [text for text, array in files.items() if not arrays.intact_length(array)]
    shown = progress_bar(missing, desc="encoding texts", unit="text")
    for text, tokens in zip(shown, encoders.encode_texts(encoder, missing), strict=True):
        arrays.write_array(files[text], tokens)
    return files


def store_prompts(texts: Iterable[str], folder: Path, encoder: TextEncoder, encoders: Encoders) -> dict[str, Path]:
    """Stores prompts as `store_captions` does. They stay readable until the process ends, even if the cache goes."""
    files = store_captions(texts, folder, encoder, encoders)
    for array in files.values():
        [_held_prompts[array]] = hold([array], copy_excess=False)
    return files


def _window_pixels(file: Path, windows: list[Window], size: Size, config: DataConfig) -> Generator[_Unencoded]:
    """Yields each window's file and pixels, from one pass over the clip."""
    ending_at = {window.start + size.frames: window.array for window in windows}
    recent: collections.deque[np.ndarray] = collections.deque(maxlen=size.frames)
    with contextlib.closing(decode_frames(file, size.height, size.width, config.fps, Reading.of(config))) as frames:
        for count, frame in enumerate(itertools.islice(frames, max(ending_at)), start=1):
            recent.append(_centre(frame, size.height, size.width))
            if count in ending_at:
                pixels = np.stack(recent)
                if len(ending_at) == 1:
                    recent.clear()
                yield ending_at.pop(count), pixels
    if ending_at:
        raise UnusableClipError(file, "it changed while it was being prepared")


def _adopt_format_1(array: Path, *inputs: object) -> None:
    """Copies what an encoder gave under format 1, if it looks intact. Encoding is slow, and may round differently."""
    earlier = array.with_name(f"{digest(1, *inputs)}.npy")
    if not array.exists() and arrays.intact_length(earlier):
        arrays.write_array(array, np.load(earlier))


def _write_notes(path: Path, notes: Any) -> None:
    write_json(path, {"notes": notes, "digest": digest(path.name, notes)})


def _read_notes(path: Path) -> Any:
    """Returns what `_write_notes` was given, or None if the file is missing or damaged."""
    with contextlib.suppress(OSError, InputError, KeyError, TypeError):
        stored = read_json(path)
        if stored["digest"] == digest(path.name, stored["notes"]):
            return stored["notes"]
    return None


def _content_digest(source: Source) -> str:
    try:
        return files_digest(frame_files(source.file) if source.file.is_dir() else [_regular(source.file)])
    except OSError as error:
        raise UnusableClipError(source.file, f"it cannot be read: {error.strerror}") from error


def _regular(file: Path) -> Path:
    if file.exists() and not file.is_file():  # reading a pipe would never end
        raise UnusableClipError(file, "it is not an ordinary file")
    return file


def _name(*inputs: object) -> str:
    return digest(FORMAT_VERSION, *inputs)


def _centre(frame: Int[np.ndarray, "rows columns 3"], height: int, width: int) -> Int[np.ndarray, "Y X 3"]:
    top, left = (frame.shape[0] - height) // 2, (frame.shape[1] - width) // 2
    return frame[top : top + height, left : left + width].copy()  # a view would keep the whole frame

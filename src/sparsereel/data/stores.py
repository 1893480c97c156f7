"""Turns a source into its stored array. An array is named by all that it depends on, so none is made twice."""

import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.data import prepared
from sparsereel.data.buckets import Buckets, Size
from sparsereel.data.config import DataConfig
from sparsereel.data.media_files import frame_files
from sparsereel.data.prepared import Clip
from sparsereel.data.sources import Source
from sparsereel.data.video_reader import UnusableClipError, decode_frames, display_size, is_still, too_short_error
from sparsereel.digests import digest, files_digest
from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.encoders.worker import Worker
from sparsereel.errors import InputError
from sparsereel.files import read_json, replacing, write_json


class Decoded(NamedTuple):
    clip: Clip
    pixels: Int[np.ndarray, "T Y X 3"] | None = None  # if the VAE has yet to make its array
    notes: Path | None = None  # a file that spares decoding it next time


def store_pixels(source: Source, folder: Path, config: DataConfig) -> Decoded:
    """The whole clip, somewhat larger than a crop."""
    array = folder / _name(content := _content(source), prepared.frame_settings(config, latents=False))

    def checked(count: int) -> int:
        if count < config.frames:
            raise too_short_error(source.file, config.frames, config.fps)
        return count

    if (count := prepared.stored_length(array)) is None:
        height, width = round(config.height * config.zoom), round(config.width * config.zoom)
        with replacing(array) as partial, partial.open("wb") as file:
            count = checked(prepared.write_frames(file, decode_frames(source.file, height, width, config.fps)))
    return Decoded(Clip(source.path, content, source.caption, checked(count), array))


def decode_bucket(source: Source, folder: Path, config: DataConfig, vae: Vae) -> Decoded:
    """The clip's first frames, cropped at the centre to its bucket."""
    buckets, content = Buckets(config, vae.stride), _content(source)
    notes = (folder / _name(content, config.fps, config.frames)).with_suffix(".json")

    def clip_of(shown: tuple[int, int], count: int) -> Clip:
        if not (length := 1 if is_still(source.file) else buckets.length(count)):
            raise too_short_error(source.file, buckets.lengths[0], config.fps)
        size = Size(length, *buckets.shape(*shown))
        array = folder / _name(content, config.fps, size, vae.digest)
        return Clip(source.path, content, source.caption, length, array, size)

    with contextlib.suppress(FileNotFoundError, InputError):  # what is wrong with a clip is found again below
        if prepared.stored_length((clip := clip_of(**read_json(notes))).array):
            return Decoded(clip, notes=notes)
    height, width = buckets.shape(*(shown := display_size(source.file)))
    with contextlib.closing(decode_frames(source.file, height, width, config.fps)) as frames:
        crops = [_centre(frame, height, width) for frame in itertools.islice(frames, config.frames)]
    clip = clip_of(shown, len(crops))
    write_json(notes, {"shown": shown, "count": len(crops)})
    return Decoded(clip, None if prepared.stored_length(clip.array) else np.stack(crops[: clip.frames]), notes)


def store_text(text: str, folder: Path, encoder: TextEncoder, worker: Worker) -> Path:
    if not prepared.stored_length(array := folder / _name(text, encoder.digest)):
        prepared.write_array(array, worker.encode_text(encoder, text))
    return array


def _content(source: Source) -> str:
    try:
        return files_digest(frame_files(source.file) if source.file.is_dir() else [_regular(source.file)])
    except OSError as error:
        raise UnusableClipError(source.file, f"it cannot be read: {error.strerror}") from error


def _regular(file: Path) -> Path:
    if file.exists() and not file.is_file():  # reading a pipe would never end
        raise UnusableClipError(file, "it is not an ordinary file")
    return file


def _name(*inputs: object) -> str:
    return f"{digest(prepared.FORMAT_VERSION, *inputs)}.npy"


def _centre(frame: Int[np.ndarray, "rows columns 3"], height: int, width: int) -> Int[np.ndarray, "Y X 3"]:
    top, left = (frame.shape[0] - height) // 2, (frame.shape[1] - width) // 2
    return frame[top : top + height, left : left + width].copy()  # a view would keep the whole frame

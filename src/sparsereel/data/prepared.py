"""The prepared folder's format: `dataset.json`, `manifest.jsonl`, and the clips' and captions' arrays in `clips/`."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.data.buckets import Size
from sparsereel.data.config import DataConfig
from sparsereel.errors import InputError
from sparsereel.files import read_json, replacing, write_json

INDEX, MANIFEST, CLIPS = "dataset.json", "manifest.jsonl", "clips"
FORMAT_VERSION = 1
_FORMAT = "sparsereel-clips"


@dataclasses.dataclass(frozen=True)
class Clip:
    path: str  # of the source, relative to its folder
    content: str  # the source's digest
    caption: str
    frames: int
    array: Path  # all of its pixels, or the latents of its bucket
    bucket: Size | None = None  # None for pixels
    text: Path | None = None  # the text encoder's output, if there is one

    def open(self) -> np.ndarray:
        """[T, Y, X, C], memory-mapped: only what is sliced is read."""
        return open_array(self.array, self.path)


class Encoding(NamedTuple):
    """What a model is given. By default, pixels and words."""

    channels: int = 3
    stride: tuple[int, int, int] = (1, 1, 1)
    text_dim: int = 0


class Prepared(NamedTuple):
    clips: list[Clip]
    encoding: Encoding
    digests: dict[str, str]  # of the encoders in use, by their keys in `data`
    empty_text: Path | None  # the text encoder's output for the empty caption


def open_array(array: Path, source: str) -> np.ndarray:
    try:
        return np.load(array, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{array}, prepared from {source}, is damaged or missing: prepare again") from error


def frame_settings(config: DataConfig, *, latents: bool) -> dict[str, Any]:
    """The settings that decide what is stored, as JSON holds them."""
    names = ("frames", "frame_buckets", "aspect_ratios") if latents else ("zoom",)
    return json.loads(json.dumps({name: getattr(config, name) for name in ("height", "width", "fps", *names)}))


def is_prepared(folder: Path) -> bool:
    index = folder / INDEX
    if not index.is_file():
        return False
    with index.open("rb") as file:  # a folder of raw clips may hold a dataset.json of its own
        return _FORMAT.encode() in file.read(64)


def stored_length(array: Path) -> int | None:
    """Along the first axis, or None if the array is missing or cut short."""
    try:
        return len(np.load(array, mmap_mode="r"))
    except (OSError, ValueError, EOFError):
        return None


def write_array(path: Path, array: np.ndarray) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        np.save(file, array)


def write_frames(file: BinaryIO, frames: Iterable[Int[np.ndarray, "Y X 3"]]) -> int:
    """Streams frames into a .npy file, and returns how many there were."""

    def write_header(shape: tuple[int, ...]) -> None:
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})

    count = 0
    for count, frame in enumerate(frames, start=1):
        if count == 1:
            write_header((0, *frame.shape))  # NumPy pads the header so that the first axis can grow in place
        file.write(frame.tobytes())
    if count:
        write_header((count, *frame.shape))
    return count


def write_index(folder: Path, config: DataConfig, prepared: Prepared) -> None:
    index = {
        "format": _FORMAT,
        "version": FORMAT_VERSION,
        "settings": frame_settings(config, latents="vae" in prepared.digests),
        "encoding": prepared.encoding._asdict(),
        "digests": prepared.digests,
        "empty_text": prepared.empty_text and prepared.empty_text.name,
        "clips": [
            vars(clip) | {"array": clip.array.name, "text": clip.text and clip.text.name} for clip in prepared.clips
        ],
    }
    write_json(folder / INDEX, index)


def read_index(folder: Path, config: DataConfig) -> Prepared:
    index = read_json(folder / INDEX)
    if index["version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {index['version']}, which needs a newer sparsereel")
    for name, value in frame_settings(config, latents="vae" in index["digests"]).items():
        if (stored := index["settings"][name]) != value:
            raise InputError(f"{folder} was prepared with data.{name}={stored}, not {value}: prepare it again")

    def located(name: str | None) -> Path | None:
        return folder / CLIPS / name if name else None

    clips = []
    for row in index["clips"]:
        bucket = row["bucket"] and Size(*row["bucket"])
        clips.append(Clip(**row | {"array": located(row["array"]), "bucket": bucket, "text": located(row["text"])}))
        if not bucket and row["frames"] < config.frames:
            raise InputError(
                f"{row['path']} in {folder} has {row['frames']} frames, fewer than data.frames={config.frames}: "
                "prepare again with that setting, which skips short clips"
            )
    encoding = Encoding(**index["encoding"] | {"stride": tuple(index["encoding"]["stride"])})
    return Prepared(clips, encoding, index["digests"], located(index["empty_text"]))

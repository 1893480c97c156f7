"""The prepared folder's format: `dataset.json`, `manifest.jsonl`, and one array of frames per clip in `clips/`."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.data.config import DataConfig
from sparsereel.errors import InputError
from sparsereel.files import read_json, write_json

INDEX, MANIFEST, CLIPS = "dataset.json", "manifest.jsonl", "clips"
FORMAT_VERSION = 1
_FORMAT = "sparsereel-clips"


@dataclasses.dataclass(frozen=True)
class Clip:
    path: str  # of the source, relative to its folder
    caption: str
    frames: int
    array: Path

    def open(self) -> Int[np.ndarray, "frames Y X 3"]:
        """The frames, memory-mapped: only what is sliced is read."""
        try:
            return np.load(self.array, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"{self.array}, prepared from {self.path}, is damaged or missing: prepare again"
            ) from error


def frame_settings(config: DataConfig) -> dict[str, Any]:
    """The settings that decide what is stored."""
    return {name: getattr(config, name) for name in ("height", "width", "fps", "zoom")}


def is_prepared(folder: Path) -> bool:
    index = folder / INDEX
    if not index.is_file():
        return False
    with index.open("rb") as file:  # a folder of raw clips may hold a dataset.json of its own
        return _FORMAT.encode() in file.read(64)


def stored_frames(array: Path) -> int | None:
    """How many frames the array holds, or None if it is missing or cut short."""
    try:
        return len(np.load(array, mmap_mode="r"))
    except (OSError, ValueError, EOFError):
        return None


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


def write_index(folder: Path, config: DataConfig, clips: list[Clip]) -> None:
    rows = [dataclasses.asdict(clip) | {"array": clip.array.name} for clip in clips]
    write_json(folder / INDEX, {"format": _FORMAT, "version": FORMAT_VERSION, **frame_settings(config), "clips": rows})


def read_index(folder: Path, config: DataConfig) -> list[Clip]:
    index = read_json(folder / INDEX)
    if index["version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {index['version']}, which needs a newer sparsereel")
    for name, value in frame_settings(config).items():
        if index[name] != value:
            raise InputError(f"{folder} was prepared with data.{name}={index[name]}, not {value}: prepare it again")
    clips = [Clip(**row | {"array": folder / CLIPS / row["array"]}) for row in index["clips"]]
    for clip in clips:
        if clip.frames < config.frames:
            raise InputError(
                f"{clip.path} in {folder} has {clip.frames} frames, fewer than data.frames={config.frames}: "
                "prepare again with that setting, which skips short clips"
            )
    return clips

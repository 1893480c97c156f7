"""Reads and writes a prepared folder's `dataset.json`, which lists the clips' and captions' arrays in `clips/`."""

import dataclasses
import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsereel.data.buckets import Size
from sparsereel.data.config import DataConfig
from sparsereel.data.prepared.arrays import open_array
from sparsereel.errors import InputError
from sparsereel.files import read_json, write_json

_logger = logging.getLogger(__name__)
INDEX, CLIPS = "dataset.json", "clips"
FORMAT_VERSION = 2
_FORMAT = "sparsereel-clips"
_INDEX_START = re.compile(rb'\s*\{\s*"format"\s*:\s*"%s"' % _FORMAT.encode())


class Window(NamedTuple):
    """Locates a run of consecutive frames of a clip, which is stored as one array."""

    start: int  # its first frame in the source clip, at `data.fps`
    array: Path
    given: Path | None = None  # for an image-to-video model, the latents of a grey video with its given frames
    image: Path | None = None  # and any image encoder's tokens of those frames

    @property
    def files(self) -> dict[str, Path]:
        """Returns its arrays, by the names of their fields."""
        return {name: file for name, file in self._asdict().items() if isinstance(file, Path)}


@dataclasses.dataclass(frozen=True)
class Clip:
    """Describes a source clip and its stored arrays.

    Pixels are stored as one window, the whole clip. Latents are stored as one or more, all of the bucket's size.
    """

    path: str  # of the source, relative to its folder
    content: str  # the source's digest
    caption: str
    frames: int  # in each window
    windows: tuple[Window, ...]
    bucket: Size | None = None  # None for pixels
    text: Path | None = None  # the text encoder's output, if there is one
    deinterlaced: bool = False

    @property
    def array(self) -> Path:
        """Returns the first window's file."""
        return self.windows[0].array

    def open(self, frames: range | None = None) -> np.ndarray:
        """Returns the first window as [T, Y, X, C], or only these frames of it, which are then all that is read."""
        return open_array(self.array, self.path, frames)

    def at_window(self, number: int) -> "Clip":
        """Returns the clip with this window alone."""
        return dataclasses.replace(self, windows=(self.windows[number],))


class Encoding(NamedTuple):
    """Describes the form of a model's input. The defaults stand for pixels and hashed words."""

    channels: int = 3
    stride: tuple[int, int, int] = (1, 1, 1)
    text_dim: int = 0
    given_count: int = 0  # of a clip's frames, which are encoded again as a condition
    image_dim: int = 0


class Prepared(NamedTuple):
    """Describes a prepared folder: its clips, and the encoders and settings that made their arrays."""

    clips: list[Clip]
    encoding: Encoding
    digests: dict[str, str]  # of the encoders in use, by their keys in `data`
    empty_text: Path | None  # the text encoder's output for the empty caption
    settings: dict[str, Any]  # the keys of `data` that decided what is stored
    version: int = FORMAT_VERSION
    holds: tuple[object, ...] = ()  # while these are kept, the arrays stay readable

    @property
    def arrays(self) -> dict[Path, str]:
        """Returns every array's file, with what it was prepared from."""
        arrays = {file: clip.path for clip in self.clips for window in clip.windows for file in window.files.values()}
        arrays |= {clip.text: f"the caption of {clip.path}" for clip in self.clips if clip.text}
        return arrays | ({self.empty_text: "the empty caption"} if self.empty_text else {})


def frame_settings(config: DataConfig, *, latents: bool) -> dict[str, Any]:
    """Returns the settings that decide what is stored, as JSON holds them."""
    particular = ("frames", "frame_buckets", "aspect_ratios", "windows") if latents else ("zoom",)
    names = ("height", "width", "fps", *particular, "deinterlace")
    return json.loads(json.dumps({name: getattr(config, name) for name in names}))


def is_prepared(folder: Path) -> bool:
    """Returns whether the folder has our index. A folder of raw clips may hold another tool's dataset.json."""
    index = folder / INDEX
    if not index.is_file():
        return False
    with index.open("rb") as file:
        return bool(_INDEX_START.match(file.read(256)))


def write_index(folder: Path, prepared: Prepared) -> None:
    def row(clip: Clip) -> dict[str, Any]:
        windows = [{"start": own.start} | {name: file.name for name, file in own.files.items()} for own in clip.windows]
        return vars(clip) | {"windows": windows, "text": clip.text.name if clip.text else None}

    index = {
        "format": _FORMAT,
        "version": FORMAT_VERSION,
        "settings": prepared.settings,
        "encoding": prepared.encoding._asdict(),
        "digests": prepared.digests,
        "empty_text": prepared.empty_text.name if prepared.empty_text else None,
        "clips": list(map(row, prepared.clips)),
    }
    write_json(folder / INDEX, index)


def read_stored(folder: Path) -> Prepared:
    """Returns all that the folder's index lists, in any format version so far."""
    try:
        index = read_json(folder / INDEX)
        if index["version"] <= FORMAT_VERSION:
            return _parsed(index, folder / CLIPS)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{folder / INDEX} is damaged ({cause}): prepare again, which repairs it") from error
    raise InputError(f"{folder} has format version {index['version']}, which needs a newer sparsereel")


def read_index(folder: Path, config: DataConfig) -> Prepared:
    """Returns the folder's clips as the config asks for them, and refuses a config that it was not prepared for."""
    stored = read_stored(folder)
    wanted = frame_settings(config, latents="vae" in stored.digests)
    if stored.version == 1:
        _note_format_1(folder, wanted)
        wanted = {name: value for name, value in wanted.items() if name not in ("windows", "deinterlace")}
    elif wanted.get("windows") == "first":  # the first of all windows is the same array
        stored = stored._replace(clips=[clip.at_window(0) for clip in stored.clips])
        del wanted["windows"]
    if not config.deinterlace and not any(clip.deinterlaced for clip in stored.clips):
        wanted.pop("deinterlace", None)
    for name, value in wanted.items():
        if (found := stored.settings.get(name)) != value:
            raise InputError(
                f"{folder} was prepared with data.{name}={found}, not {value}: use the folder's, or prepare it again"
            )
    for clip in stored.clips:
        if not clip.bucket and clip.frames < config.frames:
            raise InputError(
                f"{clip.path} in {folder} has {clip.frames} frames, fewer than data.frames={config.frames}: "
                "prepare again with that setting, which skips short clips"
            )
    return stored


def _note_format_1(folder: Path, wanted: dict[str, Any]) -> None:
    if wanted.get("windows") == "all":
        _logger.warning(
            "%s has format 1, which holds only the first window of each clip, though data.windows is all. "
            "Prepare it again for a new run that covers whole clips",
            folder,
        )
    _logger.info("%s has format 1, so its arrays have no checksums and were not deinterlaced", folder)


def _parsed(index: dict[str, Any], arrays: Path) -> Prepared:
    def located(name: str | None) -> Path | None:
        return arrays / name if name else None

    clips = []
    for row in index["clips"]:
        if index["version"] == 1:
            row = row | {"windows": [{"start": 0, "array": row["array"]}], "deinterlaced": False}
        windows = tuple(
            Window(own["start"], arrays / own["array"], located(own.get("given")), located(own.get("image")))
            for own in row["windows"]
        )
        bucket = Size(*row["bucket"]) if row["bucket"] else None
        described = {key: row[key] for key in ("path", "content", "caption", "frames", "deinterlaced")}
        clips.append(Clip(**described, windows=windows, bucket=bucket, text=located(row["text"])))
    if not clips or not all(clip.windows for clip in clips):
        raise ValueError("it lists no arrays")
    encoding = Encoding(**index["encoding"] | {"stride": tuple(index["encoding"]["stride"])})
    digests, settings = dict(index["digests"]), dict(index["settings"])
    return Prepared(clips, encoding, digests, located(index["empty_text"]), settings, index["version"])

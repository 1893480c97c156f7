"""Saves and reads a trace, which is what `profile` measured. docs/profiling.md defines the columns."""

import dataclasses
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pallas_kernels.shapes import Bool, Float, Int
from sparsereel.errors import InputError
from sparsereel.files import read_json, replacing, write_json

FORMAT_VERSION = 1
IN_A_RUN = "profile"  # the default folder, in a work directory
_QKV = "qkv.npz"
_INDEX, _EXAMPLE, _TABLES = "trace.json", "example.npz", ("heads", "curves", "history")


class Example(NamedTuple):
    """Holds one query's attention in one head of each layer, on a few frames of the token grid."""

    query: Int[np.ndarray, " 3"]
    frames: Int[np.ndarray, " T"]
    pictures: Int[np.ndarray, "T height width 3"]
    layers: Int[np.ndarray, " layers"]
    heads: Int[np.ndarray, " layers"]
    predicted: Bool[np.ndarray, " layers"]  # whether a predictor selected, or these are the best possible tiles
    attention: Float[np.ndarray, "layers T Y X"]  # as multiples of uniform attention
    selected: Bool[np.ndarray, "layers T Y X"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """Holds the attention statistics that `profile` measured, as data frames, and one example query's attention."""

    about: dict[str, Any]
    heads: pd.DataFrame  # by step, noise level, layer and head
    curves: pd.DataFrame  # by those and density
    history: pd.DataFrame  # by step and layer: what training's own profiler logged
    example: Example
    qkv: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # one layer's, with their positions

    def save(self, folder: str | Path) -> None:
        """Writes the trace into a folder that is new, is empty or holds an earlier trace."""
        folder = Path(folder).expanduser()
        check_destination(folder)
        write_json(folder / _INDEX, {"format_version": FORMAT_VERSION, **self.about})
        for name in _TABLES:
            with replacing(folder / f"{name}.csv") as partial:
                getattr(self, name).to_csv(partial, index=False, float_format="%.5g")
        with replacing(folder / _EXAMPLE) as partial:
            np.savez_compressed(partial, **self.example._asdict())
        if self.qkv:
            with replacing(folder / _QKV) as partial:
                np.savez(partial, allow_pickle=False, **self.qkv)
        else:
            (folder / _QKV).unlink(missing_ok=True)  # or it would pass for this trace's


def check_destination(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and (_is_trace(folder) or not any(folder.iterdir()))):
        raise InputError(f"{folder} holds something other than a trace: name a new folder")


def _is_trace(folder: Path) -> bool:
    """Returns whether the folder's trace.json is sparsereel's, since other programs write that name too."""
    about = read_json(folder / _INDEX) if (folder / _INDEX).is_file() else None
    return isinstance(about, dict) and {"format_version", "grid", "granule"} <= about.keys()


def read_trace(path: str | Path) -> Trace:
    """Reads a trace from its folder, or from a work directory that `sparsereel profile` has been run on."""
    path = Path(path).expanduser()
    folder = path if (path / _INDEX).is_file() else path / IN_A_RUN
    if not (folder / _INDEX).is_file():
        raise InputError(f"there is no trace in {path}: make one with `sparsereel profile`")
    try:
        about = read_json(folder / _INDEX)
        version = about.pop("format_version")
        if version <= FORMAT_VERSION:
            with np.load(folder / _EXAMPLE) as arrays:
                example = Example(**arrays)
            tables = {name: pd.read_csv(folder / f"{name}.csv") for name in _TABLES}
            qkv = dict(np.load(folder / _QKV)) if (folder / _QKV).is_file() else {}
            return Trace(about=about, example=example, qkv=qkv, **tables)
    except (FileNotFoundError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"the trace in {folder} is damaged, so profile again: {error}") from error
    raise InputError(f"{folder} has format version {version}, which needs a newer sparsereel")

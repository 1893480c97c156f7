"""Reads a file of prompts to sample: one a line, or a table. Each may also set its images, size, seed and sampler."""

import logging
import math
import re
from pathlib import Path
from typing import NamedTuple

from sparsereel.data.captions.prompt_lines import read_prompt_lines
from sparsereel.data.captions.tables import CAPTION_COLUMNS, TABLE_SUFFIXES, Row, read_rows
from sparsereel.data.captions.text_files import MAX_CAPTION
from sparsereel.errors import InputError

_logger = logging.getLogger(__name__)
_KEYS = {
    "height": "data.height",
    "width": "data.width",
    "num_frames": "data.frames",
    "frame_rate": "data.fps",
    "num_inference_steps": "sampler.steps",
    "negative_prompt": "sampler.negative_prompt",
    "seed": "seed",
    # musubi-tuner's names
    "frame_count": "data.frames",
    "sample_steps": "sampler.steps",
    "cfg_scale": "sampler.guidance",
    "discrete_flow_shift": "flow.shift",
}
_FRACTIONAL = ("frame_rate", "cfg_scale", "discrete_flow_shift")
_IMAGE_COLUMNS = ("image_path", "end_image_path")
_VBENCH_COLUMN = "prompt_en"


class Prompt(NamedTuple):
    text: str
    settings: dict[str, int | float | str]  # by dotted config key
    image: Path | None = None  # the video's first frame
    last_image: Path | None = None


def read_prompts(path: str | Path) -> list[Prompt]:
    """Returns a file's prompts in order, and raises if it has none."""
    path = Path(path).expanduser()
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows = read_rows(path, [(*CAPTION_COLUMNS, _VBENCH_COLUMN)])
    elif path.suffix.lower() == ".txt":
        rows = read_prompt_lines(path)
    else:
        raise InputError(f"{path} is not a prompt file: its name must end in .txt, {', '.join(TABLE_SUFFIXES)}")
    if not rows:
        raise InputError(f"{path} has no prompts")
    prompts = [_prompt(row, path.parent) for row in rows]
    if unused := set().union(*map(_unused_columns, rows)):
        _logger.warning("%s: sampling does not use %s", path, ", ".join(sorted(unused)))
    return prompts


def _unused_columns(row: Row) -> set[str]:
    filled = {column for column, cell in row.cells.items() if cell not in (None, "")}
    text_columns = CAPTION_COLUMNS if row.captions() else (_VBENCH_COLUMN,)
    return filled - {*text_columns, *_KEYS, *_IMAGE_COLUMNS}


def _prompt(row: Row, folder: Path) -> Prompt:
    text = _single(row, "prompt", row.captions() or row.texts(_VBENCH_COLUMN))
    if not text:
        raise InputError(f"{row.where} has no prompt")
    settings: dict[str, int | float | str] = {}
    for column, key in _KEYS.items():
        if cell := _single(row, column, row.texts(column)):
            value = _setting(row, column, cell)
            if settings.setdefault(key, value) != value:
                raise InputError(f"{row.where} sets {key} twice, to {settings[key]} and {value}")
    return Prompt(text, settings, *(_image(row, column, folder) for column in _IMAGE_COLUMNS))


def _image(row: Row, column: str, folder: Path) -> Path | None:
    """Returns the image that a row names, if any. A relative path starts at the file of prompts."""
    name = _single(row, column, row.texts(column))
    return folder / Path(name).expanduser() if name else None


def _single(row: Row, column: str, texts: list[str]) -> str:
    if len(texts) > 1:
        raise InputError(f"{row.where} has {len(texts)} values for {column}: give each a row of its own")
    text = "".join(texts)
    if len(text) > MAX_CAPTION:
        raise InputError(f"{row.where}: {column} has {len(text):,} characters, and the limit is {MAX_CAPTION:,}")
    return text


def _setting(row: Row, column: str, text: str) -> int | float | str:
    if column == "negative_prompt":
        return text
    if column in _FRACTIONAL:
        is_number = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text)
        if is_number and float(text) < math.inf and (float(text) > 0 or column == "cfg_scale"):
            return float(text)
        raise InputError(f"{row.where}: {column} must be a positive number such as 5 or 23.976, not {text!r:.60}")
    least = 0 if column == "seed" else 1
    # pandas writes 480.0 in a column that has gaps. 1.000 could be a thousand.
    whole = re.fullmatch(r"([0-9]{1,20})(\.00?)?", text)
    if whole and int(whole[1]) >= least:
        return int(whole[1])
    raise InputError(
        f"{row.where}: {column} must be a whole number of {least} or more in plain digits, not {text!r:.60}"
    )

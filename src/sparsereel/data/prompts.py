"""Reads a file of prompts to sample: one a line, or a table whose rows may also set the size, length and seed."""

import logging
import math
import re
from pathlib import Path
from typing import NamedTuple

from sparsereel.data.limits import MAX_CAPTION, MAX_TABLE_BYTES
from sparsereel.data.tables import CAPTION_COLUMNS, TABLE_SUFFIXES, Row, read_rows
from sparsereel.data.text_files import read_lines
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
}
_CONDITIONS = ("image_path", "video_path")


class Prompt(NamedTuple):
    text: str
    settings: dict[str, int | float | str]  # by dotted config key


def read_prompts(path: str | Path) -> list[Prompt]:
    """The prompts in the file's order. There is at least one."""
    path = Path(path).expanduser()
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows = read_rows(path, [CAPTION_COLUMNS])
    elif path.suffix.lower() == ".txt":
        lines = enumerate(read_lines(path, MAX_TABLE_BYTES), 1)
        rows = [Row(f"{path} line {number}", {"caption": line}) for number, line in lines if line]
    else:
        raise InputError(f"{path} is not a prompt file: its name must end in .txt, {', '.join(TABLE_SUFFIXES)}")
    if not rows:
        raise InputError(f"{path} has no prompts")
    filled = {column for row in rows for column, cell in row.cells.items() if cell not in (None, "")}
    if unused := filled - {*CAPTION_COLUMNS, *_KEYS, *_CONDITIONS}:
        _logger.warning("%s: only %s are read, and not %s", path, ", ".join(_KEYS), ", ".join(sorted(unused)))
    return list(map(_prompt, rows))


def _prompt(row: Row) -> Prompt:
    for column in _CONDITIONS:
        if row.texts(column):
            raise InputError(f"{row.where} gives {column}, but sampling is text-to-video only: remove it")
    if not (text := _single(row, "prompt", row.captions())):
        raise InputError(f"{row.where} has no prompt")
    cells = {column: _single(row, column, row.texts(column)) for column in _KEYS}
    return Prompt(text, {_KEYS[column]: _setting(row, column, cell) for column, cell in cells.items() if cell})


def _single(row: Row, column: str, texts: list[str]) -> str:
    if len(texts) > 1:
        raise InputError(f"{row.where} has {len(texts)} values for {column}: give each a row of its own")
    if len(text := "".join(texts)) > MAX_CAPTION:
        raise InputError(f"{row.where}: {column} has {len(text):,} characters, and the limit is {MAX_CAPTION:,}")
    return text


def _setting(row: Row, column: str, text: str) -> int | float | str:
    if column == "negative_prompt":
        return text
    if column == "frame_rate":
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?", text) and 0 < float(text) < math.inf:
            return float(text)
        raise InputError(f"{row.where}: frame_rate must be a positive number such as 16 or 23.976, not {text!r:.60}")
    least = 0 if column == "seed" else 1
    # pandas writes 480.0 in a column that has gaps. 1.000 could be a thousand.
    if (whole := re.fullmatch(r"([0-9]{1,20})(\.00?)?", text)) and int(whole[1]) >= least:
        return int(whole[1])
    raise InputError(
        f"{row.where}: {column} must be a whole number of {least} or more in plain digits, not {text!r:.60}"
    )

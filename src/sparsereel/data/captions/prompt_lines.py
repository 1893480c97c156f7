"""Reads a text file with one prompt a line, which may have musubi-tuner's comments and options."""

import logging
import re
from pathlib import Path

from sparsereel.data.captions.tables import Row
from sparsereel.data.captions.text_files import MAX_TABLE_BYTES, read_lines, tidy
from sparsereel.errors import InputError

_logger = logging.getLogger(__name__)
# Each option's column in a table of prompts.
_COLUMNS = {
    "w": "width",
    "h": "height",
    "f": "frame_count",
    "d": "seed",
    "s": "sample_steps",
    "n": "negative_prompt",
    "l": "cfg_scale",
    "fs": "discrete_flow_shift",
    "i": "image_path",
    "ei": "end_image_path",
    "g": "--g",  # the embedded guidance of distilled models, which is named as unused
}
_CONTROLS = ("ci", "cn")
# Dashes are also punctuation, so options start only at a name of one or two letters, or at any name with a number.
_FIRST_OPTION = re.compile(r"(?<!\S)--(?:[a-z]{1,2}(?![^\s=0-9])|[a-z_]+[\s=]+[0-9])", re.IGNORECASE)
_OPTION = re.compile(r"(?<!\S)--([a-z_]+)=?", re.IGNORECASE)


def read_prompt_lines(path: Path) -> list[Row]:
    """Returns a row for each line that is neither blank nor a comment, with its options as columns."""
    rows = []
    for number, line in enumerate(map(tidy, read_lines(path, MAX_TABLE_BYTES)), 1):
        where = f"{path} line {number}"
        if re.match(r"#\w", line):  # this one could have been meant as a prompt
            _logger.warning("%s begins with #, so it is a comment and gives no video", where)
        if line and not line.startswith("#"):
            rows.append(Row(where, _cells(where, line)))
    return rows


def _cells(where: str, line: str) -> dict[str, str]:
    first_option = _FIRST_OPTION.search(line)
    if first_option is None:
        return {"caption": line}
    cells = {"caption": line[: first_option.start()]}
    _, *pieces = _OPTION.split(line[first_option.start() :])
    for name, value in zip(map(str.lower, pieces[::2]), map(str.strip, pieces[1::2]), strict=True):
        if name in _CONTROLS:
            raise InputError(f"{where} gives --{name}, but no model here takes a control image or video: remove it")
        if name not in _COLUMNS:
            raise InputError(
                f"{where} has --{name}, and the options are --w, --h, --f, --d, --s, --n, --l, --fs, --i and --ei. "
                "If it is part of the text, put the prompts in a CSV or JSON file"
            )
        if not value:
            raise InputError(f"{where} gives --{name} no value")
        if cells.setdefault(_COLUMNS[name], value) != value:
            raise InputError(f"{where} gives --{name} twice, with different values")
    return cells

"""Finds the repeats that another trainer's dataset file asks for, which sparsereel takes as folders' weights."""

import logging
import tomllib
from collections.abc import Iterator
from typing import Any

from sparsereel.data.captions.text_files import MAX_TABLE_BYTES, read_text
from sparsereel.data.captions.tree import Tree
from sparsereel.errors import InputError

_logger = logging.getLogger(__name__)
# Those of musubi-tuner, kohya and diffusion-pipe.
_FOLDER_KEYS = ("video_directory", "image_directory", "video_jsonl_file", "image_jsonl_file", "image_dir", "path")


def warn_of_repeats(tree: Tree) -> None:
    """Logs the repeats in each TOML file of a dataset, with the setting that gives the same."""
    for file in (tree.root / name for name in tree.files if name.lower().endswith(".toml")):
        try:
            settings = tomllib.loads(read_text(file, MAX_TABLE_BYTES))
        except (InputError, tomllib.TOMLDecodeError) as error:
            _logger.warning("%s is passed over, with any repeats that it has: %s", file, error)
            continue
        general = settings.get("general")
        usual = general.get("num_repeats", 1) if isinstance(general, dict) else 1
        if weights := tuple(f"{folder}:{count}" for folder, count in _repeats(settings, usual) if count != 1):
            _logger.warning(
                "the repeats in %s are not followed. To see those clips as often, train with data.more_videos=%r, "
                "giving each folder's path from where you run it",
                file,
                weights,
            )


def _repeats(value: Any, inherited: object) -> Iterator[tuple[str, object]]:
    """Yields each folder in or below a TOML value, with its own count of repeats or the one that it inherits."""
    if isinstance(value, list):
        for item in value:
            yield from _repeats(item, inherited)
    elif isinstance(value, dict):
        count = value.get("num_repeats", inherited)
        yield from ((value[key], count) for key in _FOLDER_KEYS if key in value)
        yield from _repeats(list(value.values()), count)

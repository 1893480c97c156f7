"""Writes a prepared folder's `manifest.jsonl`, which says what became of each source clip."""

import json
from pathlib import Path
from typing import Any

from sparsereel.data.captions.sources import Source
from sparsereel.data.config import DataConfig
from sparsereel.data.prepared.index import Clip
from sparsereel.data.split import held_out_paths
from sparsereel.files import write_json_lines

MANIFEST = "manifest.jsonl"
_FIRST_COLUMNS = ["path", "status", "reason", "caption"]  # in every format


def write_manifest(
    folder: Path, config: DataConfig, sources: list[Source], clips: list[Clip], reasons: dict[str, str]
) -> None:
    """Writes a row for each source. `reasons` says, by path, why those that are not in `clips` were skipped."""
    used = {clip.path: clip for clip in clips}
    held_out = set(held_out_paths(clips, config))

    def row(source: Source) -> dict[str, Any]:
        clip = used.get(source.path)
        columns = {
            "path": source.path,
            "status": "used" if clip else "skipped",
            "reason": reasons.get(source.path, ""),
            "caption": source.caption,
            "held_out": source.path in held_out,
            "deinterlaced": clip.deinterlaced if clip else False,
        }
        if not config.vae:
            return columns
        windows = [[window.start, window.start + clip.frames] for window in clip.windows] if clip else []
        return columns | {"bucket": clip.bucket if clip else None, "windows": windows}

    write_json_lines(folder / MANIFEST, map(row, sources))


def is_our_manifest(path: Path) -> bool:
    """Returns whether the file has rows, and all of them are as `write_manifest` makes them."""
    try:
        with path.open("rb") as file:
            verdicts = {_is_our_row(json.loads(line)) for line in file}
    except (OSError, ValueError):
        return False
    return verdicts == {True}


def _is_our_row(row: Any) -> bool:
    return isinstance(row, dict) and list(row)[:4] == _FIRST_COLUMNS and row["status"] in ("used", "skipped")

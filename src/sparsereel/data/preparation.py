"""Decodes a folder of clips once, into a prepared folder. Preparing again redoes only the clips that changed."""

import hashlib
import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from sparsereel.data import prepared
from sparsereel.data.config import DataConfig
from sparsereel.data.prepared import CLIPS, INDEX, MANIFEST, Clip
from sparsereel.data.sources import Source, find_sources
from sparsereel.data.video_reader import UnusableClipError, decode_frames
from sparsereel.errors import InputError
from sparsereel.files import PARTIAL_PREFIX, cache_root, replacing, write_json_lines

_logger = logging.getLogger(__name__)
_ARRAY_NAME = re.compile(r"[0-9a-f]{32}\.npy")


def prepare(videos: str | Path, out: str | Path, config: DataConfig) -> None:
    """Prepares every captioned clip of `videos` into `out`, whose `manifest.jsonl` says what became of each."""
    out = Path(out).expanduser()
    in_use = {clip.array for clip in _prepare(Path(videos).expanduser(), out, config)}
    for stale in set((out / CLIPS).iterdir()) - in_use:
        if _ARRAY_NAME.fullmatch(stale.name):
            stale.unlink(missing_ok=True)


def load_clips(config: DataConfig) -> list[Clip]:
    """The clips of `data.videos`. A raw folder is prepared into the cache first."""
    if not config.videos:
        raise InputError("data.videos is not set: name a folder of captioned clips")
    folder = Path(config.videos).expanduser().resolve()
    if prepared.is_prepared(folder):
        return prepared.read_index(folder, config)
    cache = cache_root() / "clips" / _digest(str(folder), config.frames, prepared.frame_settings(config))
    return _prepare(folder, cache, config)  # stale arrays stay, since another run may still be reading them


def _prepare(videos: Path, out: Path, config: DataConfig) -> list[Clip]:
    sources = find_sources(videos)
    _check_destination(out)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    try:
        work = pool.map(lambda source: _prepare_source(source, videos, out, config), sources)
        results = list(tqdm(work, total=len(sources), desc="preparing", unit="clip", delay=1, leave=False))
    finally:
        pool.shutdown(cancel_futures=True)

    clips, rows = [clip for clip, _ in results if clip], [row for _, row in results]
    skipped = [f"{row['path']}: {row['reason']}" for row in rows if row["status"] == "skipped"]
    if not clips:
        if not prepared.is_prepared(out):  # a failed attempt leaves an earlier preparation whole
            write_json_lines(out / MANIFEST, rows)
        more = f"\n  and {len(skipped) - 10} more" if len(skipped) > 10 else ""
        raise InputError(f"no usable clip in {videos}:\n  " + "\n  ".join(skipped[:10]) + more)
    write_json_lines(out / MANIFEST, rows)
    prepared.write_index(out, config, clips)
    for line in skipped:
        _logger.warning("skipped %s", line)
    _logger.info("%d of %d clips are ready in %s", len(clips), len(rows), out)
    return clips


def _check_destination(out: Path) -> None:
    if not out.exists() or prepared.is_prepared(out):
        return
    # An interrupted preparation leaves arrays, and a failed one a manifest beside them, but never an index.
    names, arrays = (
        {path.name for path in folder.glob("*") if not path.name.startswith(PARTIAL_PREFIX)}
        for folder in (out, out / CLIPS)
    )
    if names - {CLIPS, MANIFEST} or names == {MANIFEST} or not all(map(_ARRAY_NAME.fullmatch, arrays)):
        raise InputError(f"{out} holds other files and no {INDEX} of ours: prepare into a new or empty folder")


def _prepare_source(source: Source, videos: Path, out: Path, config: DataConfig) -> tuple[Clip | None, dict[str, Any]]:
    (out / CLIPS).mkdir(parents=True, exist_ok=True)
    row = {"path": source.path, "status": "used", "reason": "", "caption": ""}
    try:
        row["caption"] = source.caption
        if source.problem:
            raise UnusableClipError(source.file, source.problem)
        array = (
            out / CLIPS / f"{_digest(row['path'], _file_identity(source.file), prepared.frame_settings(config))}.npy"
        )
        return Clip(row["path"], row["caption"], _store(source.file, array, config), array), row
    except UnusableClipError as error:
        return None, row | {"status": "skipped", "reason": error.reason}


def _file_identity(video: Path) -> tuple[int, int]:
    try:
        status = video.stat()
    except OSError as error:
        raise UnusableClipError(video, f"it cannot be read: {error.strerror}") from error
    return status.st_size, status.st_mtime_ns


def _store(video: Path, array: Path, config: DataConfig) -> int:
    """Decodes the clip unless its array is there already, and returns its frame count."""

    def checked(count: int) -> int:
        if count < config.frames:
            raise UnusableClipError.too_short(video, count, config.frames, config.fps)
        return count

    if (count := prepared.stored_frames(array)) is not None:
        return checked(count)
    frames = decode_frames(video, round(config.height * config.zoom), round(config.width * config.zoom), config.fps)
    with replacing(array) as partial, partial.open("wb") as file:
        return checked(prepared.write_frames(file, frames))


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps([prepared.FORMAT_VERSION, *values]).encode()).hexdigest()[:32]

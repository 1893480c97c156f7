"""Manages the folder of a run's checkpoints: which are whole, how one becomes visible, and which are kept.

A checkpoint gets its step's bare number as its name only once all of it is on the disk, and loses it before any is
deleted. So a process that is killed leaves nothing with such a name that is not whole.
"""

import itertools
import logging
import shutil
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sparsereel.digests import digest
from sparsereel.errors import InputError
from sparsereel.files import PARTIAL_PREFIX, flush_to_disk, read_json, write_json

_logger = logging.getLogger(__name__)

FORMAT_VERSION = 3  # `migrations.py` reads the earlier ones.
_METADATA, _CHECKSUMS, _KEPT = "metadata.json", "checksums.json", "kept.json"
_READ_BYTES = 1 << 22


def saved_steps(folder: Path) -> list[int]:
    """Returns the steps that have a checkpoint in the folder, in rising order, whether or not they are damaged."""
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))


def require_checkpoint(folder: Path) -> None:
    """Raises an InputError if the folder has no checkpoint."""
    if not saved_steps(folder):
        raise InputError(f"{folder.parent} has no checkpoint: train it first, with checkpoint.every above 0")


def newest_whole_step(folder: Path, unread: str | None = None) -> int:
    """Returns the step of the newest checkpoint whose files all match their checksums.

    It reads every file, except those with `unread` in their names, and warns of each damaged checkpoint that it skips.
    """
    require_checkpoint(folder)
    reports = []
    for step in reversed(saved_steps(folder)):
        damage = _damage(folder / str(step), unread)
        if not damage:
            break
        reports.append(f"{folder / str(step)} is damaged: {damage}")
    else:
        raise InputError(f"{'; '.join(reports)}. There is no other checkpoint: move these away to train from the start")
    for report in reports:
        _logger.warning("%s. It is left there, and step %d is used", report, step)
    return step


def whole_steps(folder: Path, steps: Sequence[int] | None, unread: str | None = None) -> list[int]:
    """Returns `steps`, whose checkpoints must be undamaged, or with none given, every undamaged checkpoint's step."""
    require_checkpoint(folder)
    saved = saved_steps(folder)
    if missing := set(steps or ()) - set(saved):
        raise InputError(f"{folder} has the steps {saved}, not {min(missing)}. checkpoint.keep says how many are kept")
    found = {step: _damage(folder / str(step), unread) for step in sorted(set(steps or saved))}
    reports = [f"{folder / str(step)} is damaged: {damage}" for step, damage in found.items() if damage]
    if reports and (steps or len(reports) == len(found)):
        raise InputError("; ".join(reports))
    for report in reports:
        _logger.warning("%s. It is left out", report)
    return [step for step, damage in found.items() if not damage]


def read_metadata(checkpoint: Path) -> dict[str, Any]:
    """Returns the contents of a checkpoint's metadata.json."""
    return read_json(checkpoint / _METADATA)


def checkpoint_digest(checkpoint: Path) -> str:
    """Returns a digest of the checkpoint's contents, from its checksums."""
    return digest(read_json(checkpoint / _CHECKSUMS))


def kept_steps(folder: Path) -> list[int]:
    """Returns the checkpoints that are never deleted, and do not count towards `checkpoint.keep`."""
    return read_json(folder / _KEPT) if (folder / _KEPT).exists() else []


def keep_for_good(folder: Path) -> None:
    """Protects every checkpoint that is in the folder now from deletion, by listing it in kept.json."""
    write_json(folder / _KEPT, saved_steps(folder))


def partial_path(folder: Path, step: int) -> Path:
    """Returns the temporary name that a checkpoint has while it is being written or deleted."""
    return folder / f"{PARTIAL_PREFIX}{step}"


def remove_partials(folder: Path) -> None:
    """Deletes whatever an interrupted save or deletion has left in the folder."""
    for path in folder.glob(f"{PARTIAL_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def publish(folder: Path, step: int, metadata: dict[str, Any]) -> None:
    """Adds metadata and checksums to the arrays at `partial_path`, flushes them, and gives them the step's name."""
    partial = partial_path(folder, step)
    write_json(partial / _METADATA, {"format_version": FORMAT_VERSION, **metadata})
    entries = sorted(partial.rglob("*"))
    files = [path for path in entries if path.is_file()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(flush_to_disk, entries))
        checksums = dict(zip((str(f.relative_to(partial)) for f in files), pool.map(_checksum, files), strict=True))
    write_json(partial / _CHECKSUMS, checksums)
    partial.rename(folder / str(step))
    flush_to_disk(folder)


def set_aside(folder: Path, step: int) -> None:
    """Keeps a damaged checkpoint under a name that nothing reads or deletes."""
    names = (folder / f"{step}.damaged{n or ''}" for n in itertools.count())
    moved = (folder / str(step)).rename(next(path for path in names if not path.exists()))
    _logger.warning("the run has reached the damaged checkpoint's step, so that is now %s", moved)


def discard(folder: Path, step: int) -> None:
    """Deletes a checkpoint, after taking its step's name away so that nobody sees a part of it."""
    (folder / str(step)).rename(partial_path(folder, step))
    remove_partials(folder)


def _damage(checkpoint: Path, unread: str | None) -> str | None:
    """Returns a description of what is wrong with the checkpoint, or None if it matches its checksums."""
    version = _read_json_object(checkpoint / _METADATA).get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{checkpoint} has format version {version}, which needs a newer sparsereel")
    checksums = _read_json_object(checkpoint / _CHECKSUMS)
    if not checksums:
        return f"{_CHECKSUMS} is missing or cannot be read"

    def fault(name: str) -> str | None:
        try:
            found = _checksum(checkpoint / name)
        except PermissionError:
            raise
        except OSError as error:
            return f"{name} is missing" if isinstance(error, FileNotFoundError) else f"{name}: {error.strerror}"
        return None if found == checksums.get(name) else f"{name} is not as it was written"

    names = sorted(name for name in {_METADATA, *checksums} if not (unread and unread in name))
    with ThreadPoolExecutor() as pool:
        faults = list(filter(None, pool.map(fault, names)))
    if len(faults) > 1:
        return f"{faults[0]} (and {len(faults) - 1} more)"
    return faults[0] if faults else None


def _read_json_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object in the file, or an empty one if the file is missing or damaged."""
    try:
        table = read_json(path)
    except (InputError, FileNotFoundError, NotADirectoryError):
        return {}
    return table if isinstance(table, dict) else {}


def _checksum(path: Path) -> list[int]:
    """Returns the file's size and its CRC-32."""
    size = crc = 0
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return [size, crc]

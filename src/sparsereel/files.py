"""Says where cached files go, and replaces files without a reader ever seeing half of one."""

import contextlib
import errno
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sparsereel.errors import InputError, WriteError

PARTIAL_PREFIX = ".partial-"


def cache_root() -> Path:
    """Returns the folder of sparsereel's cache, which SPARSEREEL_CACHE or XDG_CACHE_HOME can move."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sparsereel"
    return Path(os.environ.get("SPARSEREEL_CACHE") or default).expanduser()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write during the block into a WriteError that names `path`. A full disk's error names none."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        if error.filename and PARTIAL_PREFIX not in str(error.filename):
            raise
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error


def flush_to_disk(path: Path) -> None:
    """Makes a file, or a folder's list of names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot, for folders
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        with writing(path):
            yield partial
            flush_to_disk(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder, whose contents move into `folder` if the block succeeds, in the place of any there."""
    is_new = not folder.exists()
    partial = folder / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"  # inside the folder, which may be a mount point
    partial.mkdir(parents=True)
    try:
        with writing(folder):
            yield partial
        for entry in list(partial.iterdir()):
            if os.path.lexists(folder / entry.name):  # it goes with the temporary folder
                (folder / entry.name).rename(partial / f"{PARTIAL_PREFIX}{entry.name}")
            entry.rename(folder / entry.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def read_json(path: Path) -> Any:
    """Returns the value in a JSON file, or raises an InputError if it is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def write_json(path: Path, value: Any) -> None:
    """Replaces the file, atomically, with this value as JSON."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    """Replaces the file, atomically, with a line of JSON for each row."""
    with replacing(path) as partial, partial.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def check_writable(folder: Path) -> None:
    """Raises a WriteError unless files can be made in this folder, which need not exist yet."""
    nearest = next(place for place in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(place))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise WriteError(f"cannot write in {nearest}: {error.strerror}") from error

"""Keeps a sweep's `sweep.json`: its arms and seeds, and which files sparsereel wrote and so may replace."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sparsereel.errors import InputError
from sparsereel.files import read_json, replacing, write_json
from sparsereel.ownership import refuse_to_replace

FORMAT_VERSION = 1
REPORTS = ("results.md", "results.csv", "runs.csv", "curves.png", "samples.png", "speed.png")
_FORMAT = "sparsereel-sweep"
_LOG_SUFFIX = ".log"


class SweepIndex:
    """Reads and writes `sweep.json`.

    Under "files" it lists the digests that each file may have. A log only grows, so it is known by its name.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.path = folder / "sweep.json"

    def arms_and_seeds(self) -> tuple[list[str], list[int]]:
        index = self._read()
        if index is None:
            cause = "is damaged, or is another program's" if self.path.exists() else "is missing"
            raise InputError(f"{self._folder} is not a sweep's folder: its {self.path.name} {cause}")
        return index["arms"], index["seeds"]

    def write(self, arms: list[str], seeds: list[int]) -> None:
        earlier = self._read()
        self._store({"arms": arms, "seeds": seeds, "files": earlier["files"] if earlier else {}})

    def check_can_replace(self, paths: Collection[Path], *, overwrite: bool) -> None:
        """Raises if the index, or any of these files, is someone else's or has been edited."""
        for path in (self.path, *paths):
            if path.is_dir():
                raise InputError(f"{path} is a folder, and the sweep writes a file there. Move it")
        if not overwrite:
            index = self._read()
            refuse_to_replace([self.path], lambda _: index is not None)
            refuse_to_replace(paths, lambda path: index is not None and self._is_listed(path, index["files"]))

    def take_over(self, paths: Collection[Path]) -> None:
        """Lists these files as the sweep's own, as they are now. An edit after this protects a file again."""
        self._list({path: _digests_now(path) for path in paths})

    def write_files(self, contents: Mapping[Path, bytes]) -> None:
        """Replaces files that `check_can_replace` has allowed."""
        # Both versions are listed first, so that a process that is killed leaves no file that looks like a stranger's.
        self._list({path: [*_digests_now(path), _digest(content)] for path, content in contents.items()})
        for path, content in contents.items():
            with replacing(path) as partial:
                partial.write_bytes(content)
        self._list({path: [_digest(content)] for path, content in contents.items()})

    def _is_listed(self, path: Path, files: Mapping[str, list[str]]) -> bool:
        name = self._name(path)
        return name in files and all(digest in files[name] for digest in _digests_now(path))

    def _list(self, digests: Mapping[Path, list[str]]) -> None:
        index = self._read()
        if index is None:
            raise InputError(f"{self.path} has been removed or replaced")
        index["files"] |= {self._name(path): own for path, own in digests.items()}
        self._store(index)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def _store(self, index: dict[str, Any]) -> None:
        write_json(self.path, {"format": _FORMAT, "format_version": FORMAT_VERSION, **index})

    def _read(self) -> dict[str, Any] | None:
        """Returns None if the file is missing, is damaged or is another program's."""
        try:
            index = read_json(self.path) if self.path.is_file() else None
        except (InputError, RecursionError):
            return None
        if not isinstance(index, dict):
            return None
        version = index.get("format_version")
        if index.get("format") == _FORMAT and isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {version}, which needs a newer sparsereel")
        if not (_is_list_of(str, index.get("arms")) and _is_list_of(int, index.get("seeds"))):
            return None
        if index.get("format") == _FORMAT and isinstance(index.get("files"), dict):
            return index
        return self._migrated(index) if index.keys() == {"arms", "seeds"} else None

    def _migrated(self, index: dict[str, Any]) -> dict[str, Any] | None:
        """Returns an index from sparsereel 0.1 in today's form. It had no mark, so its runs' configs identify it."""
        if not any(self._folder.glob("runs/*/seed_*.json")):
            return None
        patterns = (*REPORTS, "trunk.json", "trunk.log", "runs/*/seed_*.json", "runs/*/seed_*.log")
        paths = [path for pattern in patterns for path in self._folder.glob(pattern)]
        return index | {"files": {self._name(path): _digests_now(path) for path in paths}}


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _digests_now(path: Path) -> list[str]:
    """Returns the file's digest, or none for a log or a file that is not there."""
    return [_digest(path.read_bytes())] if path.is_file() and path.suffix != _LOG_SUFFIX else []


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

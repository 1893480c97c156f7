"""Names things by their content, so that a stored result is redone exactly when its inputs change."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sparsereel.files import cache_root, replacing

_LENGTH = 32
_SMALLEST_CACHED = 1 << 18  # bytes. A smaller file is read as fast as its cached hash


def digest(*values: Any) -> str:
    """Returns a short hexadecimal hash of these values, which must be serialisable as JSON."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:_LENGTH]


def files_digest(files: Iterable[Path]) -> str:
    """Returns a hash of the files' contents, which does not depend on where they are.

    A large file's hash is cached, so that it is read again only once it has been touched.
    """
    with ThreadPoolExecutor() as pool:  # a large model's shards take a minute one after another
        return digest(*pool.map(_file_digest, files))


def _file_digest(file: Path) -> str:
    status = file.stat()
    if status.st_size < _SMALLEST_CACHED:
        return _read(file)
    key = digest(str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    cached = cache_root() / "digests" / key[:2] / key
    with contextlib.suppress(OSError):
        known = cached.read_text()
        if len(known) == _LENGTH:
            return known
    found = _read(file)
    with contextlib.suppress(OSError), replacing(cached) as partial:  # a cache that cannot be written only costs time
        partial.write_text(found)
    return found


def _read(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:_LENGTH]

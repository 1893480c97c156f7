"""Opens a prepared folder for a run: its arrays are verified, and then kept readable for as long as the run lasts."""

import contextlib
from pathlib import Path

from sparsereel.data.config import DataConfig
from sparsereel.data.prepared.arrays import verify_array
from sparsereel.data.prepared.holding import hold
from sparsereel.data.prepared.index import Prepared, read_index
from sparsereel.data.prepared.leases import lease
from sparsereel.digests import digest
from sparsereel.files import cache_root
from sparsereel.prefetch import prefetch
from sparsereel.progress_bars import progress_bar


def open_prepared(folder: Path, config: DataConfig) -> Prepared:
    """Returns a prepared folder's clips. While the result is kept, `prepare` deletes none of their arrays."""
    in_use = lease(folder)  # before the index is read, so that no array goes in between
    clips = read_index(folder, config)
    _verify(clips.arrays)
    is_cached = folder.is_relative_to(cache_root().resolve())
    return clips._replace(holds=(in_use, hold(clips.arrays, copy_excess=is_cached)))


def _verify(arrays: dict[Path, str]) -> None:
    """Reads every array, unless the cache notes that these very files have passed. Batches are checked in any case."""
    note = cache_root() / "verified" / digest(*map(_state, arrays))
    with contextlib.suppress(OSError):
        if note.exists():
            return
    with contextlib.closing(prefetch(lambda array: verify_array(array, arrays[array]), arrays)) as verified:
        for _ in progress_bar(verified, total=len(arrays), desc="verifying", unit="array"):
            pass
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def _state(array: Path) -> tuple[object, ...]:
    try:
        status = array.stat()
    except OSError:
        return ()  # verifying it will give the reason
    return str(array), status.st_size, status.st_mtime_ns, status.st_ctime_ns

"""The host's memory: how much there is, and how much XLA's pinned pool takes of it. This module needs no JAX."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from sparsereel.errors import InputError

POOL_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # in GiB, for each device. XLA reads it once, as its backend starts
GIB = 2**30
_DEFAULT_LIMIT_GIB = 64
_SMALLEST_LIMIT_GIB = 4  # it also caps the separate pool through which NumPy arrays are uploaded


def limit_for(pool: float) -> int:
    """The value of `POOL_LIMIT` that makes room for so many bytes, and little more."""
    return max(math.ceil(pool / GIB), _SMALLEST_LIMIT_GIB)


def current_limit() -> int:
    value = os.environ.get(POOL_LIMIT, str(_DEFAULT_LIMIT_GIB))
    if not value.isdecimal():
        raise InputError(f"{POOL_LIMIT} must be a whole number of GiB, not {value!r}")
    return int(value)


def pool_size(wanted: float, limit_gib: int) -> float:
    """The bytes that XLA pins when asked for `wanted`: the next power of two, unless the limit comes first."""
    return wanted and max(wanted, min(2 ** math.ceil(math.log2(wanted)), limit_gib * GIB))


def host_memory(*, shared: bool = False, root: Path = Path("/")) -> int:
    """The bytes that this process may come to hold, under the limits of its container or job.

    With `shared`, it is the total for a run's processes on this machine, some of which may hold theirs already.
    """
    machine = psutil.virtual_memory()
    free = machine.total if shared else machine.available + psutil.Process().memory_info().rss
    return min(free, machine.total, *_cgroup_limits(root))


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Of the process's control group and every group above it, in either version."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                file = root / "sys/fs/cgroup" / controllers / folder / name
                if file.exists() and (limit := file.read_text().strip()).isdecimal():
                    yield int(limit)

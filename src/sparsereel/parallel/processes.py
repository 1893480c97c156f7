"""What the processes of one run must agree on. With one process, these do nothing."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from orbax.checkpoint import multihost

_PATIENCE_MS = 24 * 3600 * 1000
_meetings = itertools.count()


def is_leader() -> bool:
    """Whether this is the process that writes the run's files."""
    return jax.process_index() == 0


@contextlib.contextmanager
def leader_first() -> Iterator[None]:
    """The others enter the block once the leader has left it."""
    if not is_leader():
        meet()
    yield
    if is_leader():
        meet()


def decided_by_leader(decide: Callable[[], Any]) -> Any:
    """A JSON value, for a decision in which two machines' floating point might differ."""
    if jax.process_count() == 1:
        return decide()
    message = np.frombuffer(json.dumps(decide() if is_leader() else None).encode(), np.uint8)
    meet()
    size = int(multihost_utils.broadcast_one_to_all(np.int32(message.size)))
    padded = np.resize(message, 1 << size.bit_length())  # a new size is a new compilation
    return json.loads(multihost_utils.broadcast_one_to_all(padded)[:size].tobytes())


def largest_of_all(number: int) -> int:
    return number if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(number)).max())


def meet() -> None:
    """Waits for the others. A collective gives up on a late one, on CPUs after 30 seconds, and so does an exit."""
    multihost.get_barrier_sync_fn()(key=f"sparsereel_{next(_meetings)}", timeout_ms=_PATIENCE_MS)

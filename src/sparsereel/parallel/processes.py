"""Lets the processes of one run wait for one another and agree. With one process, these functions do nothing."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state  # unlike jax.process_index(), it starts no backend
from jax.experimental import multihost_utils

_PATIENCE_MS = 24 * 3600 * 1000
_barriers = itertools.count()


def is_leader() -> bool:
    """Returns whether this is the process that writes the run's files."""
    return global_state.process_id == 0


def all_devices() -> list[jax.Device]:
    """Returns the devices of every process. Call it before anything else that would start JAX's backend.

    A backend that starts waits only two minutes for the other processes' backends, and a download can take longer.
    So the first call waits until every process has come this far.
    """
    _start_backends_together()
    return jax.devices()


@contextlib.contextmanager
def leader_first() -> Iterator[None]:
    """Lets the others enter the block once the leader has left it. No process goes on until all have left it."""
    all_devices()  # The leader may use a device in the block, and the backends can only start together.
    if not is_leader():
        barrier()
    yield
    if is_leader():
        barrier()
    barrier()  # where the cache is not shared, the others now do all that the leader did


def decided_by_leader(decide: Callable[[], Any]) -> Any:
    """Returns the leader's `decide()`, a JSON value, in every process, since machines' floating point may differ."""
    if jax.process_count() == 1:
        return decide()
    message = np.frombuffer(json.dumps(decide() if is_leader() else None).encode(), np.uint8)
    barrier()
    size = int(multihost_utils.broadcast_one_to_all(np.int32(message.size)))
    padded = np.resize(message, 1 << size.bit_length())  # a new size is a new compilation
    return json.loads(multihost_utils.broadcast_one_to_all(padded)[:size].tobytes())


def largest_of_all(number: int) -> int:
    """Returns the largest of the numbers that the processes give."""
    return number if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(number)).max())


def barrier() -> None:
    """Waits for the others. A collective gives up on a late one, on CPUs after 30 seconds, and so does an exit."""
    _barrier_at(str(next(_barriers)))


def true_for_all(question: str, answer: bool) -> bool:
    """Waits for the others, and returns whether all answered yes. Each `question` is a name, to be used only once."""
    if global_state.client is None:
        return answer
    objections = f"sparsereel/objections/{question}"
    if not answer:
        global_state.client.key_value_set(f"{objections}/{global_state.process_id}", "no")
    _barrier_at(question)
    return not global_state.client.key_value_dir_get(objections)


@functools.cache
def _start_backends_together() -> None:
    _barrier_at("start")
    jax.devices()
    _barrier_at("started")  # or a process that at once refuses its input would break the others' start


def _barrier_at(name: str) -> None:
    if global_state.client is not None:
        global_state.client.wait_at_barrier(f"sparsereel_{name}", _PATIENCE_MS)

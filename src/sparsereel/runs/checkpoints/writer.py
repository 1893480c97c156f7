"""Saves checkpoints in the background, one at a time, and deletes an old one only once a new one is whole.

Orbax's AsyncCheckpointer writes the arrays. Renaming and retention are not left to its CheckpointManager, which deletes
the old checkpoint without first flushing the new one's name to the disk, and deletes it under its step's name, so that
a kill leaves a broken checkpoint there. It also deletes a damaged checkpoint, which must be kept.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import orbax.checkpoint as ocp

from sparsereel.engine.state import TrainState
from sparsereel.errors import WriteError
from sparsereel.offload.host import is_on_host
from sparsereel.parallel.processes import barrier, is_leader
from sparsereel.runs.checkpoints import folder as checkpoint_folder
from sparsereel.runs.checkpoints.arrays import orbax_handler, stored_form
from sparsereel.runs.checkpoints.orbax_noise import quiet_orbax

_TIMEOUT_SECONDS = 24 * 3600  # Orbax would give a large save to a slow disk ten minutes


class CheckpointWriter:
    """Saves a run's checkpoints, and keeps the newest `keep`. Leaving the `with` block waits for a save in flight."""

    def __init__(self, folder: Path, steps_done: int, *, keep: int, buffer_gb: int | None = None) -> None:
        """Prepares the folder, in which any checkpoint after `steps_done` is taken to be damaged.

        `buffer_gb` limits how much is being written at once.
        """
        self._folder, self._keep, self.last_step = folder.absolute(), keep, steps_done
        self._damaged = [step for step in checkpoint_folder.saved_steps(folder) if step > steps_done]
        self._orbax = ocp.AsyncCheckpointer(orbax_handler(buffer_gb), timeout_secs=_TIMEOUT_SECONDS)
        self._thread, self._is_leader = ThreadPoolExecutor(1), is_leader()
        self._saving: Future[None] | None = None
        self._cleanup = contextlib.ExitStack()
        if self._is_leader:
            self._folder.mkdir(parents=True, exist_ok=True)
            checkpoint_folder.remove_partials(self._folder)

    def __enter__(self) -> Self:
        self._cleanup.enter_context(quiet_orbax())
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._cleanup, self._thread:
            if kind is None:
                self.wait()
            elif kind is WriteError and self._saving:
                self._saving.result()  # A full disk fails both, and this error says where the run goes on from.

    def save(self, state: TrainState, data_fingerprint: str, then: Callable[[], None] | None = None) -> None:
        """Starts to save the state, and returns once it has been copied to the host.

        A state that lives on the host is written from where it lies, and this returns when that is done.
        The leader calls `then` in the background, once the checkpoint is whole.
        """
        self.wait()
        arrays, metadata = stored_form(state, data_fingerprint)
        with self._naming_failures(state.step):
            partial = checkpoint_folder.partial_path(self._folder, state.step)
            self._orbax.save(partial, args=ocp.args.PyTreeSave(arrays))
        self._saving = self._thread.submit(self._finish, state.step, metadata, then)
        self.last_step = state.step
        if any(map(is_on_host, arrays.values())):
            self.wait()

    def raise_failure(self) -> None:
        """Raises the error of a save that has failed, without waiting for one that is still running."""
        if self._saving and self._saving.done():
            self._saving.result()

    def wait(self) -> None:
        """Waits until the last save is complete. Every process must call it."""
        if self._saving:
            self._saving.result()
        barrier()

    def _finish(self, step: int, metadata: dict[str, Any], then: Callable[[], None] | None) -> None:
        """Waits for Orbax, publishes the checkpoint, and deletes the oldest ones. It runs in the background."""
        with self._naming_failures(step):
            self._orbax.wait_until_finished()
            if not self._is_leader:
                return
            while self._damaged and self._damaged[0] <= step:
                checkpoint_folder.set_aside(self._folder, self._damaged.pop(0))
            checkpoint_folder.publish(self._folder, step, metadata)
        if then:
            then()
        kept = checkpoint_folder.kept_steps(self._folder)
        ordinary = [
            saved for saved in checkpoint_folder.saved_steps(self._folder) if saved <= step and saved not in kept
        ]
        for old in ordinary[: -self._keep]:
            checkpoint_folder.discard(self._folder, old)

    @contextlib.contextmanager
    def _naming_failures(self, step: int) -> Iterator[None]:
        """Turns a failed write into a WriteError that names the checkpoint and the cause."""
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises the latter
            checkpoint_folder.remove_partials(self._folder)  # the disk may be full
            earlier = [saved for saved in checkpoint_folder.saved_steps(self._folder) if saved < step]
            resumption = f"goes on from step {earlier[-1]}" if earlier else "starts over"
            raise WriteError(
                f"cannot write {self._folder / str(step)}: {_cause(error)}. Put that right, and the run {resumption}"
            ) from error


def _cause(error: BaseException) -> str:
    """Returns the system's words for a failure, which TensorStore buries in a long message."""
    if isinstance(error, WriteError) and error.__cause__:
        error = error.__cause__
    if found := re.search(r"(?:OS error |os_error_code=')(\d+)", str(error)):
        return os.strerror(int(found[1]))
    return getattr(error, "strerror", None) or str(error)

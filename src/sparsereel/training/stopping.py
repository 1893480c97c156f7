"""Turns SIGTERM and Ctrl-C into a request to stop, which the loop meets once it has saved."""

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any, Self

from sparsereel.parallel.processes import is_leader, largest_of_all


class StopRequests:
    """Inside the block only a second Ctrl-C interrupts. Off the main thread, which gets no signals, it does nothing."""

    def __init__(self, *, active: bool) -> None:
        self._active = active and threading.current_thread() is threading.main_thread()
        self._received: list[int] = []
        self._handlers: dict[int, Any] = {}
        self._speaks = is_leader()

    def __enter__(self) -> Self:
        if self._active:
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def pending(self) -> int:
        """The signal that any process has had, or 0. Every process must call it."""
        return largest_of_all(self._received[0] if self._received else 0)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(number)
        if self._speaks and len(self._received) == 1:
            again = b" Ctrl-C again gives the step up." if number == signal.SIGINT else b""
            with contextlib.suppress(OSError):  # not through logging, which this may have interrupted
                os.write(2, b"\nstopping once this step is done and saved.%b\n" % again)

"""Runs one command as several processes on this machine, and ends them all if one fails."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from sparsereel.launch.joining import COORDINATOR, PROCESSES, RANK, WATCH_LAUNCHER

_GRACE_SECONDS = 10
_STOPS = (signal.SIGINT, signal.SIGTERM)


def run_processes(command: Sequence[str], processes: int, devices: int) -> str | int:
    """Runs `sparsereel *command`, with `devices` devices for each process. Returns an argument for `sys.exit`."""
    shared = {COORDINATOR: f"127.0.0.1:{_free_port()}", PROCESSES: str(processes), WATCH_LAUNCHER: "1"}
    ended: queue.Queue[tuple[int, int]] = queue.Queue()

    def watch(rank: int, child: subprocess.Popen[bytes]) -> None:
        ended.put((rank, child.wait()))

    children: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as stack, _passing_on_signals(children) as received:
        for rank in range(processes):
            environment = os.environ | shared | {RANK: str(rank)} | _device_settings(rank, devices)
            program = [sys.executable, "-m", "sparsereel", *command]
            child = subprocess.Popen(program, env=environment, stdin=subprocess.PIPE)
            children.append(child)
            stack.callback(_stop, child)
            threading.Thread(target=watch, args=(rank, child), daemon=True).start()
        for _ in range(processes):
            rank, status = ended.get()
            if status - 128 in _STOPS or (received and -status in _STOPS):
                received.append(abs(status) % 128)
            elif status:
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
                return f"process {rank} {how}, so the others were stopped"
    return 128 + received[0] if received else 0


@contextlib.contextmanager
def _passing_on_signals(children: list[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    """Yields those received. Each goes on as SIGTERM, since a terminal has sent its Ctrl-C to the children too."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        for child in children:
            child.terminate()

    handlers = {number: signal.signal(number, pass_on) for number in _STOPS}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _device_settings(rank: int, devices: int) -> dict[str, str]:
    """The next so many GPUs, or that many CPU devices where there is no GPU."""
    own = range(rank * devices, (rank + 1) * devices)
    return {"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, own)), "JAX_NUM_CPU_DEVICES": str(devices)}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _stop(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin is not None
    child.stdin.close()  # at which it says why, and exits
    try:
        child.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()

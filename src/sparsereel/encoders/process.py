"""Starts the process that runs the encoders. Nothing here imports JAX, so a command can start it before that loads."""

import atexit
import contextlib
import os
import subprocess

from sparsereel.encoders.interpreter import script_command
from sparsereel.errors import InputError

type Process = subprocess.Popen[bytes]

_started_early: list[Process] = []


def start(*, use_gpu: bool = True, keeps_models: bool = False) -> Process:
    """Returns a process that answers a `Worker`'s requests, once it has imported torch."""
    if _started_early and use_gpu and not keeps_models:
        return _started_early.pop()
    command = [*script_command("serve"), *(["--keep"] if keeps_models else [])]
    environment, pipe = os.environ | ({} if use_gpu else {"CUDA_VISIBLE_DEVICES": ""}), subprocess.PIPE
    # A group of its own keeps Ctrl-C from it. It ends with its input.
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, process_group=0)


def end(process: Process) -> None:
    process.kill()
    process.communicate()


def start_early() -> None:
    """Starts a process for the next call of `start`, so that torch and JAX are imported at the same time."""
    with contextlib.suppress(InputError):  # a model of pixels needs no torch, and for any other `start` will raise
        _started_early.append(start())
        atexit.register(end_unused)


def end_unused() -> None:
    """Ends the process of `start_early`, unless it has been put to use."""
    while _started_early:
        end(_started_early.pop())

"""Holds the programs that run under torch: in this Python, or in the one that SPARSEREEL_TORCH_PYTHON names."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from sparsereel.errors import InputError

VARIABLE = "SPARSEREEL_TORCH_PYTHON"
_NEEDED = ("torch", "diffusers", "transformers")
_LIST_MISSING = "import importlib.util, sys; print(*(n for n in sys.argv[1:] if not importlib.util.find_spec(n)))"


def torch_python(*also_needed: str) -> str:
    """Returns the path of the Python that runs the programs, and raises if it lacks a package that they need."""
    python = str(Path(os.environ.get(VARIABLE) or sys.executable).expanduser())
    if missing := _missing(python, (*_NEEDED, *also_needed)):
        raise InputError(
            f"parity and feature models run under torch, and {python} lacks {', '.join(missing)}. "
            f'Install sparsereel\'s extra, as in pip install ".[wan]", or set {VARIABLE} to a Python that has them'
        )
    return python


def script_command(name: str, *also_needed: str) -> list[str]:
    """Returns the command that runs one of these programs."""
    return [torch_python(*also_needed), str(Path(__file__).with_name(f"{name}.py"))]


@functools.cache
def _missing(python: str, packages: tuple[str, ...]) -> list[str]:
    try:
        return subprocess.check_output([python, "-c", _LIST_MISSING, *packages], text=True).split()
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"{VARIABLE}={python} is not a Python that runs: {error}") from error

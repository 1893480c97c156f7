"""What a user is told when torch is missing, or its process fails."""

import sys

import numpy as np
import pytest

from sparsereel.encoders import interpreter, worker
from sparsereel.encoders.folders import Vae
from sparsereel.errors import InputError
from tests.wan.setups import write_pipeline


def test_a_missing_package_or_interpreter_is_named(monkeypatch):
    monkeypatch.setenv(interpreter.VARIABLE, sys.executable)
    with pytest.raises(InputError, match=r'lacks .*no_such_package. .*pip install ".\[wan\]"'):
        interpreter.torch_python("no_such_package")
    monkeypatch.setenv(interpreter.VARIABLE, "/no/such/python")
    with pytest.raises(InputError, match="SPARSEREEL_TORCH_PYTHON=/no/such/python is not a Python that runs"):
        interpreter.torch_python()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("import os; os.kill(os.getpid(), 9)", "ended with status -9, as when the system runs out of memory"),
        ("""print('{"shape": [9], "dtype": "uint8"}'); exit(3)""", "ended with status 3"),
        ("""print('{"error": "OSError: cut short"}')""", "vae failed under torch: OSError: cut short"),
    ],
)
def test_a_failing_process_gives_an_error_and_no_hang(tmp_path, monkeypatch, program, message):
    monkeypatch.setattr(worker, "script_command", lambda name: [sys.executable, "-c", program])
    with worker.Worker() as failing, pytest.raises(InputError, match=message):
        failing.encode_video(Vae(str(write_pipeline(tmp_path))), np.zeros((9, 256, 256, 3), np.uint8))

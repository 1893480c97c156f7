"""What a user is told when torch is missing, or its process fails."""

import sys
import types

import numpy as np
import pytest

from sparsereel import torch_scripts
from sparsereel.errors import InputError
from sparsereel.evaluation import features


def test_a_missing_package_or_interpreter_is_named(monkeypatch):
    monkeypatch.setenv(torch_scripts.VARIABLE, sys.executable)
    with pytest.raises(InputError, match=r'lacks .*no_such_package. .*pip install ".\[wan\]"'):
        torch_scripts.torch_python("no_such_package")
    monkeypatch.setenv(torch_scripts.VARIABLE, "/no/such/python")
    with pytest.raises(InputError, match="SPARSEREEL_TORCH_PYTHON=/no/such/python is not a Python that runs"):
        torch_scripts.torch_python()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("import os; os.kill(os.getpid(), 9)", "ended with status -9, as when the system runs out of memory"),
        ("print([9, 4]); exit(3)", "ended with status 3"),
        ("""print('"OSError: cut short"')""", "dino failed under torch: OSError: cut short"),
    ],
)
def test_a_failing_process_gives_an_error_and_no_hang(monkeypatch, program, message):
    monkeypatch.setattr(features, "script_command", lambda name: [sys.executable, "-c", program])
    model, process = types.SimpleNamespace(folder="dino", mean=0, std=1, frames=0, side=8), features.FeatureProcess()
    with pytest.raises(InputError, match=message):
        process.features(model, np.zeros((9, 256, 256, 3), np.uint8))
    process.close()

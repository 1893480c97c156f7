"""What a user is told when torch is missing, or its process fails."""

import subprocess
import sys

import numpy as np
import pytest

from sparsereel.encoders import interpreter, process, worker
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
    monkeypatch.setattr(process, "script_command", lambda name: [sys.executable, "-c", program])
    with worker.Worker() as failing, pytest.raises(InputError, match=message):
        failing.encode_video(Vae(str(write_pipeline(tmp_path))), np.zeros((9, 256, 256, 3), np.uint8))


def test_a_process_that_was_started_early_serves_only_a_worker_of_its_kind(monkeypatch):
    monkeypatch.setattr(process, "script_command", lambda name: [sys.executable, "-c", "input()"])
    process.start_early()
    (early,) = process._started_early
    with worker.Worker(use_gpu=False) as on_cpu, worker.Worker(keeps_models=True) as keeping, worker.Worker() as plain:
        assert [own._running() is early for own in (on_cpu, keeping, plain)] == [False, False, True]
        process.end_unused()
        assert early.poll() is None
    process.start_early()
    (unused,) = process._started_early
    process.end_unused()
    assert early.poll() is not None and unused.poll() is not None


STARTS_BEFORE_JAX = """
import sys
from sparsereel.experiments import cli
cli.start_early = lambda: sys.exit(3 + ("jax" in sys.modules))
cli.main()
"""


def test_sample_starts_torch_before_it_imports_jax():
    assert subprocess.run([sys.executable, "-c", STARTS_BEFORE_JAX, "sample"], check=False).returncode == 3


SHORT_OF_MEMORY = """
import runpy, sys, types, numpy, torch
server = runpy.run_path(sys.argv[1])["Server"].__init__.__globals__
torch.cuda.is_available, torch.cuda.empty_cache, devices = lambda: True, lambda: None, []

def text_encoder(device, folder):
    devices.append(device)
    if device == "cuda":
        raise RuntimeError("CUDA out of memory")
    return types.SimpleNamespace(encode_text=lambda text: torch.zeros(1))

class Vae:
    def __init__(self, device, folder):
        devices.append(device)
        self.model = types.SimpleNamespace(clear_cache=lambda: None)

server.update(TextEncoder=text_encoder, Vae=Vae)
own, text = server["Server"](False), {"task": "encode_text", "text": "", "model": {"folder": "text"}}
for request in (text, text, {"task": "load", "model": {"folder": "vae"}}):
    own.answer(request, numpy.zeros(0))
assert devices == ["cuda", "cpu", "cuda"], devices
"""


@pytest.mark.torch
def test_the_vae_gets_the_gpu_after_a_text_encoder_that_did_not_fit():
    python, script = interpreter.script_command("serve")
    result = subprocess.run([python, "-c", SHORT_OF_MEMORY, script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

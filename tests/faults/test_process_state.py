"""Saving leaves the rest of the process alone, and the command still reports a full disk in one line."""

import subprocess
import sys

SAVE = """
import logging, pathlib, resource, sys
import jax.numpy as jnp, numpy as np
from sparsereel.engine.state import TrainState
from sparsereel.runs.checkpoints.writer import CheckpointWriter
from sparsereel.runs.checkpoints.arrays import Checkpoint

folder = pathlib.Path(sys.argv[1])
arrays = {f"a{n}": jnp.asarray(np.random.rand(20_000)) for n in range(40)}
from sparsereel.sparsity.measured import Measured
state = TrainState(1, arrays, [], Measured.nothing(0, 1))

def save(*_):
    with CheckpointWriter(folder, 0, keep=1) as writer:
        writer.save(state, "")
"""
IN_A_PROGRAM = f"""
import logging, sys
def hooks():
    return sys.unraisablehook, sys.excepthook, [list(logging.getLogger(name).filters) for name in ("absl", "asyncio")]
before = hooks()
{SAVE}
save()
assert len(Checkpoint.newest(folder).read(["model"])) == 40
assert hooks() == before
"""
IN_THE_COMMAND = f"""{SAVE}
import atexit, types
from orbax.checkpoint._src.serialization.serialization import async_serialize_from_host
atexit.register(lambda: async_serialize_from_host(None, None))  # by chance, a write may be abandoned before it starts
from sparsereel.experiments import cli
sys.modules["sparsereel.experiments.train"] = types.SimpleNamespace(main=save)
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
cli.main(["train"])
"""


def run(program, folder):
    command = [sys.executable, "-c", program, folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)


def test_saving_and_reading_leave_hooks_and_log_filters_as_they_were(tmp_path):
    result = run(IN_A_PROGRAM, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "OCDBT" not in result.stderr


def test_the_command_reports_a_full_disk_in_one_line(tmp_path):
    result = run(IN_THE_COMMAND, tmp_path)
    message = f"sparsereel: cannot write {tmp_path}/1: File too large. Put that right, and the run starts over\n"
    assert result.returncode == 1 and result.stderr.endswith(message)
    assert "Traceback" not in result.stderr and result.stderr.count("File too large") == 1

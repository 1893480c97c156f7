"""A small run that needs all of its state to resume: profiled budgets, an automatic switch, an average and epochs."""

import signal
import subprocess
import sys

import jax
import numpy as np

from sparsereel.analysis import read_metrics
from sparsereel.engine.network import Network
from sparsereel.engine.state import abstract_state
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.training import loop
from tests.training.setups import flags, smoke

SETTINGS = {"steps": 8, "model__layers": 1, "optimizer__ema": 0.9, "checkpoint__every": 2, "validation__every": 4}
SETTINGS |= {"validation__sample_every": 4, "sampler__steps": 2, "attention__deterministic": True}
SETTINGS |= {"sparsity__density": 0, "sparsity__switch_step": 0, "sparsity__min_dense_steps": 3, "sparsity__mass": 0.4}
SETTINGS |= {"sparsity__switch_recall": 0.5, "sparsity__break_even": 1, "model__remat": "inputs"}
SETTINGS |= {"sparsity__profile_every_dense": 1, "sparsity__profile_every_sparse": 2}


def config(**changes):
    return smoke(**SETTINGS | changes)


def arguments(workdir, **changes):
    return ["train", "--config=smoke", f"--workdir={workdir}", *flags(**SETTINGS | changes)]


def in_a_process(arguments, preamble=""):
    """The command, after some Python."""
    program = f"{preamble}\nfrom sparsereel.experiments import cli\ncli.main()"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)


def saved_state(workdir, step):
    return jax.device_get(Checkpoint(workdir / "checkpoints", step).restore(abstract_state(Network(config()))))


def results(workdir):
    return [{key: value for key, value in row.items() if "second" not in key} for row in read_metrics(workdir)]


def videos(workdir):
    return {path.name: path.read_bytes() for path in (workdir / "samples").glob("step_*")}


def checkpoint_names(workdir):
    return sorted(path.name for path in (workdir / "checkpoints").iterdir())


def assert_same_run(workdir, unbroken):
    assert results(workdir) == results(unbroken) and videos(workdir) == videos(unbroken)
    jax.tree.map(np.testing.assert_array_equal, saved_state(workdir, 8), saved_state(unbroken, 8))


def before_steps(monkeypatch, actions):
    """Calls `actions[step]()` the first time that each of those steps starts."""
    train_step = loop.train_step

    def step(network, state, *arguments):
        actions.pop(state.step + 1, lambda: None)()
        return train_step(network, state, *arguments)

    monkeypatch.setattr(loop, "train_step", step)


def sending(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]

"""Has the process that imports it send itself SIGKILL at a chosen point of a run."""

import os
import signal
import threading
import time
from pathlib import Path

from sparsereel.runs.checkpoints import folder as checkpoint_folder
from sparsereel.training import loop
from sparsereel.training.measuring import validation


def _die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def _before(owner, name, when, action=_die):
    function = getattr(owner, name)

    def wrapped(*arguments, **options):
        if when(*arguments):
            action()
        return function(*arguments, **options)

    setattr(owner, name, wrapped)


def _among_the_arrays(folder, step):
    """Once a file of the save exists, while Orbax still has its own name on the folder."""

    def watch():
        while not any(names for path in folder.glob(f".partial-{step}.*") for _, _, names in os.walk(path / "step")):
            time.sleep(0.001)
        _die()

    threading.Thread(target=watch, daemon=True).start()


def kill_at(point, step, workdir):
    folder = Path(workdir) / "checkpoints"

    def wait_for(only):
        while checkpoint_folder.saved_steps(folder) != [only]:
            time.sleep(0.01)

    if point == "arrays":
        _among_the_arrays(folder, step)
    elif point == "checksums":
        _before(checkpoint_folder, "write_json", lambda path, _: path.match(f".partial-{step}/checksums.json"))
    elif point == "rename":
        _before(Path, "rename", lambda _, target: target == folder / str(step))
    elif point == "before the old one goes":
        _before(checkpoint_folder, "discard", lambda *_: (folder / str(step)).exists())
    elif point == "while the old one goes":
        _before(os, "rmdir", lambda *_: (folder / str(step)).exists())
    elif point == "step":
        starts = lambda _, state, *__: state.step + 1 == step  # noqa: E731
        _before(loop, "train_step", starts, lambda: (wait_for((step - 1) // 2 * 2), _die()))
    else:
        _before(validation, "write_sample", lambda path, _: f"{step:07}" in path.name, lambda: (wait_for(step), _die()))

import shutil
import signal

import pytest

from sparsereel.training import train
from tests.faults.runs import config


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """It keeps the checkpoints of steps 6 and 8."""
    train(config(), workdir := tmp_path_factory.mktemp("unbroken"))
    return workdir


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell's background job starts with it ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")

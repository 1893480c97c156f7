import shutil

import pytest

from sparsereel.training import train
from tests.faults.runs import config


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """It keeps the checkpoints of steps 6 and 8."""
    train(config(), workdir := tmp_path_factory.mktemp("unbroken"))
    return workdir


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")

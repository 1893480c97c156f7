"""`parity` covers what `sample` shows, which for a run that ended sparse is not what diffusers computes."""

import numpy as np
import pytest

from sparsereel.analysis.parity import SETTINGS, differences_from_dense
from sparsereel.runs.workdir import Workdir
from sparsereel.training import train
from tests.wan.setups import wan_config

TEXT = np.random.default_rng(0).standard_normal((1, 12, 24), np.float32)


def differences(run, given=()):
    return differences_from_dense(str(run), Workdir(run).read_config().changed(SETTINGS), given, TEXT)


@pytest.mark.parametrize(("dense_finish", "count"), [(0.0, 1), pytest.param(0.5, 0, marks=pytest.mark.slow)])
def test_only_a_run_that_samples_sparsely_differs(root, tmp_path, dense_finish, count):
    train(wan_config(root, sparsity__dense_finish=dense_finish), tmp_path)
    found = differences(tmp_path)
    assert len(found) == count
    assert all("at density 0.67" in own.what and own.is_of_attention and not own.passes for own in found)
    assert differences(tmp_path, given={"attention.kind"}) == []

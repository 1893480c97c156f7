"""`parity` covers what `sample` shows, which for a run that ended sparse is not what diffusers computes."""

import numpy as np
import pytest

from pallas_kernels import fp8
from sparsereel.analysis import parity
from sparsereel.analysis.parity import SETTINGS, differences_from_dense
from sparsereel.conditions import Conditions
from sparsereel.geometry.token_order import from_tokens
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.denoising import random_noise, velocity_of
from sparsereel.sampling.loading import for_pretrained
from sparsereel.sampling.model import SampledModel
from sparsereel.training import train
from tests.wan.setups import wan_config

TEXT = np.random.default_rng(0).standard_normal((1, 12, 24), np.float32)


def differences(run, given=()):
    return differences_from_dense(str(run), Workdir(run).read_config().changed(SETTINGS), given, TEXT)


@pytest.mark.parametrize(("dense_finish", "count"), [(0.0, 1), pytest.param(0.5, 0, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_only_a_run_that_samples_sparsely_differs(root, tmp_path, dense_finish, count):
    train(wan_config(root, sparsity__dense_finish=dense_finish), tmp_path)
    found = differences(tmp_path)
    assert len(found) == count
    assert all("at density 0.67" in own.what and own.is_of_attention and not own.passes for own in found)
    assert differences(tmp_path, given={"attention.kind"}) == []


def test_the_first_steps_error_is_reported_in_each_precision(root, monkeypatch):
    monkeypatch.setattr(fp8, "unsupported_device_reason", lambda: None)
    config = for_pretrained(wan_config(root, attention__kind="dense", data__height=32, data__width=48))
    network, parameters = SampledModel(None, config).load(config, "")
    noise, conditions = random_noise(network, 0), Conditions.of_text(np.ones((1, 12, 24), "f"))
    exact = velocity_of(network, parameters)(noise, np.float32([999]), conditions)
    theirs = {"timestep": np.float32(999), "velocity": from_tokens(exact, config.grid, config.model.patch)[0]}
    in_bfloat16, in_fp8 = parity.rounding_errors(config, None, noise, conditions, theirs)
    assert 1e-3 < in_bfloat16.largest < in_fp8.largest < 0.2 and in_fp8.passes and "FP8" in in_fp8.what

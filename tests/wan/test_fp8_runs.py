"""Whole runs under `model.fp8`. A CPU is refused it, so these tests lift that check."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from pallas_kernels import fp8
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.planning.resources import needs
from sparsereel.runs.exports.exporting import export
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.workdir import Workdir
from sparsereel.training import sample, train
from tests.training.setups import needs_eight_devices, shaken_state, smoke, step_gradients
from tests.wan.setups import wan_config

FP8 = {"model__dtype": "bfloat16", "model__fp8": True}


@pytest.fixture
def with_fp8(monkeypatch):
    monkeypatch.setattr(fp8, "compute_capability", lambda: 9.0)


def test_a_device_without_it_is_refused_before_anything_is_written(monkeypatch, tmp_path):
    monkeypatch.setattr(fp8, "compute_capability", lambda: 8.0)
    with pytest.raises(InputError, match=r"model.fp8 cannot run here: .* compute capability 8.9 or more"):
        train(smoke(**FP8), tmp_path / "run")
    assert not list(tmp_path.rglob("*.json"))
    with pytest.raises(InputError, match=r"needs model\.dtype=bfloat16"):
        smoke(model__fp8=True)


@pytest.mark.slow
@pytest.mark.parametrize("offload", ["none", "stream"])
def test_a_lora_trains_on_a_base_held_in_fp8_and_then_resumes_samples_and_exports(root, with_fp8, tmp_path, offload):
    settings = FP8 | {"attention__kind": "dense", "offload__mode": offload, "validation__sample_every": 0}
    train(wan_config(root, steps=2, **settings), run := tmp_path / "run")
    train(wan_config(root, steps=3, **settings), run)
    config = Workdir(run).read_config()
    held = read_parameters(Workdir(run), Network(config)).weights.blocks[0]["feed_forward"]["up"]
    assert held["kernel"].values.dtype == fp8.FP8 and np.abs(held["lora_up"]).max() > 0
    plain = config.changed({"model.fp8": False})
    assert needs(config).counted.device + needs(config).counted.pool < sum(needs(plain).counted[:2])
    wanted, unrelated = (sample(run, "a kite", config=plain, seed=seed).astype(int) for seed in (0, 1))
    assert 0 < np.abs(sample(run, "a kite", seed=0) - wanted).mean() < 0.2 * np.abs(unrelated - wanted).mean()
    export(run, tmp_path / "lora.safetensors", format="lora")
    assert all(np.isfinite(x).all() for x in load_file(tmp_path / "lora.safetensors").values())


@pytest.mark.slow
def test_a_base_that_checkpoints_must_hold_is_not_quantised(with_fp8):
    base = shaken_state(Network(smoke(**FP8, lora__rank=2, model__layers=1))).base
    assert base.weights.blocks[0]["feed_forward"]["up"]["kernel"].dtype == "bfloat16"


@pytest.mark.slow
@needs_eight_devices
def test_a_mesh_gives_one_devices_loss_and_gradients(with_fp8):
    def step(**mesh):
        network = Network(smoke(**FP8, model__layers=1, attention__kind="dense", data__frames=7, **mesh))
        result, gradients, _ = step_gradients(network, shaken_state(network))
        return result.loss, np.concatenate([np.ravel(x).astype(np.float32) for x in jax.tree.leaves(gradients)])

    (loss, gradients), (wanted_loss, wanted) = step(mesh__context=2, mesh__data=2), step()
    np.testing.assert_allclose(loss, wanted_loss, rtol=0.01)
    assert np.linalg.norm(gradients - wanted) < 0.1 * np.linalg.norm(wanted)

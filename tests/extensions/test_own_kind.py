"""A researcher's own kind of attention is told, measured and compared as the packaged ones are."""

import json

import numpy as np
import pytest

from sparsereel.analysis import profile, read_trace
from sparsereel.experiments import cli
from sparsereel.runs.workdir import Workdir
from sparsereel.training import sample
from tests.experiments import test_sweep
from tests.extensions.test_seams import OWN, column, trained
from tests.training.setups import flags, needs_eight_devices
from tests.training.test_stretched_tiles import BY_PLACE, write_model

started = test_sweep.started
GATED = {"attention__kind": f"{OWN}:Gated", "model__layers": 2}
PULLED = GATED | {"attention__options__target": 2.0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("gated")), trained(folder, **PULLED)


def test_it_sees_its_layer_step_and_timesteps_and_its_scalars_are_logged(run):
    _, rows = run
    assert column(rows, "attention_step") == [1, 2, 3, 4] and column(rows, "attention_layer") == [0.5] * 4
    assert column(rows, "density") == [0.25] * 4 and len(set(column(rows, "attention_timestep"))) == 4


def test_its_loss_is_logged_and_trains_its_weights(run):
    _, rows = run
    factor = 1 + rows[0]["attention_timestep"] / 1000
    assert rows[0]["attention_loss"] == pytest.approx(2 * factor)
    # At first the output layer is zero, so nothing else reaches the gates, whose gradients are -2 x factor each.
    assert rows[0]["grad_norm"] > 8**0.5 * factor and (np.diff(column(rows, "attention_gate")) > 0).all()


@pytest.mark.slow
@needs_eight_devices
@pytest.mark.parametrize(
    "changes",
    [{"mesh__context": 2, "mesh__data": 2}, {"offload__mode": "stream"}, {"optimizer__accumulation": 2}],
    ids=str,
)
def test_a_mesh_streaming_and_accumulation_give_the_same_loss_and_gradients(run, tmp_path, changes):
    rows = trained(tmp_path, **PULLED, **changes)
    for name in ("loss", "grad_norm", "attention_loss", "attention_timestep", "attention_gate"):
        np.testing.assert_allclose(column(rows, name), column(run[1], name), rtol=1e-4)


def test_it_is_profiled_with_its_own_density_and_a_layers_inputs_can_be_saved(run, tmp_path):
    profile(run[0], steps=[4], noise_levels=[0.5], clips=1, tiles=1, save_layer=1).save(tmp_path)
    trace = read_trace(tmp_path)
    assert (trace.heads.density == 0.25).all() and trace.heads.mass_kept.isna().all() and len(trace.heads) == 6
    assert {name: x.shape for name, x in trace.qkv.items()} == dict.fromkeys("qkv", (1, 512, 3, 16)) | {
        "positions": (512, 3)
    }
    assert all(x.std() > 0 for x in trace.qkv.values())


def test_it_is_timed_beside_dense_attention(tmp_path):
    settings = flags(**PULLED)
    cli.main(
        [
            "bench",
            "step",
            "--config=smoke",
            "--arms=config,dense",
            "--repeats=1",
            "--nocold",
            f"--out={tmp_path}/a.json",
            *settings,
        ]
    )
    (size,) = json.loads((tmp_path / "a.json").read_text())["sizes"]
    assert size["config"]["density"] == 0.25 and size["config"]["training_speedup"] > 0


@pytest.fixture(scope="module")
def by_place(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "by_place.safetensors", BY_PLACE)


@pytest.mark.slow
def test_it_gets_stretched_tiles_and_distils_from_dense_attention(by_place, tmp_path):
    settings = GATED | {"model__init_from": by_place, "model__layers": 4, "objective__kind": f"{OWN}:SelfDistillation"}
    cubes, stretched = (
        trained(tmp_path / str(len(allowed)), **settings, steps=1, sparsity__tile_stretches=allowed)[0]
        for allowed in ((1,), (1, 16))
    )
    assert stretched["tile_stretch"] == 16 and 0 < stretched["loss"] < cubes["loss"]
    dense = Workdir(tmp_path / "2").read_config().changed({"sampler.attention": "dense"})
    assert (sample(tmp_path / "2", "a kite") != sample(tmp_path / "2", "a kite", config=dense)).any()


def test_a_sweep_gives_its_density_or_says_that_it_has_none_and_says_who_kept_cubes(tmp_path, started):
    arms = {
        "dsv": {"sparsity.tile_stretches": (16,)},
        "logged": {"attention.kind": f"{OWN}:Gated"},
        "silent": {"attention.kind": f"{OWN}:Gated", "attention.options.says": "nothing"},
    }
    shared = test_sweep.SHORT | {"model.layers": 1, "validation.sample_every": 0}
    cli.main(test_sweep.arguments(tmp_path, arms, seeds=(0,), shared=shared))
    results = (tmp_path / "out" / "results.md").read_text()
    assert "0.250" in results and "| 1.000" not in results.split("| silent")[1]
    assert "silent has no density" in results and "dsv ran on stretched tiles, and logged on cubes" in results

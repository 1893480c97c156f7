"""Whole runs on a mesh: resuming on the same one and on others, and sampling anywhere."""

import shutil

import numpy as np
import pytest

from sparsereel.analysis import read_metrics
from sparsereel.analysis.selections import record_selections
from sparsereel.errors import InputError
from sparsereel.files import read_json, write_json
from sparsereel.sampling.branches import with_branches_apart
from sparsereel.training import Sampler, sample, train
from tests.training.setups import needs_eight_devices, smoke

pytestmark = needs_eight_devices

SETTINGS = {"steps": 4, "sparsity__switch_step": 1, "parallel__replan_every": 3, "model__layers": 1}
SETTINGS |= {"checkpoint__every": 2, "validation__every": 0, "validation__sample_every": 0}


def config(context, **changes):
    return smoke(**SETTINGS | {"mesh__context": context, "parallel__strategy": "sequence"} | changes)


def figures(workdir):
    return [(row["step"], row["loss"], row["grad_norm"], row["predictor_loss"]) for row in read_metrics(workdir)]


@pytest.fixture(scope="module")
def on_four(tmp_path_factory):
    train(config(4), workdir := tmp_path_factory.mktemp("run"))
    return workdir


@pytest.mark.slow
@pytest.mark.parametrize("context", [1, 4, 8])
def test_a_checkpoint_from_four_devices_resumes_on_any_number(on_four, tmp_path, context):
    copy = shutil.copytree(on_four, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / "4")
    train(config(context), copy)
    np.testing.assert_allclose(figures(copy), figures(on_four), rtol=0 if context == 4 else 1e-4)


@pytest.mark.slow
def test_a_run_from_a_larger_cluster_samples_here(on_four, tmp_path, caplog):
    copy = shutil.copytree(on_four, tmp_path / "copy")
    write_json(copy / "config.json", read_json(copy / "config.json") | {"mesh": {"data": 2, "context": 32}})
    with caplog.at_level("INFO"):
        frames = sample(copy, "a bird")
    assert "mesh.context=32 does not fit this machine" in caplog.text
    assert np.abs(frames.astype(int) - sample(on_four, "a bird", config=config(1))).max() <= 1


@pytest.mark.slow
def test_a_runs_selections_are_recorded_at_its_budgets(on_four):
    recording = record_selections(on_four, samples=2)
    assert recording.selections.shape == (1, 2, 3, 4, 1) and (np.bitwise_count(recording.selections) == 2).all()
    assert recording.grid == (8, 8, 8) and (recording.density == 0.5).all()


@pytest.mark.parametrize("mesh", [{"mesh__context": 3}, {"mesh__context": 8, "mesh__data": 2}], ids=str)
def test_a_mesh_that_does_not_fit_is_refused_first(tmp_path, mesh):
    with pytest.raises(InputError, match=r"there are 8 cpu devices\. Use 1 x 8, 2 x 4, 4 x 2, 8 x 1"):
        train(smoke(data__videos="nowhere", **mesh), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_data_axis_must_divide_the_micro_batch():
    with pytest.raises(InputError, match=r"data\.batch_size that is a multiple of 8"):
        smoke(mesh__data=4, data__batch_size=12, optimizer__accumulation=2)


@pytest.mark.slow
def test_one_sampler_parts_the_branches_only_for_its_guided_calls(on_four):
    samplers = [Sampler(on_four, config=config(context, parallel__strategy="auto")) for context in (1, 4)]
    for guidance in (3.0, 1.0):
        alone, shared = (sampler("a bird", guidance=guidance).astype(int) for sampler in samplers)
        assert np.abs(shared - alone).max() <= 1
    meshes = {(own[""].config.mesh.data, own[""].config.mesh.context) for own in samplers[1]._model._networks.values()}
    assert meshes == {(2, 2), (1, 4)}


@pytest.mark.parametrize(
    ("settings", "mesh"),
    [
        ({"mesh__context": 8}, (2, 4)),
        ({"mesh__context": 2}, (2, 1)),
        ({"mesh__context": 3}, (1, 3)),
        ({"mesh__context": 8, "sampler__guidance": 1.0}, (1, 8)),
        ({"mesh__context": 8, "parallel__strategy": "heads"}, (1, 8)),
        ({"mesh__context": 4, "mesh__data": 2}, (2, 4)),
    ],
    ids=str,
)
def test_when_each_branch_of_guidance_gets_half_of_the_devices(settings, mesh):
    found = with_branches_apart(smoke(**{"sampler__guidance": 3.0} | settings)).mesh
    assert (found.data, found.context) == mesh

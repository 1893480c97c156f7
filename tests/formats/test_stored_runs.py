"""What earlier versions wrote still opens, whole, and trains on as it did then."""

import json
import tarfile
from pathlib import Path

import jax
import pytest

from sparsereel.analysis import read_metrics, read_trace
from sparsereel.data.prepared import index
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.runs.datasets import open_dataset
from sparsereel.runs.exports.predictor_file import read_predictors
from sparsereel.runs.exports.weights_file import read_weights
from sparsereel.runs.workdir import Workdir
from sparsereel.sparsity import LayerPattern
from sparsereel.training import train
from tests.formats.record import ARCHIVES, KINDS, NEXT_STEP, VERSIONS, digest, learned
from tests.wan.setups import write_pipeline


def test_the_current_formats_are_stored():
    assert len(list(ARCHIVES.glob(f"*_{VERSIONS}.tar.xz"))) == len(KINDS), "run record.py, as it says"


STORED = sorted(ARCHIVES.glob("*.tar.xz"))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(request.param) as file:
        file.extractall(filter="data")
    write_pipeline(Path("pipeline"))
    return json.loads(Path("expected.json").read_text())


def test_a_stored_run_opens_whole(expected):
    assert digest(learned("run")) == expected["digest"]
    clips = index.read_index(Path("prepared"), Workdir("run").read_config().data).clips
    assert len(clips) == 3 and all(clip.open().std() > 0 and clip.caption for clip in clips)


def test_a_stored_runs_folder_has_the_fingerprint_that_its_checkpoint_has(expected):
    config = Workdir("run").read_config()
    config = config.changed({"model.pretrained": config.model.pretrained and "pipeline"})
    assert open_dataset(config).fingerprint() == Checkpoint.newest(Path("run/checkpoints")).metadata["data"]


@pytest.mark.parametrize(
    "expected", [path for path in STORED if "few_step" not in path.name], indirect=True, ids=lambda path: path.name
)
def test_a_stored_runs_exports_open_whole(expected):
    config = (
        Workdir("run")
        .read_config()
        .changed({"mesh.context": 1, "predictor.init_from": "exports/run.predictor.safetensors"})
    )
    assert digest(list(read_weights(Path("exports/run.safetensors"))[1])) == expected["weights"]
    assert digest(read_predictors(config)[0]) == expected["predictors"]
    trace = read_trace("exports/trace")
    assert len(trace.heads) == config.model.layers * config.model.heads and trace.example.attention.std() > 0


@pytest.mark.slow
def test_a_stored_run_takes_the_step_that_it_took_then(expected):
    config = Workdir("run").read_config()
    config = config.changed({"data.videos": "prepared", "model.pretrained": config.model.pretrained and "pipeline"})
    train(
        config.changed({"steps": config.steps + 1, "mesh.context": min(config.mesh.context, jax.device_count())}), "run"
    )
    rows = read_metrics("run")
    assert [row["step"] for row in rows] == list(range(1, config.steps + 2))
    assert {key: rows[-1][key] for key in NEXT_STEP} == pytest.approx(expected["next"], rel=1e-3)


def test_a_stored_pattern_opens():
    assert LayerPattern.load(ARCHIVES / "pattern1.json") == LayerPattern((1 / 16, 16), (0.125, 0.5), (0, -0.75), 64)

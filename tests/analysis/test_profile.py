import json
import shutil
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest

from sparsereel import experiments
from sparsereel.analysis import plot_attention, plot_mass, profile, read_metrics, read_trace
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.training import train
from tests.training.setups import needs_eight_devices, smoke

NOTEBOOK = Path(experiments.__file__).with_name("notebooks") / "sparsity.ipynb"
QUICK = {"validation__sample_every": 0, "checkpoint__every": 2, "steps": 4}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its first checkpoint is dense, and its second sparse."""
    train(smoke(**QUICK), workdir := tmp_path_factory.mktemp("run"))
    cli.main(["profile", f"--workdir={workdir}", "--noise_levels=0.2,0.8", "--query=1,2,7"])
    return workdir


def test_a_trace_has_every_step_level_layer_and_head(run):
    trace = read_trace(run)
    assert trace.heads.groupby(["step", "noise_level", "layer", "head"]).size().tolist() == [1] * (2 * 2 * 4 * 3)
    assert trace.heads.groupby("step").density.mean().to_dict() == {2: 1, 4: 0.5} and trace.heads.notna().all().all()
    assert trace.heads.groupby(["step", "noise_level"]).key_sparsity.mean().nunique() == 4
    sparse = trace.curves.query("step == 4 and density == 0.5")
    np.testing.assert_allclose(sparse.predictor, trace.heads.query("step == 4").mass_kept, atol=1e-4)
    assert sparse.predictor.mean() == pytest.approx(read_metrics(run)[-1]["mass_kept"], abs=0.02)
    assert (sparse.single_keys >= sparse.best).all() and (sparse.best >= sparse.predictor).all()
    assert trace.history.query("step == 1").key_sparsity.tolist() == read_metrics(run)[0]["layer_key_sparsity"]
    assert {path.stem for path in (run / "profile").glob("*.png")} == {"sparsity", "mass", "attention"}


def test_the_example_is_the_query_that_was_asked_for(run):
    trace = read_trace(run / "profile")
    example, rows = trace.example, trace.heads.query("step == 4 and noise_level == 0.8")
    assert example.query.tolist() == [1, 2, 7] and example.frames.tolist() == [1, 3, 5, 7]
    assert example.heads.tolist() == rows.loc[rows.groupby("layer").key_sparsity.idxmax(), "head"].tolist()
    assert example.selected.mean() == 0.5 and example.attention.mean() == pytest.approx(1, abs=0.1)
    assert plot_attention(trace, layers=[3]).axes[0].lines[0].get_xydata().tolist() == [[7.5, 2.5]]
    with pytest.raises(InputError, match=r"has the layers \[0, 1, 2, 3\], not \[4\]"):
        plot_attention(trace, layers=[4])


@pytest.mark.slow
def test_a_damaged_checkpoint_is_left_out_unless_it_is_named(run, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "checkpoints" / "2" / "checksums.json").unlink()
    assert set(profile(copy, clips=1, noise_levels=[0.5]).heads.step) == {4} and "2 is damaged" in caplog.text
    with pytest.raises(InputError, match="2 is damaged"):
        profile(copy, steps=[2, 4])


@pytest.mark.slow
@needs_eight_devices
@pytest.mark.parametrize("change", [{"mesh.context": 2}, {"offload.mode": "stream"}], ids=str)
def test_the_figures_are_the_same_on_a_mesh_and_streamed(run, change):
    trace = profile(run, config=smoke(**QUICK).changed(change), steps=[4], noise_levels=[0.8])
    want = read_trace(run).heads.query("step == 4 and noise_level == 0.8").reset_index(drop=True)
    pd.testing.assert_frame_equal(trace.heads, want, atol=1e-3, check_dtype=False)


@pytest.mark.slow
def test_only_dsv_layers_have_a_predictor(tmp_path):
    train(smoke(attention__kind="swin,dense,dsv", **QUICK), tmp_path)
    cli.main(["profile", f"--workdir={tmp_path}", "--steps=4", "--head=2"])
    trace = read_trace(tmp_path)
    assert trace.curves.groupby("layer").predictor.count().astype(bool).to_dict() == {
        0: False,
        1: False,
        2: True,
        3: False,
    }
    assert trace.example.predicted.tolist() == [False, False, True, False] and trace.example.heads.tolist() == [2] * 4
    assert set(trace.history.layer) == {2}
    mean, own = (plot_mass(trace, layer=layer).axes[0].lines[1].get_xydata() for layer in (None, 2))
    np.testing.assert_array_equal(mean, own)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--steps=3", r"has the steps \[2, 4\], not 3"),
        ("--steps=last", "--steps takes numbers"),
        ("--noise_levels=2", r"noise levels in \[0, 1\]"),
        ("--tiles=0", "one or more clips and tiles"),
        ("--head=3", "head must be from 0 to 2"),
        ("--query=1,2", r"on the token grid \(8, 8, 8\)"),
        ("--query=1,2,8", r"on the token grid \(8, 8, 8\)"),
        ("--save_layer=9", "save_layer"),
        ("--out={run}", "holds something other than a trace"),
    ],
)
def test_bad_requests_are_refused(run, flag, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["profile", f"--workdir={run}", flag.format(run=run)])


def test_a_missing_damaged_or_newer_trace_is_named(run, tmp_path):
    with pytest.raises(InputError, match="make one with `sparsereel profile`"):
        read_trace(tmp_path)
    copy = shutil.copytree(run / "profile", tmp_path / "copy")
    (copy / "example.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match="is damaged"):
        read_trace(copy)
    (copy / "trace.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="needs a newer sparsereel"):
        read_trace(copy)


@pytest.mark.parametrize("own_run", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_notebook_gives_five_verdicts_and_its_plots(request, tmp_path, own_run):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    if own_run:
        (cell,) = (cell for cell in notebook.cells if "\nTRACE = " in cell.source)
        cell.source += f"\nTRACE = {str(request.getfixturevalue('run'))!r}"
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum(output.get("text", "").count("Observation ") for output in outputs) == 5
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3


def test_the_notebook_ships_with_its_plots():
    outputs = [output for cell in nbformat.read(NOTEBOOK, as_version=4).cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3

"""Each example works from a copy outside the checkout, and what it changes reaches the result."""

import ast
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from sparsereel import extensions
from sparsereel.analysis import read_metrics
from sparsereel.data import read_clip
from sparsereel.experiments import cli
from tests.training.setups import flags, needs_eight_devices

ROOT = Path(__file__).parents[2]
# For each config, another value of its class's option.
OPTIONS = {
    "attention_kind": {"attention.options.temperature": 0.1},
    "selection_rule": {"predictor.options.p": 0.9},
    "objective": {"objective.options.gamma": 0.01},
    "optimizer": {"optimizer.options.momentum": 0.1},
}
SMALL = {"model__layers": 1, "validation__sample_every": 0, "data__validation_share": 0}
each_config = pytest.mark.parametrize("name", OPTIONS)


def copy_of(name, folder):
    return Path(shutil.copy(ROOT / "examples" / f"{name}.py", folder))


def train(file, workdir, *more, **settings):
    cli.main(["train", f"--config={file}", f"--workdir={workdir}", *flags(**SMALL | settings), *more])
    return figures(workdir)


def figures(workdir):
    return np.array([[row["loss"], row["grad_norm"], row["density"]] for row in read_metrics(workdir)])


def test_every_example_is_tested_and_uses_public_names_alone():
    files = sorted((ROOT / "examples").glob("*.py"))
    assert {file.stem for file in files} == {*OPTIONS, "own_model", "distribution_matching"}
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and re.fullmatch(
                r"sparsereel(?!\.experiments\.configs$).*", node.module
            ):
                assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
            assert not (isinstance(node, ast.Attribute) and re.fullmatch(r"_(?!replace$)[a-z].*", node.attr))


@pytest.mark.parametrize(
    "name", [name if name == "attention_kind" else pytest.param(name, marks=pytest.mark.slow) for name in OPTIONS]
)
def test_an_example_trains_resumes_and_samples(name, tmp_path):
    file = copy_of(name, tmp_path)
    unbroken = train(file, tmp_path / "unbroken")
    train(file, tmp_path / "run", steps=4)
    np.testing.assert_array_equal(train(file, tmp_path / "run"), unbroken)

    ((key, value),) = OPTIONS[name].items()
    assert not np.allclose(train(file, tmp_path / "other", f"--config.{key}={value}"), unbroken, rtol=1e-6, atol=0)

    extensions._imported.clear()
    sample = ["sample", f"--workdir={tmp_path}/run", "--prompt=a cockatoo", f"--out={tmp_path}/a.mp4"]
    if name in ("attention_kind", "selection_rule"):  # sampling needs no objective and no optimizer
        with pytest.raises(SystemExit, match=f"--import={name}.py"):
            cli.main(sample)
        sample.append(f"--import={file}")
    cli.main(sample)
    assert read_clip(tmp_path / "a.mp4", frames=8, height=32, width=32, fps=16).std() > 0


@pytest.mark.slow
def test_ones_own_model_is_exact_at_full_density_and_learns(tmp_path, capsys):
    with jax.default_matmul_precision("highest"):  # a GPU would otherwise round dense attention to TF32
        extensions.import_file(copy_of("own_model", tmp_path)).main()
    printed = capsys.readouterr().out
    assert "density 1.0: relative error 0.0000" in printed
    losses = np.array(re.findall(r"loss ([\d.]+), predictor's loss ([\d.]+)", printed), float)
    assert (losses[-1] < losses[0]).all()


@pytest.mark.slow
@needs_eight_devices
@each_config
def test_an_example_gives_the_same_under_a_mesh_and_streamed(name, tmp_path):
    file, common = copy_of(name, tmp_path), {"steps": 4, "checkpoint__every": 0}
    alone = train(file, tmp_path / "alone", **common)
    for place, settings in {
        "hybrid": {"mesh__context": 4, "mesh__data": 2, "parallel__strategy": "hybrid"},
        "streamed": {"offload__mode": "stream", "offload__update_on": "cpu"},
    }.items():
        np.testing.assert_allclose(train(file, tmp_path / place, **common, **settings), alone, rtol=2e-3, err_msg=place)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", f"--outdir={folder}", ROOT], check=True, cwd=folder)
    install = ["-m", "pip", "install", "--no-deps", f"--target={folder}/site", next(folder.glob("*.whl"))]
    subprocess.run([sys.executable, *install], check=True)
    return folder / "site"


def run_installed(site, folder, *arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(site)} | environment
    subprocess.run([sys.executable, *arguments], check=True, cwd=folder, env=environment)


@pytest.mark.slow
@each_config
def test_an_example_trains_resumes_sweeps_and_samples_against_the_wheel(name, site, tmp_path):
    def sparsereel(*arguments):
        run_installed(site, tmp_path, "-m", "sparsereel", *arguments)

    copy_of(name, tmp_path)
    for steps in (3, 6):
        sparsereel("train", f"--config={name}.py", "--workdir=run", *flags(**SMALL, steps=steps))
    assert str(site) in (tmp_path / "run" / "config.json").read_text()
    sparsereel("sample", "--workdir=run", f"--import={name}.py", "--prompt=a cockatoo", "--out=a.mp4")
    assert read_clip(tmp_path / "a.mp4", frames=8, height=32, width=32, fps=16).std() > 0

    (tmp_path / "my_sweep.py").write_text(
        "from sparsereel.experiments.sweeps import Sweep\n"
        f"def get_sweep(): return Sweep(config='{name}.py', arms={{'same': {{}}, 'other': {OPTIONS[name]}}})\n"
    )
    sparsereel("sweep", "--sweep=my_sweep.py", "--workdir=sweep", *flags(model__layers=1, validation__sample_every=0))
    other, same = (figures(file.parent) for file in sorted(tmp_path.glob("sweep/**/metrics.jsonl")))
    assert len(same) == 6 and not np.array_equal(other, same)


@pytest.mark.slow
def test_ones_own_model_runs_against_the_wheel(site, tmp_path):
    run_installed(site, tmp_path, copy_of("own_model", tmp_path))


@pytest.mark.slow
def test_launch_carries_a_users_class_to_every_process(site, tmp_path):
    file, settings = copy_of("selection_rule", tmp_path), {"steps": 4, "checkpoint__every": 0}
    command = ["train", f"--config={file.name}", "--workdir=two", *flags(**SMALL, **settings, mesh__context=2)]
    launch = ["-m", "sparsereel", "launch", "--processes=2", "--", *command]
    run_installed(site, tmp_path, *launch, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")
    np.testing.assert_allclose(figures(tmp_path / "two"), train(file, tmp_path / "one", **settings), rtol=1e-3)

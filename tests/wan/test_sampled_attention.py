"""A finished fine-tuning is sampled as it ends, or as it learned to attend, by the run or by its predictor file."""

import json

import numpy as np
import pytest

from sparsereel.data import read_clip
from sparsereel.engine.network import Network
from sparsereel.experiments import cli
from sparsereel.experiments.command_line import load_config
from sparsereel.runs.workdir import Workdir
from sparsereel.sparsity.dispatcher import Dispatcher
from sparsereel.training import export, sample, train
from sparsereel.training.measuring.error_report import modelled_speed_up
from tests.training.setups import flags
from tests.wan import variants
from tests.wan.test_calibration import calibrating
from tests.wan.test_everyday import LORAS, SPARSE, apart, text_model

root = pytest.fixture(scope="module")(variants.family)


@pytest.fixture(scope="module")
def run(root):
    videos = {"validation__sample_every": 2, "validation__prompts": ("a kite",)}
    train(calibrating(root, steps=3, sparsity__dense_finish=0.5, **videos), root / "finished")
    return root / "finished"


def read(file):
    return read_clip(file, frames=9, height=144, width=224, fps=16)


def video(tmp_path, *arguments):
    cli.main(["sample", "--prompt=a kite", f"--out={tmp_path}/a.mp4", *arguments])
    return read(tmp_path / "a.mp4")


def from_files(root, tmp_path, run, *more):
    """The arguments that sample the run's exports under wan_lora as it is packaged."""
    (lora,) = export(run, tmp_path / "a.safetensors", format="lora")
    own = Workdir(run).read_config().settings
    shared = ("data.frames", "data.height", "data.width", "data.vae", "data.text_encoder", "model.dtype")
    shared += ("model.text_length", "sampler.steps", "sparsity.granule")
    files = flags(model__pretrained=LORAS, predictor__init_from=tmp_path / "a.predictor.safetensors")
    return ["--config=wan_lora", f"--lora={lora}", *files, *(f"--config.{key}={own[key]}" for key in shared), *more]


@pytest.mark.slow
def test_every_save_and_validation_video_is_dense_if_the_run_ends_so(run, tmp_path, caplog):
    earlier = [f"--workdir={run}", "--step=2"]
    dense = video(tmp_path, *earlier, "--attention=dense")
    assert apart(video(tmp_path, *earlier), dense) == apart(read(Workdir(run).sample_file(2, 0)), dense) == 0
    assert "sampled step 2 with dense attention: 4 steps in" in caplog.text
    assert apart(video(tmp_path, *earlier, "--attention=learned"), dense) > 1
    assert "sampled step 2 with dsv attention at density 0." in caplog.text


@pytest.mark.slow
def test_a_density_and_dense_steps_make_a_finished_run_sparse(run, tmp_path, caplog):
    choices = [[], ["--attention=learned"], ["--attention=0.25"], flags(sampler__dense_steps=2)]
    assert len({video(tmp_path, f"--workdir={run}", *choice).tobytes() for choice in choices}) == 4
    assert "at density 0.250" in caplog.text and "(dense for 2 steps)" in caplog.text
    config = Workdir(run).read_config()
    learned, halfway = (
        sample(run, "a kite", config=config.changed(changes))
        for changes in ({"sampler.attention": "learned"}, {"sampler.dense_steps": 2})
    )
    assert apart(halfway, sample(run, "a kite")) > 0 and apart(halfway, learned) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--attention=sparse"], "must be dense, learned or a density"),
        (["--attention=0"], "must be dense, learned or a density"),
        (["--attention=0.5", *flags(sparsity__density=0.2)], "--attention takes its place"),
        (["--attention=dense", *flags(sampler__dense_steps=2)], "the sample attends densely"),
        (["--attention=learned", *flags(attention__kind="dense")], "no layer selects its keys"),
        (["--attention=learned", *flags(sparsity__break_even=0.001)], "every layer of .* is dense"),
        (flags(sparsity__cap_density=0.1), "by calibration"),
    ],
)
@pytest.mark.slow
def test_an_attention_that_would_not_be_had_is_refused(run, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        video(tmp_path, f"--workdir={run}", *arguments)


@pytest.mark.slow
def test_a_finished_runs_predictor_file_gives_its_sparse_video(root, run, tmp_path):
    learned, arguments = video(tmp_path, f"--workdir={run}", "--attention=learned"), from_files(root, tmp_path, run)
    near, far = (
        abs(np.subtract(video(tmp_path, *arguments, *more), learned, dtype=int)).mean()
        for more in ([], ["--attention=dense"])
    )
    assert near < far / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    [
        {"sparsity__density": 0.3, "sparsity__dropped_keys": "ignored"},
        {"sparsity__density": 0, "sparsity__tolerance": 0, "sparsity__cap_density": 0.3, "sparsity__cap_keys": 0},
    ],
    ids=str,
)
def test_a_predictor_file_holds_the_density_the_cap_and_the_dropped_keys(root, tmp_path, pattern, caplog):
    train(text_model(root, **SPARSE | pattern), run := tmp_path / "run")
    video(tmp_path, *from_files(root, tmp_path, run))
    assert "the given weights with dsv attention at density 0.333" in caplog.text
    as_defaults = {"sparsity.density": 0, "sparsity.cap_density": 0.25, "sparsity.cap_keys": 4096}
    as_defaults |= {"sparsity.dropped_keys": "pooled", "predictor.init_from": str(tmp_path / "a.predictor.safetensors")}
    config = Workdir(run).read_config().changed(as_defaults)
    assert (
        apart(sample(None, "a kite", config=config, loras=[(tmp_path / "a.safetensors", 1)]), sample(run, "a kite"))
        <= 1
    )
    video(tmp_path, *from_files(root, tmp_path, run, "--attention=0.6"))
    assert "at density 0.667" in caplog.text


def as_on_a_gpu(config, backends=("hopper", "cudnn")):
    network = Network(config)
    network.dispatcher = Dispatcher.create(*backends, network.tokens, config.sparsity)
    return network


@pytest.mark.parametrize(
    ("name", "frames", "dense_seconds", "seconds"),  # of `bench step` on an H100, by density
    [
        ("wan_lora", 81, 1.737, {0.012: 0.576, 0.1: 0.673, 0.3: 0.891, 0.6: 1.237}),
        ("wan_lora", 29, 0.380, {0.05: 0.262, 0.4: 0.308}),
        ("wan_1_3b", 81, 1.816, {0.1: 0.742}),
    ],
)
def test_the_modelled_speed_up_is_within_15_percent_of_an_h100s(name, frames, dense_seconds, seconds):
    for density, measured in seconds.items():
        config = load_config(name, flags(data__frames=frames, sparsity__density=density, model__remat="products"))
        network = as_on_a_gpu(config)
        pattern = config.schedule.pattern(config.schedule.start(), network.dispatcher)
        assert modelled_speed_up(network, pattern) == pytest.approx(dense_seconds / measured, rel=0.15)


@pytest.mark.parametrize("backends", [("xla", "xla"), ("hopper", "cudnn"), ("triton", "cudnn")])
@pytest.mark.parametrize("frames", [1, 9, 81])
def test_no_layer_goes_sparse_where_that_is_modelled_to_be_slower(frames, backends):
    network = as_on_a_gpu(config := load_config("wan_lora", flags(data__frames=frames, model__layers=2)), backends)
    for density in np.linspace(0.01, 1, 12):
        measured = config.schedule.start()._replace(calibrated=np.full((2, 12), density))
        pattern = config.schedule.pattern(measured, network.dispatcher)
        speed_up = modelled_speed_up(network, pattern)
        assert speed_up > 1 if pattern.is_sparse.any() else speed_up == 1


@pytest.mark.slow
def test_the_warm_ups_report_agrees_with_its_run(run):
    report = json.loads((run / "warmup.json").read_text())
    assert report["density"] < 1 < report["modelled_speed_up"] and report["rounding_error"] == 0

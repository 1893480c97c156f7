"""Whole runs: what they leave behind, how they resume, and sampling from them."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from sparsereel.analysis import plot_curves, read_metrics
from sparsereel.data import prepare, read_clip
from sparsereel.engine.network import Network
from sparsereel.engine.state import abstract_state
from sparsereel.errors import DivergedError, InputError
from sparsereel.experiments import cli
from sparsereel.experiments.benchmarks.attention.lists import make_lists, record_scores
from sparsereel.experiments.configs import BUNDLED_CLIPS
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.runs.checkpoints.folder import saved_steps
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.workdir import Workdir
from sparsereel.sparsity.pattern import NO_PATTERN
from sparsereel.training import export, loop, sample, train
from sparsereel.training.step import train_step
from tests.training.setups import flags, smoke, started_state

# Budgets from the profiler, and an automatic switch, so that a resumed run needs all of DSV's state.
SETTINGS = {
    "optimizer__ema": 0.9,
    "checkpoint__every": 2,
    "checkpoint__keep": 9,
    "validation__every": 2,
    "sparsity__density": 0,
    "sparsity__switch_step": 0,
    "sparsity__min_dense_steps": 3,
    "sparsity__switch_recall": 0.5,
    "sparsity__mass": 0.4,
    "sparsity__break_even": 1,
    "sparsity__profile_every_dense": 1,
    "sparsity__profile_every_sparse": 1,
}


def config(**changes):
    return smoke(**SETTINGS | changes)


def saved_state(workdir, step):
    return Checkpoint(workdir / "checkpoints", step).restore(abstract_state(Network(config())))


def results(workdir):
    return [{key: value for key, value in row.items() if "second" not in key} for row in read_metrics(workdir)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    train(config(), workdir)
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy [1]*")


def test_a_run_passes_through_both_stages_and_logs_them(finished):
    rows = read_metrics(finished)
    assert [(row["step"], row["stage"]) for row in rows] == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]
    assert [row["density"] for row in rows] == [1, 1, 1, 0.5, 0.5, 0.5]
    assert rows[0]["layer_mass_kept"] == [1] * 4 and all(0.4 < mass < 1 for mass in rows[-1]["layer_mass_kept"])
    assert rows[-1]["validation_loss"] < rows[0]["validation_loss"]
    assert all(row["grad_norm"] > 0 and row["tokens_per_second"] == 1024 / row["step_seconds"] for row in rows)
    assert b"layer_density/03" in next((finished / "tensorboard").iterdir()).read_bytes()
    assert read_clip(finished / "samples" / "step_0000006_0.mp4", frames=8, height=32, width=32, fps=16).std() > 0
    assert Workdir(finished).read_config() == config()
    assert list(plot_curves(finished).axes[1].lines[1].get_ydata()) == [1, 1, 1, 0.5, 0.5, 0.5]


@pytest.mark.parametrize(("step", "in_a_new_process"), [pytest.param(2, True, marks=pytest.mark.slow), (4, False)])
def test_a_resumed_run_equals_the_unbroken_one(finished, copy, step, in_a_new_process):
    for later in range(step + 2, 7, 2):
        shutil.rmtree(copy / "checkpoints" / str(later))
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    if in_a_new_process:
        command = [sys.executable, "-m", "sparsereel", "train", "--config=smoke", f"--workdir={copy}"]
        subprocess.run([*command, *flags(**SETTINGS)], check=True)
    else:
        train(config(), copy)
    assert read_metrics(copy)[:step] == read_metrics(finished)[:step]  # with their timings: they did not run again
    assert results(copy) == results(finished)
    jax.tree.map(np.testing.assert_array_equal, saved_state(copy, 6), saved_state(finished, 6))


@pytest.mark.slow
def test_the_last_dense_step_is_validated_and_saved_as_dense(tmp_path, caplog):
    for kind in ("dsv", "dense"):
        train(config(steps=3, attention__kind=kind, validation__sample_every=0), tmp_path / kind)
    dsv, dense = (read_metrics(tmp_path / kind)[-1]["validation_loss"] for kind in ("dsv", "dense"))
    assert dsv == pytest.approx(dense, rel=1e-6) and read_metrics(tmp_path / "dsv")[-1]["stage"] == 1
    assert caplog.text.count("no layer is sparse after 3 steps: sparsity.min_dense_steps is 3") == 1
    assert "OCDBT" not in caplog.text and "read only" not in caplog.text
    with pytest.raises(InputError, match="it has no predictors for"):
        sample(tmp_path / "dense", "a cockatoo", config=config())


@pytest.mark.slow
def test_raising_steps_continues_a_finished_run_even_on_moved_data(finished, tmp_path):
    train(config(steps=2), tmp_path / "run")
    prepare(BUNDLED_CLIPS, tmp_path / "prepared", config().data)
    for _ in range(2):
        train(config(data__videos=tmp_path / "prepared"), tmp_path / "run")
        assert results(tmp_path / "run") == results(finished)


def test_resuming_refuses_changed_settings_and_clips(copy, tmp_path):
    with pytest.raises(InputError, match=r"changed seed \(was 0, now 1\), model.layers \(was 4, now 2\)"):
        train(config(seed=1, model__layers=2), copy)
    clips = shutil.copytree(BUNDLED_CLIPS, tmp_path / "clips")
    (clips / "cockatoo.txt").write_text("A parrot.")
    with pytest.raises(InputError, match="are not those it was trained on"):
        train(config(steps=7, data__videos=clips), copy)
    assert Workdir(copy).read_config() == config()


def test_resuming_refuses_other_footage_of_the_same_name_and_length(copy, tmp_path):
    clips = shutil.copytree(BUNDLED_CLIPS, tmp_path / "clips")
    train(config(data__videos=clips), copy)
    (clip := clips / "cockatoo.mp4").write_bytes(clip.read_bytes() + b"\0\0\0\x08free")  # an empty MP4 box
    with pytest.raises(InputError, match="are not those it was trained on"):
        train(config(data__videos=clips), copy)


@pytest.mark.slow
def test_a_run_that_never_saves_starts_over_and_keeps_its_old_log(tmp_path):
    for _ in range(2):
        train(config(steps=1, checkpoint__every=0, validation__sample_every=0), tmp_path)
    assert len(read_metrics(tmp_path)) == 1 and (tmp_path / "metrics.1.jsonl").stat().st_size
    with pytest.raises(InputError, match="has no checkpoint"):
        sample(tmp_path, "a cockatoo")


@pytest.mark.slow
@pytest.mark.parametrize(("every", "found"), [(0, "largest weight inf"), (2, "validation loss nan")])
def test_an_update_that_overflows_is_not_saved(tmp_path, monkeypatch, every, found):
    def overflow_at_step_two(*arguments):
        state, metrics = train_step(*arguments)
        if state.step == 2:
            state.model.head.weights["out"]["bias"] *= np.nan
        return state, metrics

    monkeypatch.setattr(loop, "train_step", overflow_at_step_two)
    with pytest.raises(DivergedError, match=f"step 2 gave {found}"):
        train(smoke(checkpoint__every=1, validation__every=every), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [1]


@pytest.mark.slow
def test_the_papers_predictor_trains_resumes_and_samples(tmp_path):
    for steps in (3, 6):
        train(smoke(predictor__kind="paper", steps=steps), tmp_path)
    rows = read_metrics(tmp_path)
    assert rows[-1]["density"] == 0.5 and rows[-1]["predictor_loss"] < rows[0]["predictor_loss"]
    assert sample(tmp_path, "a cockatoo").std() > 0


def test_init_from_takes_the_weights_alone(finished, tmp_path):
    state = started_state(Workdir(tmp_path), Network(config(model__init_from=finished)), "")
    averaged = saved_state(finished, 6).parameters(NO_PATTERN, averaged=True).weights
    jax.tree.map(np.testing.assert_array_equal, state.parameters(NO_PATTERN).weights, averaged)
    assert (state.step, state.measured.profiles) == (0, 0)
    with pytest.raises(InputError, match=r"feed_forward.* has shape \(96, 48\), and this config needs \(64, 48\)"):
        started_state(Workdir(tmp_path), Network(config(model__init_from=finished, model__ffn_dim=64)), "")
    with pytest.raises(InputError, match=r"has model.heads=3, not 6"):  # every weight has the same shape
        started_state(
            Workdir(tmp_path), Network(config(model__init_from=finished, model__heads=6, model__head_dim=8)), ""
        )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0), ("bfloat16", 2**-8)])
def test_exported_weights_start_a_run_as_they_would_be_sampled(finished, tmp_path, dtype, tolerance):
    file = tmp_path / "warm.safetensors"
    cli.main(["export", f"--workdir={finished}", "--format=weights", f"--dtype={dtype}", f"--out={file}"])
    state = started_state(Workdir(tmp_path), Network(config(model__init_from=file)), "")
    want = read_parameters(Workdir(finished), Network(config())).weights
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance), state.parameters(NO_PATTERN).weights, want
    )
    assert (b'"BF16"' in file.read_bytes()) == (dtype == "bfloat16")
    assert config().data.videos.encode() not in file.read_bytes()


def test_init_from_names_what_is_wrong_with_a_file(finished, tmp_path):
    export(finished, file := tmp_path / "warm.safetensors", format="weights")
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-1])
    (tmp_path / "newer").write_bytes(file.read_bytes().replace(b'"version":"1"', b'"version":"9"'))
    for name, settings, message in (
        ("cut", {}, "cannot be read as safetensors"),
        ("newer", {}, "needs a newer sparsereel"),
        ("absent", {}, "there is no run or file"),
        ("warm.predictor.safetensors", {}, "is not from `export --format=weights`"),
        (file.name, {"model__heads": 6, "model__head_dim": 8}, "has model.heads=3, not 6"),
    ):
        with pytest.raises(InputError, match=message):
            started_state(Workdir(tmp_path), Network(config(model__init_from=tmp_path / name, **settings)), "")


def test_sampling_follows_prompt_seed_guidance_and_predictor(finished):
    frames = sample(finished, "a cockatoo")
    assert (frames.shape, frames.dtype) == ((8, 32, 32, 3), np.uint8)
    np.testing.assert_array_equal(sample(finished, "a cockatoo"), frames)
    for other in (
        sample(finished, "two towers"),
        sample(finished, "a cockatoo", seed=1),
        sample(finished, "a cockatoo", config=config(seed=1)),
        sample(finished, "a cockatoo", config=config(sampler__guidance=7)),
        sample(finished, "a cockatoo", config=config(attention__kind="dense")),
    ):
        assert (other != frames).any()
    with pytest.raises(InputError, match=r"cannot sample .* model.ffn_dim \(was 96, now 64\)"):
        sample(finished, "a cockatoo", config=config(model__ffn_dim=64))


def test_the_sample_command_gives_what_training_sampled(finished, tmp_path):
    prompt = Path(Workdir(finished).read_config().data.videos, "box_in_hand.txt").read_text().strip()
    cli.main(["sample", "--workdir", str(finished), f"--prompt={prompt}", f"--out={tmp_path}/new/a.mp4"])
    assert (tmp_path / "new" / "a.mp4").read_bytes() == (finished / "samples" / "step_0000006_0.mp4").read_bytes()


@pytest.mark.slow
def test_trained_lists_follow_a_runs_predictors(finished):
    scores = record_scores(str(finished), heads=5, granule=128)
    assert scores.shape == (5, 4, 4) and len(np.unique(scores)) == scores.size
    indices, counts = make_lists("trained", 1024, heads=5, granule=128, budget=2, recorded=scores)
    best = 2 * scores.argmax(-1).repeat(2, axis=1)  # at twice the length, each tile has become two
    np.testing.assert_array_equal(indices[0, ..., :2], np.stack([best, best + 1], axis=-1))
    assert (counts == 2).all()
    finer = record_scores(str(finished), heads=5, granule=32)
    np.testing.assert_allclose(np.logaddexp.reduce(finer.reshape(5, 4, 4, 4), axis=-1), scores, rtol=1e-5)

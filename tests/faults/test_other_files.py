"""Nothing that was there before a command is lost to it."""

import dataclasses
import json
import shutil

import av
import numpy as np
import pytest
from matplotlib.figure import Figure

from sparsereel.analysis import trace
from sparsereel.data import write_video
from sparsereel.data.batches import Dataset
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.runs.changes import continued
from sparsereel.runs.checkpoints.folder import saved_steps
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.sampler import Sampler
from sparsereel.training import export, train
from tests.faults.runs import arguments, assert_same_run, config, results


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["config.json", "run.json", "metrics.jsonl", "curves.png", "warmup.json", "samples/step_0000004_0.mp4"]
)
def test_training_refuses_a_folder_with_someone_elses_file(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"steps": 5}')
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=f"{name} was not written by sparsereel.*--overwrite"):
        cli.main(arguments(tmp_path))
    assert contents(tmp_path) == before


def test_a_run_replaces_its_own_plot_and_no_other(copy):
    for _ in range(2):
        cli.main(arguments(copy))
    Figure().savefig(copy / "curves.png")
    before = contents(copy)
    with pytest.raises(SystemExit, match=r"curves.png was not written by sparsereel"):
        cli.main(arguments(copy))
    assert contents(copy) == before
    cli.main([*arguments(copy), "--overwrite"])
    assert contents(copy) != before


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".mov"])
def test_sampling_replaces_its_own_videos_and_no_other(unbroken, tmp_path, suffix):
    (tmp_path / "prompts.txt").write_text("a bird\ntwo towers\n")
    command = ["sample", f"--workdir={unbroken}", f"--prompts={tmp_path}/prompts.txt", f"--out={tmp_path}/a{suffix}"]
    write_video(clip := tmp_path / f"a_001{suffix}", np.zeros((2, 8, 8, 3), np.uint8), fps=16)
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=f"{clip.name} was not written by sparsereel"):
        cli.main(command)
    assert contents(tmp_path) == before
    cli.main([*command, "--overwrite"])
    first = clip.read_bytes()
    cli.main([*command, "--seed=1"])
    assert before[clip] != first != clip.read_bytes()


def test_a_profile_does_not_take_another_programs_trace_for_its_own(tmp_path):
    (tmp_path / "trace.json").write_text('{"traceEvents": []}')
    with pytest.raises(InputError, match="holds something other than a trace"):
        trace.check_destination(tmp_path)


@pytest.mark.slow
def test_a_lower_keep_spares_the_checkpoints_that_were_there(copy):
    train(config(steps=10, checkpoint__keep=100), copy)
    for steps in (14, 16):
        train(config(steps=steps, checkpoint__keep=1), copy)
        assert saved_steps(copy / "checkpoints") == [6, 8, 10, steps]


@pytest.mark.parametrize(("method", "calls", "saved"), [("training_batch", 5, 5), ("validation_batch", 0, 1)])
def test_a_run_whose_data_fails_saves_first(unbroken, tmp_path, monkeypatch, method, calls, saved):
    read = getattr(Dataset, method)

    def failing(dataset, *arguments):
        if method == "validation_batch" or arguments[1] > calls:
            raise OSError("the disk went away")
        return read(dataset, *arguments)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"went away. Step {saved} is saved"):
        patch.setattr(Dataset, method, failing)
        train(config(), tmp_path)
    assert saved_steps(tmp_path / "checkpoints")[-1] == len(results(tmp_path)) == saved
    if method == "training_batch":
        train(config(), tmp_path)
        assert_same_run(tmp_path, unbroken)


def test_resuming_refuses_other_first_weights_and_remembers_its_own(unbroken, copy, tmp_path):
    export(unbroken, file := tmp_path / "warm.safetensors", format="weights")
    with pytest.raises(InputError, match=r"model.init_from would have no effect"):
        train(config(model__init_from=file), copy)
    train(config(steps=1, model__init_from=file), run := tmp_path / "run")
    moved = shutil.move(file, tmp_path / "moved.safetensors")
    train(config(steps=2, model__init_from=moved), run)
    train(config(steps=3), run)
    assert Workdir(run).read_config().model.init_from == str(moved)
    with pytest.raises(InputError, match=r"model.init_from would have no effect"):
        train(config(steps=4, model__init_from=unbroken), run)


def test_a_run_of_the_first_release_resumes_from_its_own_config_as_the_refusal_says(copy):
    (copy / "run.json").unlink()
    stored = dataclasses.asdict(config())
    del stored["data"]["windows"], stored["data"]["deinterlace"], stored["data"]["version"]
    del stored["sparsity"]["tile_stretches"]
    (copy / "config.json").write_text(json.dumps(stored))
    Figure().savefig(copy / "curves.png")
    with pytest.raises(SystemExit, match=rf"with a changed sparsity.tile_stretches .* --config={copy}/config.json"):
        cli.main(arguments(copy, steps=9, sparsity__tile_stretches=(1, 4, 16)))
    for steps in (9, 10):
        cli.main(["train", f"--config={copy}/config.json", f"--workdir={copy}", f"--config.steps={steps}"])
        as_then = {"data__windows": "first", "data__deinterlace": False, "data__version": 1}
        assert Workdir(copy).read_config() == config(steps=steps, **as_then)


def test_a_new_run_reads_clips_as_today_whatever_its_settings_and_an_old_one_as_it_did(copy, tmp_path):
    like_the_first = config(data__windows="first", data__deinterlace=False, data__version=1)
    assert continued(Workdir(tmp_path / "new"), like_the_first).data.version == 3
    stored = dataclasses.asdict(config())
    del stored["data"]["version"]
    (copy / "config.json").write_text(json.dumps(stored))
    assert continued(Workdir(copy), config()).data.version == 2


def sample_into(run, out, tmp_path, *prompts):
    (tmp_path / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    cli.main(["sample", f"--workdir={run}", f"--prompts={tmp_path}/prompts.txt", f"--out={out}", "--seed=7"])


def test_a_shorter_list_leaves_none_of_a_longer_ones_videos_among_its_own_and_loses_none(unbroken, tmp_path):
    out = tmp_path / "cfg_7.5"
    sample_into(unbroken, f"{out}/", tmp_path, "a kite", "a boat", "a fox")
    write_video(out / "003.mp4", np.zeros((1, 16, 16, 3), np.uint8), fps=16)
    sample_into(unbroken, f"{out}/", tmp_path, "un café, 猫")
    assert sorted(file.name for file in out.glob("*.mp4")) == ["000.mp4", "003.mp4"]
    assert sorted(file.name for file in out.glob(".earlier/*")) == ["001.mp4", "002.mp4"]
    with av.open(str(out / "000.mp4")) as video:
        assert (video.metadata["title"], video.metadata["description"]) == ("un café, 猫", "seed 7")
    content = (out / "000.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")


def test_a_place_that_cannot_be_written_is_found_before_sampling(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(Sampler, "_start", lambda *_, **__: pytest.fail("it sampled"))
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"cannot write in .*file"):
        sample_into(unbroken, tmp_path / "file" / "videos", tmp_path, "a kite")


@pytest.mark.parametrize("name", ["figures.json", "figures.png"])
def test_a_benchmark_replaces_no_file_but_its_own(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(SystemExit, match=f"{name} was not written by sparsereel"):
        cli.main(["bench", "attention", "--tokens=128", "--densities=1", f"--out={tmp_path}/figures.json"])

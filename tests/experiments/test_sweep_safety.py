"""A sweep compares only like runs, and replaces only its own files. Most tests use a stand-in for training."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from sparsereel.analysis import plot_sweep
from sparsereel.analysis.sweep_index import REPORTS
from sparsereel.experiments import cli, command_line, train
from sparsereel.experiments.configs import BUNDLED_CLIPS
from sparsereel.files import write_json_lines
from sparsereel.launch import local, slurm
from sparsereel.runs.checkpoints import folder as checkpoint_folder
from sparsereel.runs.datasets import open_dataset
from sparsereel.runs.origin import new_origin, write_origin
from sparsereel.runs.starting_weights import weights_digest
from sparsereel.runs.workdir import Workdir
from tests.experiments.test_sweep import arguments

FOREIGN = "was not written by sparsereel, and would be replaced. Move it, or give --overwrite"
OTHER_CLIPS = "captions or encoders of .*clips are not those that .* trained on"


class Folder:
    """A sweep of identical arms on two clips of its own."""

    def __init__(self, path):
        self.path, self.out, self.clips, self.trained = path, path / "out", path / "clips", []
        self.clips.mkdir()
        for name in ("cockatoo.mp4", "cockatoo.txt", "box_in_hand.mp4", "box_in_hand.txt"):
            shutil.copy(Path(BUNDLED_CLIPS, name), self.clips)
        self.shared = {"steps": 2, "data.videos": str(self.clips), "validation.sample_every": 0}
        self.fields = {"trunk": {"steps": 2}}

    def sweep(self, arms, *flags):
        arms = {arm: {} for arm in arms} if isinstance(arms, str) else arms
        cli.main([*arguments(self.path, arms, seeds=(0,), shared=self.shared, **self.fields), *flags])

    def report(self, *flags):
        cli.main(["sweep", f"--workdir={self.out}", *flags])

    def recaption(self):
        (self.clips / "cockatoo.txt").write_text("Another bird.")

    def start_from_a_file(self):
        (file := self.path / "start.safetensors").write_text("first")
        self.shared["model.init_from"], self.fields = str(file), {}
        return file

    def as_released(self):
        index = json.loads((self.out / "sweep.json").read_text())
        (self.out / "sweep.json").write_text(json.dumps({"arms": index["arms"], "seeds": index["seeds"]}))
        for record in self.out.rglob("run.json"):
            record.unlink()
            config = json.loads(record.with_name("config.json").read_text())
            del config["data"]["windows"], config["data"]["deinterlace"], config["data"]["version"]
            record.with_name("config.json").write_text(json.dumps(config))


def save(run, step, data=""):
    checkpoint_folder.partial_path(run.checkpoints, step).mkdir(parents=True)
    checkpoint_folder.publish(run.checkpoints, step, {"step": step, "data": data, "base": ""})


@pytest.fixture
def real(tmp_path, monkeypatch):
    def run_here(command, log_file):
        log_file.write_text("log")
        try:
            cli.main(command)
        except SystemExit as error:
            return str(error)
        return ""

    monkeypatch.setattr(local, "run_logged", run_here)
    monkeypatch.setattr(local, "run_side_by_side", lambda jobs, at_once: [run_here(*job) for job in jobs])
    return Folder(tmp_path)


@pytest.fixture
def folder(real, monkeypatch):
    def leave_what_training_would(flags):
        config_file, path = (flag.partition("=")[2] for flag in flags[:2])
        config, run = command_line.load_config(config_file, []), Workdir(path)
        data = open_dataset(config).fingerprint()
        start = weights_digest(config.model.init_from) if config.model.init_from else ""
        run.write_config(config)
        write_origin(run.origin_file, new_origin(start, data, {}))
        write_json_lines(run.metrics_file, ({"step": n, "validation_loss": 1 / n, "train_seconds": n} for n in (1, 2)))
        for step in (1, 2):
            save(run, step, data)
        real.trained.append(run.path.parent.name)

    monkeypatch.setattr(train, "main", leave_what_training_would)
    return real


@pytest.fixture
def queue(monkeypatch):
    """The commands that were submitted to Slurm."""
    commands = []
    monkeypatch.setattr(slurm, "array_script", lambda runs, *_, **__: commands.extend(run[0] for run in runs) or "")
    monkeypatch.setattr(slurm, "submit_stages", lambda *_: None)
    return commands


@pytest.mark.parametrize("flags", [[], ["--jobs=2"], ["--slurm"], ["--dry_run"]])
def test_no_arm_is_added_on_other_footage(folder, queue, flags):
    folder.sweep("a")
    folder.recaption()
    with pytest.raises(SystemExit, match=OTHER_CLIPS):
        folder.sweep("abc", *flags)
    assert folder.trained == ["out", "a"] and not queue and not (folder.out / "runs" / "b").exists()


def test_no_arm_starts_from_a_damaged_or_longer_trunk(folder):
    folder.sweep("a")
    trunk = Workdir(folder.out / "trunk")
    save(trunk, 3)
    with pytest.raises(SystemExit, match=r"start from step 2 of the trunk, but the newest whole .* step 3"):
        folder.sweep("ab")
    shutil.rmtree(trunk.checkpoints / "3")
    (trunk.checkpoints / "2" / "metadata.json").write_text("damaged")
    with pytest.raises(SystemExit, match=r"start from step 2 of the trunk, but the newest whole .* step 1"):
        folder.sweep("ab")
    shutil.rmtree(trunk.checkpoints / "2")
    save(trunk, 2, data="another run's")
    with pytest.raises(SystemExit, match=r"weights of .*trunk are not those that .*seed_0 began from"):
        folder.sweep("ab")
    assert folder.trained == ["out", "a"]


def test_no_arm_starts_from_a_replaced_file_until_it_is_put_back(folder):
    file = folder.start_from_a_file()
    folder.sweep("a")
    file.write_text("second")
    with pytest.raises(SystemExit, match=r"weights of .*start\.safetensors are not those"):
        folder.sweep("ab")
    file.write_text("first")
    folder.sweep("ab")
    assert pd.read_csv(folder.out / "runs.csv").loss_change[1] == 0


@pytest.mark.parametrize("changed", ["clips", "weights"])
def test_a_queued_arm_refuses_what_changed_while_it_waited(folder, queue, changed):
    file = folder.start_from_a_file()
    folder.sweep("ab", "--slurm")
    cli.main(queue[0])
    shutil.rmtree(folder.out / "runs" / "a" / "seed_0" / "checkpoints")  # as if it were still at its first steps
    folder.recaption() if changed == "clips" else file.write_text("second")
    with pytest.raises(SystemExit, match=f"the {changed}.* are not those that .*a/seed_0"):
        cli.main(queue[1])
    folder.sweep("ab")  # nothing of the first attempt was saved, so both start again
    assert folder.trained == ["a", "a", "b"]


@pytest.mark.parametrize("field", ["start", "data"])
def test_a_run_that_slipped_through_is_left_out_of_the_results(folder, field):
    folder.sweep("abc")
    run = Workdir(folder.out / "runs" / "b" / "seed_0")
    write_origin(run.origin_file, run.origin()._replace(**{field: "other"}))
    with pytest.raises(SystemExit, match="b, seed 0 is left out: it had other"):
        folder.report()
    assert pd.read_csv(folder.out / "results.csv").validation_loss.notna().tolist() == [True, False, True]
    assert "Note: b, seed 0 is left out" in (folder.out / "results.md").read_text()
    assert [text.get_text() for text in plot_sweep(folder.out).legends[0].texts] == ["a", "c"]


def test_an_arm_that_names_its_own_weights_is_compared_with_a_note(folder):
    (file := folder.path / "own.safetensors").write_text("own")
    folder.sweep({"a": {}, "b": {"model.init_from": str(file)}})
    assert pd.read_csv(folder.out / "runs.csv").loss_change[1] == 0
    assert "gives b, seed 0 other starting weights than a, seed 0" in (folder.out / "results.md").read_text()


def test_a_released_folder_goes_on_and_is_pinned_by_its_checkpoints(folder):
    folder.sweep("a")
    folder.as_released()
    with pytest.raises(SystemExit, match=r"changed data.windows \(was first.* Give the values in .*config.json"):
        folder.sweep("ab")
    folder.shared |= {"data.windows": "first", "data.deinterlace": False}
    folder.sweep("ab")
    assert folder.trained == ["out", "a", "b"] and pd.read_csv(folder.out / "runs.csv").loss_change[1] == 0
    assert "starting weights of a, seed 0 were not recorded" in (folder.out / "results.md").read_text()
    assert Workdir(folder.out / "runs" / "b" / "seed_0").read_config().data.windows == "first"
    folder.as_released()
    folder.recaption()
    with pytest.raises(SystemExit, match=OTHER_CLIPS):
        folder.sweep("abc")


@pytest.mark.parametrize(
    "name", [*REPORTS, "sweep.json", "trunk.json", "trunk.log", "runs/a/seed_0.json", "runs/a/seed_0.log"]
)
def test_a_file_that_was_there_is_refused_before_any_work(folder, name):
    (file := folder.out / name).parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(SystemExit, match=f"{name} {FOREIGN}"):
        folder.sweep("a")
    assert [path for path in folder.out.rglob("*") if path.is_file()] == [file] and file.read_text() == "mine"


def test_an_edited_result_is_kept_until_overwrite_is_given(folder):
    folder.sweep("a")
    folder.report()
    (results := folder.out / "results.md").write_text("my notes")
    for again in (folder.report, lambda: folder.sweep("ab")):
        with pytest.raises(SystemExit, match=f"results.md {FOREIGN}"):
            again()
    assert results.read_text() == "my notes" and folder.trained == ["out", "a"]
    folder.report("--overwrite")
    assert "| a | 1 of 1 |" in results.read_text()
    results.write_text("my notes")
    folder.sweep("ab", "--overwrite")
    assert "| b | 1 of 1 |" in results.read_text()


@pytest.mark.parametrize(
    "content",
    [
        b'{"method": "bayes"}',
        b"[1]",
        b"null",
        b"\xff",
        b'{"arms": 3, "seeds": [0]}',
        b'{"arms": [], "seeds": []}',
        b'{"arms": ["a"], "seeds": [0]}',
    ],
)
def test_another_tools_sweep_json_is_named(folder, content):
    folder.out.mkdir()
    (folder.out / "sweep.json").write_bytes(content)
    with pytest.raises(SystemExit, match=r"not a sweep's folder: its sweep\.json is damaged, or is another program's"):
        folder.report()
    with pytest.raises(SystemExit, match=f"sweep.json {FOREIGN}"):
        folder.sweep("a")


@pytest.mark.slow
def test_the_checks_leave_the_devices_to_the_runs(folder):
    folder.sweep("a")
    command = arguments(folder.path, {"a": {}, "b": {}}, seeds=(0,), shared=folder.shared, **folder.fields)
    program = (
        "import sys; from jax._src import xla_bridge; from sparsereel.experiments import cli\n"
        "cli.main(sys.argv[1:]); sys.exit(xla_bridge.backends_are_initialized())"
    )
    subprocess.run([sys.executable, "-c", program, *command, "--dry_run"], check=True)


@pytest.mark.slow
def test_real_runs_record_what_the_sweep_checks(real):
    real.shared |= {"model.layers": 1, "attention.kind": "dense", "checkpoint.every": 1}
    real.sweep("a")
    real.sweep("ab")
    assert pd.read_csv(real.out / "runs.csv").loss_change[1] == 0
    assert "Note" not in (real.out / "results.md").read_text()
    (real.out / "trunk" / "checkpoints" / "2" / "metadata.json").write_text("damaged")
    with pytest.raises(SystemExit, match="start from step 2 of the trunk"):
        real.sweep("abc")

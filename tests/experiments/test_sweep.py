import contextlib
import os
import signal
import subprocess
import sys
import threading

import pandas as pd
import pytest

from sparsereel.analysis import read_metrics
from sparsereel.analysis.sweep_folder import SweepFolder
from sparsereel.errors import Stopped
from sparsereel.experiments import cli, command_line
from sparsereel.experiments.sweep import command as sweep_command
from sparsereel.experiments.sweep.jobs import plan_jobs
from sparsereel.experiments.sweeps import Sweep
from sparsereel.launch import local
from sparsereel.runs.starting_weights import weights_digest
from sparsereel.runs.workdir import Workdir
from tests.launch.test_processes import executable

SHORT = {"steps": 3, "sparsity.switch_step": 2}
ARMS = {"plain": {}, "dropout": {"data.caption_dropout": 1.0}}
PACKAGED = command_line.packaged_names(sweep_command._PACKAGED)


def arguments(folder, arms=ARMS, **fields):
    fields = {"config": "smoke", "arms": arms, "seeds": (0, 3), "shared": SHORT} | fields
    (file := folder / "mine.py").write_text(
        f"from sparsereel.experiments.sweeps import Sweep\ndef get_sweep():\n    return Sweep(**{fields})\n"
    )
    return ["sweep", f"--sweep={file}", f"--workdir={folder / 'out'}"]


@pytest.fixture
def started(monkeypatch):
    """Runs in this process, which has the programs compiled, and lists the runs' logs."""
    logs = []

    def run(command, log_file):
        logs.append(f"{log_file.parent.name}/{log_file.stem}")
        try:
            cli.main(command)
        except SystemExit as error:
            return str(error)
        return ""

    monkeypatch.setattr(local, "run_logged", run)
    return logs


@pytest.mark.slow
def test_arms_branch_from_the_trunk_and_only_what_is_unfinished_runs_again(tmp_path, started, capsys):
    arms = {
        "plain": {},
        "broken": {"data.videos": str(tmp_path / "none")},
        "frozen": {"optimizer.learning_rate": 1e-30},
    }
    fields, out = {"trunk": {"steps": 2}, "seeds": (3,)}, tmp_path / "out"
    with pytest.raises(SystemExit, match=r"1 of 4 runs failed\n  broken, seed 3, whose log is .*none"):
        cli.main(arguments(tmp_path, arms, **fields))
    assert started == ["out/trunk", "plain/seed_3", "broken/seed_3", "frozen/seed_3"]
    table = pd.read_csv(out / "results.csv", index_col="arm")
    assert table.finished.to_dict() == {"plain": 1, "broken": 0, "frozen": 1}
    assert table.validation_loss["frozen"] == pytest.approx(
        read_metrics(out / "trunk")[-1]["validation_loss"], rel=1e-3
    )
    assert table.loss_change["frozen"] > 0 and table.sample_psnr["frozen"] > 20
    assert "| broken | 0 of 1 |" in (out / "results.md").read_text() and (out / "samples.png").exists()
    assert Workdir(out / "runs" / "plain" / "seed_3").read_config().seed == 3

    started.clear(), capsys.readouterr()
    arms["broken"] = {}
    cli.main([*arguments(tmp_path, arms, **fields), "--dry_run"])
    assert (
        "plain, seed 3 (finished): steps=3 optimizer.learning_rate=0.001\nbroken, seed 3 (to run)"
        in capsys.readouterr().out
    )
    cli.main(arguments(tmp_path, arms, **fields))
    assert started == ["broken/seed_3"]

    for changes, message in [
        ({"shared": SHORT | {"flow.shift": 2}}, "with a changed flow.shift"),
        ({"shared": SHORT | {"steps": 2}}, "finished run .* with a changed steps"),
        ({"shared": SHORT | {"validation.batches": 7}}, "finished run .* with a changed validation.batches"),
        ({"shared": SHORT | {"data.videos": "other"}}, "finished run .* with a changed data.videos"),
        ({"seeds": 3}, r"seeds are a list, such as \[3\]"),
        ({"trunk": {"steps": 4}}, "the trunk cannot be trained further"),
        ({"trunk": None}, "began with model.init_from"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli.main(arguments(tmp_path, arms, **fields | changes))


def test_each_phase_of_a_trunk_starts_from_the_last_and_waits_for_it_under_slurm(tmp_path):
    sweep, folder = Sweep(config="smoke", arms=ARMS, trunk=[{"steps": 2}, {"steps": 3}]), SweepFolder(tmp_path)
    jobs = plan_jobs(sweep, folder, [])
    starts = [job.config.model.init_from for job in jobs.every]
    assert starts == ["", str(tmp_path / "trunk_phase_1"), *[str(tmp_path / "trunk")] * 2]
    stages = sweep_command._scripts(jobs, {job.run: ["train"] for job in jobs.every}, folder)
    assert [len(stage) for stage in stages] == [1, 1, 1, 1] and "trunk_phase_1.log" in stages[0][0]


@pytest.mark.slow
def test_a_trunk_trains_in_phases_which_cannot_change_afterwards(tmp_path, started):
    first, frozen = {"steps": 2, "data.frames": 4}, {"steps": 1, "optimizer.learning_rate": 1e-30}
    cli.main(arguments(tmp_path, {"plain": {}}, trunk=[first, frozen], seeds=(1,)))
    assert started == ["out/trunk_phase_1", "out/trunk", "plain/seed_1"]
    out = tmp_path / "out"
    assert Workdir(out / "trunk").origin().start == weights_digest(str(out / "trunk_phase_1"))
    for trunk, message in [([first | {"steps": 3}, frozen], "trained further"), (frozen, "began with model.init_from")]:
        with pytest.raises(SystemExit, match=message):
            cli.main(arguments(tmp_path, {"plain": {}}, trunk=trunk, seeds=(1,)))


def test_a_trunk_may_not_train_on_what_the_arms_hold_out(tmp_path, started):
    shared = SHORT | {"data.validation_share": 0.5}
    with pytest.raises(SystemExit, match=r"the trunk would train on .*mp4, which the arms hold out"):
        cli.main(arguments(tmp_path, shared=shared, trunk={"data.validation_share": 0.1}))


def test_no_arm_starts_if_the_trunk_fails(tmp_path, started):
    with pytest.raises(SystemExit, match="no arm can start without the trunk"):
        cli.main(arguments(tmp_path, trunk={"data.videos": str(tmp_path / "none")}))
    assert started == ["out/trunk"]


def test_nested_changes_leave_the_rest_of_their_section(tmp_path):
    arms = {"dotted": {"optimizer.learning_rate": 0.5}, "nested": {"optimizer": {"learning_rate": 0.5}}}
    sweep = Sweep(config="demo", arms=arms, shared={"optimizer": {"warmup_steps": 7}})
    dotted, nested = (job.config for job in plan_jobs(sweep, SweepFolder(tmp_path), []).arms)
    assert dotted == nested == nested.changed(arms["nested"])
    assert (nested.optimizer.ema, nested.optimizer.warmup_steps) == (0.98, 7)


def test_weights_on_the_command_line_take_the_trunks_place(tmp_path):
    sweep = Sweep(config="smoke", arms=ARMS, shared=SHORT, trunk={"steps": 2})
    jobs = plan_jobs(sweep, SweepFolder(tmp_path), ["--config.model.init_from=mine", "--config.steps=9"])
    assert not jobs.trunk and {(config.model.init_from, config.steps) for _, config in jobs.arms} == {("mine", 9)}


@pytest.mark.slow
def test_a_real_process_gives_its_cause_and_its_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sparsereel.py").write_text("raise SystemExit('a file in the current folder stood in')")
    cause = local.run_logged(["trian"], tmp_path / "log")
    assert cause == "unknown command 'trian': did you mean train?" and cause in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_runs_that_share_the_devices_are_compared_but_not_timed(tmp_path):
    arms = ARMS | {"broken": {"data.videos": str(tmp_path / "none")}}
    with pytest.raises(SystemExit, match=r"1 of 3 runs failed\n  broken, seed 0, whose log is .*none"):
        cli.main([*arguments(tmp_path, arms, seeds=(0,)), "--jobs=2"])
    table = pd.read_csv(tmp_path / "out" / "results.csv", index_col="arm")
    assert abs(table.loss_change["dropout"]) > 0 and (tmp_path / "out" / "curves.png").exists()
    assert table[["train_seconds", "loss_at_equal_time", "time_to_first_loss"]].isna().all(axis=None)


@pytest.mark.parametrize("runner", ["run_logged", "run_side_by_side", "run_processes"])
def test_a_signal_that_another_thread_takes_is_passed_on(tmp_path, monkeypatch, runner):
    late, log = tmp_path / "late", tmp_path / "log"
    script = f"import time; time.sleep(10); open({str(late)!r}, 'w')"
    monkeypatch.setattr(local, "own_program", lambda: [sys.executable, "-c", script])
    given = {"run_logged": ([], log), "run_side_by_side": ([([], log)], 2), "run_processes": ([], 1, 1)}[runner]
    threading.Timer(0.5, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
    with contextlib.suppress(Stopped):
        assert getattr(local, runner)(*given) == 128 + signal.SIGTERM
    assert not late.exists()


@pytest.mark.slow
def test_a_signal_stops_every_run_side_by_side_and_starts_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "own_program", lambda script: ["sh", "-c", script])
    scripts = ["exec sleep 600", f"kill {os.getpid()}; exec sleep 600", "echo started"]
    with pytest.raises(Stopped, match="SIGTERM"):
        local.run_side_by_side([([script], tmp_path / str(number)) for number, script in enumerate(scripts)], 2)
    assert not (tmp_path / "2").exists()


@pytest.mark.slow
def test_a_stopped_sweep_saves_its_run_starts_no_other_and_goes_on(tmp_path):
    command = [sys.executable, "-m", "sparsereel", *arguments(tmp_path, seeds=(0,)), "--config.steps=30"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as sweep:
        next(line for line in sweep.stderr if "validation loss" in line)
        sweep.send_signal(signal.SIGTERM)
        assert "saved" in sweep.stderr.read() and sweep.wait() == 143
    runs = tmp_path / "out" / "runs"
    assert len(read_metrics(runs / "plain" / "seed_0")) < 30 and not (runs / "dropout" / "seed_0").exists()
    subprocess.run(command, check=True)
    assert pd.read_csv(tmp_path / "out" / "runs.csv").finished.tolist() == [True, True]


def test_slurm_gets_the_trunk_then_an_array_then_the_report(tmp_path, monkeypatch):
    (folder := tmp_path / "it's $(a) 100%j").mkdir()
    executable(tmp_path / "sbatch", f'cd {tmp_path}; echo "$@" >>calls; n=$(wc -l <calls); cat >job$n; echo $n')
    for name, text in {
        "srun": 'echo "${@: -1}"; exit 143',
        "scontrol": 'echo "$@" >&2',
        "squeue": "echo RUNNING",
    }.items():
        executable(tmp_path / name, text)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    cli.main([*arguments(folder, trunk={"steps": 2}), "--slurm", "--sbatch=--time=5"])
    dependencies = [line.split()[1:3] for line in (tmp_path / "calls").read_text().splitlines()]
    assert dependencies == [
        ["--time=5"],
        ["--time=5", "--dependency=afterok:1"],
        ["--time=5", "--dependency=afterany:2"],
    ]
    assert "#SBATCH --array=0-3\n" in (tmp_path / "job2").read_text()
    assert "--mem=0G" not in (tmp_path / "job2").read_text()  # which would take each node's whole memory
    job = {"ARRAY_JOB_ID": "2", "ARRAY_TASK_ID": "3", "JOB_ID": "2", "JOB_NODELIST": "n", "NTASKS": "1"}
    subprocess.run(["bash", tmp_path / "job2"], env=os.environ | {f"SLURM_{k}": v for k, v in job.items()}, check=False)
    run = SweepFolder(folder / "out").run("dropout", 3)
    assert "--run=runs/dropout/seed_3\n" in run.log_file.read_text() and "requeue 2_3\n" in run.log_file.read_text()
    report = subprocess.run(["bash", tmp_path / "job3"], capture_output=True, text=True, check=True)
    assert "| dropout | 0 of 2 |" in report.stdout


@pytest.mark.parametrize("size", ["cpu", "gpu"])
@pytest.mark.parametrize("name", PACKAGED)
def test_a_packaged_sweeps_arms_differ_and_its_windows_have_their_density(tmp_path, name, size):
    sweep = command_line.call_file(name, "sweep", sweep_command._PACKAGED, Sweep, size=size)
    configs = [job.config for job in plan_jobs(sweep, SweepFolder(tmp_path), []).arms]
    assert len(set(configs)) == len(configs) >= 6
    windows = {config.layers[0].kind.density(config.grid) for config in configs if config.attention.kind == "window"}
    assert windows == {"controls": {0.125}, "attention": {0.25}, "study": {0.125}}.get(name, set())


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKAGED)
def test_a_packaged_sweep_runs_on_a_cpu(tmp_path, started, name):
    sweep = command_line.call_file(name, "sweep", sweep_command._PACKAGED, Sweep)
    brief = {"steps": 2, "model.layers": 1, "validation.batches": 1, "validation.sample_every": 0}
    shared = {**sweep.shared, **brief, "sparsity.switch_step": 2}
    shorter = {"steps": 3, "predictor.warmup_steps": 1}
    arms = {arm: own | shorter if "predictor.warmup_steps" in own else own for arm, own in sweep.arms.items()}
    trunk = None if arms == sweep.arms else {"attention.kind": "dense"}  # a warm-up needs trained weights
    cli.main(arguments(tmp_path, arms, config=sweep.config, seeds=(1,), shared=shared, trunk=trunk))
    assert pd.read_csv(tmp_path / "out" / "results.csv").validation_loss.notna().all()


@pytest.mark.slow
def test_an_arm_that_ends_with_its_warm_up_shows_the_density_at_which_it_was_scored(tmp_path, started):
    arms = {"untuned": {"steps": 2, "predictor.warmup_steps": 2, "sparsity.density": 0.25}}
    cli.main(arguments(tmp_path, arms, seeds=(1,), trunk={"steps": 1}))
    assert pd.read_csv(tmp_path / "out" / "results.csv").density.tolist() == [0.25]


@pytest.mark.parametrize(
    ("arms", "flags", "message"),
    [
        ({}, [], "one or more arms"),
        ({"../a": {}}, [], "an arm's name"),
        ({"a": {}, "b": {"model.layer": 2}}, [], "b, seed 0: unknown config key 'model.layer'"),
        ({"a": {"steps": 2}}, ["--config.steps=3"], "sets steps itself"),
        ({"a": {"seed": 2}}, [], "the arm a sets seed"),
        ({"a": {}}, ["--config.validation.every=0"], "compares held-out losses"),
        ({"a": {}}, ["--size=gpu"], "unexpected keyword argument 'size'"),
        ({"a": {}}, ["--jobs=2", "--slurm"], "each run has its own devices"),
        ({"a": {}}, ["--sbatch=--time=5"], "only with --slurm"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(tmp_path, arms, flags, message):
    with pytest.raises(SystemExit, match=message):
        cli.main([*arguments(tmp_path, arms), *flags])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_arms_that_only_sample_get_a_time_and_a_plot_beside_a_distilled_one(tmp_path, started):
    only_samples = {"steps": 0, "attention.kind": "dense"}
    arms = {f"steps_{n}": only_samples | {"sampler.steps": n} for n in (32, 8, 2)}
    arms["pooled"] = {"steps": 0, "predictor.kind": "pooled", "sampler.steps": 32}
    arms["distilled"] = {"objective.kind": "few_step"}
    command = arguments(tmp_path, arms, trunk={"steps": 8, "optimizer.learning_rate": 1e-2}, seeds=(1,))
    cli.main(command)
    table = pd.read_csv(tmp_path / "out" / "results.csv", index_col="arm")
    assert table.sample_psnr["steps_8"] > table.sample_psnr["steps_2"] and (table.sample_seconds > 0).all()
    assert table.density["pooled"] == 0.5 and table.loss_change["steps_2"] == 0
    assert (tmp_path / "out" / "speed.png").exists() and not (
        tmp_path / "out/runs/pooled/seed_1/checkpoints/0"
    ).exists()
    started.clear()
    cli.main(command)
    assert not started

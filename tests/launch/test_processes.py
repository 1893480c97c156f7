"""Real processes, joined by `jax.distributed` on loopback, and the Slurm script under stand-ins for Slurm."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from sparsereel.analysis import read_metrics
from sparsereel.data.batches import Dataset
from sparsereel.data.prepared.preparation import load_clips
from sparsereel.experiments import cli
from sparsereel.launch import joining, local, slurm
from sparsereel.runs.checkpoints.folder import newest_whole_step
from sparsereel.training import train
from tests.training.setups import flags, smoke

SETTINGS = {"model__layers": 1, "sparsity__switch_step": 1, "checkpoint__every": 2, "validation__sample_every": 0}
LAUNCH = [sys.executable, "-m", "sparsereel", "launch", "--processes=2"]
ON_CPU = {"JAX_PLATFORMS": "cpu"}


def training(workdir, devices=1, **settings):
    command = "train", "--config=smoke", f"--workdir={workdir}", *flags(**SETTINGS | settings)
    return [*LAUNCH, f"--devices_per_process={devices}", "--", *command]


def run(command):
    return subprocess.run(command, env=os.environ | ON_CPU, capture_output=True, text=True, timeout=240, check=False)


def children_once_training(launcher, workdir):
    metrics = workdir / "metrics.jsonl"
    while launcher.poll() is None and not (metrics.exists() and metrics.stat().st_size):
        time.sleep(0.2)
    return list(map(int, Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()))


def figures(workdir):
    return [(row["step"], row["loss"], row["grad_norm"]) for row in read_metrics(workdir)]


@pytest.mark.slow
@pytest.mark.parametrize(("data", "devices", "offload"), [(1, 1, "none"), (2, 2, "none"), (2, 2, "stream")])
def test_two_processes_train_checkpoint_resume_and_sample(tmp_path, data, devices, offload):
    mesh = {"mesh__data": data, "mesh__context": 2, "parallel__strategy": "sequence", "offload__mode": offload}
    for steps in (2, 4):
        result = run(training(tmp_path / "two", devices, steps=steps, **mesh))
        assert result.returncode == 0, result.stderr
    assert result.stderr.count("from step 2") == 1 and result.stdout.count("curves.png") == 1
    train(smoke(**SETTINGS, steps=4), tmp_path / "one")
    np.testing.assert_allclose(figures(tmp_path / "two"), figures(tmp_path / "one"), rtol=1e-4)
    last, expected = (read_metrics(tmp_path / name)[-1]["validation_loss"] for name in ("two", "one"))
    assert last == pytest.approx(expected, rel=1e-4)
    if data > 1:
        sampling = "sample", f"--workdir={tmp_path / 'two'}", "--prompt=a bird", f"--out={tmp_path / 'bird.mp4'}"
        result = run([*LAUNCH, "--", *sampling])
        assert result.stdout.count("bird.mp4") == 1, result.stderr


@pytest.mark.slow
def test_two_processes_stretch_their_tiles_and_calibrate_as_one_does(tmp_path):
    settings = {"steps": 4, "sparsity__switch_step": 3, "sparsity__density": 0, "sparsity__mean_density": 0.5}
    settings["sparsity__tile_stretches"] = (16, 32)
    result = run(training(tmp_path / "two", 2, mesh__data=2, mesh__context=2, **settings))
    assert result.returncode == 0 and result.stderr.count("the tiles take a stretch of 16") == 1, result.stderr
    # A single device would go on to choose a shape for each head.
    train(smoke(**SETTINGS | settings, mesh__context=2), tmp_path / "one")
    np.testing.assert_allclose(figures(tmp_path / "two"), figures(tmp_path / "one"), rtol=1e-4)
    assert read_metrics(tmp_path / "two")[-1]["density"] == read_metrics(tmp_path / "one")[-1]["density"] <= 0.5


def test_a_share_of_a_batch_is_its_rows_and_reads_no_other_clip(monkeypatch):
    config = smoke(data__batch_size=4)
    dataset = Dataset(load_clips(config.data), config.data, 16, 512)
    whole, crops, crop = dataset.training_batch(0, 3), [], dataset._crop
    monkeypatch.setattr(dataset, "_crop", lambda *arguments: crops.append(arguments) or crop(*arguments))
    for got, want in zip(*map(jax.tree.leaves, (dataset.training_batch(0, 3, slice(2, 4)), whole)), strict=True):
        np.testing.assert_array_equal(got, want[2:])
    assert len(crops) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="finds the processes in /proc")
@pytest.mark.slow
@pytest.mark.parametrize("victim", ["a process", "the launcher"])
def test_when_one_dies_the_others_exit_with_a_message(tmp_path, victim):
    command = training(tmp_path, steps=10**6, mesh__context=2, parallel__strategy="sequence", checkpoint__every=0)
    with subprocess.Popen(command, env=os.environ | ON_CPU, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            children = children_once_training(launcher, tmp_path)
            os.kill(children[1] if victim == "a process" else launcher.pid, signal.SIGKILL)
            _, errors = launcher.communicate(timeout=60)  # the pipe closes only when every process has gone
        finally:
            launcher.kill()
    assert launcher.returncode and "sparsereel, process 0: stopping, since" in errors
    assert victim == "the launcher" or "process 1 was killed by SIGKILL, so the others were stopped" in errors


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds the processes in /proc")
@pytest.mark.parametrize(("target", "number"), [("launcher", 15), ("process 1", 15), ("group", 2)])
def test_a_signal_to_any_process_stops_all_at_one_saved_step(tmp_path, target, number):
    command = training(tmp_path, steps=10**6, mesh__context=2, parallel__strategy="sequence", checkpoint__every=10**6)
    with subprocess.Popen(
        command, env=os.environ | ON_CPU, stderr=subprocess.PIPE, text=True, process_group=0
    ) as launcher:
        try:
            children = children_once_training(launcher, tmp_path)
            os.kill({"launcher": launcher.pid, "process 1": children[1], "group": -launcher.pid}[target], number)
            _, errors = launcher.communicate(timeout=120)
        finally:
            launcher.kill()
    step = read_metrics(tmp_path)[-1]["step"]
    assert launcher.returncode == 128 + number and errors.count(f"with step {step} of 1000000 saved") == 1, errors
    assert newest_whole_step(tmp_path / "checkpoints") == step and "Traceback" not in errors


@pytest.mark.slow
def test_the_mesh_must_take_every_process(tmp_path):
    result = run(training(tmp_path))
    assert result.returncode and "2 processes, which must all take part. Use 1 x 2, 2 x 1" in result.stderr
    assert "Traceback" not in result.stderr


def as_two_processes(program, *arguments):
    shared = os.environ | ON_CPU | {joining.COORDINATOR: f"127.0.0.1:{local._free_port()}", joining.PROCESSES: "2"}
    command, shared = [sys.executable, "-c", program, *arguments], shared | {"JAX_NUM_CPU_DEVICES": "1"}
    return [subprocess.Popen(command, env=shared | {joining.RANK: rank}, stdout=subprocess.PIPE) for rank in "01"]


LATE_LEADER = """
import time
from sparsereel.launch import joining
joining.join(joining.membership())
from sparsereel.parallel import processes
with processes.leader_first():
    time.sleep(35 * processes.is_leader())
print(processes.decided_by_leader(lambda: ["ready", processes.is_leader()]))
"""


@pytest.mark.slow
def test_the_others_wait_for_a_slow_leader():
    both = as_two_processes(LATE_LEADER)
    assert all(b"['ready', True]" in process.communicate(timeout=240)[0] for process in both)


SLOW_VIDEOS = """
import functools, time, jax
from sparsereel.experiments import cli
from sparsereel.data.video import writer as video_writer
import sparsereel.data
jax.distributed.initialize = functools.partial(jax.distributed.initialize, shutdown_timeout_seconds=5)
write = video_writer.write_video
video_writer.write_video = sparsereel.data.write_video = lambda *a, **k: time.sleep(15) or write(*a, **k)
cli.main()
"""


@pytest.mark.slow
def test_the_others_stay_until_the_leader_has_written_its_videos(tmp_path):
    settings = SETTINGS | {"steps": 1, "mesh__context": 2, "validation__sample_every": 1, "validation__prompts": ("a",)}
    for command in (
        ["train", "--config=smoke", *flags(**settings)],
        ["sample", "--prompt=a", f"--out={tmp_path}/a.mp4"],
    ):
        both = as_two_processes(SLOW_VIDEOS, *command, f"--workdir={tmp_path}")
        assert [process.wait(240) for process in both] == [0, 0]
    assert len(list(tmp_path.rglob("*.mp4"))) == 2


def executable(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


def test_the_slurm_script_gives_each_task_its_rank_and_the_command_as_typed(tmp_path, monkeypatch, capfd):
    job = 'SLURM_JOB_NODELIST="n[1-2]" SLURM_JOB_ID=7 SLURM_NTASKS=2 bash'
    executable(tmp_path / "sbatch", f'(echo "$@"; {job}) >&2; echo "7;cluster"')
    executable(tmp_path / "scontrol", "printf 'n1\\nn2\\n'")
    executable(tmp_path / "srun", 'shift; for n in 0 1; do SLURM_PROCID=$n SLURM_LOCALID=0 "$@" || exit; done')
    report = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    executable(tmp_path / "python", f"exec {sys.executable} -c '{report}' \"$@\"")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    command = ["sample", '--prompt=it\'s $(a) "dog"; `b`\n#SBATCH --nodes=9', "--workdir=a b"]

    cli.main(["launch", "--nodes=2", "--gpus_per_node=1", "--sbatch=--time=5", "--", *command])
    output = capfd.readouterr()
    options, *tasks = output.err.splitlines()
    assert output.out == "submitted job 7\n" and options == "--parsable --time=5" and len(tasks) == 2
    for rank, (arguments, environment) in enumerate(map(json.loads, tasks)):
        assert arguments == ["-P", "-m", "sparsereel", *command]
        monkeypatch.setattr(joining.os, "environ", environment)
        assert joining.membership() == ("n1:20007", 2, rank)


@pytest.mark.parametrize(
    ("command", "status", "state", "requeued"),
    [
        ("train", 143, "RUNNING", True),
        ("train", 143, "COMPLETING", False),
        ("train", 1, "RUNNING", False),
        ("sample", 143, "RUNNING", False),
    ],
)
def test_only_a_run_that_has_saved_and_is_not_cancelled_is_requeued(tmp_path, command, status, state, requeued):
    for name, text in {"scontrol": 'echo "$@" >&2', "srun": f"exit {status}", "squeue": f"echo {state}"}.items():
        executable(tmp_path / name, text)
    job = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "n",
        "SLURM_JOB_ID": "7",
        "SLURM_NTASKS": "1",
    }
    script = slurm.batch_script([command], 1, 1)
    result = subprocess.run(["bash"], input=script, env=job, capture_output=True, text=True, check=False)
    assert result.returncode == status and ("requeue 7" in result.stderr) == requeued


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--processes=2"], "needs a command: train or sample"),
        (["--", "train"], "either --processes or --nodes"),
        (["--processes=0", "--", "train"], "processes must be 1 or more"),
        (["--processes=2", "--dry_run", "--", "train"], "--dry_run applies only with --nodes"),
    ],
)
def test_bad_launches_are_refused(arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["launch", *arguments])


def test_half_a_membership_is_refused(monkeypatch):
    monkeypatch.setenv(joining.RANK, "1")
    with pytest.raises(SystemExit, match="set SPARSEREEL_COORDINATOR to HOST:PORT"):
        cli.main(["train"])

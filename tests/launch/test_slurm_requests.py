"""The CPUs and memory that the Slurm scripts ask for."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from sparsereel.experiments import cli
from sparsereel.experiments.command_line import load_config
from sparsereel.launch import slurm
from sparsereel.planning.host import GIB
from sparsereel.planning.resources import needs
from sparsereel.runs.workdir import Workdir
from tests.launch.test_processes import executable

TRAIN = ["train", "--config=wan_14b", "--workdir=run", "--config.mesh.context", "8"]


def requests(script):
    return dict(re.findall(r"^#SBATCH --(cpus-per-task|mem)=(\d+)", script, re.MULTILINE))


def dry_run(capsys, *arguments):
    cli.main(["launch", "--nodes=1", "--dry_run", *arguments])
    return requests(capsys.readouterr().out)


def test_every_script_asks_for_cpus_and_memory():
    assert requests(slurm.batch_script(["train"], 2, 8, 99.5 * GIB)) == {"cpus-per-task": "8", "mem": "100"}
    assert requests(slurm.array_script([(["train"], Path("log"))], 1, 20 * GIB)) == {"cpus-per-task": "8", "mem": "20"}
    assert requests(slurm.plain_script(["sweep"])) == {"cpus-per-task": "1", "mem": "8"}


@pytest.mark.parametrize("offload", ["none", "stream"])
def test_the_request_covers_what_the_run_will_check_for(capsys, offload):
    setting = f"--config.offload.mode={offload}"
    wanted = needs(load_config("wan_14b", ["--config.mesh.context=8", setting])).host()
    assert wanted < int(dry_run(capsys, "--", *TRAIN, setting)["mem"]) * GIB < 2 * wanted


def test_the_request_is_no_more_than_a_node_is_said_to_have(capsys):
    assert dry_run(capsys, "--", *TRAIN, f"--config.cluster.host_memory_gb={63.5 * GIB / 1e9}")["mem"] == "64"


def test_sampling_is_sized_by_its_run_and_takes_all_the_memory_if_there_is_none_yet(tmp_path, capsys):
    command = "--gpus_per_node=2", "--", "sample", f"--workdir={tmp_path}", "--prompt", "a dog", "--out=a.mp4"
    assert dry_run(capsys, *command)["mem"] == "0"
    Workdir(tmp_path).write_config(load_config("smoke", []))
    assert dry_run(capsys, *command)["mem"] == "30"


@pytest.mark.parametrize(
    ("option", "variable", "kept"),
    [
        ("--mem-per-gpu=90G", "", {"cpus-per-task"}),
        ("--mem-per-cpu=9G", "", {"cpus-per-task"}),
        ("--cpus-per-gpu=12", "", {"mem"}),
        ("--time=5", "SBATCH_MEM_PER_CPU", {"cpus-per-task"}),
        ("--time=5", "SBATCH_CPUS_PER_GPU", {"mem"}),
        ("--mem-bind=local", "", {"cpus-per-task", "mem"}),
    ],
)
def test_our_request_gives_way_to_one_that_sbatch_would_refuse_beside_it(tmp_path, monkeypatch, option, variable, kept):
    executable(tmp_path / "sbatch", f"cat >{tmp_path}/script; echo 7")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    if variable:
        monkeypatch.setenv(variable, "4")
    cli.main(["launch", "--nodes=1", f"--sbatch={option}", "--", "train", "--config=smoke"])
    assert set(requests((tmp_path / "script").read_text())) == kept


@pytest.mark.parametrize(("granted", "passed_on"), [({"SLURM_CPUS_PER_TASK": "12"}, "12"), ({}, "unset")])
def test_srun_is_told_the_cpus_that_the_job_was_granted(tmp_path, granted, passed_on):
    executable(tmp_path / "scontrol", "echo n")
    executable(tmp_path / "srun", 'echo "${SRUN_CPUS_PER_TASK-unset}"')
    job = {"SLURM_JOB_NODELIST": "n", "SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", **granted}
    environment = job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    script = slurm.batch_script(["train"], 1, 1)
    assert subprocess.check_output(["bash"], input=script, env=environment, text=True) == f"{passed_on}\n"


def test_the_processes_are_counted_where_slurm_does_not_count_them(tmp_path):
    executable(tmp_path / "scontrol", "echo n")
    executable(tmp_path / "srun", f'echo "${slurm.PROCESSES}"')
    environment = {"SLURM_JOB_NODELIST": "n", "SLURM_JOB_ID": "7", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert (
        subprocess.check_output(["bash"], input=slurm.batch_script(["train"], 2, 4), env=environment, text=True)
        == "8\n"
    )


def test_the_host_estimate_counts_each_process_on_a_node():
    one, eight = (needs(load_config("smoke", [f"--config.mesh.context={devices}"])) for devices in (1, 8))
    assert eight.host() == pytest.approx(8 * one.host(), rel=0.01)
    assert eight.host(devices_per_process=8) == pytest.approx(one.host(), rel=0.01)

"""Runs commands through Slurm, as one process for each GPU: one across nodes, or many as an array."""

import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from sparsereel.errors import InputError
from sparsereel.launch.joining import COORDINATOR, PROCESSES, RANK, own_program

# Run by each task, with the command as its arguments, so that no shell reads the command twice.
_TASK = f'{RANK}="$SLURM_PROCID" JAX_LOCAL_DEVICE_IDS="$SLURM_LOCALID" exec "$@"'

_HEADING = "#!/bin/bash\n#SBATCH --job-name=sparsereel\n"
_WARNING_SECONDS = 300  # before the time limit, for a step and a save
_REQUEUEING = f"""#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@{_WARNING_SECONDS}
# Only the training loop heeds SIGTERM, so status 143 means that a step was saved.
trap '' TERM
"""
# A job that was cancelled or preempted is no longer running. Slurm requeues the latter by itself.
_REQUEUE = """    if [ $status = 143 ]; then
        if [ "$(squeue --noheader --jobs="$job" --format=%T)" = RUNNING ]; then
            echo "sparsereel: saved, so job $job goes back into the queue" >&2
            scontrol requeue "$job"
        fi
        exit $status
    fi
"""


def batch_script(command: Sequence[str], nodes: int, gpus_per_node: int) -> str:
    setup = f'job="$SLURM_JOB_ID"\nset -- {_program(command)}\n'
    return _HEADING + _tasks(setup, nodes, gpus_per_node, trains=command[0] == "train")


def array_script(runs: Sequence[tuple[Sequence[str], Path]], gpus: int) -> str:
    """Each is a `train` command for one node, and the file for its output."""
    cases = "".join(
        f"    {number}) exec >>{shlex.quote(str(log.absolute()))} 2>&1; set -- {_program(command)} ;;\n"
        for number, (command, log) in enumerate(runs)
    )
    # One task's SLURM_JOB_ID is the array's own, and would requeue them all.
    setup = f'job="${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"\ncase "$SLURM_ARRAY_TASK_ID" in\n{cases}esac\n'
    return f"{_HEADING}#SBATCH --array=0-{len(runs) - 1}\n{_tasks(setup, 1, gpus, trains=True)}"


def plain_script(command: Sequence[str]) -> str:
    """For one process that needs no GPU."""
    return f"{_HEADING}exec {_program(command)}\n"


def submit_stages(stages: Sequence[Sequence[str]], sbatch_options: Sequence[str]) -> None:
    """Each stage's scripts wait for the stage before to succeed. The last stage's wait only for it to end."""
    jobs: list[str] = []
    for number, scripts in enumerate(stages, start=1):
        condition = ":".join(["afterany" if number == len(stages) else "afterok", *jobs])
        waiting = [f"--dependency={condition}", "--kill-on-invalid-dep=yes"] if jobs else []
        jobs = []
        for script in scripts:
            jobs.append(_submit(script, [*sbatch_options, *waiting]))
            print(f"submitted job {jobs[-1]}", flush=True)


def _submit(script: str, sbatch_options: Sequence[str]) -> str:
    """Returns the job's number."""
    if not shutil.which("sbatch"):
        raise InputError("this needs Slurm, and there is no sbatch on the PATH. --dry_run prints the script")
    command = ["sbatch", "--parsable", *sbatch_options]
    result = subprocess.run(command, input=script, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        raise InputError(f"sbatch refused the job, with status {result.returncode}")
    return result.stdout.strip().partition(";")[0]


def _program(command: Sequence[str]) -> str:
    return shlex.join(own_program(*command))


def _tasks(setup: str, nodes: int, gpus_per_node: int, *, trains: bool) -> str:
    """`setup` names the job, and makes the program the script's arguments."""
    task = "trap '' TERM; " * trains + _TASK
    return f"""#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node={gpus_per_node}
#SBATCH --gpus-per-node={gpus_per_node}
{_REQUEUEING * trains}set -eu
{setup}first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export {COORDINATOR}="$first_node:$((20000 + SLURM_JOB_ID % 10000))" {PROCESSES}="$SLURM_NTASKS"
srun --kill-on-bad-exit=1 bash -c {shlex.quote(task)} task "$@" || {{
    status=$?
{_REQUEUE * trains}    echo "sparsereel: a process failed, so the others were stopped" >&2
    exit $status
}}
"""

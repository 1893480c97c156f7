"""Runs commands through Slurm, as one process for each GPU: one across nodes, or many as an array."""

import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from sparsereel.errors import InputError
from sparsereel.launch.joining import COORDINATOR, PROCESSES, RANK, own_program
from sparsereel.planning.host import GIB

# Run by each task, with the command as its arguments, so that no shell reads the command twice.
_TASK = f'{RANK}="$SLURM_PROCID" JAX_LOCAL_DEVICE_IDS="$SLURM_LOCALID" exec "$@"'

_HEADING = "#!/bin/bash\n#SBATCH --job-name=sparsereel\n"
_CPUS_PER_TASK = 8  # for the compiler, the data, the checkpoints and NCCL. GPU nodes seldom have fewer for each GPU
_PLAIN_JOB_BYTES = 8e9
# An option on sbatch's command line overrides the same one in a script, but sbatch refuses both forms of a request.
# So each of our requests gives way to the options, and the variables, that match its pattern.
_GIVES_WAY_TO = {
    "--cpus-per-task": re.compile(r"--cpus-per-g|SBATCH_CPUS_PER_GPU$"),
    "--mem": re.compile(r"--mem-per-|SBATCH_MEM_PER_(CPU|GPU|NODE)$"),
}
_WARNING_SECONDS = 300  # before the time limit, for a step and a save
_REQUEUE_OPTIONS = f"""#SBATCH --requeue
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


def batch_script(command: Sequence[str], nodes: int, gpus_per_node: int, node_bytes: float = 0) -> str:
    """Returns the script that runs one command. It asks for `node_bytes` of each node's memory, or with 0 for all."""
    setup = f'job="$SLURM_JOB_ID"\nset -- {_program(command)}\n'
    return _HEADING + _tasks(setup, nodes, gpus_per_node, node_bytes, trains=command[0] == "train")


def array_script(runs: Sequence[tuple[Sequence[str], Path]], gpus: int, node_bytes: float = 0) -> str:
    """Returns the script of an array. Each run is a `train` command for one node, and the file for its output.

    Each asks for `node_bytes` of its node's memory, or with 0 for all.
    """
    cases = "".join(
        f"    {number}) exec >>{shlex.quote(str(log.absolute()))} 2>&1; set -- {_program(command)} ;;\n"
        for number, (command, log) in enumerate(runs)
    )
    # One task's SLURM_JOB_ID is the array's own, and would requeue them all.
    setup = f'job="${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"\ncase "$SLURM_ARRAY_TASK_ID" in\n{cases}esac\n'
    return f"{_HEADING}#SBATCH --array=0-{len(runs) - 1}\n{_tasks(setup, 1, gpus, node_bytes, trains=True)}"


def plain_script(command: Sequence[str]) -> str:
    """Returns the script for one small process that needs no GPU."""
    return f"{_HEADING}{_requests(1, _PLAIN_JOB_BYTES)}exec {_program(command)}\n"


def giving_way(script: str, sbatch_options: Sequence[str]) -> str:
    """Returns the script without its request for CPUs or memory, if the user has made that request in another form."""
    for ours, theirs in _GIVES_WAY_TO.items():
        if any(theirs.match(given) for given in (*sbatch_options, *os.environ)):
            script = re.sub(f"#SBATCH {ours}=.*\n", "", script, count=1)
    return script


def submit_stages(stages: Sequence[Sequence[str]], sbatch_options: Sequence[str]) -> None:
    """Submits the scripts to Slurm, stage after stage.

    Each stage's scripts wait for the stage before to succeed. The last stage's wait only for it to end.
    """
    jobs: list[str] = []
    for number, scripts in enumerate(stages, start=1):
        condition = ":".join(["afterany" if number == len(stages) else "afterok", *jobs])
        waiting = [f"--dependency={condition}", "--kill-on-invalid-dep=yes"] if jobs else []
        jobs = []
        for script in scripts:
            jobs.append(_submit(giving_way(script, sbatch_options), [*sbatch_options, *waiting]))
            print(f"submitted job {jobs[-1]}", flush=True)


def _submit(script: str, sbatch_options: Sequence[str]) -> str:
    """Submits one script, and returns the job's number."""
    if not shutil.which("sbatch"):
        raise InputError("this needs Slurm, and there is no sbatch on the PATH. --dry_run prints the script")
    command = ["sbatch", "--parsable", *sbatch_options]
    result = subprocess.run(command, input=script, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        raise InputError(f"sbatch refused the job, with status {result.returncode}")
    return result.stdout.strip().partition(";")[0]


def _program(command: Sequence[str]) -> str:
    return shlex.join(own_program(*command))


def _requests(cpus_per_task: int, node_bytes: float) -> str:
    return f"#SBATCH --cpus-per-task={cpus_per_task}\n#SBATCH --mem={math.ceil(node_bytes / GIB)}G\n"


def _tasks(setup: str, nodes: int, gpus_per_node: int, node_bytes: float, *, trains: bool) -> str:
    """Returns all but a script's heading. `setup` names the job, and makes the program the script's arguments."""
    task = f"trap '' TERM; {_TASK}" if trains else _TASK
    requeue_options, requeue = (_REQUEUE_OPTIONS, _REQUEUE) if trains else ("", "")
    return f"""#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node={gpus_per_node}
#SBATCH --gpus-per-node={gpus_per_node}
{_requests(_CPUS_PER_TASK, node_bytes)}{requeue_options}set -eu
{setup}first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export {COORDINATOR}="$first_node:$((20000 + SLURM_JOB_ID % 10000))"
# Slurm 23.02.3 and 23.02.4 leave SLURM_NTASKS unset.
tasks=$((${{SLURM_JOB_NUM_NODES:-{nodes}}} * ${{SLURM_NTASKS_PER_NODE:-{gpus_per_node}}}))
export {PROCESSES}="${{SLURM_NTASKS:-$tasks}}"
# From Slurm 22.05, srun does not inherit the job's --cpus-per-task.
if [ -n "${{SLURM_CPUS_PER_TASK:-}}" ]; then export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"; fi
srun --kill-on-bad-exit=1 bash -c {shlex.quote(task)} task "$@" || {{
    status=$?
{requeue}    echo "sparsereel: a process failed, so the others were stopped" >&2
    exit $status
}}
"""

"""Runs one command across Slurm nodes, as one process for each GPU."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from sparsereel.errors import InputError
from sparsereel.launch.joining import COORDINATOR, PROCESSES, RANK

# Run by each task, with the command as its arguments, so that no shell reads the command twice.
_TASK = f'{RANK}="$SLURM_PROCID" JAX_LOCAL_DEVICE_IDS="$SLURM_LOCALID" exec "$@"'

_WARNING_SECONDS = 300  # before the time limit, for a step and a save
_REQUEUEING = f"""#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@{_WARNING_SECONDS}
# Only the training loop heeds SIGTERM, so status 143 means that a step was saved.
trap '' TERM
"""
# A job that was cancelled or preempted is no longer running. Slurm requeues the latter by itself.
_REQUEUE = """    if [ $status = 143 ]; then
        if [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
            echo "sparsereel: saved, so job $SLURM_JOB_ID goes back into the queue" >&2
            scontrol requeue "$SLURM_JOB_ID"
        fi
        exit $status
    fi
"""


def batch_script(command: Sequence[str], nodes: int, gpus_per_node: int) -> str:
    trains = command[0] == "train"
    task = "trap '' TERM; " * trains + _TASK
    return f"""#!/bin/bash
#SBATCH --job-name=sparsereel
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node={gpus_per_node}
#SBATCH --gpus-per-node={gpus_per_node}
{_REQUEUEING * trains}set -eu
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export {COORDINATOR}="$first_node:$((20000 + SLURM_JOB_ID % 10000))" {PROCESSES}="$SLURM_NTASKS"
srun --kill-on-bad-exit=1 bash -c {shlex.quote(task)} task \\
    {shlex.join([sys.executable, "-m", "sparsereel", *command])} || {{
    status=$?
{_REQUEUE * trains}    echo "sparsereel: a process failed, so the others were stopped" >&2
    exit $status
}}
"""


def submit(script: str, sbatch_options: Sequence[str]) -> None:
    if not shutil.which("sbatch"):
        raise InputError("--nodes needs Slurm, and there is no sbatch on the PATH. --dry_run prints the script")
    if status := subprocess.run(["sbatch", *sbatch_options], input=script, text=True, check=False).returncode:
        raise InputError(f"sbatch refused the job, with status {status}")

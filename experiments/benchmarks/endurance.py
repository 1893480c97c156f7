"""sparsereel bench endurance [--config=smoke] [--config.steps=5000]

Trains for long, with checkpoints, validation and sample videos, and gives the step time and the process's memory in
each tenth of the run. A warm-up of the predictors, whose steps train no model, is left out.
"""

import json
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from absl import flags

from sparsereel.analysis import read_metrics
from sparsereel.errors import InputError
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import report
from sparsereel.launch.joining import own_program

_DEFAULTS = ["--config.steps=5000", "--config.checkpoint.every=100", "--config.validation.sample_every=250"]
_PARTS, _POLL_SECONDS = 10, 0.1


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options, default="smoke")
    report.define_out(options)
    overrides = [*_DEFAULTS, *command_line.parse(options, arguments, __doc__)]
    config = command_line.load_config(options.config, overrides)
    steps, warmup_steps = config.steps, config.schedule.warmup_steps
    if not config.schedule.trains_model(steps):
        raise InputError(f"steps={steps} ends within predictor.warmup_steps={warmup_steps}: no step would be timed")
    with tempfile.TemporaryDirectory() as workdir:
        memory = _train([f"--config={options.config}", *overrides, "--config.log_every=1"], Path(workdir))
        seconds = [row["step_seconds"] for row in read_metrics(workdir)]
    parts, size = [], math.ceil((steps - warmup_steps) / _PARTS)
    for done in range(warmup_steps, steps, size):
        last = min(done + size, steps)
        held = [resident for step, resident in memory if done <= step <= last] or [memory[-1][1]]
        part = {"last_step": last, "step_ms": 1e3 * statistics.median(seconds[done:last])}
        part["memory_gb"] = statistics.median(held) / 1e9
        parts.append(part)
        print("to step {last_step:,}: {step_ms:.1f} ms a step, {memory_gb:.3f} GB".format_map(part))
    report.finish(options, {"medians": parts})


def _train(arguments: list[str], workdir: Path) -> list[tuple[int, int]]:
    """Trains in a process of its own, and returns samples of its steps done and its resident bytes."""
    command = own_program("train", *arguments, f"--workdir={workdir}")
    process, memory, log = psutil.Popen(command, stdout=subprocess.DEVNULL), [], workdir / "metrics.jsonl"
    while process.poll() is None:
        size = process.memory_info().rss
        if size and log.exists():
            memory.append((_last_step(log), size))
        time.sleep(_POLL_SECONDS)
    if process.returncode:
        raise InputError(f"train ended with status {process.returncode}")
    return memory


def _last_step(log: Path) -> int:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 20_000))
        rows = file.read().split(b"\n")[1:-1]
    return json.loads(rows[-1])["step"] if rows else 0

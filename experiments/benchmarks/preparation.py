"""sparsereel bench prepare [--config=demo_gpu] [--clips=1,200,2000]

Times the `prepare` command on generated clips, from an empty cache and then again with nothing changed, and follows
the memory of its processes. The run on one clip shows what starting costs.
"""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from absl import flags

from sparsereel.data import DataConfig, write_video
from sparsereel.errors import InputError
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import report
from sparsereel.launch.joining import own_program

_POLL_SECONDS = 0.05


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options, default="demo_gpu")
    flags.DEFINE_list("clips", "1,200,2000", "Runs once on each of these numbers of clips.", flag_values=options)
    report.define_out(options)
    overrides = command_line.parse(options, arguments, __doc__)
    counts = sorted(report.numbers(options, "clips", int, lambda count: count > 0, "positive whole numbers"))
    data, rows = command_line.load_config(options.config, overrides).data, []
    with tempfile.TemporaryDirectory() as name:
        for written, count in zip([0, *counts], counts, strict=False):
            for number in range(written, count):
                _write_clip(Path(name) / f"{number:06}.mp4", number, data)
            with tempfile.TemporaryDirectory() as out:
                command = [f"--config={options.config}", *overrides, f"--videos={name}", f"--out={out}/prepared"]
                (seconds, peak), (again, _) = (_prepare(command, cache=out) for _ in range(2))
            rows.append({"clips": count, "seconds": seconds, "unchanged_seconds": again, "peak_gb": peak / 1e9})
            print(f"{count:,} clips: {seconds:.1f} s, {peak / 1e9:.3f} GB; unchanged, {again:.1f} s", flush=True)
    report.save(options, {"runs": rows})


def _write_clip(path: Path, number: int, data: DataConfig) -> None:
    """Writes a clip with pixels and a caption of its own, since equal clips would be prepared only once."""
    scene = np.random.default_rng(number).integers(256, size=(data.height // 8 + 1, data.width // 8 + 1, 3), dtype="u1")
    scene = scene.repeat(8, 0).repeat(8, 1)[: data.height, : data.width]
    write_video(path, np.stack([np.roll(scene, frame, axis=1) for frame in range(data.frames)]), fps=data.fps)
    path.with_suffix(".txt").write_text(f"Coloured squares drift to the right, take {number}.")


def _prepare(arguments: list[str], cache: str) -> tuple[float, int]:
    """Runs `prepare`, and returns its seconds and the most bytes that it held."""
    started, peak = time.perf_counter(), 0
    command, environment = own_program("prepare", *arguments), {"SPARSEREEL_CACHE": cache}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=os.environ | environment, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(process.pid)
                peak = max(peak, sum(member.memory_info().rss for member in (parent, *parent.children())))
            time.sleep(_POLL_SECONDS)
        if process.returncode:
            log.seek(0)
            raise InputError(f"prepare failed: {log.read()[-1000:]}")
    return time.perf_counter() - started, peak

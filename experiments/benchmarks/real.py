"""sparsereel bench real [--densities=0.0625,0.125,0.25] [--calibrate_on=A.mp4] [--measure_on=B.mp4]

Measures the drop-in's relative error on V-JEPA 2, a published video transformer with full attention over 8,192 tokens.
It calibrates a pattern for each head on one clip, and measures on another, beside plain mean pooling in cubes.

  attention  the error of each layer's attention on the dense model's inputs, averaged over the layers
  features   the error of the encoder's output, with every layer sparse

It needs torch and transformers in this Python, and downloads 1.3 GB. On a CPU it takes about half an hour.
"""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from sparsereel.data import read_clip
from sparsereel.errors import InputError, require_positive
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import report
from sparsereel.experiments.configs import BUNDLED_CLIPS


def main(arguments: list[str]) -> None:
    options, bundled = flags.FlagValues(), Path(BUNDLED_CLIPS)
    flags.DEFINE_string("model", "facebook/vjepa2-vitl-fpc64-256", "Names V-JEPA 2's weights.", options)
    flags.DEFINE_string("calibrate_on", str(bundled / "box_in_hand.mp4"), "Calibrates on this clip.", options)
    flags.DEFINE_string("measure_on", str(bundled / "cockatoo.mp4"), "Measures on this clip.", options)
    flags.DEFINE_float("fps", 16, "Takes frames at this rate.", flag_values=options)
    flags.DEFINE_list("densities", "0.0625,0.125,0.25", "Measures at these mean densities.", flag_values=options)
    report.define_out(options)
    if command_line.parse(options, arguments, __doc__):
        raise InputError("this benchmark takes no config")
    densities = report.numbers(options, "densities", float, lambda density: 0 < density <= 1, "shares in (0, 1]")
    require_positive("", options, "fps")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InputError("bench real needs torch and transformers in this Python: install sparsereel's wan extra")
    from sparsereel.experiments.benchmarks import real_errors

    encoder = real_errors.load_encoder(options.model)
    size = {"frames": encoder.config.frames_per_clip, **dict.fromkeys(("height", "width"), encoder.config.crop_size)}
    clips = [read_clip(path, fps=options.fps, **size) for path in (options.calibrate_on, options.measure_on)]
    rows: list[dict[str, Any]] = []
    print(f"{'density':>8}  {'pattern':14}{'attention':>10}{'features':>10}")
    for row in real_errors.errors(encoder, *clips, densities=densities):
        rows.append(row := row | {"attention": float(np.mean(row["layers"]))})
        print("{density:8.4f}  {pattern:14}{attention:10.3f}{features:10.3f}".format_map(row), flush=True)
        report.save(options, {"rows": rows})
    report.finish(options, {"rows": rows})

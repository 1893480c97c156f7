"""sparsereel parity --config=C --config.model.pretrained=P
sparsereel parity --workdir=DIR --exported=PATH

Checks that diffusers gives what we give, from a pretrained model or from a run's export: the encoded prompt, the
transformer's output, the sampler's latents and the frames. It runs a small video in float32, with dense attention,
and also reports the first step's error in bfloat16 and in FP8.
If `sample` would attend sparsely, it also compares that with dense attention, at the run's own size.
Diffusers runs on the CPU, and holds the whole pipeline in memory.
"""

import math
import sys

from absl import flags

from pallas_kernels import fp8
from sparsereel.analysis import parity
from sparsereel.errors import InputError
from sparsereel.experiments import command_line, model_flags

_ADVICE = (
    ", only because it reads every key and this run does not. Judge the export with `sample "
    "--attention=dense`, and give `parity` --config.attention.kind=dense. A run with sparsity.dense_finish ends dense"
)


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    model_flags.define(options)
    flags.DEFINE_string("exported", None, "Names the folder or LoRA file that `export` wrote from --workdir.", options)
    overrides = command_line.parse(options, arguments, __doc__)
    if (options.workdir is None) != (options.exported is None):
        raise InputError("--workdir and --exported go together")
    config = model_flags.read("parity", options, overrides, parity.SETTINGS)
    differences = parity.compare_with_diffusers(
        config, options.workdir, options.exported or "", command_line.overridden_keys(overrides)
    )
    for found in differences:
        limit = f"limit {found.limit:.1e}" if found.limit < math.inf else "the error's share of the norm, with no limit"
        verdict = "DIFFERS" if not found.passes else "ok" if found.limit < math.inf else ""
        print(f"{verdict:8}{found.what}: {found.largest:.1e} ({limit})")
    if reason := fp8.unsupported_device_reason():
        print(f"FP8 was not measured: {reason}")
    if not all(found.passes for found in differences):
        sys.exit(f"sparsereel: diffusers gives another result{_ADVICE if _is_attention_alone(differences) else ''}")


def _is_attention_alone(differences: list[parity.Difference]) -> bool:
    return all(found.passes or found.is_of_attention for found in differences)

"""sparsereel export --workdir=DIR --out=PATH --format=diffusers|lora

Writes a run's newest weights as a diffusers folder, with any LoRA merged, or as one LoRA file that diffusers and
ComfyUI read. Any predictor goes into a file beside them.
"""

from absl import flags

from sparsereel.errors import InputError
from sparsereel.experiments import command_line
from sparsereel.training import RunConfig, export


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    flags.DEFINE_string("workdir", None, "A training run's folder.", options)
    flags.DEFINE_string("out", None, "A new folder for diffusers, or a .safetensors file for lora.", options)
    flags.DEFINE_string("format", None, "diffusers or lora.", options)
    flags.DEFINE_string("dtype", "float32", "Of the blocks' matrices, or bfloat16.", options)
    overrides = command_line.parse(options, arguments, __doc__)
    if others := command_line.overridden_keys(overrides) - {"model.pretrained"}:
        raise InputError(f"export takes the run as it is, so --config.{min(others)} would have no effect")
    moved = command_line.override(RunConfig(), overrides).model.pretrained
    export(options.workdir, options.out, format=options.format, dtype=options.dtype, pretrained=moved)
    print(f"wrote {options.out}")

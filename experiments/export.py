"""sparsereel export --workdir=DIR --out=PATH --format=diffusers|lora|weights|predictor

Writes a run's newest weights as a diffusers folder, with any LoRA merged, as one LoRA file that diffusers and ComfyUI
read, or as one file of weights for model.init_from. Any predictor goes into a file beside them. If the run's pretrained
model or encoders have moved, name them with --config.model.pretrained, --config.data.vae,
--config.data.text_encoder and --config.data.image_encoder. Two experts get a file each.
Only the same run's exports are replaced, unless --overwrite is given.
"""

from absl import flags

from sparsereel.config.effects import require_effect
from sparsereel.experiments import command_line
from sparsereel.training import RunConfig, export


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    flags.DEFINE_string("workdir", None, "Names the training run's folder.", options, required=True)
    flags.DEFINE_string(
        "out", None, "Names a new folder for diffusers, or else a .safetensors file.", options, required=True
    )
    flags.DEFINE_string("format", None, "Chooses diffusers, lora, weights or predictor.", options, required=True)
    flags.DEFINE_string("dtype", "float32", "Stores the blocks' matrices as float32 or bfloat16.", options)
    flags.DEFINE_integer("step", None, "Exports what was saved at this step, and not the newest.", 1, None, options)
    command_line.define_overwrite(options)
    overrides = command_line.parse(options, arguments, __doc__)
    require_effect(command_line.overridden_keys(overrides), "export")
    given = command_line.override(RunConfig(), overrides)
    encoders = {name: getattr(given.data, name) for name in ("vae", "text_encoder", "image_encoder")}
    written = export(
        options.workdir,
        options.out,
        format=options.format,
        dtype=options.dtype,
        step=options.step,
        overwrite=options.overwrite,
        pretrained=given.model.pretrained,
        **encoders,
    )
    for path in written:
        print(f"wrote {path}")

"""sparsereel sample --workdir=DIR --prompt=TEXT [--image=FILE] --out=FILE.mp4
sparsereel sample --config=C --config.model.pretrained=P --prompts=FILE --out=DIR

Makes videos from a run's newest checkpoint, or from a pretrained model. --config.KEY=VALUE overrides the sampler
(steps, guidance, solver, schedule and more), flow.shift, the size, the attention, the mesh and offload. A
file that sparsereel did not sample is not replaced, unless --overwrite is given.
"""

import itertools
import os
from pathlib import Path

from absl import flags

from sparsereel.config.effects import require_effect
from sparsereel.data.captions.prompts import Prompt, read_prompts
from sparsereel.data.video.writer import check_video_path, write_video
from sparsereel.errors import InputError, no_effect
from sparsereel.experiments import command_line, model_flags
from sparsereel.model.wan.lora_file import LoraSource
from sparsereel.ownership import MARK, is_our_video, refuse_to_replace
from sparsereel.parallel.processes import is_leader
from sparsereel.sampling.requests import Request, checked_request
from sparsereel.sampling.videos import Frames, sample_videos
from sparsereel.training import RunConfig

_LONGEST_NAME = 255  # bytes, on the usual file systems


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    model_flags.define(options)
    flags.DEFINE_string("prompt", None, "Says what the video should show. Give either this or --prompts.", options)
    flags.DEFINE_string("prompts", None, "Names a .txt file with a prompt a line, or a CSV or JSON table.", options)
    flags.DEFINE_string(
        "out",
        None,
        "Names the video file to write. With --prompts it is a folder, or a file name that is then numbered.",
        options,
        required=True,
    )
    flags.DEFINE_integer("seed", None, "Chooses the noise. By default it is the config's seed.", flag_values=options)
    flags.DEFINE_integer("step", None, "Samples what the run saved at this step, and not its newest.", 1, None, options)
    flags.DEFINE_multi_string(
        "lora", [], "Merges in a LoRA, as FILE or FILE:STRENGTH. For one of two experts, add @high or @low", options
    )
    flags.DEFINE_string("image", None, "Names the video's first frame, for an image-to-video model.", options)
    flags.DEFINE_string("last_image", None, "Names the video's last frame, for a model that takes one.", options)
    flags.DEFINE_integer(
        "vbench",
        None,
        "Makes so many videos of each of --prompts, named as VBench reads them. It takes 5.",
        1,
        None,
        options,
    )
    command_line.define_overwrite(options)
    overrides = command_line.parse(options, arguments, __doc__)
    if (options.prompt is None) == (options.prompts is None):
        raise InputError("this command needs either --prompt or --prompts")
    out = Path(options.out).expanduser()
    prompts = [Prompt(options.prompt, {})] if options.prompts is None else read_prompts(options.prompts)
    if options.vbench is None:
        files = [out] if options.prompts is None else _numbered(out, len(prompts))
    elif options.prompts is None:
        raise no_effect("--vbench", "it names the videos of --prompts")
    else:
        prompts, files = _for_vbench(out, prompts, options.vbench)
    check_video_path(files[0])
    if not options.overwrite:
        refuse_to_replace(files, is_our_video)
    given = command_line.overridden_keys(overrides)
    if options.seed is not None and "seed" in given:
        raise no_effect("--config.seed", "--seed takes its place")
    config = model_flags.read("sample", options, overrides)
    config = config if options.seed is None else config.changed({"seed": options.seed})
    for name in ("image", "last_image"):
        if options[name].value is not None and all(getattr(prompt, name) for prompt in prompts):
            raise no_effect(f"--{name}", "every prompt names its own")
    requests = [_request(config, prompt, options, given) for prompt in prompts]

    if options.vbench is not None:  # each video has its own noise
        requests = [
            own._replace(config=own.config.changed({"seed": own.config.seed + n})) for n, own in enumerate(requests)
        ]

    def save(number: int, frames: Frames) -> None:
        write_video(files[number], frames, fps=requests[number].config.data.fps, comment=MARK)
        print(f"wrote {files[number]}", flush=True)

    loras = list(map(LoraSource.parse, options.lora))
    sample_videos(options.workdir, requests, save, given, decodes=is_leader(), step=options.step, loras=loras)


def _numbered(out: Path, count: int) -> list[Path]:
    """Returns a numbered file for each of `count` videos, in the folder `out` or named after the file `out`."""
    if out.suffix and not out.is_dir():
        return [out.with_stem(f"{out.stem}_{number:03}") for number in range(count)]
    if out.is_file():
        raise InputError(f"{out} is a file, and not a folder for the videos")
    return [out / f"{number:03}.mp4" for number in range(count)]


def _for_vbench(out: Path, prompts: list[Prompt], count: int) -> tuple[list[Prompt], list[Path]]:
    """Returns each distinct prompt `count` times, and for each a file in the folder `out`, named PROMPT-INDEX.mp4."""
    if out.is_file():
        raise InputError(f"{out} is a file, and not a folder for the videos")
    distinct: dict[str, Prompt] = {}
    for prompt in prompts:
        if distinct.setdefault(prompt.text, prompt) != prompt:
            raise InputError(
                f"two rows have the prompt {prompt.text!r:.60} with other settings, and would share a file"
            )
        if "/" in prompt.text or "\0" in prompt.text or len(os.fsencode(f"{prompt.text}-{count}.mp4")) > _LONGEST_NAME:
            raise InputError(f"VBench names a video by its prompt, and {prompt.text!r:.60} is too long or has a slash")
    pairs = list(itertools.product(distinct.values(), range(count)))
    return [prompt for prompt, _ in pairs], [out / f"{prompt.text}-{index}.mp4" for prompt, index in pairs]


def _request(config: RunConfig, prompt: Prompt, options: flags.FlagValues, given: set[str]) -> Request:
    """Returns the request with any settings and images that the prompt's row gives."""
    try:
        own = config.changed(prompt.settings)
        if own.sampler.has_levels:
            require_effect(prompt.settings.keys() - {"sampler.negative_prompt"}, "sample", own)
        keeps_size = bool({"data.height", "data.width"} & {*given, *prompt.settings})
        images = prompt.image or options.image, prompt.last_image or options.last_image
        return checked_request(prompt.text, own, *images, keeps_size=keeps_size)
    except InputError as error:
        raise InputError(f"for the prompt {prompt.text!r:.60}: {error}") from error

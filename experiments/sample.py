"""sparsereel sample --workdir=DIR --prompt=TEXT [--image=FILE] --out=FILE.mp4
sparsereel sample --config=C --config.model.pretrained=P --prompts=FILE --out=DIR

Makes videos from a run's newest checkpoint, or from a pretrained model. --config.KEY=VALUE overrides the sampler
(steps, guidance, solver, schedule and more), flow.shift, the size, the attention, the mesh and offload. A
file that sparsereel did not sample is not replaced, unless --overwrite is given.
"""

from pathlib import Path

from absl import flags

from sparsereel.config.effects import require_effect
from sparsereel.data.captions.prompts import Prompt, read_prompts
from sparsereel.data.video.writer import check_video_path, write_sample
from sparsereel.encoders.running import Frames
from sparsereel.errors import InputError, no_effect
from sparsereel.experiments import command_line, model_flags, sample_files
from sparsereel.files import check_writable
from sparsereel.model.wan.lora_source import LoraSource
from sparsereel.ownership import is_our_video, refuse_to_replace
from sparsereel.parallel.processes import is_leader
from sparsereel.sampling.loading import attention_settings
from sparsereel.sampling.requests import Request, checked_request, from_video
from sparsereel.sampling.sampler import Sampler
from sparsereel.sampling.side_by_side import side_by_side
from sparsereel.training import RunConfig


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
    flags.DEFINE_list(
        "step",
        None,
        "Samples what the run saved at this step, and not its newest. With several, such as 8,16,24, each video gets "
        "its step in its name, and --out shows them side by side.",
        flag_values=options,
    )
    flags.DEFINE_string(
        "attention",
        None,
        "Attends with every key (dense), as the run learned to (learned), or at a density such as 0.1. By default "
        "every save is sampled as its run ends.",
        options,
    )
    flags.DEFINE_multi_string(
        "lora", [], "Merges in a LoRA, as FILE or FILE:STRENGTH. For one of two experts, add @high or @low", options
    )
    flags.DEFINE_string("image", None, "Names the video's first frame, for an image-to-video model.", options)
    flags.DEFINE_string("last_image", None, "Names the video's last frame, for a model that takes one.", options)
    flags.DEFINE_string("video", None, "Starts from this clip, in the place of pure noise.", options)
    flags.DEFINE_float(
        "strength", None, "Takes this share of the steps from --video, by default 0.6.", flag_values=options
    )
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
    overrides += _attention_overrides(options.attention, command_line.overridden_keys(overrides))
    if (options.prompt is None) == (options.prompts is None):
        raise InputError("this command needs either --prompt or --prompts")
    out = Path(options.out).expanduser()
    prompts = [Prompt(options.prompt, {})] if options.prompts is None else read_prompts(options.prompts)
    if options.vbench is None:
        files = (
            [out] if options.prompts is None else [sample_files.numbered(options.out, n) for n in range(len(prompts))]
        )
    elif options.prompts is None:
        raise no_effect("--vbench", "it names the videos of --prompts")
    else:
        prompts, files = sample_files.for_vbench(out, prompts, options.vbench)
    steps = _steps(options)
    by_step = [sample_files.of_step(file, step) for step in steps for file in files] if len(steps) > 1 else files
    check_video_path(files[0])
    check_writable(files[0].parent)
    if not options.overwrite:
        refuse_to_replace([*files, *by_step], is_our_video)
    given = command_line.overridden_keys(overrides)
    if options.seed is not None and "seed" in given:
        raise no_effect("--config.seed", "--seed takes its place")
    config = model_flags.read("sample", options, overrides)
    config = config if options.seed is None else config.changed({"seed": options.seed})
    for name in ("image", "last_image"):
        if options[name].value is not None and all(getattr(prompt, name) for prompt in prompts):
            raise no_effect(f"--{name}", "every prompt names its own")
    requests = [_request(config, prompt, options, overrides) for prompt in prompts]

    if options.vbench is not None:  # each video has its own noise
        requests = [
            own._replace(config=own.config.changed({"seed": own.config.seed + n})) for n, own in enumerate(requests)
        ]

    loras = tuple(map(LoraSource.parse, options.lora))
    requests = [request._replace(step=step, loras=loras) for step in steps for request in requests]

    def write(file: Path, request: Request, frames: Frames) -> None:
        write_sample(file, frames, fps=request.config.data.fps, prompt=request.prompt, seed=request.config.seed)
        print(f"wrote {file}", flush=True)

    def save(number: int, frames: Frames) -> None:
        write(by_step[number], requests[number], frames)
        if number == 0 and options.prompts is not None and options.vbench is None:
            sample_files.set_aside_longer_list(options.out, len(files))
        if len(steps) > 1 and (place := number - len(by_step) + len(files)) >= 0:  # It is this prompt's last.
            labelled = {f"step {step}": sample_files.of_step(files[place], step) for step in steps}
            write(files[place], requests[number], side_by_side(labelled, requests[number].config.data))

    sampler = Sampler(
        options.workdir, config=config, step=steps[0], loras=loras, is_reused=len(files) > 1, is_resolved=True
    )
    sampler.sample_all(requests, save if is_leader() else None)


def _steps(options: flags.FlagValues) -> list[int | None]:
    """Returns the saves to sample, where None is the newest."""
    if options.step is None:
        return [None]
    if not options.step or not all(step.isdecimal() and int(step) for step in options.step):
        raise InputError(f"--step must list steps from 1 up, such as 8,16,24, and not {','.join(options.step)!r}")
    if len(options.step) > 1 and options.vbench is not None:
        raise InputError("--vbench names its videos by their prompts alone, so it takes one --step")
    return list(dict.fromkeys(map(int, options.step)))


def _attention_overrides(attention: str | None, given: set[str]) -> list[str]:
    """Returns the config overrides that `--attention` stands for."""
    if attention is None:
        return []
    if both := given & {"sampler.attention", "sparsity.density"}:
        raise no_effect(min(both), "--attention takes its place")
    return [f"--config.{key}={value}" for key, value in attention_settings(attention).items()]


def _request(config: RunConfig, prompt: Prompt, options: flags.FlagValues, overrides: list[str]) -> Request:
    """Returns the request with any settings and images that the prompt's row gives."""
    given = command_line.overridden_keys(overrides)
    size = [f"--config.{key}={value}" for key, value in prompt.settings.items() if key in ("data.height", "data.width")]
    try:
        if size and options.config:  # A model's own shift depends on the size.
            shift = command_line.load_config(options.config, [*overrides, *size], stored=()).flow.shift
            config = config.changed({"flow.shift": shift})
        own = config.changed(prompt.settings)
        if own.sampler.has_levels:
            require_effect(prompt.settings.keys() - {"sampler.negative_prompt"}, "sample", own)
        keeps_size = bool({"data.height", "data.width"} & {*given, *prompt.settings})
        images = prompt.image or options.image, prompt.last_image or options.last_image
        request = checked_request(prompt.text, own, *images, keeps_size=keeps_size)
        return from_video(request, options.video, options.strength, {*given, *prompt.settings})
    except InputError as error:
        raise InputError(f"for the prompt {prompt.text!r:.60}: {error}") from error

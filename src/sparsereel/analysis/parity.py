"""Compares our text input, transformer, sampler and frames with diffusers', in float32 on a small video."""

import functools
import math
import os
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from pallas_kernels import fp8
from pallas_kernels.shapes import Float
from sparsereel.conditions import FIRST_FRAME, Conditions
from sparsereel.data.config import GIVEN_FRAMES_BY_COUNT
from sparsereel.diffusion.flow import TIMESTEPS
from sparsereel.encoders import load_vae
from sparsereel.encoders.folders import ImageEncoder, TextEncoder, Vae
from sparsereel.encoders.pipeline import PipelineEncoders
from sparsereel.encoders.running import Encoders
from sparsereel.engine.network import Network, Parameters
from sparsereel.errors import InputError
from sparsereel.files import write_json
from sparsereel.geometry.token_order import from_tokens, to_tokens
from sparsereel.model.blocks import in_patches
from sparsereel.model.config import EXPERTS
from sparsereel.model.wan.architecture import to_diffusers_config
from sparsereel.model.wan.checkpoint import BUNDLED, WanCheckpoint
from sparsereel.model.wan.experts import exported_as
from sparsereel.model.wan.pipeline import (
    INDEX,
    SCHEDULER,
    index_for_export,
    read_settings,
    scheduler_shift,
    scheduler_solver,
)
from sparsereel.runs.datasets import check_encoders
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.denoising import generate, random_noise, velocity_of
from sparsereel.sampling.loading import as_asked
from sparsereel.sampling.model import SampledModel
from sparsereel.sampling.requests import EncodedRequests, Request
from sparsereel.torch_scripts import script_command
from sparsereel.training import RunConfig

PROMPT = "A red kite circles above a windy beach."
# Three extents that differ would show a swapped axis.
SETTINGS: dict[str, object] = {
    "model.dtype": "float32",
    "model.fp8": False,
    "attention.kind": "dense",
    "attention.backend": "auto",
    "mesh.context": 1,
}
SETTINGS |= {"mesh.data": 1, "data.frames": 9, "data.height": 160, "data.width": 224, "sampler.steps": 5}


class Difference(NamedTuple):
    """Holds the largest difference between one of our results and diffusers', and the limit that it must meet."""

    what: str
    largest: float  # relative to diffusers' largest value, if that is above 1, or else a relative norm
    limit: float  # infinite for a figure that is only reported
    is_of_attention: bool = False  # whether it compares sparse attention with dense, and not us with diffusers

    @property
    def passes(self) -> bool:
        return self.largest <= self.limit


def compare_with_diffusers(
    config: RunConfig, workdir: str | None = None, exported: str = "", given: Collection[str] = ()
) -> list[Difference]:
    """Runs sparsereel and diffusers on the same prompt, images and noise, and returns their differences at each stage.

    With no `workdir`, both load `model.pretrained`. Otherwise sparsereel loads the run, and diffusers loads its
    `exported` folder or LoRA file. These stages attend densely. If the run's samples do not, that is one more.
    """
    model, sampler = SampledModel(workdir, config), config.sampler_in_effect
    check_encoders(config)
    if config.sampler.has_levels or sampler.solver == "fresh_noise" or config.model.loras:
        raise InputError("parity covers neither sampler.levels, sampler.schedule, fresh_noise nor model.loras")
    if sampler.guidance < 1 or (sampler.guidance == 1 and sampler.low_noise_guidance != 1):
        raise InputError("diffusers does not guide at a sampler.guidance of 1 or below, so the two cannot be compared")
    noise = np.random.default_rng(config.seed).standard_normal((1, *config.latent_size, config.model.channels), "f")
    with tempfile.TemporaryDirectory() as name:
        request = Request(PROMPT, config, _write_images(config, Path(name)))
        inputs = {"noise": noise, **({"images": request.pixels()} if request.images else {})}
        theirs = _run_diffusers(config, exported, given, inputs, Path(name))
        encoded = EncodedRequests(config, Encoders(reserved=math.inf, exact=True))
        encoded.add_texts([request])
        encoded.add_pictures([request])

    (wanted, negative), patch = encoded.conditions(request), config.model.patch
    of_attention = [] if workdir is None else differences_from_dense(workdir, config, given, wanted.per_sample["text"])
    load, tokens = functools.partial(model.load, config), to_tokens(jax.numpy.asarray(noise), patch)
    first_expert = model.first_network(config).config.model.expert
    velocity = velocity_of(*load(first_expert))(tokens, theirs["timestep"][None], in_patches(wanted, patch))
    latents = generate(config, load, wanted, negative, tokens)
    del model, load  # so that the device has room for the weights in other precisions
    frames = Encoders(exact=True).decode_video(Vae(config.encoded_data.vae), latents, "float32") / 255
    denoised = slice(1 if FIRST_FRAME in wanted.per_sample else 0, None)  # a pinned frame shows in the decoded ones
    return [
        _difference("the encoded prompt", wanted.per_sample["text"][0], theirs["text"], 1e-4),
        _difference("the transformer's output", from_tokens(velocity, config.grid, patch)[0], theirs["velocity"], 1e-4),
        _difference(
            f"the latents after {sampler.steps} {sampler.solver} steps",
            latents[denoised],
            theirs["latents"][denoised],
            1e-3,
        ),
        _difference("the decoded frames", frames, theirs["frames"], 1 / 255),
        decoding_error(config.encoded_data.vae, latents),
        *rounding_errors(config, workdir, tokens, in_patches(wanted, patch), theirs),
        *of_attention,
    ]


def decoding_error(vae: str, latents: Float[np.ndarray, "t y x C"]) -> Difference:
    """Returns the error of decoding in bfloat16, as a GPU does under that `model.dtype`, as a share of the range."""
    exact, rounded = (np.asarray(load_vae(vae, dtype).decode(latents[None])) for dtype in ("float32", "bfloat16"))
    error = float(np.sqrt(np.square(rounded - exact).mean())) / 2
    return Difference(f"the frames in bfloat16, at {-20 * math.log10(max(error, 1e-9)):.1f} dB", error, math.inf)


def rounding_errors(
    config: RunConfig, workdir: str | None, tokens: Any, conditions: Conditions, theirs: dict[str, np.ndarray]
) -> list[Difference]:
    """Returns the first step's error in bfloat16 and, where it can run, in FP8, as a share of the output's norm."""
    precisions = {"bfloat16": False} | ({} if fp8.unsupported_device_reason() else {"FP8": True})
    errors = []
    for name, is_fp8 in precisions.items():
        own = config.changed({"model.dtype": "bfloat16", "model.fp8": is_fp8})
        model = SampledModel(workdir, own)
        loaded = model.load(own, model.first_network(own).config.model.expert)
        velocity = velocity_of(*loaded)(tokens, theirs["timestep"][None], conditions)
        ours = np.asarray(from_tokens(velocity, config.grid, config.model.patch)[0])
        error = np.linalg.norm(ours - theirs["velocity"]) / np.linalg.norm(theirs["velocity"])
        errors.append(Difference(f"the transformer's output in {name}", float(error), math.inf))
        del model, loaded  # before the next copy of the weights arrives
    return errors


def differences_from_dense(
    workdir: str, config: RunConfig, given: Collection[str], text: Float[np.ndarray, "1 L text_dim"]
) -> list[Difference]:
    """Compares a first step as `sample` takes it, at the run's own size, with the same step under dense attention.

    Returns a difference for the model, or for each expert, unless it reads every key.
    """
    own = Workdir(workdir).read_config_for_inference().settings
    config = as_asked(config.changed({key: own[key] for key in SETTINGS if key not in given}), given)
    if config.is_dense:
        return []
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), config.condition_shapes(1))
    conditions = in_patches(Conditions({**blank.per_sample, "text": text}, blank.per_token), config.model.patch)
    model = SampledModel(workdir, config)

    def of_expert(expert: str) -> list[Difference]:
        network, parameters = model.load(config, expert)
        if (density := network.layer_density(parameters.pattern).mean()) == 1:
            return []
        dense = Network(network.config.changed({"attention.kind": "dense"}), network.mesh, training=False)
        highest = np.full(1, TIMESTEPS * network.config.model.level_range[1], np.float32)
        inputs = random_noise(network, config.seed), highest, conditions
        shown = velocity_of(network, parameters)(*inputs)
        exported = velocity_of(dense, Parameters(parameters.weights))(*inputs)
        whose = f"the {expert}-noise expert's output" if expert else "the output"
        found = _difference(f"{whose} at density {density:.2f}, as `sample` has it", shown, np.asarray(exported), 1e-4)
        return [found._replace(is_of_attention=True)]

    return [difference for expert in model.networks(config) for difference in of_expert(expert)]


def _difference(what: str, ours: Any, theirs: np.ndarray, limit: float) -> Difference:
    return Difference(what, float(abs(np.asarray(ours) - theirs).max() / max(abs(theirs).max(), 1)), limit)


def _write_images(config: RunConfig, folder: Path) -> tuple[Path, ...]:
    """Writes a picture of random colours for each frame that the model is given."""
    files = tuple(folder / f"{number}.png" for number in range(GIVEN_FRAMES_BY_COUNT.index(config.given_frames)))
    for number, file in enumerate(files):
        colours = np.random.default_rng(number).integers(256, size=(5, 7, 3), dtype=np.uint8)
        Image.fromarray(colours).resize((config.data.width, config.data.height)).save(file)
    return files


def _run_diffusers(
    config: RunConfig, exported: str, given: Collection[str], inputs: dict[str, np.ndarray], folder: Path
) -> dict[str, np.ndarray]:
    model, data, sampler = config.model, config.encoded_data, config.sampler_in_effect
    is_folder = bool(exported) and not exported.endswith(".safetensors")
    experts = EXPERTS if model.expert else ("",)
    checkpoints = [WanCheckpoint(exported if is_folder else model.pretrained, model.head_dim, (), e) for e in experts]
    loras = _lora_files(Path(exported).expanduser().absolute(), model.expert) if exported and not is_folder else {}
    pipeline, image_encoder = (
        checkpoints[0].pipeline,
        ImageEncoder(data.image_encoder).fetched() if model.image_dim else None,
    )
    vae, text_encoder, _ = PipelineEncoders(Vae(data.vae), TextEncoder(data.text_encoder), image_encoder).in_folders()
    # An export must say these things for itself.
    index = read_settings(pipeline, INDEX) if is_folder else {}
    index = index or index_for_export(None, model)
    case = {
        "transformers": [
            {"files": list(map(str, own.files)), "is_diffusers_folder": own.has_diffusers_config, "lora": loras.get(e)}
            for e, own in zip(experts, checkpoints, strict=True)
        ],
        "bundled": BUNDLED,
        "settings": {name: index[name] for name in ("boundary_ratio", "expand_timesteps") if name in index},
        "vae": str(vae.fetched().folder),
        "text_encoder": str(text_encoder.fetched().folder),
        "text_class": text_encoder.class_name,
        "tokenizer": str(text_encoder.tokenizer_files[0].parent),
        "image_encoder": str(image_encoder.folder) if image_encoder else None,
        "image_processor": str(image_encoder.processor_files[0].parent) if image_encoder else None,
        "text_length": model.text_length,
        "prompt": PROMPT,
        "shift": config.flow.shift,
        "scheduler": _own_scheduler(config, checkpoints[0], given, is_export=is_folder),
        "low_noise_guidance": sampler.low_noise_guidance if model.expert else None,
        **{name: getattr(data, name) for name in ("frames", "height", "width")},
        **{name: getattr(sampler, name) for name in ("solver", "steps", "guidance", "negative_prompt")},
    }
    write_json(folder / "case.json", case)
    write_json(folder / "config.json", to_diffusers_config(checkpoints[0].model))
    np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
    command = [*script_command("reference", *(["peft"] if loras else [])), str(folder)]
    ended = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, stderr=subprocess.PIPE, text=True)
    if ended.returncode:
        raise InputError(f"diffusers ended with status {ended.returncode}:\n{ended.stderr[-2000:]}")
    return dict(np.load(folder / "outputs.npz"))


def _lora_files(exported: Path, expert: str) -> dict[str, str]:
    """Returns the LoRA files that `export` wrote for this name, by expert. For both, it made two names of the one."""
    files = {expert: exported}
    if expert and not exported.exists():
        files = {name: exported_as(name, exported) for name in EXPERTS}
    if not all(file.is_file() for file in files.values()):
        raise InputError(f"there is no file or folder {exported}")
    return {name: str(file) for name, file in files.items()}


def _own_scheduler(config: RunConfig, checkpoint: WanCheckpoint, given: Collection[str], is_export: bool) -> str | None:
    """Returns the file from which diffusers reads its scheduler, or None if the user chose another shift or solver.

    An exported folder must by itself sample as its run does, so only an override replaces its scheduler.
    """
    pipeline = checkpoint.pipeline
    if pipeline is None or not (pipeline / SCHEDULER).is_file() or {"flow.shift", "sampler.solver"} & set(given):
        return None
    if config.sampler.solver != scheduler_solver(pipeline):
        return None
    return str(pipeline / SCHEDULER) if is_export or config.flow.shift == scheduler_shift(pipeline) else None

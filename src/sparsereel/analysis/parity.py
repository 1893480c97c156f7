"""Compares our text input, transformer, sampler and frames with diffusers', in float32 on a small video."""

import os
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from sparsereel.conditions import Conditions
from sparsereel.data.texts import Texts
from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.encoders.interpreter import script_command
from sparsereel.encoders.worker import Worker
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.files import write_json
from sparsereel.geometry.token_order import from_tokens, to_tokens
from sparsereel.model.wan.architecture import to_diffusers_config
from sparsereel.model.wan.checkpoint import BUNDLED, WanCheckpoint
from sparsereel.model.wan.pipeline import SCHEDULER, scheduler_shift, scheduler_solver
from sparsereel.planning.fit import claim_memory
from sparsereel.runs.datasets import check_encoders
from sparsereel.sampling.denoising import generate, velocity_of
from sparsereel.sampling.loading import parameter_reader
from sparsereel.training import RunConfig

PROMPT = "A red kite circles above a windy beach."
# Three extents that differ would show a swapped axis.
SETTINGS: dict[str, object] = {
    "model.dtype": "float32",
    "attention.kind": "dense",
    "attention.backend": "auto",
    "mesh.context": 1,
}
SETTINGS |= {"mesh.data": 1, "data.frames": 9, "data.height": 160, "data.width": 224, "sampler.steps": 5}
_TIMESTEP = 637.0


class Difference(NamedTuple):
    """Holds the largest difference between one of our results and diffusers', and the limit that it must meet."""

    what: str
    largest: float  # relative to diffusers' largest value, if that is above 1
    limit: float

    @property
    def passes(self) -> bool:
        return self.largest <= self.limit


def compare_with_diffusers(
    config: RunConfig, workdir: str | None = None, exported: str = "", given: Collection[str] = ()
) -> list[Difference]:
    """Runs sparsereel and diffusers on the same prompt and noise, and returns their differences at each stage.

    With no `workdir`, both load `model.pretrained`. Otherwise sparsereel loads the run, and diffusers loads its
    `exported` folder or LoRA file.
    """
    network = Network(config, training=False)
    read = parameter_reader(workdir, network, given)
    check_encoders(config)
    if config.sampler.has_levels or config.sampler.solver == "fresh_noise" or config.model.loras:
        raise InputError("parity covers neither sampler.levels, sampler.schedule, fresh_noise nor model.loras")
    if config.sampler.guidance < 1:
        raise InputError("diffusers takes a sampler.guidance below 1 for 1, so the two cannot be compared there")
    noise = np.random.default_rng(config.seed).standard_normal((1, *config.latent_size, config.model.channels), "f")
    timesteps = np.full(1, _TIMESTEP, np.float32)
    data, patch = config.encoded_data, config.model.patch
    theirs = _run_diffusers(config, exported, given, {"noise": noise, "timesteps": timesteps})

    texts = Texts(config.model.text_length, vocabulary=0)
    texts.add([PROMPT, config.sampler.negative_prompt], data.text_encoder, use_gpu=False)
    claim_memory(network.config, network.mesh, training=False)
    parameters, tokens = read(), to_tokens(jax.numpy.asarray(noise), patch)
    velocity = from_tokens(
        velocity_of(network, parameters)(tokens, timesteps, Conditions.of_text(texts[PROMPT][None])), config.grid, patch
    )[0]
    latents = generate(network, parameters, texts, PROMPT, tokens)
    with Worker(use_gpu=False) as worker:
        frames = worker.decode_video(Vae(data.vae), latents) / 255

    def difference(what: str, name: str, ours: np.ndarray, limit: float) -> Difference:
        return Difference(what, float(abs(ours - theirs[name]).max() / max(abs(theirs[name]).max(), 1)), limit)

    return [
        difference("the encoded prompt", "text", texts[PROMPT], 1e-4),
        difference("the transformer's output", "velocity", np.asarray(velocity), 1e-4),
        difference(f"the latents after {config.sampler.steps} {config.sampler.solver} steps", "latents", latents, 1e-3),
        difference("the decoded frames", "frames", frames, 1 / 255),
    ]


def _run_diffusers(
    config: RunConfig, exported: str, given: Collection[str], inputs: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    lora = Path(exported).expanduser().absolute() if exported and Path(exported).expanduser().is_file() else None
    checkpoint = WanCheckpoint(config.model.pretrained if lora or not exported else exported, config.model.head_dim)
    data, sampler = config.encoded_data, config.sampler
    text_encoder = TextEncoder(data.text_encoder).fetched()
    case = {
        "files": list(map(str, checkpoint.files)),
        "is_diffusers_folder": checkpoint.has_diffusers_config,
        "bundled": BUNDLED,
        "lora": str(lora) if lora else None,
        "vae": str(Vae(data.vae).fetched().folder),
        "text_encoder": str(text_encoder.folder),
        "text_class": text_encoder.class_name,
        "tokenizer": str(text_encoder.tokenizer_files[0].parent),
        "text_length": config.model.text_length,
        "prompt": PROMPT,
        "shift": config.flow.shift,
        "scheduler": _own_scheduler(config, checkpoint, given, is_export=bool(exported) and not lora),
        **{name: getattr(data, name) for name in ("frames", "height", "width")},
        **{name: getattr(sampler, name) for name in ("solver", "steps", "guidance", "negative_prompt")},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_json(folder / "case.json", case)
        write_json(folder / "config.json", to_diffusers_config(checkpoint.model))
        np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
        also_needed = ["peft"] if lora else []
        command = [*script_command("reference", *also_needed), name]
        ended = subprocess.run(
            command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, stderr=subprocess.PIPE, text=True
        )
        if ended.returncode:
            raise InputError(f"diffusers ended with status {ended.returncode}:\n{ended.stderr[-2000:]}")
        return dict(np.load(folder / "outputs.npz"))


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

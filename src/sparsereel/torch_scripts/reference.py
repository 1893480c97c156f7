"""Computes diffusers' outputs for the parity check.

`python reference.py FOLDER` reads case.json and inputs.npz in that folder, and writes outputs.npz there.

It runs on the CPU, in float32. Arrays have their channels last.
"""

import json
import sys
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image


def load_transformer(case: dict[str, Any], own: dict[str, Any], folder: Path) -> Any:
    kind, files = diffusers.WanTransformer3DModel, own["files"]
    if own["is_diffusers_folder"]:
        return kind.from_pretrained(Path(files[0]).parent, use_safetensors=True).float().eval()
    tensors = {name: x.float() for file in files for name, x in safetensors.torch.load_file(file).items()}
    tensors = {name: x for name, x in tensors.items() if not name.startswith(tuple(case["bundled"]))}
    return kind.from_single_file(tensors, config=str(folder), local_files_only=True).float().eval()


def load_scheduler(case: dict[str, Any]) -> Any:
    if case["scheduler"]:
        settings = json.loads(Path(case["scheduler"]).read_text())
        scheduler = getattr(diffusers, settings["_class_name"]).from_config(settings)
    elif case["solver"] == "unipc":
        scheduler = diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=case["shift"]
        )
    else:
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=case["shift"])
    if isinstance(scheduler, diffusers.FlowMatchEulerDiscreteScheduler):
        # Its own grid is shifted twice, so it is given the even one.
        levels, set_timesteps = np.linspace(1, 0, case["steps"] + 1)[:-1].tolist(), scheduler.set_timesteps
        scheduler.set_timesteps = lambda _, device: set_timesteps(sigmas=levels, device=device)
    return scheduler


def load_pipeline(case: dict[str, Any], folder: Path, takes_images: bool) -> Any:
    text_encoder = getattr(transformers, case["text_class"])
    parts = {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(case["tokenizer"]),
        "text_encoder": text_encoder.from_pretrained(case["text_encoder"], dtype=torch.float32, use_safetensors=True),
        "vae": diffusers.AutoencoderKLWan.from_pretrained(case["vae"], use_safetensors=True).float(),
        "scheduler": load_scheduler(case),
    }
    for number, own in enumerate(case["transformers"]):
        parts["transformer_2" if number else "transformer"] = load_transformer(case, own, folder)
    if case["image_encoder"]:
        encoder = transformers.CLIPVisionModel.from_pretrained(case["image_encoder"], use_safetensors=True)
        parts["image_encoder"] = encoder.float()
        parts["image_processor"] = transformers.CLIPImageProcessor.from_pretrained(case["image_processor"])
    pipeline = (diffusers.WanImageToVideoPipeline if takes_images else diffusers.WanPipeline)(
        **parts, **case["settings"]
    )
    for number, own in enumerate(case["transformers"]):
        if own["lora"]:
            file = Path(own["lora"])
            pipeline.load_lora_weights(str(file.parent), weight_name=file.name, load_into_transformer_2=bool(number))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@torch.no_grad()
def main(folder: Path) -> None:
    transformers.utils.logging.set_verbosity_error()
    case, inputs = json.loads((folder / "case.json").read_text()), np.load(folder / "inputs.npz")
    images = {("image", "last_image")[n]: Image.fromarray(x) for n, x in enumerate(inputs.get("images", ()))}
    pipeline, seen = load_pipeline(case, folder, bool(images)), dict[str, Any]()

    def keep_first_call(transformer: Any, _: Any, arguments: dict[str, Any], output: Any) -> None:
        seen.setdefault("first", (arguments["encoder_hidden_states"], arguments["timestep"].max(), output[0]))

    def keep_latents(pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        seen.update(tensors)
        return tensors

    pipeline.transformer.register_forward_hook(keep_first_call, with_kwargs=True)
    frames = pipeline(
        **images,
        prompt=case["prompt"],
        negative_prompt=case["negative_prompt"],
        num_frames=case["frames"],
        height=case["height"],
        width=case["width"],
        num_inference_steps=case["steps"],
        guidance_scale=case["guidance"],
        guidance_scale_2=case["low_noise_guidance"],
        max_sequence_length=case["text_length"],
        latents=torch.tensor(inputs["noise"]).movedim(-1, 1),
        callback_on_step_end=keep_latents,
    ).frames[0]
    text, timestep, velocity = seen["first"]
    np.savez(
        folder / "outputs.npz",
        text=text[0].numpy(),
        timestep=timestep.float().numpy(),
        velocity=velocity[0].movedim(0, -1).numpy(),
        latents=seen["latents"][0].movedim(0, -1).numpy(),
        frames=frames,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))

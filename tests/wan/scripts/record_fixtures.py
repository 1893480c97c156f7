"""python record_fixtures.py FOLDER: rewrites FOLDER/diffusers.npz, from the transformer, case and LoRA beside it."""

import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

SHIFT, GUIDANCE = 5.0, 4.0
RUNS = [("euler", 6), ("unipc", 1), ("unipc", 2), ("unipc", 7)]


def scheduler_for(solver, steps):
    if solver == "unipc":
        return diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=SHIFT
        )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=SHIFT)
    levels, set_timesteps = np.linspace(1, 0, steps + 1)[:-1].tolist(), scheduler.set_timesteps
    scheduler.set_timesteps = lambda _, device: set_timesteps(sigmas=levels, device=device)
    return scheduler


@torch.no_grad()
def main(folder):
    case = {name: torch.tensor(x) for name, x in np.load(folder / "case.npz").items()}
    transformer = diffusers.WanTransformer3DModel.from_pretrained(folder / "transformer")
    frames, rows, columns = case["latents"].shape[2:]
    recorded = {}
    for solver, steps in RUNS:
        pipeline = diffusers.WanPipeline(None, None, None, scheduler_for(solver, steps), transformer)
        recorded[f"{solver}_{steps}"] = pipeline(
            prompt_embeds=case["text"][:1],
            negative_prompt_embeds=case["text"][1:2],
            latents=case["latents"][:1],
            num_frames=4 * frames - 3,
            height=8 * rows,
            width=8 * columns,
            num_inference_steps=steps,
            guidance_scale=GUIDANCE,
            output_type="latent",
        ).frames.numpy()
    original = (folder / "original_names.txt").read_text().split()
    converted = convert_wan_transformer_to_diffusers({name: name for name in original})
    recorded["names"] = np.array(sorted(converted.items()))
    pipeline.load_lora_weights(str(folder), weight_name="lora.safetensors")
    recorded["lora_output"] = pipeline.transformer(case["latents"], case["timesteps"], case["text"]).sample.numpy()
    np.savez_compressed(folder / "diffusers.npz", **recorded)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

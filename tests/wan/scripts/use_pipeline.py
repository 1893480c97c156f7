"""python use_pipeline.py PIPELINE CASE.npz OUT.npz [LORA]: loads a pipeline as a user would, and runs its models."""

import sys
from pathlib import Path

import diffusers
import numpy as np
import torch


@torch.no_grad()
def main(folder, case, out, lora=None):
    pipeline, inputs = diffusers.DiffusionPipeline.from_pretrained(folder), np.load(case)
    if lora:
        pipeline.load_lora_weights(str(Path(lora).parent), weight_name=Path(lora).name)
    latents, timesteps, text, pixels = (torch.tensor(inputs[n]) for n in ("latents", "timesteps", "text", "pixels"))
    vae = pipeline.vae
    encoded = vae.encode(pixels.movedim(-1, 0)[None] / 127.5 - 1).latent_dist.mode()[0].movedim(0, -1).numpy()
    np.savez(
        out,
        velocity=pipeline.transformer(latents.movedim(-1, 1), timesteps, text).sample.movedim(1, -1).numpy(),
        encoded=(encoded - vae.config.latents_mean) / vae.config.latents_std,
        adapted_layers=sum("lora_B" in name for name, _ in pipeline.transformer.named_parameters()),
        frames=pipeline("A kite.", height=32, width=48, num_frames=5, num_inference_steps=2).frames[0],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

"""python record_family.py FOLDER OUT.npz: stores what diffusers' pipelines sample, for `variants.write_cases`."""

import json
import sys
import types
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image
from stand_in_vae import encoded


class Vae(torch.nn.Linear):
    dtype = torch.float32

    def __init__(self, channels):
        super().__init__(1, 1)
        self.config = types.SimpleNamespace(z_dim=channels, latents_mean=[0.0] * channels, latents_std=[1.0] * channels)
        self.device = self.weight.device

    def encode(self, video):
        latents = encoded(video[0].movedim(0, -1).numpy(), self.config.z_dim)
        return types.SimpleNamespace(latents=torch.tensor(latents).movedim(-1, 0)[None])


@torch.no_grad()
def main(root, out):
    inputs, recorded = np.load(root / "inputs.npz"), {}
    texts, tokens = torch.tensor(inputs["texts"]), torch.tensor(inputs["tokens"]).reshape(2, 257, -1)
    for case, (name, count, shift, guidance, second_guidance) in json.loads((root / "cases.json").read_text()).items():
        parts = {f.name: diffusers.WanTransformer3DModel.from_pretrained(f) for f in (root / name).glob("transformer*")}
        parts["scheduler"] = diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
        )
        settings = json.loads((root / name / "model_index.json").read_text())
        kind = diffusers.WanImageToVideoPipeline if count else diffusers.WanPipeline
        pipeline = kind(tokenizer=None, text_encoder=None, vae=None, **parts, **settings)
        pipeline.vae, pipeline.vae_scale_factor_spatial = Vae(inputs[name].shape[-1]), 16 if name == "5b" else 8
        pipeline.encode_image = lambda *_, count=count: tokens[:count]
        latents = pipeline(
            **{("image", "last_image")[n]: Image.fromarray(inputs["images"][n]) for n in range(count)},
            prompt_embeds=texts[:1],
            negative_prompt_embeds=texts[1:],
            latents=torch.tensor(inputs[name]).movedim(-1, 1),
            num_frames=9,
            height=32,
            width=64,
            num_inference_steps=6,
            guidance_scale=guidance,
            guidance_scale_2=second_guidance,
            output_type="latent",
        ).frames
        recorded[case] = latents[0].movedim(0, -1).numpy()
    np.savez_compressed(out, **recorded)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

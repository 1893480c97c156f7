"""python build_family.py FOLDER: saves a small random pipeline for each of Wan's other models."""

import sys
from pathlib import Path

import diffusers
import torch
import transformers
from build_pipeline import T5, randomised


def transformer(**settings):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 96, "num_layers": 2, "text_dim": 16}
    return randomised(diffusers.WanTransformer3DModel(**sizes, **settings))


def main(folder):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    text = transformers.UMT5Config(vocab_size=len(tokenizer), d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    shared = {"tokenizer": tokenizer, "text_encoder": transformers.UMT5EncoderModel(text)}
    shared["vae"] = randomised(diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1))
    vision = transformers.CLIPVisionConfig(
        hidden_size=12, intermediate_size=24, num_hidden_layers=3, num_attention_heads=2, patch_size=14
    )
    clip = {
        "image_encoder": randomised(transformers.CLIPVisionModelWithProjection(vision)),
        "image_processor": transformers.CLIPImageProcessor(size={"height": 224, "width": 224}, do_center_crop=False),
    }
    image = {"in_channels": 36, "image_dim": 12, "added_kv_proj_dim": 64}
    statistics = {"latents_mean": torch.randn(48).tolist(), "latents_std": (0.5 + torch.rand(48)).tolist()}
    folded = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16, "is_residual": True}
    large_vae = diffusers.AutoencoderKLWan(base_dim=12, num_res_blocks=1, z_dim=48, **folded, **statistics)
    models = {
        "image": {"transformer": transformer(**image), **clip},
        "first_last": {"transformer": transformer(**image, pos_embed_seq_len=514), **clip},
        "5b": {
            "transformer": transformer(in_channels=48, out_channels=48),
            "vae": randomised(large_vae),
            "expand_timesteps": True,
        },
        "experts": {"transformer": transformer(), "transformer_2": transformer(), "boundary_ratio": 0.875},
        "image_experts": {
            "transformer": transformer(in_channels=36),
            "transformer_2": transformer(in_channels=36),
            "boundary_ratio": 0.9,
        },
    }
    for name, parts in models.items():
        scheduler = diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift={"first_last": 16, "5b": 5}.get(name, 3)
        )
        kind = diffusers.WanPipeline if name in ("5b", "experts") else diffusers.WanImageToVideoPipeline
        kind(**shared | parts, scheduler=scheduler).save_pretrained(folder / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

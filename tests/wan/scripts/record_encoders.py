"""python record_encoders.py FOLDER: saves small random encoders, and what diffusers and transformers make of a case."""

import io
import sys
from pathlib import Path

import diffusers
import numpy as np
import sentencepiece
import torch
import transformers
from build_pipeline import randomised
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from PIL import Image

PROMPTS = ["a  red kite &amp;amp; a fox\n", "", "the cafÃ©’s boat " * 30]  # noqa: RUF001
LENGTH = 160  # which the last is cut to, and beyond the furthest bucket of positions


def saved(model, folder):
    """Gives the model random weights, saves it in float16 to halve the files, and returns it with those values."""
    randomised(model).half().save_pretrained(folder)
    return model.float().eval()


def of_vae(folder, frames, channels, **settings):
    statistics = {"latents_mean": np.linspace(-1, 1, channels).tolist(), "latents_std": [1.5] * channels}
    vae = diffusers.AutoencoderKLWan(
        base_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1, z_dim=channels, **statistics, **settings
    )
    vae, mean = saved(vae, folder), torch.tensor(statistics["latents_mean"])
    latents = vae.encode(torch.tensor(frames).movedim(-1, 1)).latent_dist.mode()
    decoded = vae.decode(latents).sample.movedim(1, -1)
    return {f"{folder.name}_latents": (latents.movedim(1, -1) - mean) / 1.5, f"{folder.name}_frames": decoded}


def of_text_encoder(folder, kind, **settings):
    text, options = ["a red kite & a fox", "the café's boat"] * 9, {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    train = sentencepiece.SentencePieceTrainer.train
    options |= {"vocab_size": 22, "normalization_rule_name": "identity", "minloglevel": 2}
    train(sentence_iterator=iter(text), model_writer=(pieces := io.BytesIO()), **options)
    size = {"vocab_size": 24, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 3}
    model = saved(kind(kind.config_class(**size, **settings)), folder)
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder, extra_ids=0)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    options = {"padding": "max_length", "max_length": LENGTH, "truncation": True, "return_tensors": "pt"}
    tokens = tokenizer(list(map(prompt_clean, PROMPTS)), **options)
    return {folder.name: model(**tokens).last_hidden_state * tokens.attention_mask[..., None]}


def of_image_encoder(folder, images):
    size = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(**size, image_size=16, patch_size=4, hidden_act="gelu")
    model = saved(transformers.CLIPVisionModel(config), folder)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 18}, crop_size=16)
    processor.save_pretrained(folder)
    inputs = processor(images=list(map(Image.fromarray, images)), return_tensors="pt")
    return {"clip": model(**inputs, output_hidden_states=True).hidden_states[-2]}


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    pixels = np.random.default_rng(0).integers(256, size=(1, 9, 16, 32, 3), dtype=np.uint8)
    frames = pixels / np.float32(127.5) - 1
    second = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    results = of_vae(folder / "vae_2_1", frames, 16) | of_vae(
        folder / "vae_2_2", frames, 48, decoder_base_dim=6, **second
    )
    results |= of_text_encoder(folder / "umt5", transformers.UMT5EncoderModel)
    results |= of_text_encoder(folder / "t5", transformers.T5EncoderModel, feed_forward_proj="relu")
    results |= of_image_encoder(folder / "clip", pixels[0, :2])
    np.savez_compressed(
        folder / "case.npz", pixels=pixels, prompts=PROMPTS, **{name: x.numpy() for name, x in results.items()}
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))

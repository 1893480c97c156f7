"""A small pipeline for each of Wan's other models, around the stored transformers, with stand-ins for its encoders."""

import zlib

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from sparsereel.encoders.running import Encoders
from sparsereel.experiments.command_line import load_config
from sparsereel.files import read_json, write_json
from tests import FIXTURES
from tests.training.setups import flags
from tests.wan.scripts.stand_in_vae import decoded, encoded
from tests.wan.setups import SETTINGS, with_scheduler, write_moving_clip

FAMILY = FIXTURES / "wan_family"
WEIGHTS = "diffusion_pytorch_model.safetensors"
STORED = {
    "image": "image_to_video",
    "first_last": "first_last_frame",
    "5b": "timestep_per_frame",
    "experts": "loras",
    "image_experts": "image_to_video",
}
SMALL = {"data__height": 32, "data__width": 64, "data__fps": 16, "attention__kind": "dense"}


def write_variant(folder, name):
    source = FAMILY / STORED[name] / "transformer"
    settings, tensors = read_json(source / "config.json"), load_file(source / WEIGHTS)
    transformers, index = {"transformer": tensors}, {"expand_timesteps": name == "5b"}
    if "experts" in name:
        settings |= {"image_dim": None, "added_kv_proj_dim": None}
        tensors = {key: x for key, x in tensors.items() if not any(w in key for w in ("image_emb", "add_", "added"))}
        transformers = {"transformer": tensors, "transformer_2": {key: np.roll(x, 1, 0) for key, x in tensors.items()}}
        index["boundary_ratio"] = 0.9 if "image" in name else 0.875
    for place, own in transformers.items():
        write_json(folder / place / "config.json", settings)
        save_file(own, folder / place / WEIGHTS)
    vae = {"z_dim": 48, "scale_factor_spatial": 16} if name == "5b" else {"z_dim": 16}
    files = {
        "model_index.json": index,
        "vae/config.json": {"_class_name": "AutoencoderKLWan", **vae},
        f"vae/{WEIGHTS}": 1,
        "text_encoder/config.json": {"model_type": "umt5", "d_model": 8},
        "text_encoder/model.safetensors": 1,
        "tokenizer/spiece.model": 1,
    }
    if settings["image_dim"]:
        files["image_encoder/config.json"] = {"model_type": "clip_vision_model", "hidden_size": 12}
        files |= {"image_encoder/model.safetensors": 1, "image_processor/preprocessor_config.json": {}}
    for file, content in files.items():
        write_json(folder / file, content)
    return with_scheduler(folder, flow_shift={"first_last": 16.0, "5b": 5.0}.get(name, 3.0))  # as diffusers stores it


def picture(seed, height=32, width=64):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def text_tokens(text):
    words = [*text.split(), "</s>"]
    return np.stack([np.random.default_rng(zlib.crc32(word.encode())).standard_normal(8, "f") for word in words])


def image_tokens(images):
    return np.concatenate([np.resize(image / np.float32(64) - 2, (257, 12)) for image in images])


def encode_given_frames(_, vae, images, frames):
    pixels = np.zeros((frames, *images.shape[1:]), np.float32)
    pixels[[0, -1][: len(images)]] = images / np.float32(127.5) - 1
    return encoded(pixels, vae.channels)


STAND_INS = {
    "encode_texts": lambda _, files, texts: map(text_tokens, texts),
    "encode_images": lambda _, files, images: image_tokens(images),
    "encode_video": lambda _, vae, frames: encoded(frames / np.float32(127.5) - 1, vae.channels),
    "encode_given_frames": encode_given_frames,
    "decode_video": lambda _, vae, latents, dtype: decoded(latents),
    "try_decoding": lambda *_: None,
}


def family(tmp_path_factory):
    """A generator for a fixture. It yields a folder with each variant, `clips`, `first.png` and `last.png`."""
    root = tmp_path_factory.mktemp("family")
    for name in STORED:
        write_variant(root / name, name)
    for name in ("kite", "boat", "fox"):
        write_moving_clip(root / "clips" / f"{name}.mp4", 12, 48, 72)
    for seed, name in enumerate(("first", "last")):
        Image.fromarray(picture(seed)).save(root / f"{name}.png")
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in STAND_INS.items():
            patch.setattr(Encoders, name, stand_in)
        yield root


def variant_config(root, name, **changes):
    places = {"model__pretrained": root / name, "data__videos": root / "clips"}
    return load_config("wan_lora", flags(**SETTINGS | {"steps": 2, "sampler__steps": 4} | SMALL | places | changes))


# Each model's images, and its shift and guidance as Wan publishes them.
CASES = {
    "image": ("image", 1, 3, 5, None),
    "first_last": ("first_last", 2, 16, 5, None),
    "5b_from_text": ("5b", 0, 5, 5, None),
    "5b_from_an_image": ("5b", 1, 5, 5, None),
    "experts": ("experts", 0, 12, 4, 3),
    "image_experts": ("image_experts", 1, 5, 3.5, 3.5),
    "image_experts_to_a_last_frame": ("image_experts", 2, 5, 3.5, 3.5),
}


def noise_for(name):
    return np.random.default_rng(0).standard_normal((1, 3, 2, 4, 48) if name == "5b" else (1, 3, 4, 8, 16), "f")


def write_cases(root):
    """Writes the cases and their inputs, from which `scripts/record_family.py` samples with diffusers."""
    write_json(root / "cases.json", CASES)
    images = np.stack([picture(0), picture(1)])
    texts = np.stack([np.pad(x, [(0, 512 - len(x)), (0, 0)]) for x in map(text_tokens, ("a kite", ""))])
    noise = {name: noise_for(name) for name in STORED}
    np.savez(root / "inputs.npz", images=images, texts=texts, tokens=image_tokens(images), **noise)

"""A pipeline folder around the stored transformer, stand-ins for its encoders, and clips of mixed shapes."""

import json
import shutil
import zlib

import jax
import numpy as np
import pytest

from sparsereel.analysis import read_metrics
from sparsereel.data import write_video
from sparsereel.encoders.running import Encoders
from sparsereel.experiments.command_line import load_config
from sparsereel.model import lora
from sparsereel.model.parts import weight_shapes
from sparsereel.runs.workdir import Workdir
from tests import FIXTURES
from tests.data.footage import write_image
from tests.training.setups import flags

WAN = FIXTURES / "wan"
WEIGHTS = WAN / "transformer" / "diffusion_pytorch_model.safetensors"
CASE = {name: np.moveaxis(x, 1, -1) if x.ndim == 5 else x for name, x in np.load(WAN / "case.npz").items()}
MIXING = np.random.default_rng(0).standard_normal((3, 16), np.float32)  # of the stand-in for a VAE
# Three tiles of tokens, and one size.
SETTINGS = {
    "steps": 4,
    "data__frames": 9,
    "data__height": 144,
    "data__width": 224,
    "data__aspect_ratios": (),
    "data__frame_buckets": (),
    "data__validation_share": 0.1,
    "model__text_length": 12,
    "model__dtype": "float32",
    "lora__rank": 4,
    "lora__alpha": 16,
    "predictor__warmup_steps": 2,
    "predictor__tiles": 2,
    "predictor__queries": 8,
    "sparsity__density": 0.6,
    "sparsity__dense_finish": 0.0,
    "optimizer__learning_rate": 3e-3,
    "optimizer__warmup_steps": 0,
    "sampler__steps": 2,
    "checkpoint__every": 1,
    "checkpoint__keep": 9,
    "validation__batches": 1,
    "validation__sample_every": 0,
}


def wan_config(root, **changes):
    places = {"model__pretrained": root / "pipeline", "data__videos": root / "clips"}
    return load_config("wan_lora", flags(**SETTINGS | places | changes))


def write_pipeline(folder):
    shutil.copytree(WAN / "transformer", folder / "transformer")
    files = {
        "vae/config.json": json.dumps({"_class_name": "AutoencoderKLWan", "z_dim": 16}),
        "vae/diffusion_pytorch_model.safetensors": "1",
        "text_encoder/config.json": json.dumps({"model_type": "umt5", "d_model": 24}),
        "text_encoder/model.safetensors": "1",
        "tokenizer/spiece.model": "1",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def with_scheduler(pipeline, **settings):
    wans = {"_class_name": "UniPCMultistepScheduler", "prediction_type": "flow_prediction", "use_flow_sigmas": True}
    (pipeline / "scheduler").mkdir(exist_ok=True)
    (pipeline / "scheduler" / "scheduler_config.json").write_text(json.dumps(wans | settings))
    return pipeline


def stand_in_encoders():
    """A generator for a fixture. It yields the list of the texts and tasks that the encoders have been given."""
    requests = []

    def encode_texts(_, files, texts):
        for text in texts:
            requests.append(text)
            words = [*text.split(), "</s>"]
            yield np.stack([np.random.default_rng(zlib.crc32(w.encode())).standard_normal(24, "f") for w in words])

    def decode_video(_, files, latents, dtype):
        requests.append("decode_video")
        pixels = np.clip(128 + 16 * latents @ MIXING.T, 0, 255).astype(np.uint8)
        return pixels.repeat(4, 0)[3:].repeat(8, 1).repeat(8, 2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Encoders, "encode_texts", encode_texts)
        patch.setattr(Encoders, "encode_video", lambda _, files, x: requests.append("encode_video") or encoded(x))
        patch.setattr(Encoders, "decode_video", decode_video)
        patch.setattr(Encoders, "try_decoding", lambda *_: None)
        yield requests


def encoded(frames):
    return (frames[::4, ::8, ::8] / np.float32(127.5) - 1) @ MIXING


def write_moving_clip(path, frames, height, width, seed=0):
    scene = np.random.default_rng([zlib.crc32(path.stem.encode()), seed]).integers(256, size=(8, 8, 3), dtype=np.uint8)
    scene = scene.repeat(height // 8, 0).repeat(width // 8, 1)
    pixels = np.stack([np.roll(scene, 2 * frame, axis=1) for frame in range(frames)])
    write_image(path, pixels[0]) if path.suffix == ".png" else write_video(path, pixels, fps=16)
    path.with_suffix(".txt").write_text(f"the {path.stem} clip")


def write_mixed_clips(folder):
    sizes = {"wide.mp4": (12, 48, 72), "long.mp4": (20, 48, 72), "tall.mp4": (9, 72, 48), "brief.mp4": (6, 48, 72)}
    for name, size in (sizes | {"still.png": (1, 48, 72), "blink.mp4": (3, 48, 72)}).items():
        write_moving_clip(folder / name, *size)
    return folder


def random_adapters(model, settings):
    """Of each part."""
    rng, shapes = np.random.default_rng(0), [lora.split_frozen(p)[0] for p in weight_shapes(model, None, settings)]
    return jax.tree.map(lambda leaf: rng.uniform(-0.1, 0.1, leaf.shape).astype(np.float32), shapes)


def in_original_naming(tensors, prefix=""):
    """By the table that diffusers' own converter gave."""
    original = dict(np.load(WAN / "diffusers.npz")["names"])
    return {prefix + original[name]: tensor for name, tensor in tensors.items()}


def weights_of(workdir):
    return list(Workdir(workdir).saved_weights().parts(averaged=False))


def results(workdir):
    return [{key: value for key, value in row.items() if "second" not in key} for row in read_metrics(workdir)]

"""A few-step run's export, in diffusers."""

import shutil

import numpy as np
import pytest

from sparsereel.errors import InputError
from sparsereel.experiments.command_line import load_config
from sparsereel.geometry.token_order import from_tokens
from sparsereel.sampling.denoising import random_noise
from sparsereel.training import Sampler, export, train
from tests import FIXTURES
from tests.pytorch.test_models import diffusers, ours, torch
from tests.training.setups import flags
from tests.wan.setups import SETTINGS, write_moving_clip


def test_it_samples_what_the_run_does_and_nothing_else(tmp_path):
    torch.manual_seed(0)
    shape = {"num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 32, "num_layers": 2, "text_dim": 16}
    diffusers.WanTransformer3DModel(**shape).save_pretrained(tmp_path / "wan" / "transformer")
    for name, fixture in {"vae": "vae_2_1", "text_encoder": "umt5"}.items():
        shutil.copytree(FIXTURES / "encoders" / fixture, tmp_path / "wan" / name)
    write_moving_clip(tmp_path / "clips" / "kite.mp4", 9, 48, 72)
    settings = {key: value for key, value in SETTINGS.items() if not key.startswith(("sampler", "model__text"))}
    settings |= {"model__pretrained": tmp_path / "wan", "data__videos": tmp_path / "clips", "validation__every": 0}
    train(load_config("wan_few_step", flags(**settings | {"sparsity__density": 0.3})), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "fast", format="diffusers")
    sampler = Sampler(tmp_path / "run")
    wanted, dense = (sampler("a kite", attention=attention) / 255 for attention in (None, "dense"))

    config = sampler.config
    noise = from_tokens(random_noise(sampler._model.first_network(config), 0), config.grid, config.model.patch)
    call = {"height": 144, "width": 224, "num_frames": 9, "latents": torch.tensor(np.moveaxis(noise, -1, 1))}
    pipeline = ours.load_pipeline(tmp_path / "fast")
    frames = pipeline("a kite", **call).frames[0]
    assert abs(frames - wanted).max() < 1 / 255 < abs(frames - dense).max()
    with pytest.raises(InputError, match="guidance built in"):
        pipeline("a kite", guidance_scale=5, **call)
    with pytest.raises((InputError, ValueError), match=r"takes 4 steps|sparsereel"):
        diffusers.DiffusionPipeline.from_pretrained(tmp_path / "fast")("a kite", **call)

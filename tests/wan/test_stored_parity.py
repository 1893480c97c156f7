"""Against what diffusers gave, as `scripts/record_fixtures.py` stored it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from sparsereel.diffusion.config import SamplerConfig
from sparsereel.diffusion.sampler import denoise
from sparsereel.model import LoraConfig, load_wan, lora
from sparsereel.model.blocks import Block
from sparsereel.model.parts import bind
from sparsereel.model.wan import export as wan_export
from sparsereel.model.wan.checkpoint import WanCheckpoint
from tests.wan.setups import CASE, WAN, WEIGHTS, random_adapters

THEIRS = {name: np.moveaxis(x, 1, -1) for name, x in np.load(WAN / "diffusers.npz").items()}
LORA = LoraConfig(rank=4, alpha=16)
CHECKPOINT = WanCheckpoint(str(WAN), 32)
run = jax.jit(lambda model, *inputs: model(*inputs))


def adapted_parts():
    return list(map(lora.joined, CHECKPOINT.read_parts(), random_adapters(CHECKPOINT.model, LORA)))


def output_of(model):
    return run(model, CASE["latents"], CASE["timesteps"], CASE["text"])


@pytest.mark.parametrize(("solver", "steps"), [("euler", 6), ("unipc", 1), ("unipc", 2), ("unipc", 7)])
def test_the_sampler_matches_the_pipeline_from_the_same_noise(solver, steps):
    model, sampler = load_wan(WAN, dtype=jnp.float32), SamplerConfig(solver=solver, steps=steps, guidance=4)
    latents = denoise(
        lambda *inputs: run(model, *inputs), CASE["latents"][:1], *CASE["text"][:, None], sampler, shift=5
    )
    np.testing.assert_allclose(latents, THEIRS[f"{solver}_{steps}"], rtol=0, atol=1e-4)


def test_diffusers_gives_our_output_from_the_lora_file_that_we_write(tmp_path):
    adapters = random_adapters(CHECKPOINT.model, LORA)
    wan_export.write_lora(
        tmp_path / "lora.safetensors", CHECKPOINT.model, LORA, adapters, np.dtype("float32"), "run", 1
    )
    written = load_file(tmp_path / "lora.safetensors")
    np.testing.assert_equal(written, load_file(WAN / "lora.safetensors"))
    assert len(written) == 40 and written["diffusion_model.blocks.0.ffn.0.lora_B.weight"].shape == (96, 4)

    model = load_wan(WAN, dtype=jnp.float32)
    model.blocks = nnx.List([bind(Block, model.config, part, None, LORA) for part in adapted_parts()[1:-1]])
    np.testing.assert_allclose(output_of(model), THEIRS["lora_output"], rtol=0, atol=1e-4)
    assert abs(THEIRS["lora_output"] - CASE["output"]).max() > 0.1


def test_a_merged_and_sharded_folder_gives_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(wan_export, "SHARD_BYTES", 2e5)
    wan_export.write_transformer(tmp_path, CHECKPOINT.model, (lora.merged(part, LORA) for part in adapted_parts()), {})
    assert len(list(tmp_path.glob("*-of-00003.safetensors"))) == 3
    np.testing.assert_allclose(output_of(load_wan(tmp_path, dtype="float32")), THEIRS["lora_output"], rtol=0, atol=1e-4)


def test_a_small_update_is_whole_in_float32_and_comes_with_noise_in_bfloat16():
    layer = adapted_parts()[1]["feed_forward"]["up"]
    update = LORA.scale * layer[lora.DOWN] @ layer[lora.UP]
    shrink = 1e-3 * np.linalg.norm(layer["kernel"]) / np.linalg.norm(update)
    merged = (lora.merged(layer | {lora.UP: shrink * layer[lora.UP]}, LORA, own) for own in ("float32", "bfloat16"))
    exact, rounded = (
        np.linalg.norm(own["kernel"] - layer["kernel"] - shrink * update) / np.linalg.norm(shrink * update)
        for own in merged
    )
    assert exact < 1e-4 and rounded == pytest.approx(2.4, abs=0.15)  # as the guide says


def test_an_unchanged_model_is_written_as_diffusers_wrote_it(tmp_path):
    wan_export.write_transformer(tmp_path, CHECKPOINT.model, CHECKPOINT.read_parts(), {})
    np.testing.assert_equal(load_file(tmp_path / WEIGHTS.name), load_file(WEIGHTS))
    assert dataclasses.asdict(WanCheckpoint(str(tmp_path), 128).model) == dataclasses.asdict(CHECKPOINT.model)

"""Wan's other transformers, and LoRA files of every dialect, against what diffusers gave for them."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from sparsereel.errors import InputError
from sparsereel.model import load_wan
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.model.wan.lora_file import LoraFile
from sparsereel.model.wan.lora_source import LoraSource
from sparsereel.planning.storage import count_weights
from tests import FIXTURES

FAMILY = FIXTURES / "wan_family"
LORAS = FAMILY / "loras"
run = nnx.jit(lambda model, *inputs: model(*inputs))


def case(folder):
    return {name: np.moveaxis(x, 1, -1) if x.ndim == 5 else x for name, x in np.load(folder / "case.npz").items()}


def output(model, stored):
    return run(model, *(stored.get(name) for name in ("latents", "timesteps", "text", "image_tokens")))


def parts(*loras):
    return list(WanCheckpoint(str(LORAS), 16, [LoraSource(*lora) for lora in loras]).read_parts())


@pytest.mark.parametrize("variant", ["image_to_video", "first_last_frame", "timestep_per_frame"])
def test_each_variant_gives_diffusers_output(variant):
    stored, model = case(FAMILY / variant), load_wan(FAMILY / variant, dtype=jnp.float32)
    np.testing.assert_allclose(output(model, stored), stored["output"], atol=1e-4)
    assert count_weights(model.config) == sum(x.size for x in nnx.to_flat_state(nnx.state(model)).leaves)


def test_an_image_model_is_known_from_a_lone_file_in_the_original_naming(tmp_path):
    folder = FAMILY / "first_last_frame"
    renames = {"attn2.add_k_proj": "cross_attn.k_img", "attn2.add_v_proj": "cross_attn.v_img"}
    renames |= {
        "attn2.norm_added_k": "cross_attn.norm_k_img",
        "condition_embedder.image_embedder.pos_embed": "img_emb.emb_pos",
    }
    for ours, number in (("norm1", 0), ("ff.net.0.proj", 1), ("ff.net.2", 3), ("norm2", 4)):
        renames[f"condition_embedder.image_embedder.{ours}"] = f"img_emb.proj.{number}"
    common = dict(np.load(FIXTURES / "wan" / "diffusers.npz")["names"])

    def original(name):
        return common.get(name) or next(name.replace(old, new) for old, new in renames.items() if old in name)

    tensors = load_file(folder / "transformer" / "diffusion_pytorch_model.safetensors")
    save_file({original(name): x for name, x in tensors.items()}, tmp_path / "wan.safetensors")
    lone, whole = WanCheckpoint(str(tmp_path / "wan.safetensors"), 16), WanCheckpoint(str(folder), 16)
    assert lone.model == whole.model
    np.testing.assert_equal(list(lone.read_parts()), list(whole.read_parts()))


def test_missing_or_unwanted_image_tokens_are_named():
    stored = case(FAMILY / "first_last_frame")
    model = load_wan(FAMILY / "first_last_frame", dtype=jnp.float32)
    for image in (None, stored["image_tokens"][:, :257]):
        with pytest.raises(InputError, match=r"needs image_tokens of shape \[1, 514, 12\]"):
            output(model, stored | {"image_tokens": image})
    with pytest.raises(InputError, match="takes no image_tokens"):
        output(load_wan(LORAS, dtype=jnp.float32), case(LORAS) | {"image_tokens": stored["image_tokens"]})


@pytest.mark.parametrize("dialect", ["kohya", "comfy", "peft", "diffsynth", "extracted"])
def test_each_dialect_of_lora_gives_its_output(dialect):
    stored = case(LORAS)
    model = load_wan(LORAS, dtype=jnp.float32, loras=[(LORAS / f"{dialect}.safetensors", stored["strength"])])
    np.testing.assert_allclose(output(model, stored), stored[dialect], atol=1e-4)
    assert abs(stored[dialect] - stored["base"]).max() > 1e-2


@pytest.mark.parametrize("form", ["comfy_old", "comfy_new", "lightx2v"])
def test_a_checkpoint_in_fp8_with_scales_gives_its_output(tmp_path, form):
    stored, file = case(LORAS), LORAS / "fp8_scaled.safetensors"
    if form != "comfy_old":
        tensors = {}
        for name, tensor in WanCheckpoint(str(file), 16)._tensors.items():
            tensors[name] = tensor._replace(scale=None).read()
            if tensor.scale:
                scale = (
                    tensor.scale.read() if form == "comfy_new" else np.full((tensor.shape[0], 1), tensor.scale.read())
                )
                tensors |= {f"{name}_scale": scale, name.replace("weight", "comfy_quant"): np.zeros(3, np.uint8)}
        save_file(tensors, file := tmp_path / "wan.safetensors")
    model = load_wan(file, dtype=jnp.float32, head_dim=16)
    np.testing.assert_allclose(output(model, stored), stored["fp8_scaled"], atol=1e-4)


def test_stacked_loras_add_up():
    first, second = (LORAS / "kohya.safetensors", 0.5), (LORAS / "extracted.safetensors", -1.5)
    base, one, other, both = (
        own[1]["feed_forward"]["up"]["kernel"] for own in (parts(), parts(first), parts(second), parts(first, second))
    )
    np.testing.assert_allclose(both - base, one + other - 2 * base, atol=1e-6)


def test_a_modulation_difference_and_pefts_own_alphas_are_applied(tmp_path):
    save_file({"diffusion_model.blocks.1.diff_m": np.ones((1, 6, 32), "f")}, file := tmp_path / "a.safetensors")
    np.testing.assert_allclose(parts((file, 2))[2]["modulation"] - parts()[2]["modulation"], 2, atol=1e-5)
    tensors = {
        f"transformer.blocks.0.attn1.to_{layer}.lora_{factor}.weight": np.ones(shape, "f")
        for layer in "qk"
        for factor, shape in (("A", (4, 32)), ("B", (32, 4)))
    }
    settings = {
        "transformer.lora_alpha": 8,
        "transformer.alpha_pattern": {"attn1.to_k": 2},
        "transformer.use_rslora": True,
    }
    save_file(tensors, file, {"lora_adapter_metadata": json.dumps(settings)})
    merged, base = parts((file, 1))[1]["self_attention"], parts()[1]["self_attention"]
    for layer, update in (("query", 4 * 8 / 2), ("key", 4 * 2 / 2)):
        np.testing.assert_allclose(merged[layer]["kernel"] - base[layer]["kernel"], update, atol=1e-5)


Q = "diffusion_model.blocks.0.self_attn.q"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"diffusion_model.blocks.2.self_attn.q.lora_A.weight": (4, 32)}, r"blocks\.2.* a layer that this model lacks"),
        ({f"{Q}.oft_blocks": (32,)}, "oft_blocks is not a LoRA's factor"),
        ({f"{Q}.dora_scale": (31,)}, r"dora_scale is \(31,\)"),
        ({f"{Q}.lokr_w1": (4, 4)}, "is of another method"),
        ({f"{Q}.lora_A.weight": (4, 1536)}, r"is \(4, 1536\) with \(32, 4\), and this model's weight is \(32, 32\)"),
        ({f"{Q}.lora_B.weight": None}, "lacks one of its layer's two factors"),
        ({f"{Q}.diff_b": (31,)}, r"diff_b is \(31,\)"),
        ({"lora_unet_blocks_0_self_attn_q.lora_down.weight": (4, 32)}, "repeats"),
    ],
)
def test_a_key_that_would_not_be_applied_is_named_from_the_header(tmp_path, changes, message):
    tensors = load_file(LORAS / "comfy.safetensors") | {
        name: shape and np.ones(shape, "f") for name, shape in changes.items()
    }
    save_file({name: x for name, x in tensors.items() if x is not None}, file := tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=message):
        LoraFile(LoraSource(file), WanCheckpoint(str(LORAS), 16).model)


def test_a_strength_follows_the_last_colon():
    assert LoraSource.parse("a:b.safetensors") == LoraSource("a:b.safetensors", 1)
    assert LoraSource.parse("a:b.safetensors:-0.5") == LoraSource("a:b.safetensors", -0.5)
    with pytest.raises(InputError, match=r"not 'a\.safetensors:0,5'"):
        LoraSource.parse("a.safetensors:0,5")

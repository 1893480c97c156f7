"""The encoders against what diffusers and transformers gave, from their folders and from ComfyUI's files."""

import gc
import re
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sparsereel.encoders import load_image_encoder, load_text_encoder, load_vae, running, vae
from sparsereel.encoders.folders import ImageEncoder, TextEncoder, Vae
from sparsereel.encoders.running import Encoders
from sparsereel.errors import InputError
from sparsereel.files import read_json, write_json
from tests import FIXTURES

ENCODERS = FIXTURES / "encoders"
CASE = dict(np.load(ENCODERS / "case.npz"))
FRAMES, PROMPTS = CASE["pixels"] / np.float32(127.5) - 1, CASE["prompts"].tolist()
VAES = ["vae_2_1", "vae_2_2"]


def assert_matches(ours, name):
    np.testing.assert_allclose(ours, CASE[name], rtol=0, atol=1e-4)


def tensors_of(name):
    return load_file(next((ENCODERS / name).glob("*.safetensors")))


def in_wans_naming(name, is_nested):
    """Returns Wan's name for a diffusers weight, in a VAE with one block in an encoder stage and two in a decoder's."""
    for theirs, wans in {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}.items():
        name = name.replace(f".{theirs}.", f".residual.{wans}.")
    plain = {"conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2", "conv_shortcut": "shortcut"}
    plain |= {"post_quant_conv": "conv2", "quant_conv": "conv1", "mid_block.attentions.0": "middle.1"}
    plain |= {"mid_block.resnets.0": "middle.0", "mid_block.resnets.1": "middle.2", "_blocks": "samples"}
    for theirs, wans in plain.items():
        name = name.replace(theirs, wans)
    if found := re.search(r"(up|down)samples\.(\d)\.(?:resnets\.(\d)|\w+samplers?(?:\.0)?)", name):
        way, stage, place = found[1], int(found[2]), int(found[3] or (2 if found[1] == "up" else 1))
        name = name.replace(
            found[0], f"{way}samples.{f'{stage}.{way}samples.{place}' if is_nested else 3 * stage + place}"
        )
    return name


@pytest.mark.parametrize("name", VAES)
def test_a_vae_gives_what_diffusers_does_at_any_length_with_one_compilation(name):
    model = load_vae(ENCODERS / name)
    assert_matches(latents := model.encode(FRAMES), f"{name}_latents")
    assert_matches(model.decode(CASE[f"{name}_latents"]), f"{name}_frames")
    compiled = vae._step._cache_size()
    np.testing.assert_array_equal(model.encode(FRAMES[:, :1]), latents[:, :1])
    assert (
        model.decode(CASE[f"{name}_latents"][:, :2]).shape == (1, 5, 16, 32, 3) and vae._step._cache_size() == compiled
    )


def test_a_vae_runs_inside_a_users_jit():
    assert_matches(jax.jit(load_vae(ENCODERS / "vae_2_1").decode)(CASE["vae_2_1_latents"]), "vae_2_1_frames")


@pytest.mark.parametrize(("name", "prefix"), [("vae_2_1", "vae."), ("vae_2_2", "")])
def test_one_file_in_wans_naming_gives_the_same_with_the_published_statistics(tmp_path, name, prefix):
    tensors = {prefix + in_wans_naming(key, name == "vae_2_2"): x for key, x in tensors_of(name).items()}
    save_file(tensors | {"model.diffusion_model.head.modulation": np.zeros(2)}, file := tmp_path / "vae.safetensors")
    (mean, std), (own_mean, own_std) = (Vae(str(source)).latent_statistics for source in (file, ENCODERS / name))
    assert (
        mean[0] == {"vae_2_1": -0.7571, "vae_2_2": -0.2289}[name]
        and Vae(str(file)).stride == Vae(str(ENCODERS / name)).stride
    )
    latents = np.asarray((model := load_vae(file)).encode(FRAMES))
    assert_matches((latents * std + mean - own_mean) / own_std, f"{name}_latents")
    assert_matches(model.decode(latents), f"{name}_frames")


@pytest.mark.slow
def test_the_commands_bytes_are_the_same_frames():
    encoders, files = Encoders(), Vae(str(ENCODERS / "vae_2_1"))
    assert_matches(encoders.encode_video(files, CASE["pixels"][0])[None], "vae_2_1_latents")
    long = np.concatenate([CASE["vae_2_1_latents"][0]] * 2)
    frames = encoders.decode_video(files, long, "float32")
    assert len(frames) == 21 and abs(frames[:9] / 127.5 - 1 - CASE["vae_2_1_frames"][0]).max() < 0.51 / 127.5
    grey = FRAMES * np.isin(np.arange(9), [0, 8])[:, None, None, None]
    given = encoders.encode_given_frames(files, CASE["pixels"][0, [0, 8]], 9)
    np.testing.assert_allclose(given, load_vae(ENCODERS / "vae_2_1").encode(grey)[0], atol=1e-5)
    with pytest.raises(InputError, match="not finite"):
        encoders.decode_video(files, np.nan * long, "float32")


@pytest.mark.parametrize(("name", "stream"), [("umt5", True), ("t5", False)])
def test_a_text_encoder_gives_what_transformers_does_and_keeps_its_layers_unless_it_streams(name, stream, caplog):
    model = load_text_encoder(ENCODERS / name, stream=stream)
    before = len(jax.live_arrays())
    assert_matches(model(PROMPTS, length=160), name)
    assert (len(jax.live_arrays()) - before > 12) != stream and "only the first 160 tokens count" in caplog.text


def test_comfyuis_text_encoder_holds_its_tokenizer_and_may_have_scales(tmp_path):
    tensors, name = tensors_of("umt5"), "encoder.block.1.layer.0.SelfAttention.q"
    tensors |= {f"{name}.weight": 4 * tensors[f"{name}.weight"], f"{name}.scale_weight": np.float32([0.25])}
    tensors["scaled_fp8"] = np.zeros(1, ml_dtypes.float8_e4m3fn)
    save_file(tensors, file := tmp_path / "umt5.safetensors")
    with pytest.raises(InputError, match="has no tokenizer"):
        load_text_encoder(file)
    save_file(tensors | {"spiece_model": np.fromfile(ENCODERS / "umt5" / "spiece.model", np.uint8)}, file)
    assert_matches(load_text_encoder(file)(PROMPTS, length=160), "umt5")


def test_clip_gives_what_transformers_does():
    assert_matches(load_image_encoder(ENCODERS / "clip")(CASE["pixels"][0, :2]), "clip")


@pytest.mark.parametrize(("gpu_gb", "stays"), [(80, True), (24, False)])
def test_on_a_gpu_the_text_encoder_is_in_bfloat16_and_stays_only_if_there_is_room(monkeypatch, gpu_gb, stays):
    monkeypatch.setattr(running, "_gpu_bytes", lambda: gpu_gb * 1e9)
    encoders, before = Encoders(reserved=10e9), len(jax.live_arrays())
    (tokens,) = encoders.encode_texts(TextEncoder(str(ENCODERS / "umt5")), PROMPTS[:1])
    assert 1e-4 < abs(tokens - CASE["umt5"][0, : len(tokens)]).max() < 0.2 and not CASE["umt5"][0, len(tokens) :].any()
    assert (len(jax.live_arrays()) - before > 12) == stays
    gc.disable()  # A training run needs the room at once, and not after some later collection.
    try:
        del encoders
        assert len(jax.live_arrays()) - before < 4
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [Vae, TextEncoder, ImageEncoder])
def test_a_file_of_another_model_is_named(kind):
    with pytest.raises(InputError, match=r"lora.safetensors has no (Wan VAE|T5 or umT5|CLIP)"):
        kind(str(FIXTURES / "wan" / "lora.safetensors"))


@pytest.mark.parametrize(
    ("name", "lost", "use"),
    [
        (
            "vae_2_1",
            "decoder.up_blocks.1.resnets.0.norm1.gamma",
            lambda path: load_vae(path).decode(CASE["vae_2_1_latents"]),
        ),
        (
            "umt5",
            "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight",
            lambda path: load_text_encoder(path)(["a"]),
        ),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, name, lost, use):
    file = next(shutil.copytree(ENCODERS / name, tmp_path / name).glob("*.safetensors"))
    save_file({key: x for key, x in tensors_of(name).items() if key != lost}, file)
    with pytest.raises(InputError, match=f"lacks {lost}"):
        use(tmp_path / name)


def test_other_settings_and_shapes_are_refused(tmp_path):
    folder = shutil.copytree(ENCODERS / "t5", tmp_path / "t5")
    write_json(folder / "config.json", read_json(folder / "config.json") | {"feed_forward_proj": "gated-silu"})
    with pytest.raises(InputError, match="feed_forward_proj=gated-silu"):
        load_text_encoder(folder)
    with pytest.raises(InputError, match="give a list of prompts"):
        load_text_encoder(ENCODERS / "t5")("a kite")
    with pytest.raises(InputError, match=r"4n \+ 1"):
        load_vae(ENCODERS / "vae_2_1").encode(FRAMES[:, :8])
    with pytest.raises(InputError, match=r"latents must be \[batch, frames, height, width, 16\]"):
        load_vae(ENCODERS / "vae_2_1").decode(CASE["vae_2_2_latents"])

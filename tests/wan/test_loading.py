"""Checkpoints in the forms that they are published in."""

import json
import pickle
import shutil

import huggingface_hub.utils
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sparsereel.config.pretrained import with_pretrained
from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.errors import InputError
from sparsereel.experiments.command_line import load_config
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.training import RunConfig
from tests.training.setups import flags
from tests.wan.setups import WAN, WEIGHTS, in_original_naming, with_scheduler

TENSORS = load_file(WEIGHTS)
CONFIG = json.loads(WEIGHTS.with_name("config.json").read_text())


def read(path, head_dim=32):
    checkpoint = WanCheckpoint(str(path), head_dim)
    return checkpoint.model, list(checkpoint.read_parts())


def saved(folder, tensors, name="wan.safetensors"):
    save_file(tensors, folder / name)
    return folder / name


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "diffusion_model."])
def test_the_original_naming_loads_the_same(tmp_path, prefix):
    np.testing.assert_equal(read(saved(tmp_path, in_original_naming(TENSORS, prefix))), read(WAN))


@pytest.mark.parametrize("named", ["", "wan-00002-of-00002.safetensors"])
def test_shards_with_no_index_are_found_from_their_folder_or_from_one_of_them(tmp_path, named):
    tensors = list(in_original_naming(TENSORS).items())
    for shard in (1, 2):
        saved(tmp_path, dict(tensors[shard - 1 :: 2]), f"wan-0000{shard}-of-00002.safetensors")
    np.testing.assert_equal(read(tmp_path / named), read(WAN))


def test_the_original_config_gives_the_head_size_and_the_depth(tmp_path):
    saved(tmp_path, in_original_naming(TENSORS), WEIGHTS.name)
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "WanModel", "num_heads": 2, "num_layers": 2}))
    np.testing.assert_equal(read(tmp_path, head_dim=128), read(WAN))
    saved(tmp_path, {name: x for name, x in in_original_naming(TENSORS).items() if "s.1." not in name}, WEIGHTS.name)
    with pytest.raises(InputError, match=r"blocks\.1\.cross_attn\.k\.bias is missing"):
        read(tmp_path)


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
def test_every_float_type_is_read_exactly(tmp_path, dtype):
    _, parts = read(saved(tmp_path, {name: x.astype(dtype) for name, x in TENSORS.items()}))
    np.testing.assert_equal(parts, jax.tree.map(lambda x: x.astype(dtype).astype(np.float32), read(WAN)[1]))
    assert {leaf.dtype for leaf in jax.tree.leaves(parts)} == {np.dtype("float32")}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.0.attn2.add_k_proj.weight": np.zeros(1)}, "add_k_proj.weight is unknown"),
        ({"blocks.0.to_gate_compress.weight": np.zeros(1)}, "a FastWan model"),
        ({"blocks.0.self_attn.attn_op.local_attn.proj_l.weight": np.zeros(1)}, "a TurboWan model"),
        ({"vace_blocks.0.proj_in.weight": np.zeros(1)}, "a VACE model"),
        ({"blocks.0.attn1.to_q.scale_weight": np.zeros((64, 2))}, "quantised in a form that is not supported"),
        ({"proj_out.bias": np.zeros(64, np.int8)}, "proj_out.bias is I8, not a float"),
        ({"patch_embedding.weight": np.zeros((64, 64))}, r"patch_embedding.weight is \(64, 64\)"),
    ],
)
def test_another_kind_of_file_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, TENSORS | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_dim": 1280}, "image-to-video"),
        ({"in_channels": 36}, "only those take an image with no image encoder"),
        ({"_class_name": "FluxTransformer2DModel"}, "is a FluxTransformer2DModel"),
    ],
)
def test_another_kind_of_config_is_refused_without_its_weights(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
    with pytest.raises(InputError, match=message):
        load_config("wan_lora", flags(model__pretrained=tmp_path))


def test_a_lora_and_several_models_are_refused(tmp_path):
    with pytest.raises(InputError, match="is a LoRA, without the model that it adapts"):
        read(WAN / "lora.safetensors")
    for name in "ab":
        saved(tmp_path, TENSORS, f"{name}.safetensors")
    with pytest.raises(InputError, match=r"several models, so name one: a.safetensors, b.safetensors"):
        read(tmp_path)


def test_encoders_are_found_beside_a_transformer_and_behind_a_link(root, tmp_path):
    pipeline = shutil.copytree(root / "pipeline", tmp_path / "pipeline")
    (pipeline / "text_encoder").symlink_to((pipeline / "text_encoder").rename(tmp_path / "shared_t5"))
    for kind in (Vae, TextEncoder):
        assert kind(str(pipeline / "transformer")).digest == kind(str(root / "pipeline")).digest


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize("opener", [read, Vae, TextEncoder])
@pytest.mark.parametrize("named", ["", "Wan2.1_VAE.pth"])
def test_a_pickle_is_never_opened_and_the_diffusers_folder_is_named(tmp_path, opener, named):
    (tmp_path / "Wan2.1_VAE.pth").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match=r"pickle.*Wan-AI/Wan2.1-T2V-1.3B-Diffusers"):
        opener(str(tmp_path / named))


def test_a_hub_name_downloads_its_weights_only_when_they_are_read(root, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshots" / "abc"

    def download(name, allow_patterns):
        if name != "lab/wan":
            raise FileNotFoundError("404 Client Error.\nRepository Not Found")
        paths = (file.relative_to(root / "pipeline") for file in (root / "pipeline").glob("*/*"))
        for path in huggingface_hub.utils.filter_repo_objects(map(str, paths), allow_patterns=allow_patterns):
            (snapshot / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / "pipeline" / path, snapshot / path)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    config = load_config("wan_lora", flags(model__pretrained="lab/wan"))
    assert (config.model.pretrained, config.model.layers, Vae("lab/wan").channels) == ("lab/wan", 2, 16)
    assert not list(snapshot.rglob("*.safetensors"))
    np.testing.assert_equal(read("lab/wan"), read(WAN))
    assert [file.parent.name for file in snapshot.rglob("*.safetensors")] == ["transformer"]
    assert TextEncoder("lab/wan").digest == TextEncoder(str(root / "pipeline" / "text_encoder")).digest
    with pytest.raises(InputError, match="lab/typo is no file or folder here, and the Hub did not give it: 404"):
        read("lab/typo")


def test_the_checkpoint_settles_the_architecture(monkeypatch):
    monkeypatch.chdir(WAN)
    sizes = {"frames": 9, "height": 32, "width": 48}
    config = with_pretrained(RunConfig.from_dict({"model": {"pretrained": "transformer"}, "data": sizes}))
    assert (config.model.width, config.model.text_length, config.grid) == (64, 512, (3, 2, 3))
    assert config.model.pretrained == str(WAN / "transformer") and with_pretrained(config) == config
    with pytest.raises(InputError, match=r"model.layers is 2 in .*, and cannot be 3"):
        load_config("wan_lora", flags(model__pretrained=WAN, model__layers=3))


def test_an_all_in_one_checkpoint_gives_its_transformer(tmp_path):
    bundled = {"vae.conv1.weight": np.zeros(3), "text_encoders.umt5xxl.transformer.scaled_fp8": np.zeros(1)}
    file = saved(tmp_path, in_original_naming(TENSORS, "model.diffusion_model.") | bundled)
    np.testing.assert_equal(read(file), read(WAN))


def test_the_checkpoints_scheduler_gives_the_shift_and_solver_unless_they_are_set(root, tmp_path):
    def resolved(**changes):
        config = load_config("wan_lora", flags(**{"model__pretrained": pipeline} | changes))
        return config.flow.shift, config.sampler.solver

    pipeline = shutil.copytree(root / "pipeline", tmp_path / "pipeline")
    assert resolved() == (5, "unipc")
    with_scheduler(pipeline, flow_shift=8)
    assert resolved() == resolved(model__pretrained=pipeline / "transformer") == (8, "unipc")
    assert resolved(flow__shift=3, sampler__solver="euler") == (3, "euler")
    with_scheduler(pipeline, _class_name="FlowMatchEulerDiscreteScheduler", shift=5)
    assert resolved() == (5, "euler")
    for settings, message in (
        ({"solver_order": 3}, "has solver_order=3, which is not supported: set sampler.solver"),
        ({"_class_name": "LCMScheduler"}, "is a LCMScheduler"),
        ({"use_dynamic_shifting": True}, "set flow.shift"),
    ):
        with_scheduler(pipeline, **settings)
        with pytest.raises(InputError, match=message):
            resolved()
        assert resolved(flow__shift=2, sampler__solver="unipc") == (2, "unipc")

"""LoRAs and checkpoints as other tools write them are applied in full, or are refused for the true reason."""

import json
import shutil

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pallas_kernels import fp8
from sparsereel.config.pretrained import open_pretrained
from sparsereel.digests import digest, files_digest
from sparsereel.engine.network import Network
from sparsereel.engine.state import frozen_weights
from sparsereel.errors import InputError
from sparsereel.experiments.command_line import load_config
from sparsereel.model import load_wan
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.model.wan.expert_names import expert_named, path_of_expert
from sparsereel.runs.starting_weights import starting_weights
from sparsereel.sampling.loading import for_pretrained, model_reader
from tests import FIXTURES
from tests.training.setups import flags
from tests.wan.test_family import LORAS, Q, output, parts
from tests.wan.variants import WEIGHTS

REPORTED = FIXTURES / "reported"
PEFT = REPORTED / "lora_peft_folder" / "adapter"


def only_file(name, pattern="*.safetensors"):
    (file,) = (REPORTED / name).rglob(pattern)
    return file


def assert_gives_its_output(name, model):
    stored = dict(np.load(REPORTED / name / "case.npz"))
    np.testing.assert_allclose(output(model, stored), stored["output"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "strength"),
    [("compiled_prefix", 1), ("dora", 1), ("fun_prefix", 0.8), ("loha", 0.8), ("lokr", 0.8), ("peft_folder", 1)],
)
def test_each_kind_of_lora_gives_its_output(name, strength):
    loras = [(only_file(f"lora_{name}"), strength)]
    assert_gives_its_output(f"lora_{name}", load_wan(LORAS, dtype=jnp.float32, loras=loras))


def test_image_layers_that_the_model_lacks_are_passed_over_with_a_warning(caplog):
    model, lora = (only_file("lora_image_layers", pattern) for pattern in ("wan2.2*", "*4step*"))
    assert_gives_its_output("lora_image_layers", load_wan(model, dtype=jnp.float32, head_dim=16, loras=[(lora, 0.8)]))
    assert caplog.text.count("17 tensors of") == 1


def test_dora_at_strength_0_is_the_base_and_kohyas_name_for_it_is_read(tmp_path):
    file = only_file("lora_dora")
    np.testing.assert_equal(parts((file, 0)), parts())
    renamed = {
        name.replace("lora_magnitude_vector", "dora_scale"): x.reshape(len(x), -1)
        for name, x in load_file(file).items()
    }
    save_file(renamed, tmp_path / "a.safetensors")
    np.testing.assert_equal(parts((tmp_path / "a.safetensors", 0.5)), parts((file, 0.5)))


def test_pefts_bias_and_fastvideos_names_take_the_layers_scale(tmp_path):
    tensors = {"lora_A": np.ones((4, 32), "f"), "lora_B": np.ones((32, 4), "f"), "lora_B.bias": np.ones(32, "f")}
    tensors |= {"lora_alpha": np.array([8.0], "f"), "lora_rank": np.array([4])}
    save_file({f"blocks.0.to_out.{name}": x for name, x in tensors.items()}, file := tmp_path / "a.safetensors")
    merged, base = (own[1]["self_attention"]["out"] for own in (parts((file, 0.5)), parts()))
    np.testing.assert_allclose(merged["kernel"] - base["kernel"], 4, atol=1e-5)
    np.testing.assert_allclose(merged["bias"] - base["bias"], 1, atol=1e-5)


def test_pefts_folder_is_a_lora_and_its_settings_are_never_lost_in_silence(tmp_path, caplog):
    np.testing.assert_equal(parts((PEFT, 1)), parts((PEFT / "adapter_model.safetensors", 1)))
    assert not caplog.text
    parts((shutil.copy(PEFT / "adapter_model.safetensors", tmp_path / "a.safetensors"), 1))
    assert "with no adapter_config.json" in caplog.text
    (tmp_path / "adapter_config.json").write_text(json.dumps({"init_lora_weights": "pissa_niter_4"}))
    with pytest.raises(InputError, match="changes the base"):
        parts((tmp_path / "a.safetensors", 1))


def test_a_run_that_was_trained_without_pefts_settings_keeps_its_base(tmp_path):
    file = PEFT / "adapter_model.safetensors"
    config = load_config("wan_lora", flags(model__pretrained=LORAS, model__loras=(str(file),)))
    recorded = digest(WanCheckpoint(str(LORAS), 16).digest(), [(files_digest([file]), 1.0)])
    assert open_pretrained(config).digest() != recorded
    np.testing.assert_equal(
        list(open_pretrained(config, recorded).read_parts()), parts((shutil.copy(file, tmp_path), 1))
    )


def test_a_lora_that_is_used_without_the_one_beneath_it_says_so(tmp_path, caplog):
    file, beneath = tmp_path / "a.safetensors", LORAS / "kohya.safetensors"
    save_file(load_file(LORAS / "comfy.safetensors"), file, {"sparsereel_on_top_of": "kohya.safetensors:0.5"})
    parts((beneath, 0.5), (file, 1), (LORAS / "peft.safetensors", 1))
    assert not caplog.text
    parts((file, 1))
    assert "was trained on top of kohya.safetensors:0.5" in caplog.text


def test_int8_with_scales_loads_and_without_them_is_refused(tmp_path):
    file = only_file("checkpoint_int8")
    assert_gives_its_output("checkpoint_int8", load_wan(file, dtype=jnp.float32, head_dim=16))
    save_file({name: x for name, x in load_file(file).items() if "scale" not in name}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match="is I8, not a float or INT8 with a scale"):
        load_wan(tmp_path / "a.safetensors", dtype=jnp.float32, head_dim=16)


@pytest.mark.parametrize(("name", "message"), [("gguf", "is a GGUF file"), ("fun_control", "control model.* 48 input")])
def test_a_checkpoint_that_is_not_read_is_refused_as_what_it_is(name, message):
    with pytest.raises(InputError, match=message):
        load_config("wan_lora", flags(model__pretrained=only_file(f"checkpoint_{name}", "wan*"), model__head_dim=16))


@pytest.mark.parametrize(
    ("high", "low", "needs_twin"),
    [
        ("softMixWan22_t2vHighV20.safetensors", "softMixWan22_t2vLowV20.safetensors", False),
        (
            "Wan2.2-T2V-A14B_high_noise_full/epoch-1.safetensors",
            "Wan2.2-T2V-A14B_low_noise_full/epoch-1.safetensors",
            False,
        ),
        ("Wan2_2-T2V-A14B_HIGH_fp8.safetensors", "Wan2_2-T2V-A14B-LOW_fp8.safetensors", False),
        ("Wan22_A14B_T2V_HIGH_Lightning.safetensors", "Wan22_A14B_T2V_LOW_Lightning.safetensors", False),
        ("inkHighNoise.safetensors", "inkLowNoise.safetensors", False),
        ("i2vhighnoise.safetensors", "i2vlownoise.safetensors", False),
        ("slow-noise_high_noise.safetensors", "slow-noise_low_noise.safetensors", False),
        ("high_noise/ink_high_noise.safetensors", "low_noise/ink_low_noise.safetensors", False),
        ("high_noise/loras/step_1.safetensors", "low_noise/loras/step_1.safetensors", False),
        ("ink_high.safetensors", "ink_low.safetensors", True),
        ("wan2.2_high_remix.safetensors", "wan2.2_low_remix.safetensors", True),
    ],
)
def test_checkpoints_and_loras_name_their_expert_by_one_rule(tmp_path, high, low, needs_twin):
    high, low = tmp_path / high, tmp_path / low
    for file in (high, low):
        assert expert_named(high) == ("" if needs_twin else "high")
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(LORAS / "transformer" / WEIGHTS, file)
    for expert, file, other in (("high", high, low), ("low", low, high)):
        assert expert_named(file) == expert and path_of_expert(expert, other) == str(file)
        assert load_config("wan_lora", flags(model__pretrained=file, model__head_dim=16)).model.expert == expert
        assert WanCheckpoint(str(other), 16, expert=expert).files == [file]


@pytest.mark.parametrize(
    "name", ["slow-noise", "flow_noise", "wan2.2_low_light", "wan22_LOW_LIGHT", "wan2.2_highway", "low_noise_clips/ink"]
)
def test_an_ordinary_name_gives_no_expert(tmp_path, name):
    (file := tmp_path / f"{name}.safetensors").parent.mkdir(exist_ok=True)
    shutil.copy(LORAS / "transformer" / WEIGHTS, file)
    assert not expert_named(file) and not WanCheckpoint(str(file), 16).named_experts


def held_matrix(matrix):
    return (
        np.asarray(matrix.values, "f").T * np.asarray(matrix.scales)
        if isinstance(matrix, fp8.Weights)
        else np.float32(matrix)
    )


@pytest.mark.parametrize("route", ["sampling", "training"])
@pytest.mark.parametrize(("stored", "in_fp8"), [("bfloat16", False), ("float8_e4m3fn", True), ("bfloat16", True)])
@pytest.mark.parametrize("share", [0.01, 0.001])
def test_a_small_update_survives_the_precision_that_it_is_held_in(tmp_path, monkeypatch, stored, in_fp8, share, route):
    monkeypatch.setattr(fp8, "unsupported_device_reason", lambda: None)
    rng, tensors = np.random.default_rng(0), load_file(LORAS / "transformer" / WEIGHTS)
    hidden = 1 << 15  # so many weights that the few which a small update moves give a steady mean
    for name in [name for name in tensors if ".ffn." in name]:
        shape = [hidden if side == 40 else side for side in tensors[name].shape]
        tensors[name] = rng.standard_normal(shape, "f").astype(getattr(ml_dtypes, stored)).astype("f")
    save_file(tensors, base := tmp_path / "wan.safetensors")
    update = share * rng.standard_normal((32, hidden), "f")
    save_file({Q.replace("self_attn.q", "ffn.2.diff"): update}, lora := tmp_path / "a.safetensors")

    def held(*loras):
        settings = {"model__pretrained": base, "model__head_dim": 16, "model__fp8": in_fp8, "model__loras": loras}
        config = load_config("wan_lora", flags(**settings, attention__kind="dense", data__frames=1))
        if route == "training":
            weights = frozen_weights(Network(config), starting_weights(config).parts)
        else:
            weights = model_reader(None, Network(for_pretrained(config), training=False))().weights
        return held_matrix(weights.blocks[0]["feed_forward"]["down"]["kernel"]).T

    merged = held(str(lora))
    assert np.vdot(merged - held(), update) / np.vdot(update, update) == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(merged, held(str(lora)))


def test_load_wan_holds_merged_matrices_as_its_dtype_will_read_them():
    loaded = [load_wan(LORAS, dtype=own, loras=[(LORAS / "kohya.safetensors", 1)]) for own in ("bfloat16", "float32")]
    rounded, exact = (jax.device_get(model.blocks[0].feed_forward.up.kernel[...]) for model in loaded)
    np.testing.assert_array_equal(rounded, rounded.astype(jnp.bfloat16).astype("f"))
    np.testing.assert_allclose(rounded, exact, rtol=2**-7)
    assert (rounded != exact.astype(jnp.bfloat16)).mean() > 0.1

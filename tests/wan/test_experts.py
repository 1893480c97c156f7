"""Wan 2.2's two experts: finding them, training each on its own side, and sampling with both."""

import dataclasses
import json
import shutil
import weakref

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sparsereel.analysis import profile, read_metrics
from sparsereel.config.pretrained import open_pretrained
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.experiments.command_line import load_config
from sparsereel.model import load_wan
from sparsereel.model.wan.lora_source import LoraSource
from sparsereel.runs.lock import locked
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling import loading
from sparsereel.sampling import model as sampled_model
from sparsereel.training import Sampler, export, sample, step, train
from tests.training.setups import flags, needs_eight_devices
from tests.wan import variants
from tests.wan.test_everyday import text_model
from tests.wan.variants import FAMILY, WEIGHTS, picture, variant_config

root = pytest.fixture(scope="module")(variants.family)
LORA = FAMILY / "loras" / "kohya.safetensors"


@pytest.fixture(scope="module")
def run(root):
    (root / "both.json").write_text(json.dumps(dataclasses.asdict(variant_config(root, "experts"))))
    cli.main(["train", f"--config={root}/both.json", f"--workdir={root}/both"])
    return root / "both"


def pretrained(root, *loras, **changes):
    return sample(None, "a kite", config=variant_config(root, "experts", **changes), loras=loras).astype(int)


def apart(first, second):
    return abs(np.subtract(first, second, dtype=int)).max()


@pytest.mark.parametrize(
    ("high", "low", "named"),
    [
        ("wan2.2_t2v_high_noise_14B_fp16.safetensors", "wan2.2_t2v_low_noise_14B_fp16.safetensors", None),
        ("Wan2_2-T2V-A14B-HIGH_fp8_e4m3fn.safetensors", "Wan2_2-T2V-A14B-LOW_fp8_e4m3fn.safetensors", None),
        ("wan22-t2v-high.safetensors", "wan22-t2v-low.safetensors", None),
        ("Wan-HighNoise/wan.safetensors", "Wan-LowNoise/wan.safetensors", "Wan-LowNoise"),
        ("high_noise_model/wan.safetensors", "low_noise_model/wan.safetensors", "low_noise_model"),
        ("high_noise_model/wan.safetensors", "low_noise_model/wan.safetensors", None),
        ("transformer/wan.safetensors", "transformer_2/wan.safetensors", None),
    ],
)
def test_a_lone_expert_is_known_and_finds_the_other_beside_it(root, tmp_path, high, low, named):
    def put(name, folder):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        return shutil.copy(root / "experts" / folder / WEIGHTS, tmp_path / name)

    file = put(low, "transformer_2")
    config = load_config("wan_lora", flags(model__pretrained=tmp_path / (named or low), model__head_dim=16))
    assert (config.model.expert, config.model.boundary, config.flow.shift) == ("low", 0.875, 12)
    assert open_pretrained(config).files == [file]
    with pytest.raises(InputError, match=r"high-noise (one is not beside it|expert, )"):
        sample(None, "a kite", config=config)
    other = put(high, "transformer")
    assert open_pretrained(config.changed({"model.expert": "high"})).files == [other]


def test_a_pipeline_says_its_experts_and_boundary_and_a_folder_above_says_nothing(root, tmp_path):
    def found(source, **changes):
        model = load_config("wan_lora", flags(model__pretrained=source, **changes)).model
        return model.expert, model.boundary

    assert found(root / "image_experts") == ("both", 0.9)
    assert found(root / "experts" / "transformer") == found(root / "experts", model__expert="high") == ("high", 0.875)
    assert found(root / "experts", model__boundary=0.8) == ("both", 0.8)
    assert found(shutil.copytree(root / "5b", tmp_path / "low_noise_clips" / "wan2.2_ti2v_5B")) == ("", 0)
    for name, source in (("wan_a14b.safetensors", "experts"), ("mine.safetensors", "image_experts")):
        with pytest.raises(InputError, match="Put high_noise or low_noise in its name"):
            found(shutil.copy(root / source / "transformer" / WEIGHTS, tmp_path / name), model__head_dim=16)
    with pytest.raises(InputError, match="does not have two experts"):
        found(root / "5b", model__expert="high")
    with pytest.raises(InputError, match="a video takes both experts"):
        found(root / "experts", validation__sample_every=5)
    with pytest.raises(InputError, match="holds two experts"):
        load_wan(root / "experts", dtype="float32")


@pytest.mark.parametrize(("expert", "low", "high"), [("high", 0.875, 1), ("low", 0, 0.875)])
def test_an_expert_trains_and_validates_on_its_own_side_alone(root, tmp_path, expert, low, high, monkeypatch):
    config = variant_config(root, "experts", model__expert=expert, steps=1, validation__batches=3)
    levels = config.built_objective.levels(np.random.default_rng(0).standard_normal(9999), config.flow.shift)
    assert low <= levels.min() and levels.max() <= high and np.ptp(levels) > 0.8 * (high - low)
    seen, forward = [], step.Network.forward
    monkeypatch.setattr(step.Network, "forward", lambda *own: seen.append(own[2].timesteps[0]) or forward(*own))
    train(config, tmp_path)
    assert len(seen) == 4 and all(1000 * low <= timestep <= 1000 * high for timestep in seen)
    with pytest.raises(InputError, match="leave no noise level"):
        config.changed({"objective.max_level": 0.5} if expert == "high" else {"objective.min_level": 0.9})


def test_one_command_trains_both_and_their_loras_sample_as_the_run_does(root, run, tmp_path):
    high, low = export(run, tmp_path / "mine.safetensors", format="lora")
    assert (high.name, low.name) == ("mine_high_noise.safetensors", "mine_low_noise.safetensors")
    wanted = sample(run, "a kite")
    assert apart(pretrained(root, (high, 1), (low, 1)), wanted) <= 1
    assert apart(pretrained(root, (high, 1, "low"), (low, 1, "high")), wanted) > 1
    alone = sample(run / "low_noise", "a kite")
    assert apart(pretrained(root, (low, 1)), alone) <= 1 < apart(alone, wanted)
    assert (run / "high_noise" / "curves.png").is_file()


@pytest.mark.parametrize("inside", ["", "low_noise"])
def test_a_diffusers_export_has_both_experts(root, run, tmp_path, inside):
    export(run / inside, tmp_path / "out", format="diffusers")
    assert apart(pretrained(root, model__pretrained=tmp_path / "out"), sample(run / inside, "a kite")) <= 1
    index = json.loads((tmp_path / "out" / "model_index.json").read_text())
    assert index["boundary_ratio"] == 0.875 and index["transformer_2"] == index["transformer"]


def test_an_export_keeps_a_chosen_shift_of_3(root, tmp_path):
    train(variant_config(root, "experts", model__expert="low", flow__shift=3, steps=1), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "out", format="diffusers")
    assert load_config("wan_lora", flags(model__pretrained=tmp_path / "out")).flow.shift == 3


def test_one_expert_has_left_before_the_other_loads_and_a_sampler_reads_each_once(root, monkeypatch):
    loaded, freeze = [], loading.frozen_weights

    def watched(network, parts):
        assert not any(reference() is not None for reference in loaded)
        weights = freeze(network, parts)
        loaded.append(weakref.ref(jax.tree.leaves(weights.blocks)[0]))
        return weights

    monkeypatch.setattr(loading, "frozen_weights", watched)
    monkeypatch.setattr(jax, "device_get", lambda tree: jax.tree.map(np.array, tree))  # on a CPU it would not copy
    wanted = pretrained(root)
    with Sampler(config=variant_config(root, "experts")) as sampler:
        for _ in range(3):
            np.testing.assert_array_equal(sampler("a kite"), wanted)
    assert len(loaded) == 4


def test_a_lora_must_say_which_expert_it_is_for(root):
    assert LoraSource.parse("a@b.safetensors:0.5@low") == LoraSource("a@b.safetensors", 0.5, "low")
    assert LoraSource.parse("a.safetensors@both") == LoraSource("a.safetensors", 1, "both")
    with pytest.raises(InputError, match="put @high, @low or @both after it"):
        pretrained(root, (LORA, 1))
    with pytest.raises(InputError, match="does not have two experts"):
        sample(None, "a", config=variant_config(root, "5b"), loras=[(LORA, 1, "high")])
    both = pretrained(root, (LORA, 1, "both"))
    assert apart(pretrained(root, model__loras=(f"{LORA}@high", f"{LORA}@low")), both) == 0
    assert apart(pretrained(root, (LORA, 1, "high")), both) > 1


def test_folders_and_files_of_one_expert_are_not_taken_for_another_thing(root, run, tmp_path):
    for config, folder, message in (
        (variant_config(root, "experts", model__expert="low"), run, "holds a run for each of two experts"),
        (variant_config(root, "experts"), run / "low_noise", "holds one run"),
        (
            variant_config(root, "experts", model__expert="low", model__init_from=run / "high_noise"),
            tmp_path,
            "is a high",
        ),
        (variant_config(root, "experts", model__init_from=LORA), tmp_path / "a", "each of two experts needs its own"),
    ):
        with pytest.raises(InputError, match=message):
            train(config, folder)
    with pytest.raises(InputError, match="would be taken for the other"):
        export(run / "high_noise", tmp_path / "low_noise.safetensors", format="lora")
    with pytest.raises(InputError, match="this takes one: name"):
        profile(run)
    shutil.copytree(run / "high_noise", tmp_path / "half" / "high_noise")
    with pytest.raises(InputError, match=r"low-noise expert of .* has not begun"):
        sample(tmp_path / "half", "a kite")


@pytest.mark.slow
def test_both_resume_and_a_pair_of_loras_is_carried_on(root, run, tmp_path):
    train(variant_config(root, "experts", steps=1), tmp_path / "run")
    train(variant_config(root, "experts"), tmp_path / "run")
    high, _ = export(tmp_path / "run", tmp_path / "a.safetensors", format="lora")
    wanted = sample(run, "a kite")
    assert apart(sample(tmp_path / "run", "a kite"), wanted) == 0
    train(variant_config(root, "experts", model__init_from=high, optimizer__learning_rate=1e-9), tmp_path / "on")
    assert apart(sample(tmp_path / "on", "a kite"), wanted) <= 1


@pytest.mark.slow
def test_both_train_in_full_from_lone_files(root, tmp_path):
    for name, folder in (("high", "transformer"), ("low", "transformer_2")):
        save_file(load_file(root / "experts" / folder / WEIGHTS), tmp_path / f"{name}_noise.safetensors")
    files = {"model__pretrained": tmp_path / "high_noise.safetensors", "model__head_dim": 16, "model__expert": "both"}
    files |= {"data__vae": root / "experts", "data__text_encoder": root / "experts", "lora__rank": 0}
    train(variant_config(root, "experts", **files), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "out", format="diffusers")
    wanted = sample(tmp_path / "run", "a kite")
    assert apart(pretrained(root, model__pretrained=tmp_path / "out"), wanted) <= 1 < apart(pretrained(root), wanted)


@pytest.mark.slow
@needs_eight_devices
def test_each_has_its_own_predictor_under_a_mesh_and_streamed(root, tmp_path):
    sparse = {"attention__kind": "dsv", "data__height": 144, "data__width": 224, "predictor__warmup_steps": 1}
    train(variant_config(root, "image_experts", **sparse, mesh__context=2), run := tmp_path / "run")
    assert all(read_metrics(run / name)[-1]["density"] < 1 for name in ("high_noise", "low_noise"))
    wanted, config = sample(run, "a kite", image=picture(0)), Workdir(run).read_config_for_inference()
    for changes in ({"mesh.context": 1}, {"offload.mode": "stream"}):
        with Sampler(run, config=config.changed(changes)) as sampler:
            assert all(apart(sampler("a kite", image=picture(0)), wanted) <= 1 for _ in range(2))
    assert (
        apart(sample(run, "a kite", image=picture(0), config=config.changed({"attention.kind": "dense"})), wanted) > 1
    )
    loras = [(file, 1) for file in export(run, tmp_path / "a.safetensors", format="lora")]
    predictor = tmp_path / "a_low_noise.predictor.safetensors"
    outside = variant_config(root, "image_experts", **sparse, predictor__init_from=predictor)
    assert apart(sample(None, "a kite", config=outside, loras=loras, image=picture(0)), wanted) <= 1
    assert profile(run / "high_noise", steps=[2], clips=1, tiles=1).heads.noise_level.min() > 0.9


def test_an_expert_is_read_again_where_the_host_has_no_room_for_it(root, monkeypatch):
    monkeypatch.setattr(sampled_model, "host_memory", lambda: 0)
    with Sampler(config=variant_config(root, "experts"), loras=[(LORA, 1, "low")]) as sampler:
        np.testing.assert_array_equal(sampler("a kite"), sampler("a kite"))


def test_an_ordinary_name_with_high_or_low_in_it_makes_no_expert(root, tmp_path):
    for source, name in ((FAMILY / "loras", "low_light_2200"), (root / "5b", "wan2.2_low_light")):
        assert not load_config(
            "wan_lora", flags(model__pretrained=shutil.copytree(source, tmp_path / name))
        ).model.expert
    for name in ("wan2.2_high_heels", "high_heels_step2200", "high_noise_and_low_noise"):
        with pytest.raises(InputError, match="nothing says which"):
            pretrained(root, (shutil.copy(LORA, tmp_path / f"{name}.safetensors"), 1))


def test_a_kept_lora_is_known_by_its_run_and_an_export_leaves_no_stale_expert(root, run, tmp_path):
    kept = Workdir(run).of_expert("high").lora_file(1)
    assert apart(pretrained(root, model__init_from=kept), sample(run, "a kite", step=1)) <= 1
    with pytest.raises(InputError, match="is for the other expert"):
        train(variant_config(root, "experts", model__expert="low", model__init_from=kept), tmp_path / "wrong")
    train(text_model(root, steps=1), tmp_path / "one")
    for source in (run, tmp_path / "one"):
        export(source, tmp_path / "out", format="diffusers", overwrite=True)
    assert not load_config("wan_lora", flags(model__pretrained=tmp_path / "out")).model.expert


def test_a_second_command_on_a_folder_of_both_is_refused_before_it_writes(root, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a kite\n")
    folder = Workdir(tmp_path / "run")
    for expert in ("high", "low"):
        with locked(folder.of_expert(expert).path), pytest.raises(InputError, match="is in use"):
            train(variant_config(root, "experts", data__prompts=prompts, data__videos=""), folder.path)
        assert not folder.sampled_clips.exists()

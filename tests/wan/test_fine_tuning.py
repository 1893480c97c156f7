"""A LoRA run on the stored transformer: its warm-up, checkpoints, samples and exports. The encoders are stand-ins."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sparsereel.analysis import profile, read_metrics
from sparsereel.data import read_clip
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.model import lora
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.runs.origin import new_origin, write_origin
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.workdir import Workdir
from sparsereel.sparsity.pattern import NO_PATTERN
from sparsereel.tensor_format import exporting_run
from sparsereel.training import export, sample, train
from tests.training.setups import flags, smoke, started_state
from tests.wan.setups import SETTINGS, WAN, WEIGHTS, results, wan_config, weights_of, with_scheduler

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def run(root):
    train(wan_config(root, validation__sample_every=4), root / "run")
    return root / "run"


def until(run, step, folder):
    shutil.copytree(run, folder)
    for later in range(step + 1, 5):
        shutil.rmtree(folder / "checkpoints" / str(later))
    return folder


def base_of(root):
    return list(WanCheckpoint(str(root / "pipeline"), 32).read_parts())


def test_the_warm_up_trains_the_predictors_alone_and_ends_sparse(root, run, tmp_path):
    rows = read_metrics(run)
    assert [(row["stage"], row["grad_norm"] > 0) for row in rows] == [(1, False), (1, False), (2, True), (2, True)]
    assert [row["density"] for row in rows] == pytest.approx([1, 1, 2 / 3, 2 / 3])
    saved = []
    for step in (1, 2):
        weights = Workdir(until(run, step, tmp_path / str(step))).saved_weights()
        saved.append(weights.predictors())
        np.testing.assert_equal(
            [lora.merged(p, weights.config.lora) for p in weights.parts(averaged=False)], base_of(root)
        )
    (early, before), (late, after) = saved
    assert (early[0]["key"] != late[0]["key"]).any() and before.profiles < after.profiles
    report = json.loads((run / "warmup.json").read_text())
    assert [(row["layer"], round(row["density"], 2)) for row in report["layers"]] == [(0, 0.67), (1, 0.67)]
    assert all(0.01 < row["error"] < 1 for row in report["layers"]) and 0 < report["output_error"] < 1


@slow
def test_a_profile_of_the_checkpoint_is_that_of_the_frozen_run(root, run):
    options = {"clips": 1, "noise_levels": [0.5]}
    loaded, frozen = profile(None, config=wan_config(root), **options), profile(run, steps=[1], **options)
    np.testing.assert_allclose(loaded.heads.key_sparsity, frozen.heads.key_sparsity, atol=1e-4)
    assert loaded.curves.predictor.isna().all() and not loaded.example.predicted.any() and loaded.history.empty
    rows, columns = loaded.example.attention.shape[2:]
    assert loaded.example.pictures.shape[1:] == (16 * rows, 16 * columns, 3)  # the footage, and not its latents


def test_only_the_adapters_train_and_only_they_are_saved(root, run):
    adapters, frozen = zip(*map(lora.split_frozen, weights_of(run)), strict=True)
    np.testing.assert_equal(list(frozen), base_of(root))
    assert len(jax.tree.leaves(adapters)) == 40 and all(leaf.any() for leaf in jax.tree.leaves(adapters))
    names = [path.name for path in (run / "checkpoints" / "4").iterdir()]
    assert any("lora_up" in name for name in names) and not any("kernel" in name for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_resumed_run_equals_the_unbroken_one_even_on_a_moved_checkpoint(root, run, tmp_path, step):
    moved = shutil.copytree(root / "pipeline", tmp_path / "moved")
    train(wan_config(root, model__pretrained=moved), copy := until(run, step, tmp_path / "copy"))
    assert results(copy) == results(run)
    np.testing.assert_equal(weights_of(copy), weights_of(run))

    save_file({name: 2 * x for name, x in load_file(WEIGHTS).items()}, moved / "transformer" / WEIGHTS.name)
    with pytest.raises(InputError, match="are not those that this LoRA was trained on"):
        train(wan_config(root, model__pretrained=moved, steps=5), copy)
    with pytest.raises(InputError, match="are not those that this LoRA was trained on"):
        export(copy, tmp_path / "merged", format="diffusers")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "moved"]
    cli.main(
        [
            "export",
            f"--workdir={copy}",
            f"--out={tmp_path}/a",
            "--format=diffusers",
            *flags(model__pretrained=root / "pipeline"),
        ]
    )


@pytest.mark.slow
def test_sampling_follows_every_setting(root, run):
    def sampled(**changes):
        return sample(run, "the fox clip", config=wan_config(root, **changes)).astype(int)

    plain, dense = sampled(), sampled(attention__kind="dense")
    assert (
        plain.shape == read_clip(run / "samples" / "step_0000004_0.mp4", frames=9, height=144, width=224, fps=16).shape
    )
    others = [{"sampler__negative_prompt": "blurry"}, {"sampler__solver": "euler"}, {"flow__shift": 7}, {"seed": 1}]
    for changes in (*others, {"sampler__dense_steps": 1}, {"sparsity__density": 0.3}):
        assert abs((found := sampled(**changes)) - plain).max() > 1 and abs(found - dense).max() > 1, changes
    assert abs(sampled(sampler__dense_steps=2) - dense).max() <= 1


def test_the_exports_sample_as_the_run_does_and_unlike_the_base(root, run, tmp_path):
    export(run, tmp_path / "merged", format="diffusers")
    export(run, tmp_path / "mine.safetensors", format="lora")
    predictor = tmp_path / "mine.predictor.safetensors"
    np.testing.assert_equal(load_file(predictor), load_file(tmp_path / "merged" / "predictor.safetensors"))
    assert len(load_file(tmp_path / "mine.safetensors")) == 40

    def pretrained(**changes):
        return sample(None, "a kite", config=wan_config(root, **changes)).astype(int)

    merged = {"model__pretrained": tmp_path / "merged", "predictor__init_from": predictor}
    ours = sample(run, "a kite").astype(int)
    assert abs(pretrained(**merged) - ours).max() <= 1 < abs(pretrained(predictor__init_from=predictor) - ours).max()
    with pytest.raises(InputError, match=r"is for predictor.rank=16, not 8"):
        pretrained(**merged, predictor__rank=8)
    with pytest.raises(InputError, match="is not a predictor file"):
        pretrained(predictor__init_from=tmp_path / "mine.safetensors")
    with pytest.raises(InputError, match="exists: export into a new or empty folder"):
        export(run, tmp_path / "merged", format="diffusers")
    with pytest.raises(InputError, match=r"must be a file name that ends in \.safetensors"):
        export(run, tmp_path / "mine.pt", format="lora")


@pytest.mark.slow
def test_a_merge_into_bfloat16_states_what_it_loses(root, run, tmp_path, caplog):
    for dtype in ("float32", "bfloat16"):
        export(run, tmp_path / dtype, format="diffusers", dtype=dtype)
    base, exact, rounded = (
        np.concatenate(
            [x.astype(np.float32).ravel() for _, x in sorted(load_file(folder / "transformer" / WEIGHTS.name).items())]
        )
        for folder in (root / "pipeline", tmp_path / "float32", tmp_path / "bfloat16")
    )
    lost = np.linalg.norm(rounded - exact) / np.linalg.norm(exact - base)
    assert lost > 0 and f"adds noise of {lost:.2g} times its size" in caplog.text


@pytest.mark.slow
def test_a_new_run_carries_a_lora_on_or_merges_it(root, run, tmp_path):
    def started(**changes):
        return started_state(Workdir(tmp_path), Network(wan_config(root, model__init_from=run, **changes)), "")

    carried = started()
    assert carried.base.digest
    np.testing.assert_equal(jax.device_get(carried.parameters(NO_PATTERN).weights.flat()), weights_of(run))
    merged = [lora.merged(part, wan_config(root).lora) for part in weights_of(run)]
    np.testing.assert_equal(jax.device_get(started(lora__rank=0).parameters(NO_PATTERN).weights.flat()), merged)
    export(run, file := tmp_path / "merged.safetensors", format="weights")
    from_file = started_state(Workdir(tmp_path), Network(wan_config(root, model__init_from=file, lora__rank=0)), "")
    np.testing.assert_equal(jax.device_get(from_file.parameters(NO_PATTERN).weights.flat()), merged)
    with pytest.raises(InputError, match=r"has lora.rank=4 and lora.alpha=16.0. Keep those"):
        started(lora__rank=8)
    unnamed = wan_config(root, model__init_from=run).changed({"model.pretrained": ""})
    with pytest.raises(InputError, match=r"is a LoRA on .*pipeline, so name that in model.pretrained"):
        started_state(Workdir(tmp_path), Network(unnamed), "")


@pytest.mark.slow
def test_an_export_takes_a_linked_folder_and_moved_encoders(root, run, tmp_path):
    (tmp_path / "disk").mkdir(), (tmp_path / "out").symlink_to(tmp_path / "disk")
    moved = shutil.copytree(root / "pipeline", tmp_path / "moved")
    (moved / "tokenizer" / "spiece.model").write_text("moved")
    cli.main(
        ["export", f"--workdir={run}", f"--out={tmp_path}/out", "--format=diffusers", *flags(data__text_encoder=moved)]
    )
    assert (tmp_path / "disk" / "tokenizer" / "spiece.model").read_text() == "moved"
    assert not list((tmp_path / "disk").glob(".*"))


def test_a_run_that_would_end_within_its_warm_up_is_refused(root, tmp_path):
    with pytest.raises(InputError, match=r"steps=1 would end within predictor.warmup_steps=2.* use steps=3"):
        train(wan_config(root, steps=1), tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_warmed_up_run_samples_sparsely_and_exports_only_its_predictor(root, run, tmp_path):
    warmed = until(run, 2, tmp_path / "warmed")
    for format, name in (("lora", "a.safetensors"), ("weights", "a.safetensors"), ("diffusers", "a")):
        with pytest.raises(InputError, match=r"its weights have not trained.*--format=predictor"):
            export(warmed, tmp_path / name, format=format)
    export(warmed, predictor := tmp_path / "predictor.safetensors", format="predictor")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["predictor.safetensors", "warmed"]
    sparse = sample(warmed, "a kite").astype(int)
    assert abs(sample(None, "a kite", config=wan_config(root, predictor__init_from=predictor)) - sparse).max() <= 1
    assert abs(sample(warmed, "a kite", config=wan_config(root, attention__kind="dense")) - sparse).max() > 1


def test_a_pretrained_model_is_sampled_with_the_weights_of_init_from(root, run, tmp_path):
    export(run, file := tmp_path / "warm.safetensors", format="weights")
    dense = {"attention__kind": "dense"}
    tuned = sample(run, "a kite", config=wan_config(root, **dense)).astype(int)
    for source in (file, run):
        assert abs(sample(None, "a kite", config=wan_config(root, model__init_from=source, **dense)) - tuned).max() <= 1
    assert abs(sample(None, "a kite", config=wan_config(root, **dense)) - tuned).max() > 1
    with pytest.raises(InputError, match="there is no run or file"):
        sample(None, "a kite", config=wan_config(root, model__init_from=tmp_path / "absent", **dense))
    with pytest.raises(InputError, match=r"model.init_from would have no effect: .* its own weights"):
        sample(run, "a kite", config=wan_config(root, model__init_from=tmp_path / "absent"))


def test_a_density_makes_a_pretrained_model_or_a_dense_checkpoint_sparse(root, run, tmp_path):
    dense = sample(None, "a kite", config=wan_config(root, attention__kind="dense")).astype(int)
    assert abs(sample(None, "a kite", config=wan_config(root, predictor__kind="pooled")) - dense).max() > 1
    with pytest.raises(InputError, match=r"sparsity.density would have no effect: predictor.kind=rotary has yet to"):
        sample(None, "a kite", config=wan_config(root))

    def sampled(name, **settings):
        cli.main(["sample", f"--workdir={early}", "--prompt=a kite", f"--out={tmp_path / name}", *flags(**settings)])
        return (tmp_path / name).read_bytes()

    early = until(run, 1, tmp_path / "early")
    assert abs(sample(early, "a kite") - dense).max() <= 1
    assert abs(sample(early, "a kite", config=wan_config(root, sparsity__density=0.5)) - dense).max() > 1
    assert sampled("sparse.mp4", sparsity__density=SETTINGS["sparsity__density"]) != sampled("dense.mp4")
    for key, value in (("sparsity__dropped_keys", "pooled"), ("sampler__dense_steps", 1)):  # Each asks for sparsity.
        assert sampled("asked.mp4", **{key: value}) != sampled("dense.mp4")


@pytest.mark.parametrize("format", ["lora", "weights"])
def test_an_export_replaces_only_the_same_runs_files(root, run, tmp_path, format):
    out, predictor = tmp_path / "mine.safetensors", tmp_path / "mine.predictor.safetensors"
    for path in (out, predictor):
        shutil.copy(WAN / "lora.safetensors", path)
        with pytest.raises(InputError, match=f"{path.name} was not written by this run"):
            export(run, out, format=format)
        assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == (WAN / "lora.safetensors").read_bytes()
        path.unlink()
    export(run, out, format=format)
    export(run, out, format=format)

    other = shutil.copytree(run, tmp_path / "other")
    write_origin(other / "run.json", new_origin("", "", {}))
    Workdir(other).write_config(Workdir(other).read_config().changed({"attention.kind": "dense"}))
    with pytest.raises(InputError, match=r"mine.safetensors was not written by this run"):
        export(other, out, format=format)
    cli.main(["export", f"--workdir={other}", f"--out={out}", f"--format={format}", "--overwrite"])
    assert exporting_run(out) == Workdir(other).origin().id and not predictor.exists()


def test_a_diffusers_export_keeps_the_pipelines_own_settings(root, run, tmp_path):
    source = with_scheduler(shutil.copytree(root / "pipeline", tmp_path / "source"), flow_shift=5.0, steps_offset=1)
    (source / "model_index.json").write_text(json.dumps({"_class_name": "WanPipeline", "expand_timesteps": True}))
    settings = json.loads((source / "transformer" / "config.json").read_text()) | {"rope_max_seq_len": 4096}
    (source / "transformer" / "config.json").write_text(json.dumps(settings))
    (out := tmp_path / "out").mkdir()
    (out / "transformer").mkdir()
    for name in ("notes.txt", "transformer/stale.safetensors"):
        (out / name).write_text("old")
    export(run, out, format="diffusers", pretrained=str(source), overwrite=True)
    for name in ("model_index.json", "scheduler/scheduler_config.json", "transformer/config.json"):
        assert json.loads((source / name).read_text()).items() <= json.loads((out / name).read_text()).items()
    assert (out / "notes.txt").exists() and not (out / "transformer" / "stale.safetensors").exists()
    with pytest.raises(InputError, match="which the run needs"):
        export(run, source, format="diffusers", pretrained=str(source), overwrite=True)


@pytest.mark.slow
def test_an_export_for_other_tools_warns_of_sparse_attention(root, tmp_path, caplog):
    train(wan_config(root, steps=3, sparsity__dense_finish=0.5), tmp_path / "finished")
    export(tmp_path / "finished", tmp_path / "a.safetensors", format="lora")
    train(wan_config(root, steps=3), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "b.safetensors", format="weights")
    assert "last trained with sparse" not in caplog.text
    export(tmp_path / "run", tmp_path / "c.safetensors", format="lora")
    assert "last trained with sparse" in caplog.text


def test_a_run_refuses_another_predictor(root, run):
    with pytest.raises(InputError, match="samples with its own predictors"):
        sample(run, "a kite", config=wan_config(root, predictor__init_from="other.safetensors"))


@slow
def test_a_file_of_prompts_sets_each_ones_size_and_seed(root, run, tmp_path):
    rows = [{"caption": "a kite"}, {"caption": "a kite", "seed": 5}, {"caption": "a fox", "num_frames": 1, "width": 96}]
    (tmp_path / "prompts.json").write_text(json.dumps({"data": rows}))
    model = f"--workdir={run}", "--seed=2"
    cli.main(["sample", *model, f"--prompts={tmp_path}/prompts.json", f"--out={tmp_path}/a.mp4"])
    cli.main(["sample", *model, "--prompt=a kite", f"--out={tmp_path}/b.mp4"])
    alone, first, second = ((tmp_path / f"{name}.mp4").read_bytes() for name in ("b", "a_000", "a_001"))
    assert alone == first != second
    with pytest.raises(InputError, match="too short"):
        read_clip(tmp_path / "a_002.mp4", frames=2, height=144, width=96, fps=16)
    sampling = {key: SETTINGS[key] for key in ("data__frames", "data__height", "data__width", "sampler__steps")}
    settings = flags(**sampling, model__pretrained=root / "pipeline")
    cli.main(["sample", "--config=wan_lora", *settings, f"--prompts={tmp_path}/prompts.json", f"--out={tmp_path}/base"])
    assert sorted(path.name for path in (tmp_path / "base").iterdir()) == ["000.mp4", "001.mp4", "002.mp4"]


def test_a_size_that_does_not_divide_is_refused_before_sampling(run, tmp_path, requests):
    requests.clear()
    with pytest.raises(SystemExit, match=r"data.height=481 does not divide .*: use 480 or 496"):
        cli.main(
            [
                "sample",
                f"--workdir={run}",
                "--prompt=new",
                f"--out={tmp_path}/a.mp4",
                *flags(data__height=481, data__width=641),
            ]
        )
    assert not requests


@slow
def test_full_fine_tuning_exports_its_average_and_takes_a_lora_on_top(root, tmp_path, caplog):
    train(wan_config(root, lora__rank=0, optimizer__ema=0.5), full := tmp_path / "full")
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), weights_of(full), base_of(root))))
    export(full, tmp_path / "out", format="diffusers")
    exported = list(WanCheckpoint(str(tmp_path / "out"), 128).read_parts())
    run = Workdir(full)
    np.testing.assert_equal(exported, jax.device_get(read_parameters(run, Network(run.read_config())).weights.flat()))
    with pytest.raises(InputError, match="trained every weight, so it has no LoRA"):
        export(full, tmp_path / "a.safetensors", format="lora")

    train(wan_config(root, model__init_from=full, steps=3), tmp_path / "on_top")
    shutil.rmtree(full)
    train(wan_config(root, model__init_from=full), tmp_path / "on_top")
    np.testing.assert_equal([lora.split_frozen(part)[1] for part in weights_of(tmp_path / "on_top")], exported)
    export(tmp_path / "on_top", tmp_path / "a.safetensors", format="lora")
    assert f"adapts the weights of {full}" in caplog.text


@slow
@pytest.mark.parametrize("kind", ["dense", "window", "swin", "deformable"])
def test_a_lora_trains_under_every_kind_of_attention(root, tmp_path, kind, caplog):
    train(wan_config(root, attention__kind=kind, steps=2, data__height=64, data__width=96), tmp_path / "run")
    trained, frozen = zip(*map(lora.split_frozen, weights_of(tmp_path / "run")), strict=True)
    np.testing.assert_equal(list(frozen), base_of(root))
    assert all(leaf.any() for leaf in jax.tree.leaves(trained)) and ("local" in trained[1]) == (kind == "deformable")
    if kind == "deformable":
        with pytest.raises(InputError, match="has trained convolution and offsets, for which Wan's formats have no"):
            export(tmp_path / "run", tmp_path / "a.safetensors", format="lora")
    else:
        export(tmp_path / "run", tmp_path / "a.safetensors", format="lora")
        assert ("other tools will attend densely" in caplog.text) == (kind != "dense")


@slow
def test_a_model_of_words_is_not_exported(tmp_path):
    train(smoke(steps=1, validation__sample_every=0), tmp_path / "run")
    with pytest.raises(InputError, match="has a word embedding of its own"):
        export(tmp_path / "run", tmp_path / "out", format="diffusers")

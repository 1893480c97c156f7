"""Going back to any save, carrying on an outside LoRA, and sampling in a notebook."""

import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load, load_file

from sparsereel.errors import DivergedError, InputError
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.runs.checkpoints.folder import saved_steps
from sparsereel.runs.workdir import Workdir
from sparsereel.tensor_format import verified_metadata
from sparsereel.training import Sampler, export, sample, train
from tests.wan import variants
from tests.wan.variants import FAMILY, picture, variant_config

root = pytest.fixture(scope="module")(variants.family)
LORAS = FAMILY / "loras"
SPARSE = {"attention__kind": "dsv", "data__height": 144, "data__width": 224, "predictor__warmup_steps": 1}


def text_model(root, **changes):
    encoders = {"data__vae": root / "experts", "data__text_encoder": root / "experts"}
    return variant_config(root, "experts", model__pretrained=LORAS, **encoders | changes)


def apart(first, second):
    return abs(np.subtract(first, second, dtype=int)).max()


@pytest.mark.parametrize("changes", [{}, pytest.param(SPARSE | {"optimizer__ema": 0.5}, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_step_whose_checkpoint_is_gone_samples_and_exports_as_it_did(root, tmp_path, changes):
    train(text_model(root, checkpoint__keep=1, **changes), run := tmp_path / "run")
    wanted = sample(run, "a kite")
    export(run, tmp_path / "then.safetensors", format="lora")
    train(text_model(root, checkpoint__keep=1, steps=4, **changes), run)
    assert saved_steps(run / "checkpoints") == [4]
    assert apart(sample(run, "a kite", step=2), wanted) <= 1 < apart(sample(run, "a kite"), wanted)
    export(run, tmp_path / "now.safetensors", format="lora", step=2)
    for ending in ["safetensors", "predictor.safetensors"][: 1 + bool(changes)]:
        files = tmp_path / f"then.{ending}", tmp_path / f"now.{ending}", run / "loras" / f"step_0000002.{ending}"
        for file in files[1:]:
            np.testing.assert_equal(load_file(file), load_file(files[0]))
    with pytest.raises(InputError, match=r"2, 3, 4\], not 9"):
        sample(run, "a kite", step=9)
    (run / "loras" / "step_0000005.safetensors").write_bytes(b"someone's")
    with pytest.raises(InputError, match="step_0000005"):
        train(text_model(root, checkpoint__keep=1, steps=5, **changes), run)


def test_a_damaged_kept_lora_is_refused_and_does_not_keep_its_run_from_resuming(root, tmp_path):
    run = Workdir(tmp_path / "run")
    train(text_model(root, checkpoint__keep=1, steps=4), run.path)
    described = {"sparsereel_step": "2", "sparsereel_rank": "4", "sparsereel_base_model": "loras"}
    assert described.items() <= verified_metadata(run.lora_file(2)).items()
    whole = {step: run.lora_file(step).read_bytes() for step in range(1, 5)}
    run.lora_file(1).write_bytes(whole[1][:-2000] + bytes(2000))
    run.lora_file(2).write_bytes(whole[2][:100])
    run.lora_file(3).write_bytes(whole[1])
    run.lora_file(4).write_bytes(whole[4][:-2000])
    for step, message in enumerate(["do not match its checksum", "is damaged", "holds step 1"], start=1):
        with pytest.raises(InputError, match=message):
            export(run.path, tmp_path / "a.safetensors", format="lora", step=step)
    with pytest.raises(InputError, match="do not match its checksum"):
        sample(None, "a kite", config=text_model(root), loras=[(run.lora_file(1), 1)])
    train(text_model(root, checkpoint__keep=1, steps=5), run.path)
    np.testing.assert_equal(load_file(run.lora_file(4)), load(whole[4]))


def test_a_sampler_notices_that_a_lora_has_been_written_again(root, tmp_path):
    file = shutil.copyfile(LORAS / "kohya.safetensors", tmp_path / "a.safetensors")
    with Sampler(config=text_model(root), loras=[(file, 1)]) as sampler:
        before = sampler("a kite")
        shutil.copyfile(LORAS / "extracted.safetensors", file)
        assert apart(sampler("a kite"), sample(None, "a kite", config=text_model(root), loras=[(file, 1)])) == 0
        assert apart(sampler("a kite"), before) > 1


def test_a_sample_that_is_not_finite_is_an_error_and_no_video(root, tmp_path):
    with pytest.raises(DivergedError, match="the sample is not finite"):
        sample(None, "a kite", config=text_model(root), loras=[(LORAS / "kohya.safetensors", 1e30)])


@pytest.mark.slow
def test_an_outside_lora_is_carried_on_from_where_it_was_and_its_spare_rank_learns(root, tmp_path):
    file = LORAS / "kohya.safetensors"
    start = {"model__init_from": file, "lora__rank": 8, "lora__alpha": 2}
    train(text_model(root, **start, optimizer__learning_rate=1e-9), tmp_path / "run")
    wanted = sample(None, "a kite", config=text_model(root), loras=[(file, 1)])
    assert (
        apart(sample(tmp_path / "run", "a kite"), wanted)
        <= 1
        < apart(sample(None, "a kite", config=text_model(root)), wanted)
    )
    assert apart(sample(None, "a kite", config=text_model(root, **start)), wanted) <= 1
    export(tmp_path / "run", tmp_path / "a.safetensors", format="lora")
    assert load_file(tmp_path / "a.safetensors")["diffusion_model.blocks.0.ffn.0.lora_B.weight"][:, -1].all()


@pytest.mark.parametrize(
    ("name", "rank", "message"), [("kohya", 1, "above lora.rank=1"), ("extracted", 64, "Name the file in model.loras")]
)
def test_a_lora_that_cannot_be_carried_on_whole_is_refused(root, tmp_path, name, rank, message):
    with pytest.raises(InputError, match=message):
        train(text_model(root, model__init_from=LORAS / f"{name}.safetensors", lora__rank=rank), tmp_path)


def test_a_sampler_loads_once_and_compiles_nothing_for_other_prompts_images_and_strengths(root, monkeypatch):
    config, file, compiled, read = variant_config(root, "image"), LORAS / "kohya.safetensors", [], []
    read_parts = WanCheckpoint.read_parts
    monkeypatch.setattr(WanCheckpoint, "read_parts", lambda own, *rest: read.append(own) or read_parts(own, *rest))

    def listen(event, seconds, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            compiled.append(event)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with Sampler(config=config, loras=[(file, 1)]) as sampler:
            videos = [sampler("a kite", image=root / "first.png")]
            assert compiled
            compiled.clear()
            videos.append(sampler("a longer prompt", image=root / "first.png"))
            videos.append(sampler("a kite", image=picture(7, 60, 90)))
            videos.append(sampler("a kite", image=root / "first.png", seed=3))
            assert len(read) == 1
            videos.append(sampler("a kite", image=Image.open(root / "first.png"), loras=[(file, 0.5)]))
            videos.append(sampler("a kite", image=picture(0), loras=[]))
            assert not compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len({video.tobytes() for video in videos}) == 6
    wanted = sample(None, "a kite", config=config, image=root / "first.png", loras=[(file, 0.5)])
    np.testing.assert_array_equal(videos[4], wanted)


def test_kept_loras_are_made_good_are_never_replaced_and_remember_what_was_beneath_them(root, tmp_path):
    config, run = text_model(root, model__loras=(f"{LORAS}/kohya.safetensors:0.5",)), Workdir(tmp_path / "run")
    train(config, run.path)
    wanted = load_file(kept := run.lora_file(2))
    kept.unlink()  # as if the run had been killed just after its checkpoint
    train(config, run.path)
    np.testing.assert_equal(load_file(kept), wanted)
    with pytest.raises(InputError, match="holds the run's own saves"):
        export(run.path, run.lora_file(1), format="lora")
    with pytest.raises(InputError, match=r"on top of kohya.safetensors:0.5, so name those"):
        train(text_model(root, model__init_from=kept), tmp_path / "on")
    train(config.changed({"model.init_from": str(kept), "steps": 1}), tmp_path / "on")
    shutil.rmtree(run.checkpoints)
    with pytest.raises(InputError, match="was not written by this run"):
        train(config, run.path)

"""Models that take images: what they sample, what they train on, and what they refuse."""

import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from sparsereel.analysis import profile, read_metrics
from sparsereel.conditions import FIRST_FRAME
from sparsereel.data import prepare, read_clip
from sparsereel.data.video.reader import survey
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.encoders.running import Encoders
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.experiments.command_line import load_config
from sparsereel.geometry.token_order import from_tokens, to_tokens
from sparsereel.model import load_wan
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.runs.datasets import open_dataset
from sparsereel.sampling.denoising import generate
from sparsereel.sampling.loading import for_pretrained
from sparsereel.sampling.model import SampledModel
from sparsereel.sampling.requests import EncodedRequests, Request
from sparsereel.training import export, sample, train
from sparsereel.training.measuring.validation import held_out_loss
from tests.training.setups import flags, needs_eight_devices
from tests.wan import variants
from tests.wan.setups import write_moving_clip
from tests.wan.variants import CASES, FAMILY, picture, variant_config

root = pytest.fixture(scope="module")(variants.family)
GIVEN = {"image": {}, "first_last": {}, "5b": {"data__given_frames": "first"}}


def images_for(root, name):
    return {"image": root / "first.png"} | ({"last_image": root / "last.png"} if name == "first_last" else {})


def encoded_conditions(config, images):
    encoded, request = EncodedRequests(config, Encoders()), Request("a kite", config, tuple(images))
    encoded.add_texts([request])
    encoded.add_pictures([request])
    return encoded.conditions(request)


@pytest.mark.parametrize("case", CASES)
def test_each_model_samples_what_diffusers_pipeline_did(root, case):
    name, count, *_ = CASES[case]
    config = for_pretrained(variant_config(root, name, sampler__steps=6, model__text_length=512))
    conditions = encoded_conditions(config, [root / "first.png", root / "last.png"][:count])
    load = functools.partial(SampledModel(None, config).load, config)
    latents = generate(config, load, *conditions, to_tokens(variants.noise_for(name), (1, 2, 2)))
    np.testing.assert_allclose(latents, np.load(FAMILY / "pipelines.npz")[case], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "wanted"),
    [
        ("image", {}, (40, 3, 5, 5)),
        ("first_last", {}, (50, 16, 5, 5)),
        ("5b", {}, (50, 5, 5, 5)),
        ("experts", {}, (40, 12, 4, 3)),
        ("image_experts", {}, (40, 5, 3.5, 3.5)),
        ("experts", {"sampler__guidance": 1, "sampler__steps": 9, "flow__shift": 3}, (9, 3, 1, 1)),
        ("experts", {"sampler__low_noise_guidance": 2}, (40, 12, 4, 2)),
        ("experts", {"sampler__schedule": "lightx2v"}, (4, 12, 1, 1)),
    ],
)
def test_steps_shift_and_guidance_are_the_models_own_unless_they_are_set(root, name, changes, wanted):
    config = load_config("wan_lora", flags(model__pretrained=root / name, **changes))
    sampler = config.sampler_in_effect
    assert (sampler.steps, config.flow.shift, sampler.guidance, sampler.low_noise_guidance) == wanted


@pytest.mark.parametrize("name", GIVEN)
def test_a_clip_trains_with_the_conditions_that_its_own_ends_give_in_sampling(root, tmp_path, name):
    config = variant_config(root, name, data__validation_share=0, **GIVEN[name])
    dataset = open_dataset(config)
    clip = next(clip for clip in dataset.training_clips if clip.path == "kite.mp4").at_window(1)
    frames = read_clip(root / "clips" / clip.path, frames=9, height=32, width=64, fps=16, start=clip.windows[0].start)
    files = [tmp_path / f"{number}.png" for number in range(1 + (name == "first_last"))]
    for file, frame in zip(files, frames[[0, -1]], strict=False):
        Image.fromarray(frame).save(file)
    dataset.texts.add(["a kite"], config.encoded_data.text_encoder, Encoders())
    jax.tree.map(
        np.testing.assert_array_equal, dataset.conditions(clip, "a kite"), encoded_conditions(config, files)[0]
    )
    shapes = jax.tree.map(np.shape, dataset.training_batch(0, 1).conditions)
    assert shapes == jax.tree.map(lambda x: x.shape, config.condition_shapes(1))


def test_a_pinned_frame_is_clean_has_timestep_0_and_is_left_out_of_the_loss(root):
    config = for_pretrained(variant_config(root, "5b", **GIVEN["5b"]))
    batch, noise = open_dataset(config).training_batch(0, 1), fixed_noise(1, 5)
    np.testing.assert_array_equal(batch.conditions.per_sample[FIRST_FRAME], batch.video[:, :1])
    key, level = jax.random.wrap_key_data(noise.seeds[0], impl="threefry2x32"), noise.levels[0]
    drawn = from_tokens(jax.random.normal(key, (1, 6, 192)), config.grid, (1, 2, 2))
    levels = np.float32([0, level, level])
    noisy = batch.video + levels[:, None, None, None] * (drawn - batch.video)
    velocity = load_wan(root / "5b", dtype="float32")(noisy, 1000 * levels[None], batch.conditions.per_sample["text"])
    loss = held_out_loss(*SampledModel(None, config).load(config, ""), batch, noise)
    assert loss == pytest.approx(np.square(velocity - (drawn - batch.video))[:, 1:].mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("first_last", 4),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("image", 4), ("image", 0), ("5b", 4), ("5b", 0)]),
    ],
)
def test_a_run_trains_and_its_exports_sample_as_it_does(root, tmp_path, name, rank):
    config = variant_config(root, name, lora__rank=rank, validation__sample_every=2, **GIVEN[name])
    train(config, run := tmp_path / "run")
    assert len(list(run.glob("samples/*.mp4"))) == 4
    images = images_for(root, name)
    wanted = sample(run, "a kite", **images).astype(int)
    assert abs(sample(None, "a kite", config=config, **images) - wanted).max() > 1
    assert abs(sample(run, "a kite", **images | {"image": picture(5)}) - wanted).max() > 1
    export(run, tmp_path / "merged", format="diffusers")
    merged = variant_config(root, name, model__pretrained=tmp_path / "merged")
    assert abs(sample(None, "a kite", config=merged, **images) - wanted).max() <= 1
    if rank:
        export(run, file := tmp_path / "a.safetensors", format="lora")
        assert abs(sample(None, "a kite", config=config, loras=[(file, 1)], **images) - wanted).max() <= 1
        assert len(load_file(file)) == (40 if name == "5b" else 48)


@pytest.mark.slow
@needs_eight_devices
@pytest.mark.parametrize("name", ["image", "5b"])
def test_sparse_training_and_sampling_are_the_same_under_a_mesh_and_streamed(root, tmp_path, name):
    scale = 2 if name == "5b" else 1
    sparse = {"attention__kind": "dsv", "data__height": 144 * scale, "data__width": 224 * scale, "steps": 3}
    sparse |= {"predictor__warmup_steps": 1, "sampler__steps": 2, **GIVEN[name]}
    results = []
    for number, changes in enumerate([{}, {"mesh__context": 2}, {"offload__mode": "stream"}]):
        train(variant_config(root, name, **sparse | changes), run := tmp_path / str(number))
        results.append(([row["loss"] for row in read_metrics(run)], sample(run, "a kite", image=picture(0))))
    for losses, frames in results[1:]:
        np.testing.assert_allclose(losses, results[0][0], rtol=1e-4)
        assert abs(frames.astype(int) - results[0][1]).max() <= 1
    assert len(profile(tmp_path / "0", steps=[3], noise_levels=[0.5], clips=1, tiles=1).heads) == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["window", "swin", "deformable"])
@pytest.mark.parametrize("name", ["image", "5b"])
def test_the_other_attention_kinds_train_and_sample_from_an_image(root, tmp_path, name, kind):
    train(variant_config(root, name, attention__kind=kind, steps=1, **GIVEN[name]), tmp_path)
    first, second = (sample(tmp_path, "a kite", image=picture(seed)) for seed in (0, 1))
    assert (first[-1] != second[-1]).any()


def test_prepare_encodes_only_the_conditions_that_it_lacks_and_skips_a_still(root, tmp_path, monkeypatch):
    write_moving_clip(shutil.copytree(root / "clips", tmp_path / "clips") / "still.png", 1, 48, 72)
    tasks = []
    for name, call in variants.STAND_INS.items():
        monkeypatch.setattr(
            Encoders, name, lambda *own, name=name, call=call: (len(own[2]) and tasks.append(name)) or call(*own)
        )

    def prepared_for(name):
        tasks.clear()
        prepare(tmp_path / "clips", tmp_path / "out", variant_config(root, name).encoded_data)
        return list(dict.fromkeys(tasks))

    assert prepared_for("experts") == ["encode_video", "encode_texts"]
    with pytest.raises(InputError, match=r"takes a given first frame with image tokens .* holds no given frames"):
        open_dataset(variant_config(root, "image", data__videos=tmp_path / "out"))
    assert prepared_for("image") == prepared_for("first_last") == ["encode_given_frames", "encode_images"]
    assert prepared_for("first_last") == []
    rows = map(json.loads, (tmp_path / "out" / "manifest.jsonl").read_text().splitlines())
    assert "has one frame" in next(row["reason"] for row in rows if row["path"] == "still.png")
    config = variant_config(root, "first_last", data__videos=tmp_path / "out")
    damaged = open_dataset(config).training_clips[0].windows[0].image
    damaged.write_bytes(damaged.read_bytes()[:-99] + bytes(99))
    with pytest.raises(InputError, match="is damaged"):
        open_dataset(config)
    assert prepared_for("first_last") == ["encode_images"]


def test_the_command_fits_an_image_as_it_would_a_clip(root, tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(picture(0, 50, 90)).save(tmp_path / "phone.jpg", exif=turned)
    (tmp_path / "a.txt").write_text("a kite\na kite --i phone.jpg\na kite --i phone.jpg --w 64\n")
    config = variant_config(root, "5b", sampler__steps=1).changed({"data.aspect_ratios": (0.5,)})
    (tmp_path / "c.json").write_text(json.dumps(dataclasses.asdict(config)))
    options = [f"--prompts={tmp_path}/a.txt", f"--image={root}/first.png", f"--out={tmp_path}/videos"]
    cli.main(["sample", f"--config={tmp_path}/c.json", *options])
    sizes = [survey(file, 16)[:3] for file in sorted(tmp_path.glob("videos/*"))]
    assert sizes == [(32, 64, 9), (64, 32, 9), (32, 64, 9)]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("image", [], "takes an image, and was given no image"),
        ("image_experts", [], "takes an image, or an image and a last image, and was given no image"),
        ("first_last", ["--image=first.png"], "takes an image and a last image, and was given an image"),
        ("experts", ["--image=first.png"], "takes no image, and was given an image"),
        ("5b", ["--image=first.png", "--last_image=last.png"], "takes no image, or an image, and was given"),
        ("first_last", ["--last_image=last.png"], "needs an image for the first frame too"),
        ("image", ["--image=absent.png"], "there is no image file at absent.png"),
        ("image", ["--image=clips/kite.mp4"], "is not a still image"),
        ("image", ["--image=first.png", "--config.data.frames=1"], "would be the image alone"),
        ("5b", [f"--lora={FAMILY.parent}/wan/lora.safetensors"], "cannot be applied to this model"),
        ("5b", ["--config.sampler.low_noise_guidance=2"], "does not have two experts"),
    ],
)
def test_wrong_images_are_refused_before_any_weights_load(root, name, options, message, monkeypatch):
    monkeypatch.chdir(root)
    monkeypatch.setattr(WanCheckpoint, "_read_part", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(SystemExit, match=message):
        cli.main(["sample", "--config=wan_lora", *flags(model__pretrained=name), "--prompt=a", "--out=a.mp4", *options])


def test_a_model_trains_only_with_the_frames_that_it_can_be_given(root):
    for name, given in (("image", "none"), ("first_last", "first"), ("5b", "first_last"), ("experts", "first")):
        with pytest.raises(InputError, match=f"takes data.given_frames=.*, and not {given}"):
            variant_config(root, name, data__given_frames=given)
    assert Network(variant_config(root, "image_experts", data__given_frames="first_last")).tokens == 24


@pytest.mark.parametrize("name", variants.STORED)
def test_each_model_can_be_planned(root, name, capsys):
    cli.main(["plan", "--config=wan_lora", *flags(model__pretrained=root / name)])
    assert {"5b": "27,280", "first_last": "75,600"}.get(name, "32,760") in capsys.readouterr().out

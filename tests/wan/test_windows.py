"""With a VAE, each clip is cut into windows that cover it. The encoders are stand-ins."""

import collections
import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from sparsereel.data import DataConfig, prepare, read_clip
from sparsereel.data.batches import Dataset
from sparsereel.data.buckets import window_starts
from sparsereel.data.prepared.preparation import load_clips
from sparsereel.encoders.running import Encoders
from sparsereel.errors import InputError
from sparsereel.training import train
from tests.data.footage import encode
from tests.wan.setups import encoded, results, wan_config, write_moving_clip, write_pipeline


@pytest.fixture(scope="module")
def config(tmp_path_factory, requests):
    """Returns the data config of a prepared folder, which lies beside the raw `clips` that it was made from."""
    root = tmp_path_factory.mktemp("windows")
    for name, frames in {"long": 960, "exact": 81, "brief": 32}.items():
        noise = np.random.default_rng(frames).integers(256, size=(frames, 16, 16, 3))
        encode(root / "clips" / f"{name}.mkv", noise).with_suffix(".txt").write_text(name)
    pipeline = str(write_pipeline(root / "pipeline"))
    settings = {"frames": 81, "height": 16, "width": 16, "frame_buckets": (17, 33), "validation_share": 0}
    config = DataConfig(videos=str(root / "out"), vae=pipeline, text_encoder=pipeline, batch_size=1, **settings)
    prepare(root / "clips", root / "out", config)
    return config


def dataset_of(config, **changes):
    config = dataclasses.replace(config, **changes)
    return Dataset(load_clips(config), config, 12, 0)


def raw(config):
    return Path(config.videos).with_name("clips")


def test_the_fewest_windows_cover_every_frame_and_stay_inside():
    for length in (1, 5, 17):
        for frames in range(length, 90):
            starts = window_starts(frames, length)
            assert {start + n for start in starts for n in range(length)} == set(range(frames))
            assert (len(starts) - 1) * length < frames


def test_the_windows_hold_the_frames_that_the_manifest_names(config):
    rows = map(json.loads, Path(config.videos, "manifest.jsonl").read_text().splitlines())
    spans = {row["path"]: row["windows"] for row in rows}
    assert spans["brief.mkv"] == [[0, 17], [15, 32]] and spans["exact.mkv"] == [[0, 81]]
    assert len(spans["long.mkv"]) == 12 and spans["long.mkv"][-1] == [879, 960]
    for clip in load_clips(config).clips:
        for number, (start, stop) in enumerate(spans[clip.path]):
            pixels = read_clip(raw(config) / clip.path, start=start, frames=stop - start, height=16, width=16, fps=16)
            expected = encoded(pixels)
            np.testing.assert_array_equal(clip.at_window(number).open(), expected)


def test_each_source_clip_is_seen_equally_often_and_so_is_each_of_its_windows(config):
    dataset = dataset_of(config)
    names = {
        clip.at_window(number).open().tobytes(): (clip.path, number)
        for clip in dataset.training_clips
        for number in range(len(clip.windows))
    }
    seen = [names[dataset.training_batch(0, step).video.tobytes()] for step in range(1, 73)]
    visits = {"long.mkv": 2, "brief.mkv": 12, "exact.mkv": 24}
    assert collections.Counter(seen) == {name: visits[name[0]] for name in names.values()}
    order = [number for path, number in seen if path == "long.mkv"]
    assert sorted(order[:12]) == list(range(12)) != order[:12] != order[12:]


def test_a_held_out_clip_gives_no_window_to_training(config):
    dataset = dataset_of(config, validation_share=0.9)
    trained = {dataset.training_batch(0, step).video.tobytes() for step in range(1, 25)}
    validated = {dataset.validation_batch(range(n, n + 1)).video.tobytes() for n in range(24)}
    assert len(dataset.held_out_clips) == 2 and len(validated) > 2 and not trained & validated


def test_first_keeps_only_the_start_of_raw_and_prepared_clips_alike(config, tmp_path):
    from_raw, narrowed = (dataset_of(config, windows="first", videos=str(v)) for v in (raw(config), config.videos))
    assert from_raw.fingerprint() == narrowed.fingerprint() != dataset_of(config).fingerprint()
    assert {window.start for clip in from_raw.training_clips for window in clip.windows} == {0}
    for step in range(1, 7):
        np.testing.assert_equal(*(jax.tree.leaves(one.training_batch(0, step)) for one in (from_raw, narrowed)))
    prepare(raw(config), tmp_path, dataclasses.replace(config, windows="first"))
    with pytest.raises(InputError, match=r"prepared with data\.windows=first, not all"):
        dataset_of(config, videos=str(tmp_path))


def test_only_a_damaged_window_or_caption_is_encoded_again(config, tmp_path, requests):
    config = dataclasses.replace(config, videos=str(shutil.copytree(source := config.videos, tmp_path / "out")))
    clip = load_clips(config).clips[2]
    expected = clip.at_window(7).open()
    for array in (clip.windows[7].array, clip.text):
        array.write_bytes(array.read_bytes()[:128].ljust(array.stat().st_size, b"\0"))
    requests.clear()
    prepare(Path(source).with_name("clips"), config.videos, config)
    assert requests == ["encode_video", "long"]
    np.testing.assert_array_equal(load_clips(config).clips[2].at_window(7).open(), expected)


def test_latents_captions_and_prompts_outlast_the_cache(config, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSEREEL_CACHE", str(tmp_path / "cache"))
    dataset = dataset_of(config, videos=str(raw(config)))
    dataset.texts.add(["a new prompt"], config.text_encoder, Encoders())
    expected = dataset.training_batch(0, 1), dataset.texts["a new prompt"]
    shutil.rmtree(tmp_path / "cache")
    found = dataset.training_batch(0, 1), dataset.texts["a new prompt"]
    np.testing.assert_equal(jax.tree.leaves(found), jax.tree.leaves(expected))


@pytest.mark.slow
def test_a_lora_trains_on_one_long_clip_with_none_held_out_while_the_cache_is_cleared(tmp_path, monkeypatch, requests):
    monkeypatch.setenv("SPARSEREEL_CACHE", str(tmp_path / "cache"))
    write_pipeline(tmp_path / "pipeline")
    write_moving_clip(tmp_path / "clips" / "kite.mp4", 30, 48, 72)
    training_batch = Dataset.training_batch

    def after_clearing(*arguments):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        return training_batch(*arguments)

    monkeypatch.setattr(Dataset, "training_batch", after_clearing)
    train(wan_config(tmp_path, data__validation_share=0, validation__sample_every=4), tmp_path / "run")
    rows = results(tmp_path / "run")
    assert [row["step"] for row in rows] == [1, 2, 3, 4] and not any("validation_loss" in row for row in rows)
    assert len(list((tmp_path / "run" / "samples").glob("*.mp4"))) == 2  # of steps 0 and 4

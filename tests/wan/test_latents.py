"""Preparing latents in buckets, and the batches that come from them. The encoders are stand-ins."""

import collections
import dataclasses
import itertools
import json
import os
import shutil

import huggingface_hub.constants
import numpy as np
import pytest

from sparsereel import digests
from sparsereel.data import DataConfig, prepare, read_clip
from sparsereel.data.batches import Dataset
from sparsereel.data.buckets import Buckets
from sparsereel.data.prepared import stores
from sparsereel.data.prepared.preparation import load_clips
from sparsereel.data.texts import Texts
from sparsereel.encoders.running import Encoders
from sparsereel.errors import InputError
from sparsereel.runs.datasets import open_dataset
from tests import FIXTURES
from tests.data.footage import flat, write_image
from tests.wan.setups import encoded, wan_config, write_mixed_clips, write_moving_clip, write_pipeline


@pytest.fixture
def config(tmp_path, requests):
    pipeline = str(write_pipeline(tmp_path / "pipeline"))
    write_mixed_clips(tmp_path / "clips")
    requests.clear()
    sizes = {"frames": 9, "height": 32, "width": 48, "frame_buckets": (5, 17)}
    return DataConfig(videos=str(tmp_path / "out"), vae=pipeline, text_encoder=pipeline, **sizes)


def prepared(config, tmp_path, **changes):
    """The manifest's rows, by path."""
    prepare(tmp_path / "clips", tmp_path / "out", dataclasses.replace(config, **changes))
    return {row["path"]: row for row in map(json.loads, (tmp_path / "out" / "manifest.jsonl").read_text().splitlines())}


def test_wans_buckets_keep_its_area_and_its_patches():
    buckets = Buckets(DataConfig(frames=81, height=480, width=832), (4, 8, 8))
    assert buckets.shapes == [(480, 832), (544, 720), (624, 624), (720, 544), (832, 480)]
    assert [buckets.length(n) for n in (16, 17, 48, 49, 50, 500)] == [None, 17, 33, 49, 49, 81]
    assert [buckets.shape(*size) for size in ((1080, 1920), (1920, 1080), (900, 1000))] == [
        (480, 832),
        (832, 480),
        (624, 624),
    ]
    for height, width, stride in itertools.product((32, 64, 480, 704), (32, 96, 1280), (8, 16)):
        config = DataConfig(frames=1, height=height, width=width, aspect_ratios=(0.1, 0.75, 1, 1.1, 2.4, 10))
        for rows, columns in Buckets(config, (4, stride, stride)).shapes:
            assert 0 < rows * columns <= height * width and rows % (2 * stride) == columns % (2 * stride) == 0


def test_each_clip_takes_the_bucket_of_its_shown_shape_and_length(config, tmp_path):
    clips = tmp_path / "clips"
    shutil.copy(FIXTURES / "media" / "same" / "rotate90.mp4", clips / "turned.mp4")  # stored tall, and shown wide
    for bad in (FIXTURES / "media" / "bad").glob("[ce]*"):
        shutil.copy(bad, clips)
    for number in range(6):
        write_image(clips / "frames" / f"{number}.png", flat(number, 32, 32))
    for name in ("turned", "frames", "empty", "cut_before_index"):
        (clips / f"{name}.txt").write_text(name)
    rows = prepared(config, tmp_path)
    assert {path: row["bucket"] for path, row in rows.items() if row["status"] == "used"} == {
        "wide.mp4": [9, 32, 48],
        "long.mp4": [9, 32, 48],
        "turned.mp4": [9, 32, 48],
        "tall.mp4": [9, 48, 32],
        "brief.mp4": [5, 32, 48],
        "still.png": [1, 32, 48],
        "frames": [5, 32, 32],
    }
    assert "3 frames at 16 fps, and 5 are needed" in rows["blink.mp4"]["reason"]
    assert rows["empty.mp4"]["reason"] and rows["cut_before_index.mp4"]["reason"]
    for clip in load_clips(config).clips:
        pixels = read_clip(clips / clip.path, **clip.bucket._asdict(), fps=16)
        np.testing.assert_array_equal(clip.open(), encoded(pixels))


def test_exactly_what_changed_is_redone(config, tmp_path, requests, monkeypatch):
    config = dataclasses.replace(config, windows="first")
    clips, decoded, decode = tmp_path / "clips", [], stores.decode_frames
    monkeypatch.setattr(stores, "decode_frames", lambda path, *rest: decoded.append(path.name) or decode(path, *rest))

    def redone(**changes):
        requests.clear(), decoded.clear()
        prepared(config, tmp_path, **changes)
        return requests.count("encode_video"), [text for text in requests if text != "encode_video"]

    (clips / "blink.mp4").unlink()  # a skipped clip is looked at every time
    for seed, folder in enumerate("xy"):
        write_moving_clip(clips / folder / "1.mp4", 9, 48, 72, seed)
    videos, texts = redone()
    assert (videos, len(texts)) == (7, 7)  # two clips share a caption, and there is the empty one
    os.utime(clips / "wide.mp4")
    (clips / "tall.mp4").rename(clips / "moved.mp4"), (clips / "tall.txt").rename(clips / "moved.txt")
    assert redone() == (0, []) and decoded == []
    (clips / "wide.txt").write_text("recaptioned")
    assert redone() == (0, ["recaptioned"])
    before = (clips / "x" / "1.mp4").stat()
    write_moving_clip(clips / "x" / "1.mp4", 9, 48, 72, seed=2)
    os.utime(clips / "x" / "1.mp4", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert redone() == (1, []) and decoded == ["1.mp4"]
    (tmp_path / "pipeline" / "vae" / "diffusion_pytorch_model.safetensors").write_text("2")
    assert redone() == (7, [])
    (tmp_path / "pipeline" / "tokenizer" / "spiece.model").write_text("2")
    videos, texts = redone()
    assert (videos, len(texts)) == (0, 7)
    assert redone(aspect_ratios=()) == (1, [])  # the tall clip
    assert redone(aspect_ratios=(), frames=13, frame_buckets=(5, 9)) == (1, [])  # the long one alone changes bucket
    assert redone(aspect_ratios=(), width=64)[0] == 7
    assert len(list((tmp_path / "out" / "clips").glob("*.npy"))) == 14


def test_a_large_file_is_read_again_only_once_it_is_touched(tmp_path, monkeypatch):
    (file := tmp_path / "large").write_bytes(bytes(1 << 20))
    first, status = digests.files_digest([file]), file.stat()
    with monkeypatch.context() as patch:
        patch.setattr(digests, "_read", None)
        assert digests.files_digest([file]) == first
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        file.write_bytes(b"1" * (1 << 20))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digests.files_digest([file]) != first


def test_an_interrupted_preparation_goes_on_where_it_stopped(config, tmp_path, requests, monkeypatch):
    call = Encoders.encode_video

    def interrupted(*arguments):
        if len(requests) == 3:
            raise KeyboardInterrupt
        return call(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Encoders, "encode_video", interrupted)
        prepared(config, tmp_path)
    prepared(config, tmp_path)
    assert requests.count("encode_video") == sum(len(clip.windows) for clip in load_clips(config).clips) == 9


def test_a_clip_with_no_caption_is_used_only_when_asked(config, tmp_path):
    (tmp_path / "clips" / "wide.txt").unlink()
    assert "no caption" in prepared(config, tmp_path)["wide.mp4"]["reason"]
    assert prepared(config, tmp_path, require_captions=False)["wide.mp4"]["status"] == "used"


def test_a_round_of_steps_uses_every_clip_equally_and_one_size_at_a_time(config, tmp_path):
    prepared(config, tmp_path)
    config = dataclasses.replace(config, batch_size=3, caption_dropout=0, validation_share=0)
    dataset = Dataset(clips := load_clips(config), config, 12, 0)
    names = {dataset.texts[clip.caption].tobytes(): clip for clip in clips.clips}
    orders = []
    for first in (1, 6, 11):
        steps = range(first, first + 5)
        batches = [
            [names[text.tobytes()] for text in dataset.training_batch(0, step).conditions.per_sample["text"]]
            for step in steps
        ]
        assert collections.Counter(itertools.chain(*batches)) == dict.fromkeys(clips.clips, 3)
        assert [{clip.bucket for clip in batch} for batch in batches] == [{dataset.training_size(0, s)} for s in steps]
        orders.append(tuple(batch[0].bucket for batch in batches))
    assert len(set(orders)) > 1
    text = dataset.texts["the wide clip"]
    assert text.shape == (12, 24) and text[:4].all() and not text[4:].any() and dataset.texts[""][0].all()

    dataset = Dataset(clips, dataclasses.replace(config, validation_share=0.8), 12, 0)
    seen = [[dataset.validation_clip(3 * batch + row) for row in range(3)] for batch in range(4)]
    assert all(len({clip.bucket for clip in batch}) == 1 for batch in seen)
    assert {clip.path for clip in itertools.chain(*seen)} == {clip.path for clip in dataset.held_out_clips}


def test_a_prepared_folder_refuses_other_settings_and_encoders(config, tmp_path):
    prepared(config, tmp_path, frame_buckets=(), aspect_ratios=())
    settings = {"data__videos": tmp_path / "out", "data__height": 32, "data__width": 48}
    assert len(open_dataset(wan_config(tmp_path, **settings, data__validation_share=0.1)).training_clips) == 3
    with pytest.raises(InputError, match=r"prepared with data.frames=9, not 5"):
        open_dataset(wan_config(tmp_path, **settings, data__frames=5))
    (tmp_path / "pipeline" / "text_encoder" / "model.safetensors").write_text("2")
    with pytest.raises(InputError, match=r"prepared with another data.text_encoder"):
        open_dataset(wan_config(tmp_path, **settings))
    (tmp_path / "pipeline" / "text_encoder" / "config.json").write_text('{"model_type": "t5", "d_model": 512}')
    with pytest.raises(InputError, match=r"takes encoded text of width 24, .* give encoded text of width 512"):
        open_dataset(wan_config(tmp_path))


def test_an_encoder_from_the_hub_is_compared_once_it_has_been_downloaded(config, tmp_path, monkeypatch):
    prepared(config, tmp_path, frame_buckets=(), aspect_ratios=())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    wanted = wan_config(tmp_path, data__videos=tmp_path / "out", data__height=32, data__width=48, data__vae="lab/wan")
    assert open_dataset(wanted).training_clips
    snapshot = write_pipeline((cached := tmp_path / "hub" / "models--lab--wan") / "snapshots" / "abc")
    (cached / "refs").mkdir(), (cached / "refs" / "main").write_text("abc"), (snapshot / "model_index.json").touch()
    (weights := snapshot / "vae" / "diffusion_pytorch_model.safetensors").unlink()
    assert open_dataset(wanted).training_clips
    weights.write_text("2")
    with pytest.raises(InputError, match=r"prepared with another data.vae than lab/wan"):
        open_dataset(wanted)


def test_a_text_that_a_gpu_may_have_encoded_is_not_taken_for_a_float32_one(config, requests):
    for exact in (False, False, True, True):
        Texts(12, 0).add(["encoded on both"], config.text_encoder, Encoders(exact=exact))
    assert requests == ["encoded on both"] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"frame_buckets": (8,)}, r"4n \+ 1 frames, .* cannot be 8"), ({"height": 36}, "multiples of 8")],
)
def test_a_size_that_the_vae_would_cut_is_refused(config, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        prepared(config, tmp_path, **changes)

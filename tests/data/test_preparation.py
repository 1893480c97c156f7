import dataclasses
import json
import re
import shutil

import pytest

from sparsereel.data import DataConfig, prepare
from sparsereel.data.batches import Dataset
from sparsereel.data.prepared.preparation import load_clips
from sparsereel.errors import InputError
from tests.data.footage import write_clip, write_files

CONFIG = DataConfig(frames=8, height=16, width=16)


def manifest(folder):
    return {row["path"]: row for row in map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())}


def clips_of(folder, **changes):
    return {clip.path: clip for clip in load_clips(dataclasses.replace(CONFIG, videos=str(folder), **changes)).clips}


def test_the_manifest_says_what_became_of_every_clip(tmp_path, caplog):
    videos = tmp_path / "videos"
    write_clip(videos / "a.v2.MP4", '\ufeffThe café\u2019s "terrace",\r\nat dawn\r\n')
    write_clip(videos / "deep" / "agent.mp4", "007")
    write_clip(videos / "bare.mp4", None)
    write_clip(videos / "blank.mp4", " \n")
    write_clip(videos / "latin.mp4", "café".encode("cp1252"))
    write_clip(videos / "short.mp4", frames=7)
    write_clip(videos / "text.mp4").write_text("not a video")
    (videos / "._a.mp4").touch()
    (videos / "orphan.txt").touch()
    (videos / "deep" / "loop").symlink_to(videos)
    prepare(videos, tmp_path / "out", CONFIG)

    rows = manifest(tmp_path / "out")
    used = {path: row["caption"] for path, row in rows.items() if row["status"] == "used"}
    assert used == {"a.v2.MP4": 'The café\u2019s "terrace",\nat dawn', "deep/agent.mp4": "007"}
    assert used == {path: clip.caption for path, clip in clips_of(tmp_path / "out").items()}
    reasons = {
        "bare": "no caption",
        "blank": "empty",
        "latin": "UTF-8",
        "short": "7 frames",
        "text": "decoded",
    }
    assert len(rows) == len(used) + len(reasons) and "orphan.txt" in caplog.text
    for name, reason in reasons.items():
        assert rows[f"{name}.mp4"]["status"] == "skipped" and reason in rows[f"{name}.mp4"]["reason"]
        assert f"skipped {name}.mp4" in caplog.text


def test_only_what_changed_is_decoded_again(tmp_path):
    for name, grey in (("x/1", 40), ("y/1", 120), ("z/1", 160)):
        write_clip(tmp_path / f"{name}.mp4", grey=grey)
    before = clips_of(tmp_path)
    untouched = before["x/1.mp4"].array.stat()
    (tmp_path / "x" / "1.txt").write_text("recaptioned")
    write_clip(tmp_path / "y" / "1.mp4", grey=200)
    before["z/1.mp4"].array.write_bytes(before["z/1.mp4"].array.read_bytes()[:500])

    after = clips_of(tmp_path)
    assert after["x/1.mp4"].array.stat().st_ino == untouched.st_ino and after["x/1.mp4"].caption == "recaptioned"
    assert [clip.open().mean() for clip in after.values()] == pytest.approx([40, 200, 160], abs=2)
    assert before["y/1.mp4"].open().mean() == pytest.approx(120, abs=2)  # a run in progress still has its clip


def test_preparing_again_drops_the_arrays_of_changed_clips(tmp_path):
    for frames in (12, 9):
        prepare(write_clip(tmp_path / "videos" / "a.mp4", frames=frames).parent, tmp_path / "out", CONFIG)
    assert list((tmp_path / "out" / "clips").glob("*.npy")) == [clips_of(tmp_path / "out")["a.mp4"].array]
    assert len(list((tmp_path / "out" / "clips").glob("*.json"))) == 1


def test_a_prepared_folder_stands_alone_and_refuses_other_settings(tmp_path):
    prepare(write_clip(tmp_path / "videos" / "a.mp4").parent, tmp_path / "out", CONFIG)
    shutil.rmtree(tmp_path / "videos")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert clips_of(moved)["a.mp4"].open().shape == (12, 18, 27, 3)
    with pytest.raises(InputError, match=r"prepared with data\.height=16, not 32"):
        clips_of(moved, height=32)
    with pytest.raises(InputError, match=r"12 frames, fewer than data\.frames=13"):
        clips_of(moved, frames=13)


def test_no_usable_clip_is_an_error_that_spares_an_earlier_preparation(tmp_path):
    videos, out = write_clip(tmp_path / "videos" / "a.mp4").parent, tmp_path / "out"
    prepare(videos, out, CONFIG)
    with pytest.raises(InputError, match=r"no usable clip in .*\n  a.mp4: too short"):
        prepare(videos, out, dataclasses.replace(CONFIG, frames=99))
    assert len(clips_of(out)["a.mp4"].open()) == 12 and manifest(out)["a.mp4"]["status"] == "used"


def test_a_folder_of_other_files_is_not_prepared_into(tmp_path):
    with pytest.raises(InputError, match="holds other files"):
        prepare(write_clip(tmp_path / "a.mp4").parent, tmp_path, CONFIG)


def test_a_users_own_manifest_beside_their_clips_is_kept(tmp_path):
    videos = write_clip(tmp_path / "clips" / "a.mp4").parent
    (tmp_path / "manifest.jsonl").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        prepare(videos, tmp_path, CONFIG)
    assert (tmp_path / "manifest.jsonl").read_text() == "mine"


FOREIGN_INDEXES = ['{"name": "sparsereel-clips"}', '["sparsereel-clips"]', '{"format": "coco", "version": 1}', "7", "{"]


@pytest.mark.parametrize("content", FOREIGN_INDEXES)
def test_another_tools_index_leaves_a_folder_raw_and_is_never_replaced(tmp_path, content):
    videos = write_clip(tmp_path / "videos" / "a.mp4").parent
    (videos / "dataset.json").write_text(content)
    assert list(clips_of(videos)) == ["a.mp4"]
    out = write_files(tmp_path / "out", {"dataset.json": content})
    (out / "clips").mkdir()
    with pytest.raises(InputError, match=r"its dataset\.json is not sparsereel's"):
        prepare(videos, out, CONFIG)
    assert (out / "dataset.json").read_text() == content


@pytest.mark.parametrize("was_prepared", [False, True])
def test_another_tools_manifest_is_never_replaced(tmp_path, was_prepared):
    videos, out = write_clip(tmp_path / "videos" / "a.mp4").parent, tmp_path / "out"
    (out / "clips").mkdir(parents=True)
    if was_prepared:
        prepare(videos, out, CONFIG)
    (out / "manifest.jsonl").write_text(theirs := '{"path": "a.mp4", "status": "approved"}\n')
    with pytest.raises(InputError, match=r"its manifest\.jsonl is not sparsereel's"):
        prepare(videos, out, CONFIG)
    assert (out / "manifest.jsonl").read_text() == theirs


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:100], lambda text: text.replace('"clips"', '"c"'), lambda text: "\0" * len(text)],
    ids=["cut", "key", "zeroed"],
)
def test_our_damaged_index_is_named_and_repaired(tmp_path, damage):
    videos, out = write_clip(tmp_path / "videos" / "a.mp4").parent, tmp_path / "out"
    prepare(videos, out, CONFIG)
    (out / "dataset.json").write_text(damage((out / "dataset.json").read_text()))
    with pytest.raises(InputError, match=r"dataset\.json is damaged"):
        clips_of(out)
    prepare(videos, out, CONFIG)
    assert list(clips_of(out)) == ["a.mp4"]


@pytest.mark.parametrize(("clips", "share", "count"), [(4, 0.5, 2), (2, 0.1, 1), (2, 0, 0), (1, 0.1, 0), (1, 0, 0)])
def test_the_log_and_the_manifest_name_the_clips_that_are_held_out(tmp_path, caplog, clips, share, count):
    caplog.set_level("INFO")
    for number in range(clips):
        write_clip(tmp_path / "videos" / f"take{number}.mp4", frames=12 + number)
    config = dataclasses.replace(CONFIG, videos=str(tmp_path / "out"), validation_share=share)
    prepare(tmp_path / "videos", tmp_path / "out", config)
    named = {path for path, row in manifest(tmp_path / "out").items() if row["held_out"]}
    assert len(named) == count and set(re.findall(r"take\d\.mp4", caplog.text)) == named
    caplog.clear()
    dataset = Dataset(load_clips(config), config, 4, 99)
    assert {clip.path for clip in dataset.held_out_clips} == set(re.findall(r"take\d\.mp4", caplog.text)) == named
    assert len(dataset.training_clips) == clips - count and len(dataset.training_batch(0, 3).video) == 8

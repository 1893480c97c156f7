import dataclasses
import json
import shutil

import pytest

from sparsereel.data import DataConfig, prepare
from sparsereel.data.preparation import load_clips
from sparsereel.errors import InputError
from tests.data.footage import write_clip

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
    assert used == {"a.v2.MP4": 'The café\u2019s "terrace",\nat dawn', "deep/agent.mp4": "007", "latin.mp4": "café"}
    assert used == {path: clip.caption for path, clip in clips_of(tmp_path / "out").items()}
    reasons = {
        "bare": "no caption",
        "blank": "empty",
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
    assert list((tmp_path / "out" / "clips").iterdir()) == [clips_of(tmp_path / "out")["a.mp4"].array]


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

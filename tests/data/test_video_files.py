import ctypes
import platform
from fractions import Fraction

import av
import numpy as np
import pytest

from sparsereel.data import read_clip, write_video
from sparsereel.errors import InputError
from tests import FIXTURES
from tests.data.footage import write_clip

MEDIA = FIXTURES / "media"
SIZE = {"frames": 33, "height": 64, "width": 96, "fps": 16}


@pytest.mark.parametrize("path", sorted((MEDIA / "same").iterdir()), ids=lambda path: path.name)
def test_every_encoding_gives_the_same_frames(path):
    clip = read_clip(path, **SIZE)
    assert (clip.shape, clip.dtype) == ((33, 64, 96, 3), np.uint8)
    assert np.abs(clip.astype(int) - read_clip(MEDIA / "same" / "clean.mp4", **SIZE)).mean() < 4


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("empty", "cannot be decoded"),
        ("cut_before_index", "cannot be decoded"),
        ("absent", "No such file"),
        ("too_short", "has 10 frames, so it gives 10 frames at 16 fps, and 33 are needed"),
    ],
)
def test_a_bad_clip_is_named_with_its_reason(name, reason):
    with pytest.raises(InputError, match=f"{name}.mp4: .*{reason}"):
        read_clip(MEDIA / "bad" / f"{name}.mp4", **SIZE)


def test_frames_are_picked_by_time_when_the_rate_varies(tmp_path):
    sixtieths = np.array([*range(60), *range(60, 180, 6)])  # a second at 60 fps, and then two at 10
    with av.open(tmp_path / "varying.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=60, width=16, height=16, pix_fmt="bgr0")
        for time in sixtieths:
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), time, np.uint8), format="rgb24")
            frame.pts, frame.time_base = int(time) + 300, Fraction(1, 60)  # and a late start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    clip = read_clip(tmp_path / "varying.mkv", frames=46, height=16, width=16, fps=16)
    assert clip[:, 8, 8, 0].tolist() == [sixtieths[sixtieths * 16 <= tick * 60].max() for tick in range(46)]


def test_a_clip_is_cropped_at_the_centre_and_never_stretched(tmp_path):
    clip = read_clip(write_clip(tmp_path / "a.mp4"), frames=12, height=16, width=16, fps=16)
    np.testing.assert_allclose(clip[0, 8, [1, 14], 2], [10.5 * 5, 36.5 * 5], atol=5)
    with pytest.raises(InputError, match="12 frames at 16 fps, and 13"):
        read_clip(tmp_path / "a.mp4", frames=13, height=16, width=16, fps=16)


@pytest.mark.parametrize("height", [32, 33])
def test_written_video_is_tagged_h264_that_keeps_its_colours(tmp_path, height):
    colours = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [20, 20, 20], [240, 200, 60]], np.uint8)
    write_video(tmp_path / "bars.mp4", np.broadcast_to(colours.repeat(16, 0), (3, height, 80, 3)), fps=24)
    with av.open(tmp_path / "bars.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (
            "h264",
            1,
            1,
            1,
            1,
        )
    np.testing.assert_allclose(
        read_clip(tmp_path / "bars.mp4", frames=3, height=height, width=80, fps=24)[2, 16, 8::16], colours, atol=3
    )
    assert [path.name for path in tmp_path.iterdir()] == ["bars.mp4"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="has glibc fill the memory that is freed")
def test_equal_frames_give_the_same_file_whatever_was_left_in_memory(tmp_path):
    frames, files = np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8), set()
    mallopt, perturb = ctypes.CDLL(None).mallopt, -6
    for filling in (255, 0, 1, 0):  # 0 fills nothing, so it finds what the turn before left
        mallopt(perturb, filling)
        write_video(tmp_path / "same.mp4", frames, fps=16)
        files.add((tmp_path / "same.mp4").read_bytes())
    assert len(files) == 1


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_video("~/a.mp4", np.zeros((2, 16, 16, 3), np.uint8), fps=16)
    assert (tmp_path / "a.mp4").exists() and len(read_clip("~/a.mp4", frames=2, height=16, width=16, fps=16)) == 2

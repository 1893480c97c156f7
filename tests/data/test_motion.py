import numpy as np

from sparsereel.data import read_clip, write_video
from sparsereel.data.motion import FPS, FRAMES, SIDE, TOKEN, VELOCITIES, motion_clip, write_motion_set


def test_every_clip_moves_more_than_three_tokens_a_frame_as_its_caption_says():
    shifts = [(y, x) for y in range(-6, 7) for x in range(-6, 7)]
    for frames, caption in map(motion_clip, range(16)):
        tokens = frames[:, ::TOKEN, ::TOKEN]
        ((y, x),) = (shift for shift in shifts if (np.roll(tokens[:-1], shift, (1, 2)) == tokens[1:]).all())
        assert max(abs(y), abs(x)) > 3 and VELOCITIES[caption] == (y, x)
        assert [word in caption for word in ("north", "south", "west", "east")] == [y < 0, y > 0, x < 0, x > 0]


def test_the_files_hold_the_clips_and_are_written_once(tmp_path, tmp_path_factory):
    written = (path := write_motion_set(tmp_path, 2) / "00001.mp4").stat().st_mtime_ns
    frames, caption = motion_clip(1)
    # The format halves the resolution of colour, so colours are compared with a lossless file's.
    write_video(lossless := tmp_path_factory.mktemp("lossless") / "clip.mp4", frames, fps=FPS, crf=0)
    found, best = (read_clip(file, frames=FRAMES, height=SIDE, width=SIDE, fps=FPS) for file in (path, lossless))
    assert abs(found - best.astype(int)).mean() < 4
    assert abs((found - frames.astype(int)) @ [0.2126, 0.7152, 0.0722]).mean() < 4  # BT.709's brightness
    assert path.with_suffix(".txt").read_text() == caption
    assert len(list(write_motion_set(tmp_path, 3).iterdir())) == 6 and path.stat().st_mtime_ns == written

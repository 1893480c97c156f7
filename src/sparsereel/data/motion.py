"""Generates clips of squares that move too fast for a fixed attention window.

The squares fill the frame, and each repeats a random pattern of one token. So a noisy token is best denoised from its
own square, in its own frame and in the frames around it, and other squares tell nothing about it.
"""

from pathlib import Path

import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.data.video.writer import write_video
from sparsereel.files import replacing

FRAMES, SIDE, FPS = 8, 48, 16
TOKEN = 2  # pixels. Sizes and speeds are whole tokens of this side

_SQUARE_SIDE, _CONTRAST = 3, 180
_MARKER = (255, 0, 0)  # One square is plain red, so that the eye can follow the motion.
_SPEEDS = {"steadily": 5, "quickly": 6}  # tokens a frame, along each axis of the motion
_DIRECTIONS = {
    "north": (-1, 0),
    "northeast": (-1, 1),
    "east": (0, 1),
    "southeast": (1, 1),
    "south": (1, 0),
    "southwest": (1, -1),
    "west": (0, -1),
    "northwest": (-1, -1),
}
# The rows and columns of tokens that the clips of each caption move in a frame.
VELOCITIES = {
    f"squares moving {direction} {adverb}": (speed * down, speed * right)
    for adverb, speed in _SPEEDS.items()
    for direction, (down, right) in _DIRECTIONS.items()
}


def write_motion_set(folder: str | Path, clips: int = 512) -> Path:
    """Writes those of the captioned clips that `folder` lacks, and returns it."""
    folder = Path(folder).expanduser()
    for number in range(clips):
        path = folder / f"{number:05}.mp4"
        if not path.exists():
            frames, caption = motion_clip(number)
            with replacing(path.with_suffix(".txt")) as partial:
                partial.write_text(caption)
            write_video(path, frames, fps=FPS, crf=8)
    return folder


def motion_clip(number: int) -> tuple[Int[np.ndarray, "T Y X 3"], str]:
    """Returns the frames and the caption of one generated clip.

    All of its squares move together, and leave by one edge to come back by the other.
    """
    rng, caption = np.random.default_rng(number), list(VELOCITIES)[number % len(VELOCITIES)]
    count = SIDE // TOKEN // _SQUARE_SIDE
    tints = rng.integers(255 - _CONTRAST, size=(count, 1, 1, count, 1, 1, 3))  # not patterns: the codec blurs colour
    squares = tints + _CONTRAST * rng.integers(2, size=(count, 1, TOKEN, count, 1, TOKEN, 1))
    squares[0, :, :, 0] = _MARKER
    scene = squares.repeat(_SQUARE_SIDE, axis=1).repeat(_SQUARE_SIDE, axis=4).reshape(SIDE, SIDE, 3).astype(np.uint8)
    places = rng.integers(SIDE // TOKEN, size=2) + np.outer(np.arange(FRAMES), VELOCITIES[caption])
    return np.stack([np.roll(scene, TOKEN * place, (0, 1)) for place in places]), caption

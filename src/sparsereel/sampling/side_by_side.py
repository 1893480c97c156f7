"""Puts videos of one size beside one another, each under its label."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sparsereel.data import DataConfig, read_clip
from sparsereel.encoders.running import Frames

_MOST_IN_A_ROW = 4


def side_by_side(files: Mapping[str, Path], size: DataConfig) -> Frames:
    """Returns the frames of the files, by their labels, in as few even rows as will do."""
    rows = math.ceil(len(files) / _MOST_IN_A_ROW)
    columns, band = math.ceil(len(files) / rows), 2 * max(min(size.height, size.width) // 24, 7)
    frames = np.zeros((size.frames, rows, band + size.height, columns, size.width, 3), np.uint8)
    for number, (label, file) in enumerate(files.items()):
        row, column = divmod(number, columns)
        title, font = Image.new("RGB", (size.width, band)), ImageFont.load_default(0.7 * band)
        ImageDraw.Draw(title).text((size.width / 2, band / 2), label, font=font, anchor="mm")
        frames[:, row, :band, column] = np.asarray(title)
        frames[:, row, band:, column] = read_clip(
            file, frames=size.frames, height=size.height, width=size.width, fps=size.fps
        )
    return frames.reshape(size.frames, -1, columns * size.width, 3)

"""Small generated clips."""

import numpy as np

from sparsereel.data import write_video


def write_clip(path, caption="a clip", frames=12, grey=None):
    """Grey, or else red rising with time, green with the row and blue with the column."""
    t, y, x = np.indices((frames, 32, 48))
    pixels = np.stack([t * 5, y * 7, x * 5], -1) if grey is None else np.full((frames, 32, 48, 3), grey)
    write_video(path, pixels.astype(np.uint8), fps=16, crf=4)
    if caption is not None:
        path.with_suffix(".txt").write_bytes(caption if isinstance(caption, bytes) else caption.encode())
    return path

"""Writes frames as an H.264 file whose colours are tagged, so that every player shows the same ones."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation

from pallas_kernels.shapes import Int
from sparsereel.errors import InputError
from sparsereel.files import replacing
from sparsereel.ownership import MARK

_BT709 = 1  # FFmpeg's number for it as a matrix, as primaries and as a transfer curve
_SUFFIXES = (".mp4", ".mov", ".mkv")


def check_video_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise InputError(f"{path} must be a file name that ends in {', '.join(_SUFFIXES)}")


def write_sample(path: Path, frames: Int[np.ndarray, "T Y X 3"], *, fps: float, prompt: str, seed: int) -> None:
    """Writes a sampled video with sparsereel's mark, and with its prompt as its title."""
    title = prompt.encode(errors="backslashreplace").decode()  # a command line can hold bytes that are not text
    write_video(path, frames, fps=fps, comment=MARK, tags={"title": title, "description": f"seed {seed}"})


def write_video(
    path: str | Path,
    frames: Int[np.ndarray, "T Y X 3"],
    *,
    fps: float,
    crf: int = 16,
    comment: str = "",
    tags: Mapping[str, str] | None = None,
) -> None:
    """Writes uint8 RGB frames in BT.709. A lower `crf` gives a better and larger file. `comment` is one more tag."""
    path = Path(path).expanduser().absolute()
    check_video_path(path)
    if frames.ndim != 4 or frames.shape[-1] != 3 or frames.dtype != np.uint8 or not frames.size:
        raise InputError(f"frames must be uint8 [frames, height, width, 3], not {frames.dtype} {frames.shape}")
    _, height, width, _ = frames.shape
    # Otherwise, on some CPUs, x264's result depends on what was left in memory, and equal frames give other videos.
    options = {"crf": str(crf), "x264-params": "cpu-independent=1"}
    fast_start = {} if path.suffix.lower() == ".mkv" else {"movflags": "+faststart"}  # It plays as it downloads.
    with replacing(path) as partial, av.open(str(partial), "w", container_options=fast_start) as container:
        container.metadata.update(tags or {})
        if comment:
            container.metadata["comment"] = comment
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=options)
        codec = stream.codec_context
        codec.height, codec.width = height, width
        codec.thread_type = "FRAME"  # which is faster than PyAV's slices, and compresses better
        codec.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # 4:2:0 needs even sides
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = ColorRange.MPEG
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24").reformat(
                format=codec.pix_fmt,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))

"""Decodes the images that FFmpeg does not give whole: AVIF, and some kinds of TIFF, such as those with JPEG inside."""

from pathlib import Path

import av
import numpy as np
from PIL import AvifImagePlugin, ImageOps, TiffImagePlugin

from sparsereel.data.video.decoding import StoredFrame, check_file, check_size
from sparsereel.data.video.unusable import UnusableClipError

TIFF_SUFFIXES = (".tif", ".tiff")
AVIF_SUFFIX = ".avif"


def read_image(path: Path) -> StoredFrame:
    """Returns an AVIF still, or the first page of a TIFF file, already upright."""
    is_avif = path.suffix.lower() == AVIF_SUFFIX
    try:
        check_file(path)
        with (AvifImagePlugin.AvifImageFile if is_avif else TiffImagePlugin.TiffImageFile)(path) as image:
            if is_avif and image.is_animated:
                raise UnusableClipError(path, "an animated AVIF is not read: convert it to MP4")
            check_size(path, image.height, image.width)
            upright = ImageOps.exif_transpose(image)
    except UnusableClipError:
        raise
    except (OSError, RuntimeError, SyntaxError, ValueError) as error:  # Pillow's word for a bad header is SyntaxError
        raise UnusableClipError(path, f"it is damaged or is not footage, and cannot be decoded: {error}") from error
    if upright.mode in ("I", "F"):
        raise UnusableClipError(path, "its signed or 32-bit samples have no fixed range: convert it to PNG or JPEG")
    if upright.mode.startswith("I;16"):  # Pillow's conversion would clip these at 255
        frame = av.VideoFrame.from_ndarray(np.asarray(upright).astype(np.uint16), format="gray16le")
    else:
        frame = av.VideoFrame.from_ndarray(np.asarray(upright.convert("RGBA")), format="rgba")
    return StoredFrame(frame, start=0.0, duration=0.0, pixel_aspect=1.0)

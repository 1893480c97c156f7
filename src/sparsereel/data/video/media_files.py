"""Tells videos, still images and the operating system's own files apart."""

import contextlib
import re
from pathlib import Path

import av
from PIL import PngImagePlugin, WebPImagePlugin

from sparsereel.data.video.unusable import UnusableClipError

MAX_FOLDER_FRAMES = 100_000
VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".mxf", ".ogv", ".wmv", ".flv", ".gif"),
)
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".avif")
# FFmpeg hands back single tiles of these or cannot read them, so they are found only in order to be named.
UNREAD_IMAGE_SUFFIXES = (".heic", ".heif", ".jxl")
_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES + UNREAD_IMAGE_SUFFIXES)


def is_still(path: Path) -> bool:
    """Returns whether a path is a single picture. An animated PNG or WebP is a video."""
    return is_image_name(path.name) and not path.is_dir() and animation_format(path) is None


def animation_format(path: Path) -> str | None:
    """Returns "PNG" or "WEBP" for an image with several frames, by its content, and None for any other file."""
    if path.suffix.lower() not in (".png", ".webp") or not path.is_file():
        return None
    # `Image.open` would apply a limit on pixels that is not ours.
    for kind in (PngImagePlugin.PngImageFile, WebPImagePlugin.WebPImageFile):
        with contextlib.suppress(OSError, SyntaxError, ValueError), kind(path) as image:
            return image.format if image.is_animated else None
    # Pillow refuses a PNG with over a megabyte of compressed text, which must not turn a video into a still.
    with contextlib.suppress(av.FFmpegError), av.open(str(path.absolute()), format="apng"):
        return "PNG"
    return None  # if it is damaged, decoding it will give the reason


def frame_files(folder: Path) -> list[Path]:
    """Returns the images of a folder of frames in natural order, with 2.png before 10.png."""
    try:
        files = [file for file in folder.iterdir() if is_image_name(file.name) and not is_hidden(file.name)]
    except OSError as error:
        raise UnusableClipError(folder, f"it cannot be read: {error.strerror}") from error
    if not files:
        raise UnusableClipError(folder, "it is a folder with no images")
    if len(files) > MAX_FOLDER_FRAMES:
        raise UnusableClipError(
            folder, f"too long: it has {len(files):,} frames, and the limit is {MAX_FOLDER_FRAMES:,}"
        )
    return sorted(files, key=_natural_order)


def _natural_order(file: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", file.stem.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], file.name

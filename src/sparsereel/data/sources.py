"""Finds the clips in a user's folder, and the caption beside each."""

import logging
from pathlib import Path
from typing import NamedTuple

from sparsereel.data.video_reader import UnusableClipError
from sparsereel.errors import InputError

VIDEO_SUFFIXES = (
    ".mp4",
    ".mov",
    ".m4v",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".wmv",
    ".flv",
    ".gif",
)
_logger = logging.getLogger(__name__)


class Source(NamedTuple):
    path: str  # as the manifest names it: relative to the folder, with forward slashes
    file: Path  # a video, a still image or a folder of frames
    caption: str
    problem: str = ""  # why it must be skipped


def find_sources(folder: Path, *, require_captions: bool = True) -> list[Source]:
    """Every video in the folder and below it, in a fixed order. Hidden files and folders are passed over."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    files: list[Path] = []
    for parent, folders, names in folder.walk(follow_symlinks=True):
        # A link to an ancestor would list the same clips again and again.
        folders[:] = [
            n for n in folders if not n.startswith(".") and not parent.resolve().is_relative_to((parent / n).resolve())
        ]
        files += (parent / name for name in names if not name.startswith("."))
    captions = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".txt"}
    videos = sorted(file for file in files if file.suffix.lower() in VIDEO_SUFFIXES)
    if not videos:
        raise InputError(f"no usable clip in {folder}: it has no file that ends in {', '.join(VIDEO_SUFFIXES)}")
    for orphan in sorted(captions.keys() - {video.with_suffix("") for video in videos}):
        _logger.warning("%s is the caption of no clip", captions[orphan])
    return [_source(folder, video, captions.get(video.with_suffix(""))) for video in videos]


def _source(folder: Path, video: Path, caption_file: Path | None) -> Source:
    path = video.relative_to(folder).as_posix()
    try:
        return Source(path, video, _read_caption(video, caption_file))
    except UnusableClipError as error:
        return Source(path, video, "", error.reason)


def _read_caption(video: Path, caption_file: Path | None) -> str:
    if caption_file is None:
        raise UnusableClipError(video, f"it has no caption: {video.stem}.txt is missing")
    name = caption_file.name
    try:
        caption = caption_file.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise UnusableClipError(video, f"its caption {name} is not UTF-8: save it as UTF-8") from error
    except OSError as error:
        raise UnusableClipError(video, f"its caption {name} cannot be read: {error.strerror}") from error
    if "\0" in caption:  # UTF-16 with no byte-order mark is often valid UTF-8
        raise UnusableClipError(video, f"its caption {name} is not UTF-8: save it as UTF-8")
    if not caption:
        raise UnusableClipError(video, f"its caption {name} is empty")
    return caption

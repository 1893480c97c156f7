"""Finds the clips in a user's folder and the caption of each, whichever trainer the folder was made for."""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from sparsereel.data.captions.layouts import Entry, Listing, read_layouts, read_other_csv, read_other_json
from sparsereel.data.captions.repeats import warn_of_repeats
from sparsereel.data.captions.text_files import MAX_CAPTION, MAX_CAPTION_BYTES, UnreadableTextError, read_text, tidy
from sparsereel.data.captions.tree import Names, Tree
from sparsereel.data.video.media_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_image_name, is_video_name
from sparsereel.errors import InputError

_logger = logging.getLogger(__name__)
_PACKED = {
    ".parquet": "a Hub dataset or cached Parquet",
    ".arrow": "a Hub dataset",
    ".tar": "a WebDataset",
    ".tfrecord": "cached TFRecord",
    ".tfrecords": "cached TFRecord",
    ".tfrec": "cached TFRecord",
    ".zip": "an archive",
}


class Source(NamedTuple):
    """Describes a clip in a user's folder, before it is decoded."""

    path: str  # as the manifest names it: relative to the folder, with forward slashes
    file: Path  # a video, a still image or a folder of frames
    caption: str
    problem: str = ""  # why it must be skipped


def find_sources(folder: Path, *, require_captions: bool = True) -> list[Source]:
    """Returns every clip that is in the folder or listed by its tables, in order of path. Hidden files are ignored."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    tree = Tree(folder)
    listings, doubts = read_layouts(tree)
    dataset = _Dataset(tree, listings)
    for read_others in (read_other_csv, read_other_json):
        if dataset.has_captions:
            break
        others = read_others(tree)
        doubts += others.doubts
        dataset = _Dataset(tree, others.listings) if others.listings else dataset
    suffix_of = {file: posixpath.splitext(file)[1].lower() for file in tree.files}
    packed = [f"{file} is {_PACKED[suffix]}" for file, suffix in suffix_of.items() if suffix in _PACKED]
    if packed and (not dataset.clips or (require_captions and not dataset.has_captions)):
        doubts.append(f"{packed[0]}, which is not read: unpack it into clips with captions")
    if not dataset.clips:
        suffixes = ", ".join(VIDEO_SUFFIXES + IMAGE_SUFFIXES)
        cause = doubts[-1] if packed else f"it has no file that ends in {suffixes}"
        raise InputError(f"no usable clip in {folder}: {cause}")
    if doubts and require_captions and not dataset.has_captions:
        raise InputError(f"no captions in {folder}:\n  " + "\n  ".join(doubts[:10]))
    for doubt in doubts:
        _logger.warning("%s", doubt)
    warn_of_repeats(tree)
    for orphan in dataset.orphans:
        _logger.warning("%s is the caption of no clip", folder / orphan)
    return [dataset.source(path, require_captions) for path in dataset.clips]


class _Dataset:
    """Matches the footage in a folder with its captions, from tables and from text files beside the clips."""

    def __init__(self, tree: Tree, listings: list[Listing]) -> None:
        self._root = tree.root
        self._table_in = {posixpath.dirname(listing.files[0]): listing.files[0] for listing in listings}
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for listing in listings:
            for entry in listing.entries:
                self._entries[entry.path].append(entry)

        media = [file for file in tree.files if is_video_name(file) or is_image_name(file)]
        self._videos = {_stem(file): file for file in media if is_video_name(file)}
        image_folders = {
            folder: list(filter(is_image_name, files))
            for folder, files in tree.files_in.items()
            if folder and any(map(is_image_name, files)) and not any(map(is_video_name, files))
        }
        lists = {file for listing in listings for file in listing.files}
        texts = [file for file in tree.files if file.lower().endswith(".txt") and file not in lists]
        self._sidecars = _pair_sidecars(texts, media, image_folders)
        self._folders = self._folders_of_frames(image_folders)

        loose = (file for file in media if posixpath.dirname(file) not in self._folders)
        self.clips = sorted({*loose, *self._folders, *self._entries}, key=lambda path: path.split("/"))
        paired = {text for clip in self.clips for text in self._sidecars.get(clip, [])}
        self.orphans = [text for text in texts if text not in paired]
        self.has_captions = bool(self._entries or paired)

    def source(self, path: str, require_captions: bool) -> Source:
        file = self._root / path
        if problem := self._not_a_clip(path):
            return Source(path, file, "", problem)
        try:
            caption, lack = self._caption(path)
        except UnreadableTextError as error:
            return Source(path, file, "", f"its caption {error.path.name} {error.reason}")
        if len(caption) > MAX_CAPTION:
            size = f"it has {len(caption):,} characters, and the limit is {MAX_CAPTION:,}"
            return Source(path, file, "", f"its caption is too long: {size}")
        return Source(path, file, caption, lack if require_captions else "")

    def _folders_of_frames(self, image_folders: dict[str, list[str]]) -> set[str]:
        """Returns the folders of images that count as one clip each: the folder has a caption and its images do not."""
        bare = {
            folder
            for folder, images in image_folders.items()
            if not any(image in self._entries or image in self._sidecars for image in images)
        }
        named = {folder for folder in image_folders if folder in self._entries}
        named |= {folder for folder in bare if folder in self._sidecars}
        # Numbered images beside such a folder are a clip whose caption is missing, and not a heap of stills.
        parents = set(map(posixpath.dirname, named))
        return named | {f for f in bare if posixpath.dirname(f) in parents and _are_numbered(image_folders[f])}

    def _not_a_clip(self, path: str) -> str:
        """Returns why a path must not be read as a clip, or "" if it can be."""
        if entries := self._entries.get(path):
            return "" if entries[0].found else f"it is missing, though {self._short(entries[0].where)} lists it"
        if path in self._folders:
            video = self._videos.get(path)
            return f"it holds the frames of {posixpath.basename(video)}" if video else ""
        # Both a.jpg and a.mp4.jpg are seen beside a.mp4.
        stem = _stem(_stem(path)) if is_video_name(_stem(path)) else _stem(path)
        if is_image_name(path) and (video := self._videos.get(stem)):
            own_captions = set(self._sidecars.get(path, [])) - set(self._sidecars.get(video, []))
            return "" if own_captions else f"it is a thumbnail of {posixpath.basename(video)}"
        return ""

    def _caption(self, path: str) -> tuple[str, str]:
        """Returns a clip's caption, and a message if it is missing, empty or not in the table that covers the clip."""
        entries, sidecars = self._entries.get(path, []), self._sidecars.get(path, [])
        given = [(entry.caption, entry.where) for entry in entries]
        given += ((tidy(read_text(self._root / text, MAX_CAPTION_BYTES)), str(self._root / text)) for text in sidecars)
        filled = [(caption, where) for caption, where in given if caption]
        caption = filled[0][0] if filled else ""
        for other, where in filled[1:]:
            if other.split() != caption.split():  # a list cannot keep a caption's line breaks
                raise InputError(
                    f"{path} has two captions: {filled[0][1]} gives {caption[:60]!r}, and {where} gives "
                    f"{other[:60]!r}. Remove one"
                )
        if not entries and (table := self._table_over(path)):
            return caption, f"it has no caption in {table}, which does not list it"
        if not given:
            stem = posixpath.basename(path if path in self._folders else _stem(path))
            return "", f"it has no caption: {stem}.txt is missing"
        return caption, "" if caption else f"its caption in {self._short(given[0][1])} is empty"

    def _table_over(self, path: str) -> str | None:
        while path:
            path = posixpath.dirname(path)
            if path in self._table_in:
                return self._table_in[path]
        return None

    def _short(self, where: str) -> str:
        return where.removeprefix(f"{self._root}/")


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def _are_numbered(images: list[str]) -> bool:
    return len(images) > 1 and len({re.sub(r"[0-9]+", "0", image) for image in images}) == 1


def _pair_sidecars(texts: list[str], media: list[str], folders: Collection[str]) -> dict[str, list[str]]:
    """Returns the caption files of each clip: a.txt or a.mp4.txt for a.mp4, and a.txt for the folder a."""
    clips_named = defaultdict(list)
    for clip in (*media, *folders):
        clips_named[clip].append(clip)
    for file in media:
        clips_named[_stem(file)].append(file)
    names, sidecars = Names(clips_named), defaultdict(list)
    for text in texts:
        if (name := names.find(_stem(text))) is not None:
            for clip in clips_named[name]:
                sidecars[clip].append(text)
    return dict(sidecars)

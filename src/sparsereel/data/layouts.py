"""Finds the tables and paired lists in a dataset, and reads which caption each gives to which clip."""

import itertools
import logging
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sparsereel.data.limits import MAX_TABLE_BYTES
from sparsereel.data.media_files import is_image_name, is_video_name
from sparsereel.data.tables import CAPTION_COLUMNS, CSV_SUFFIXES, TABLE_SUFFIXES, NotATableError, Row, read_rows
from sparsereel.data.text_files import read_lines, tidy
from sparsereel.data.tree import Tree
from sparsereel.errors import InputError

_logger = logging.getLogger(__name__)
_VIDEO_COLUMNS = ("file_name", "video", "video_path", "path")
_IMAGE_COLUMNS = ("image_path", "image")  # beside a video, these are its first frame
_NEEDED = (_VIDEO_COLUMNS + _IMAGE_COLUMNS, CAPTION_COLUMNS)
_TABLE_NAMES = {*(f"metadata{suffix}" for suffix in TABLE_SUFFIXES), "videos2caption.json", "captions.json"}
_CLIP_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
_CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")


class Entry(NamedTuple):
    path: str
    found: bool
    caption: str
    where: str  # the file and line that say so


class Listing(NamedTuple):
    files: tuple[str, ...]  # a table, or a list of clips and a list of captions
    entries: list[Entry]


class Layouts(NamedTuple):
    listings: list[Listing]
    doubts: list[str]  # why a file that is named like a table or a list was not read as one


def read_layouts(tree: Tree) -> Layouts:
    """Tables of the usual names, any JSONL file of clips, and paired lists, in any folder."""
    layouts = Layouts([], [])
    for file in tree.files:
        name = posixpath.basename(file).lower()
        if name in _TABLE_NAMES or (name.endswith(".jsonl") and _names_the_columns(tree.root / file)):
            _add_table(layouts, tree, file)
    for files in tree.files_in.values():
        _add_lists(layouts, tree, files)
    return layouts


def read_other_tables(tree: Tree) -> Layouts:
    """CSV files of any other name. They are often old exports, so they count only where nothing else has captions."""
    layouts = Layouts([], [])
    for file in tree.files:
        if file.lower().endswith(CSV_SUFFIXES) and posixpath.basename(file).lower() not in _TABLE_NAMES:
            _add_table(layouts, tree, file)
    return layouts


def _names_the_columns(path: Path) -> bool:
    """Looks at the start alone, since a log can be huge. An empty file counts, so that it gets named."""
    try:
        with path.open("rb") as file:
            head = file.read(1 << 18).replace(b"\0", b"").lower().decode("ascii", "replace")  # UTF-16 too
    except OSError:
        return True  # reading it will give the reason
    keys = {re.sub(r"[ -]", "_", key.strip()) for key in re.findall(r"""["']([\w -]{1,40})["']\s*:""", head)}
    if path.name == "manifest.jsonl" and {"status", "reason"} <= keys:  # ours, in a prepared folder
        return False
    return not head or all(keys.intersection(group) for group in _NEEDED)


def _add_table(layouts: Layouts, tree: Tree, file: str) -> None:
    try:
        rows = read_rows(tree.root / file, _NEEDED)
        if not any(map(_written_paths, rows)):  # validation prompts
            raise NotATableError(f"{tree.root / file} names no clip in any row")
    except NotATableError as error:
        layouts.doubts.append(str(error))
        return
    entries, several = [], 0
    for row in rows:
        written, captions = _written_paths(row), row.captions()
        several += len(captions) > 1
        if written or captions:
            entries.append(_entry(tree, file, written, captions[0] if captions else "", row.where))
    if several:
        _logger.warning("%s gives %d clip(s) several captions, and the first is used", tree.root / file, several)
    layouts.listings.append(Listing((file,), entries))


def _written_paths(row: Row) -> list[str]:
    videos = [text for column in _VIDEO_COLUMNS for text in row.texts(column)]
    return videos or [text for column in _IMAGE_COLUMNS for text in row.texts(column)]


def _entry(tree: Tree, file: str, written: list[str], caption: str, where: str) -> Entry:
    if not written:
        raise InputError(f"{where} names no clip for the caption {caption[:60]!r}")
    base = posixpath.dirname(file)
    found = sorted({path for text in written if (path := tree.locate(text, base))})
    if len(found) > 1:
        raise InputError(f"{where} names both {found[0]} and {found[1]}, and either could be the clip")
    return Entry(found[0] if found else tree.spell(written[0], base), bool(found), caption, where)


def _add_lists(layouts: Layouts, tree: Tree, files: list[str]) -> None:
    clip_lists, caption_lists = (
        [file for file in files if posixpath.basename(file).lower() in names] for names in (_CLIP_LISTS, _CAPTION_LISTS)
    )
    if not clip_lists and not caption_lists:
        return
    # Beside video.mp4, video.txt is its caption, unless it lists clips.
    sidecars = {posixpath.splitext(f)[0].lower() + ".txt" for f in files if is_video_name(f) or is_image_name(f)}
    clip_lists = [file for file in clip_lists if file.lower() not in sidecars or _lists_clips(tree.root / file)]
    caption_lists = [file for file in caption_lists if file.lower() not in sidecars]
    for pair in itertools.product(clip_lists, caption_lists):
        layouts.listings.append(Listing(pair, list(_paired_entries(tree, *pair))))
    if not clip_lists or not caption_lists:
        partners = " or ".join(_CAPTION_LISTS if clip_lists else _CLIP_LISTS[:2])
        layouts.doubts.extend(
            f"{tree.root / file} has no {partners} beside it"
            for file in clip_lists + caption_lists
            if posixpath.splitext(file)[0] not in tree.files_in or _lists_clips(tree.root / file)  # frames' caption
        )


def _lists_clips(path: Path) -> bool:
    return any(is_video_name(line) or is_image_name(line) for line in read_lines(path, MAX_TABLE_BYTES))


def _paired_entries(tree: Tree, clip_list: str, caption_list: str) -> Iterator[Entry]:
    clips, captions = (
        list(enumerate(read_lines(tree.root / file, MAX_TABLE_BYTES), 1)) for file in (clip_list, caption_list)
    )
    filled_clips, filled_captions = ([line for line in lines if line[1]] for lines in (clips, captions))
    if len(filled_clips) == len(filled_captions):  # so blank lines are only spacing
        clips, captions = filled_clips, filled_captions
    elif len(clips) != len(captions):
        raise InputError(
            f"{tree.root / clip_list} lists {len(filled_clips)} clip(s) and {tree.root / caption_list} has "
            f"{len(filled_captions)} caption(s): they must match line by line"
        )
    for (_, clip), (number, caption) in zip(clips, captions, strict=True):
        if clip or caption:
            written = [clip.strip('"')] if clip else []  # Explorer's "Copy as path" adds quotes
            yield _entry(tree, clip_list, written, tidy(caption), f"{tree.root / caption_list} line {number}")

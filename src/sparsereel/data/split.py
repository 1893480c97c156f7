"""Decides which clips are held out for validation, and at which folder's weight each of the others trains."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from sparsereel.data.config import DataConfig
from sparsereel.data.prepared.index import Clip


class Split(NamedTuple):
    """Holds the clips that one folder contributes."""

    training: list[Clip]
    held_out: list[Clip]


def split_folders(folders: Sequence[Sequence[Clip]], config: DataConfig) -> list[Split]:
    """Returns each folder's part. Clips are known by their content, so no copy of a held-out clip trains.

    A clip that several folders have, with one caption, belongs to the smallest of them, and so takes a subfolder's
    weight. Of equal folders it belongs to the last.
    """
    if config.version < 3:  # Such a run split each folder apart, and knew a clip by its path.
        return [_split(clips, _chosen({clip.path: clip.path for clip in clips}, config), "path") for clips in folders]
    seen: set[str] = set()
    held_out: set[str] = set()
    for clips in folders:  # so that a further folder changes nothing about the earlier ones
        held_out |= _chosen({clip.path: clip.content for clip in clips if clip.content not in seen}, config)
        seen |= {clip.content for clip in clips}
    largest_first = sorted(range(len(folders)), key=lambda number: -len(folders[number]))
    owners = {(clip.content, clip.caption): number for number in largest_first for clip in folders[number]}
    return [
        _split([clip for clip in clips if owners[clip.content, clip.caption] == number], held_out, "content")
        for number, clips in enumerate(folders)
    ]


def held_out_paths(clips: Sequence[Clip], config: DataConfig) -> list[str]:
    """Returns the names of the clips that a run on this folder would hold out."""
    return sorted(clip.path for clip in split_folders([clips], config)[0].held_out)


def _chosen(identities: dict[str, str], config: DataConfig) -> set[str]:
    """Returns the identities of the clips to hold out, given each by its path.

    They are chosen by name, so that every seed is validated on the same ones. A `validation_share` above 0 takes at
    least one, and never all.
    """
    if not config.validation_share:
        return set()
    shuffled = sorted(identities, key=lambda path: hashlib.sha256(json.dumps(path).encode()).digest())
    distinct = list(dict.fromkeys(identities[path] for path in shuffled))
    return set(distinct[: min(max(1, round(config.validation_share * len(distinct))), len(distinct) - 1)])


def _split(clips: Sequence[Clip], held_out: set[str], known_by: str) -> Split:
    return Split(
        [clip for clip in clips if getattr(clip, known_by) not in held_out],
        [clip for clip in clips if getattr(clip, known_by) in held_out],
    )

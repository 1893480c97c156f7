"""Tells which of Wan 2.2's two experts a checkpoint or a LoRA is for, and finds the other one.

One expert serves high noise levels and one low. Their tensors look alike, so only their folders and names tell.
"""

import re
from pathlib import Path

from sparsereel import hub
from sparsereel.errors import InputError
from sparsereel.model.wan.pipeline import pipeline_boundary

DIFFUSERS_FOLDERS = {"high": "transformer", "low": "transformer_2"}
_ORIGINAL_FOLDERS = {"high": "high_noise_model", "low": "low_noise_model"}
FOLDERS = (*DIFFUSERS_FOLDERS.values(), *_ORIGINAL_FOLDERS.values())

_BEFORE_NOISE = re.compile(r"(high|low)(?=[-_ .]?noise)", re.IGNORECASE)
_AS_A_WORD = re.compile(r"(?<![a-z])(high|low)(?![a-z])", re.IGNORECASE)
_A14B = re.compile(r"(?<![a-z])a14b", re.IGNORECASE)
_WAN_2_2 = re.compile(r"wan[-_ .]?2[._]?2(?![0-9])", re.IGNORECASE)
_RUN_FOLDERS = {"high_noise": "high", "low_noise": "low"}


def expert_of_file(path: str | Path) -> str:
    """Returns "high" or "low" if a file's name says high_noise or low_noise, or if it is of that expert's run.

    It returns an empty string for any other file, and for one that says both.
    """
    words = {word.lower() for word in _BEFORE_NOISE.findall(Path(path).name)}
    return words.pop() if len(words) == 1 else "" if words else _RUN_FOLDERS.get(Path(path).parent.parent.name, "")


def file_of_expert(expert: str, path: str) -> str:
    """Returns the path that differs from this one, which is of either expert, only in being of `expert`."""
    if match := _BEFORE_NOISE.search(Path(path).name):
        return _renamed(path, match, expert)
    run = Path(path).parent.parent
    return str(run.with_name(f"{expert}_noise") / Path(path).relative_to(run))


def exported_as(expert: str, out: Path) -> Path:
    """Returns the file to which one expert goes when both are exported under the name `out`."""
    return out.with_stem(f"{out.stem}_{expert}_noise")


def experts_at(source: str, place: Path, pipeline: Path | None) -> str:
    """Returns "high" or "low" for one expert, "both" for a folder of both, or an empty string for a whole model."""
    if _is_in_folders(pipeline):
        folder = _folder_of(place).name
        return "both" if folder not in FOLDERS else "high" if folder in ("transformer", "high_noise_model") else "low"
    name = Path(source).name
    words = {match[0].lower() for match in _words_in_checkpoint(name)}
    if len(words) > 1 or (_A14B.search(name) and not words):
        raise unnamed_expert(source, "so its name says; rename it if it is not")
    return words.pop() if words else ""


def locate_expert(expert: str, source: str, place: Path, pipeline: Path | None) -> tuple[str, Path]:
    """Returns the source and the place of an expert, given those of the other one or of a folder of both."""
    if pipeline is not None and _is_in_folders(pipeline):
        is_original = any((pipeline / name).is_dir() for name in _ORIGINAL_FOLDERS.values())
        found = pipeline / (_ORIGINAL_FOLDERS if is_original else DIFFUSERS_FOLDERS)[expert]
        if not found.is_dir():
            raise InputError(f"{pipeline} lacks the {expert}-noise expert, {found.name}")
        return source, found / place.name if place.is_file() and (found / place.name).is_file() else found
    other = _renamed(source, _words_in_checkpoint(Path(source).name)[0], expert)
    if not (hub.is_hub_name(source) or Path(other).expanduser().exists()):
        raise InputError(
            f"{source} is one of two experts, and the {expert}-noise one is not beside it as {Path(other).name}"
        )
    return other, hub.locate(other)


def unnamed_expert(source: str, sign: str) -> InputError:
    """Returns the error for a checkpoint that is an expert, and does not say which."""
    return InputError(
        f"{source} is one of Wan 2.2's two experts ({sign}), and serves only a part of the noise levels. "
        "Put high_noise or low_noise in its name"
    )


def _words_in_checkpoint(name: str) -> list[re.Match[str]]:
    """Finds high or low before "noise" or, since many checkpoints of Wan 2.2 say no more, as a word in one's name."""
    is_wan_2_2 = _A14B.search(name) or _WAN_2_2.search(name)
    return list(_BEFORE_NOISE.finditer(name)) or (list(_AS_A_WORD.finditer(name)) if is_wan_2_2 else [])


def _renamed(source: str, match: re.Match[str], expert: str) -> str:
    name = Path(source).name
    word = expert.upper() if match[0].isupper() else expert.title() if match[0].istitle() else expert
    return str(Path(source).with_name(name[: match.start()] + word + name[match.end() :]))


def _is_in_folders(pipeline: Path | None) -> bool:
    """Returns whether this is a pipeline that keeps each of two experts in a folder."""
    if pipeline is None:
        return False
    return bool(pipeline_boundary(pipeline)) or any((pipeline / name).is_dir() for name in FOLDERS[1:])


def _folder_of(place: Path) -> Path:
    return place.absolute() if place.is_dir() else place.absolute().parent

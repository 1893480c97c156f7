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
_VERSION_2_2 = re.compile(r"2[._]?2")


def expert_in_name(name: str) -> str:
    """Returns "high" or "low" if a file's name says which expert it is for, and otherwise an empty string."""
    match = _find_word(name)
    return match[0].lower() if match else ""


def renamed_for(expert: str, source: str) -> str:
    """Returns the path or Hub name that differs from `source` only in naming this expert."""
    name = Path(source).name
    match = _find_word(name)
    assert match is not None
    word = expert.upper() if match[0].isupper() else expert.title() if match[0].istitle() else expert
    return str(Path(source).with_name(name[: match.start()] + word + name[match.end() :]))


def experts_at(source: str, place: Path, pipeline: Path | None) -> str:
    """Returns "high" or "low" for one expert, "both" for a folder of both, or an empty string for a whole model."""
    if _is_in_folders(pipeline):
        folder = _folder_of(place).name
        return "both" if folder not in FOLDERS else "high" if folder in ("transformer", "high_noise_model") else "low"
    name = Path(source).name
    if _A14B.search(name) and not expert_in_name(name):
        raise unnamed_expert(source, "so its name says; rename it if it is not")
    return expert_in_name(name)


def locate_expert(expert: str, source: str, place: Path, pipeline: Path | None) -> tuple[str, Path]:
    """Returns the source and the place of an expert, given those of the other one or of a folder of both."""
    if pipeline is not None and _is_in_folders(pipeline):
        is_original = any((pipeline / name).is_dir() for name in _ORIGINAL_FOLDERS.values())
        found = pipeline / (_ORIGINAL_FOLDERS if is_original else DIFFUSERS_FOLDERS)[expert]
        if not found.is_dir():
            raise InputError(f"{pipeline} lacks the {expert}-noise expert, {found.name}")
        return source, found / place.name if place.is_file() and (found / place.name).is_file() else found
    other = renamed_for(expert, source)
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


def _find_word(name: str) -> re.Match[str] | None:
    is_wan_2_2 = _A14B.search(name) or _VERSION_2_2.search(name)
    return _BEFORE_NOISE.search(name) or (_AS_A_WORD.search(name) if is_wan_2_2 else None)


def _is_in_folders(pipeline: Path | None) -> bool:
    """Returns whether this is a pipeline that keeps each of two experts in a folder."""
    if pipeline is None:
        return False
    return bool(pipeline_boundary(pipeline)) or any((pipeline / name).is_dir() for name in FOLDERS[1:])


def _folder_of(place: Path) -> Path:
    return place.absolute() if place.is_dir() else place.absolute().parent

"""Tells which of Wan 2.2's two experts a checkpoint holds, by its folders or its name, and finds the other one."""

import re
from pathlib import Path

from sparsereel import hub
from sparsereel.errors import InputError
from sparsereel.model.wan.expert_names import experts_mentioned, path_of_expert, says_wan_2_2
from sparsereel.model.wan.pipeline import pipeline_boundary

DIFFUSERS_FOLDERS = {"high": "transformer", "low": "transformer_2"}
_ORIGINAL_FOLDERS = {"high": "high_noise_model", "low": "low_noise_model"}
FOLDERS = (*DIFFUSERS_FOLDERS.values(), *_ORIGINAL_FOLDERS.values())

_A14B = re.compile(r"(?<![a-z])a14b", re.IGNORECASE)


def exported_as(expert: str, out: Path) -> Path:
    """Returns the file to which one expert goes when both are exported under the name `out`."""
    return out.with_stem(f"{out.stem}_{expert}_noise")


def experts_at(source: str, place: Path, pipeline: Path | None, *, is_expert: bool = False) -> str:
    """Returns "high" or "low" for one expert, "both" for a folder of both, or an empty string for a whole model.

    `is_expert` is for a checkpoint that the user has said is one.
    """
    if _is_in_folders(pipeline):
        folder = _folder_of(place).name
        return "both" if folder not in FOLDERS else "high" if folder in ("transformer", "high_noise_model") else "low"
    name = Path(source).name
    words = experts_mentioned(source, is_expert=is_expert and says_wan_2_2(name))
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
    other = path_of_expert(expert, source)
    if not (hub.is_hub_name(source) or Path(other).expanduser().exists()):
        raise InputError(f"{source} is one of two experts, and the {expert}-noise one is not beside it as {other}")
    return other, hub.locate(other)


def unnamed_expert(source: str, sign: str) -> InputError:
    """Returns the error for a checkpoint that is an expert, and does not say which."""
    return InputError(
        f"{source} is one of Wan 2.2's two experts ({sign}), and serves only a part of the noise levels. "
        "Put high_noise or low_noise in its name"
    )


def _is_in_folders(pipeline: Path | None) -> bool:
    """Returns whether this is a pipeline that keeps each of two experts in a folder."""
    if pipeline is None:
        return False
    return bool(pipeline_boundary(pipeline)) or any((pipeline / name).is_dir() for name in FOLDERS[1:])


def _folder_of(place: Path) -> Path:
    return place.absolute() if place.is_dir() else place.absolute().parent

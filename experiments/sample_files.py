"""Names the files that `sample` writes for a list of prompts."""

import itertools
import os
import re
from pathlib import Path

from sparsereel.data.captions.prompts import Prompt
from sparsereel.data.video.media_files import is_video_name
from sparsereel.errors import InputError
from sparsereel.ownership import is_our_video

_LONGEST_NAME = 255  # bytes, on the usual file systems
_EARLIER = ".earlier"


def numbered(out: str, number: int) -> Path:
    """Returns the file of one video of a list, in the folder `out` or named after the file `out`."""
    path = Path(out).expanduser()
    if is_video_name(out) and not path.is_dir():
        return path.with_stem(f"{path.stem}_{number:03}")
    if path.is_file():
        raise InputError(f"{path} is a file, and not a folder for the videos")
    return path / f"{number:03}.mp4"


def of_step(file: Path, step: int | None) -> Path:
    """Returns the file of one of several saves' videos, whose comparison is in `file`."""
    return file.with_stem(f"{file.stem}_step_{step}")


def set_aside_longer_list(out: str, count: int) -> None:
    """Moves the videos that a longer list left after the first `count`, which would be taken for this list's."""
    first = numbered(out, 0)
    prefix = first.stem.removesuffix("000")
    for file in sorted(first.parent.glob("*")):
        stem = re.sub(r"_step_\d+$", "", file.stem)
        number = stem.removeprefix(prefix)
        is_later = number.isdecimal() and int(number) >= count
        if is_later and file.with_stem(stem) == numbered(out, int(number)) and is_our_video(file):
            (file.parent / _EARLIER).mkdir(exist_ok=True)
            print(f"moved {file}, of an earlier list, to {file.replace(file.parent / _EARLIER / file.name)}")


def for_vbench(out: Path, prompts: list[Prompt], count: int) -> tuple[list[Prompt], list[Path]]:
    """Returns each distinct prompt `count` times, and for each a file in the folder `out`, named PROMPT-INDEX.mp4."""
    if out.is_file():
        raise InputError(f"{out} is a file, and not a folder for the videos")
    distinct: dict[str, Prompt] = {}
    for prompt in prompts:
        if distinct.setdefault(prompt.text, prompt) != prompt:
            raise InputError(
                f"two rows have the prompt {prompt.text!r:.60} with other settings, and would share a file"
            )
        if "/" in prompt.text or "\0" in prompt.text or len(os.fsencode(f"{prompt.text}-{count}.mp4")) > _LONGEST_NAME:
            raise InputError(f"VBench names a video by its prompt, and {prompt.text!r:.60} is too long or has a slash")
    pairs = list(itertools.product(distinct.values(), range(count)))
    return [prompt for prompt, _ in pairs], [out / f"{prompt.text}-{index}.mp4" for prompt, index in pairs]

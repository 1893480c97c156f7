"""Takes every measure of a set of videos, and gathers them in one report. docs/evaluation.md defines them."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsereel.data.video.decoding import frame_rate
from sparsereel.data.video.media_files import animation_format, is_hidden, is_video_name
from sparsereel.data.video.reader import read_clip, survey
from sparsereel.data.video.unusable import UnusableClipError
from sparsereel.encoders.folders import FeatureModel
from sparsereel.errors import InputError, no_effect
from sparsereel.evaluation.feature_measures import frame_consistency, frechet_distance
from sparsereel.evaluation.features import FeatureProcess
from sparsereel.evaluation.motion import motion
from sparsereel.evaluation.pixel_measures import Video, psnr, saturation, seams, ssim
from sparsereel.files import PARTIAL_PREFIX
from sparsereel.ownership import is_our_video
from sparsereel.progress_bars import progress_bar

_logger = logging.getLogger(__name__)
MOST_FRAMES, TOKEN_SIZE = 129, 16  # Wan's longest videos fit, and its tokens are 16 or 32 pixels wide
_FRAMES_FOR_DISTANCE = 16
_ON_FEATURES = {"subject_consistency", "frechet_distance"}
_SAME_RATE = 0.02  # WebP and GIF round each frame's duration
_HIGHEST_PSNR = 100.0  # that of equal videos, since JSON has no infinity


class _Form(NamedTuple):
    frames: int
    height: int
    width: int
    fps: float

    def read(self, file: Path) -> Video:
        return read_clip(file, frames=self.frames, height=self.height, width=self.width, fps=self.fps)


def evaluate(
    videos: str | Path,
    *,
    features: str = "",
    reference: str | Path | None = None,
    paired: str | Path | None = None,
    frames: int = MOST_FRAMES,
    token_size: int = TOKEN_SIZE,
) -> dict[str, Any]:
    """Measures the videos in a folder, and returns the figures, what each was taken on, and a row for each video.

    `features` names a transformers model of images or videos, for subject consistency and for the Fréchet distance to
    the clips in `reference`. `paired` holds videos of the same names, for PSNR and SSIM. At most `frames` of each
    video count. Seams are looked for at multiples of `token_size` pixels.
    """
    if frames < 2 or token_size < 2:
        raise InputError(f"frames and token_size must be 2 or more, not {frames} and {token_size}")
    if reference is not None and not features:
        raise no_effect("a reference", "its distance is taken on features, so name a model for them")
    folder = Path(videos).expanduser()
    files = find_videos(folder)
    partners = None if paired is None else [Path(paired).expanduser() / file.relative_to(folder) for file in files]
    if missing := [file for file in partners or () if not file.is_file()]:
        raise InputError(f"{missing[0]} is missing, and each video needs one of the same name to be paired with")
    references = [] if reference is None else find_videos(Path(reference).expanduser())
    with Evaluator(features, references, frames) as evaluator:
        report = evaluator.measure(files, token_size, partners)
    for row, file in zip(report["videos"], files, strict=True):
        row["path"] = file.relative_to(folder).as_posix()
    for warning in report["warnings"]:
        _logger.warning("%s", warning)
    return report


def find_videos(folder: Path) -> list[Path]:
    """Returns the videos in a folder and in those below it, and raises if there are none."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    files = sorted(file for file in folder.rglob("*") if file.is_file() and _is_to_measure(file, folder))
    if not files:
        raise InputError(f"{folder} holds no videos")
    return files


def _is_to_measure(file: Path, folder: Path) -> bool:
    *above, name = file.relative_to(folder).parts
    if any(map(is_hidden, above)) or name.startswith(PARTIAL_PREFIX):
        return False
    if is_hidden(name):  # VBench names a video by its prompt, which may begin with a dot.
        return is_video_name(name) and is_our_video(file)
    return is_video_name(name) or animation_format(file) is not None


class Evaluator:
    """Measures sets of videos against one set of reference clips. Leaving the `with` block ends the model's process."""

    def __init__(self, features: str = "", references: Sequence[Path] = (), frames: int = MOST_FRAMES) -> None:
        self._model = FeatureModel(features).fetched() if features else None
        self._references, self._frames, self._process = references, frames, FeatureProcess()
        self._of_references: dict[_Form, tuple[list[np.ndarray], list[str]]] = {}

    def __enter__(self) -> "Evaluator":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.close()

    def measure(self, files: Sequence[Path], token_size: int, partners: Sequence[Path] | None = None) -> dict[str, Any]:
        """Returns the report of `evaluate` for these files. A figure that cannot be taken is None."""
        surveyed, warnings = {file: self._form_of(file) for file in files}, list[str]()
        if cut := sum(form.frames > self._frames for form in surveyed.values()):
            warnings.append(f"only the first {self._frames} frames count of the {cut} longer videos")
        forms = [form._replace(frames=min(form.frames, self._frames)) for form in surveyed.values()]
        rows, scores, features = [], [], []
        for file, form, partner in zip(_progress(files), forms, partners or itertools.repeat(None), strict=False):
            video = form.read(file)
            row = {
                "motion": motion(video, form.fps),
                "saturation": saturation(video),
                "seams": seams(video, token_size),
            }
            if partner:
                row |= self._against(video, file, surveyed[file], partner)
            if self._model:
                features.append(self._process.features(self._model, video))
            if self._model and not self._model.frames:
                scores.append(frame_consistency(features[-1]))
                row["subject_consistency"] = _mean(scores[-1])
            rows.append(row)
        figures = {name: _mean([row[name] for row in rows]) for name in rows[0]}
        if partners:  # The squared errors are averaged, since one equal pair would swamp a mean of decibels.
            figures["psnr"] = -10 * math.log10(_mean([10 ** (-row["psnr"] / 10) for row in rows]))
        taken_on = dict.fromkeys(figures, "pixels")
        if self._model:
            of = "whole videos" if self._model.frames else "single frames"
            figures["subject_consistency"] = _mean(list(itertools.chain(*scores)))
            if self._model.frames:
                warnings.append(f"subject consistency needs a model of images, and {self._model.source} is of videos")
            if self._references:
                figures["frechet_distance"] = self._distance(features, max(forms, key=forms.count), warnings)
            taken_on |= dict.fromkeys(sorted(figures.keys() & _ON_FEATURES), f"{self._model.source}, of {of}")
        return _for_json(figures) | {"taken_on": taken_on, "warnings": warnings, "videos": list(map(_for_json, rows))}

    def _form_of(self, file: Path) -> _Form:
        """Returns a video's own size and rate. It counts one frame more than will be measured, if there is one."""
        fps = frame_rate(file)
        found = survey(file, fps, self._frames + 1)
        return _Form(found.frames, found.height, found.width, fps)

    def _against(self, video: Video, file: Path, own: _Form, partner: Path) -> dict[str, float]:
        other = self._form_of(partner)
        if own[:3] != other[:3]:
            raise InputError(f"{file} has {own[:3]} frames, rows and columns, and {partner} has {other[:3]}")
        if not math.isclose(own.fps, other.fps, rel_tol=_SAME_RATE):
            raise InputError(f"{file} has {own.fps:.4g} frames a second, and {partner} has {other.fps:.4g}")
        theirs = other._replace(frames=len(video)).read(partner)
        return {"psnr": min(psnr(video, theirs), _HIGHEST_PSNR), "ssim": ssim(video, theirs)}

    def _distance(self, features: list[np.ndarray], form: _Form, warnings: list[str]) -> float:
        """Returns the Fréchet distance to the reference clips, each fitted to the videos' commonest form."""
        if form not in self._of_references:
            skipped: list[str] = []
            self._of_references[form] = list(self._reference_features(form, skipped)), skipped
        theirs, skipped = self._of_references[form]
        warnings += skipped
        fewest, width = min(len(features), len(theirs)), features[0].shape[1]
        if fewest < 2:
            warnings.append(
                f"a Fréchet distance needs two clips on each side, and has {len(features)} and {len(theirs)}"
            )
            return math.nan
        if fewest <= width:
            warnings.append(
                f"{len(features)} videos and {len(theirs)} reference clips are too few for a covariance of {width} "
                "features. The Fréchet distance is then too high, so compare it only between sets of equal size"
            )
        return frechet_distance(*(np.concatenate(list(map(_spread, side))) for side in (features, theirs)))

    def _reference_features(self, form: _Form, skipped: list[str]) -> Iterator[np.ndarray]:
        assert self._model is not None
        for file in _progress(self._references):
            try:
                video = form.read(file)
            except UnusableClipError as error:
                skipped.append(f"the reference clip {file} is left out: {error.reason}")
            else:
                yield self._process.features(self._model, video if self._model.frames else _spread(video))


def _spread(rows: np.ndarray) -> np.ndarray:
    """Returns a few evenly spaced rows, since neighbouring frames add little to a distribution."""
    return rows[np.unique(np.linspace(0, len(rows) - 1, _FRAMES_FOR_DISTANCE).round().astype(int))]


def _mean(values: Any) -> float:
    known = [value for value in values if not math.isnan(value)]
    return float(np.mean(known)) if known else math.nan


def _for_json(figures: dict[str, float]) -> dict[str, Any]:
    return {name: None if math.isnan(value) else value for name, value in figures.items()}


def _progress(files: Sequence[Path]) -> Iterator[Path]:
    return iter(progress_bar(files, desc="measuring", unit="video"))

"""Compares each finished run of a sweep with the first arm's run of the same seed.

An arm is one of the configs that a sweep compares. docs/sweeps.md defines the figures.
"""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pallas_kernels.shapes import Int
from sparsereel.analysis.sweep_folder import SweepFolder, SweepRun
from sparsereel.analysis.sweep_origins import Mismatches, find_mismatches
from sparsereel.config.run import RunConfig
from sparsereel.data import read_clip
from sparsereel.data.video.reader import survey
from sparsereel.errors import InputError
from sparsereel.evaluation.folders import Evaluator, find_videos
from sparsereel.evaluation.pixel_measures import psnr, ssim
from sparsereel.extensions import is_users
from sparsereel.files import read_json

type Videos = Int[np.ndarray, "videos T Y X 3"]

_logger = logging.getLogger(__name__)
# What decides the held-out samples and their noise, beside how many there are.
_SCORING: tuple[str, ...] = ("flow.shift", "data.videos", "data.validation_share", "data.vae", "data.zoom", "data.fps")
_SCORING += ("data.frames", "data.height", "data.width", "data.frame_buckets", "data.aspect_ratios")
_SCORING += ("data.require_captions", "data.windows", "data.deinterlace", "data.more_videos", "data.given_frames")
_SCORING += ("model.expert", "model.boundary")

# Each figure's heading and format.
FIGURES = {
    "validation_loss": ("Held-out loss", ".5f"),
    "loss_change": ("Against the first", "+.2%"),
    "dense_validation_loss": ("Run dense", ".5f"),
    "loss_at_equal_time": ("At equal time", ".5f"),
    "density": ("Density", ".3f"),
    "mass_kept": ("Mass kept", ".3f"),
    "train_seconds": ("Seconds", ".1f"),
    "time_to_first_loss": ("Time to the first's loss", ".2f"),
    "sample_seconds": ("Seconds a sample", ".3g"),
    "sample_psnr": ("Sample PSNR", ".1f"),
    "frame_psnr": ("Frame-to-frame PSNR", ".1f"),
    "sample_ssim": ("Sample SSIM", ".3f"),
    "motion": ("Motion", ".2f"),
    "saturation": ("Saturation", ".3f"),
    "seed_spread": ("Spread between seeds", ".3f"),
    "seams": ("Seams", ".2f"),
    "subject_consistency": ("Subject consistency", ".3f"),
    "frechet_distance": ("Fréchet distance", ".1f"),
}
_EVALUATED = ("motion", "saturation", "seams", "subject_consistency", "frechet_distance")


def compare_runs(workdir: str | Path, *, features: str = "") -> pd.DataFrame:
    """Returns a table with a row for each run of a sweep, and NaN for a figure that the run lacks.

    A run has no figures if it is not finished, or if its clips or starting weights were not those of the others.
    `features` names a model for the figures that need one, as for `evaluate`.
    """
    return compare(workdir, features)[0]


def compare(workdir: str | Path, features: str = "") -> tuple[pd.DataFrame, Mismatches]:
    """Returns the table of `compare_runs`, and what a reader should know about the runs and their figures."""
    runs = SweepFolder(workdir).runs()
    configs = {run: run.config for run in runs.values()}
    unlike = warn_of_other_scoring({arm: configs[run] for (arm, _), run in runs.items()})
    finished = {run: config for run, config in configs.items() if run.workdir.has_finished(config)}
    mismatches = find_mismatches(finished)
    logs = {run: _read_log(run) for run in finished if run not in mismatches.left_out}
    mismatches.doubts.extend(
        _unequal_terms({arm: (configs[run], logs[run]) for (arm, _), run in runs.items() if run in logs})
    )
    evaluated = _evaluate(list(logs), features, mismatches.doubts)
    for remark in (*mismatches.left_out.values(), *mismatches.doubts):
        _logger.warning("%s", remark)
    shortest = pd.Series([log.last.train_seconds for log in logs.values()], dtype=float).min()
    first_arm, table = next(iter(runs))[0], []
    for (arm, seed), run in runs.items():
        row = {"arm": arm, "seed": seed, "finished": run in finished}
        if run in logs:
            videos, first = read_samples(run), runs[first_arm, seed]
            row |= _own_figures(logs[run], videos, shortest) | evaluated.get(run, {}) | _sample_time(run)
            row |= _seed_spread(videos, configs[run].validation.prompts)
            if first in logs and arm not in (first_arm, *unlike):
                row |= _relative_figures(logs[run], videos, logs[first], read_samples(first))
        table.append(row)
    return pd.DataFrame(table, columns=["arm", "seed", "finished", *FIGURES]), mismatches


def warn_of_other_scoring(arms: Mapping[str, RunConfig]) -> list[str]:
    """Warns of the arms whose held-out loss is not measured on the first arm's samples, and returns them."""
    scoring, unlike = {arm: _scoring(config) for arm, config in arms.items()}, []
    first = next(iter(scoring))
    for arm, own in scoring.items():
        if keys := ", ".join(key for key in own if own[key] != scoring[first][key]):
            _logger.warning("%s and %s differ in %s, so their held-out losses cannot be compared", arm, first, keys)
            unlike.append(arm)
    return unlike


def compare_arms(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns each arm's mean of each figure over its finished seeds, and the sample standard deviation as NAME_std."""
    arms = runs.groupby("arm", sort=False)
    table = pd.DataFrame({"seeds": arms.size(), "finished": arms.finished.sum()})
    for name in FIGURES:
        # A mean over only the seeds that reached a loss would flatter the arm.
        table[name] = arms[name].mean().where(arms[name].count() == table.finished)
        table[f"{name}_std"] = arms[name].std().where(table[name].notna())
    return table.reset_index()


def to_markdown(arms: pd.DataFrame) -> str:
    shown = {name: style for name, style in FIGURES.items() if arms[name].notna().any()}
    heading = ["Arm", "Seeds finished", *(title for title, _ in shown.values())]
    rows = [
        [str(row["arm"]), f"{row['finished']} of {row['seeds']}"]
        + [_cell(row[name], row[f"{name}_std"], form) for name, (_, form) in shown.items()]
        for row in arms.to_dict("records")
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))


def read_samples(run: SweepRun) -> Videos | None:
    """Returns the validation videos of a run's last step, or None. Every run makes them from the same noise."""
    data, files = run.config.data, run.workdir.sample_files(run.workdir.logged_steps())
    frames = min((survey(file, data.fps).frames for file in files), default=0)  # a video from an image has its bucket's
    videos = [read_clip(file, frames=frames, height=data.height, width=data.width, fps=data.fps) for file in files]
    return np.stack(videos) if videos else None


def _sample_time(run: SweepRun) -> dict[str, float]:
    """Returns the seconds in which one of the run's last validation videos was denoised, if that was timed."""
    file = run.workdir.sample_time_file
    timed = read_json(file) if file.is_file() and not run.untimed_mark.exists() else {}
    return {"sample_seconds": timed["seconds"]} if timed.get("step") == run.workdir.logged_steps() else {}


def _evaluate(runs: list[SweepRun], features: str, remarks: list[str]) -> dict[SweepRun, dict[str, float]]:
    """Measures each run's last validation videos. The reference is the first run's footage, if that is at hand."""
    files = {run: found for run in runs if (found := run.workdir.sample_files(run.workdir.logged_steps()))}
    if not files:
        return {}
    footage, references, figures = Path(runs[0].config.data.videos).expanduser(), [], {}
    if features:
        remarks.append(f"subject consistency and the Fréchet distance are taken on {features}")
        try:
            references = find_videos(footage)
        except InputError as error:
            remarks.append(f"there is no Fréchet distance, since {error}")
    with Evaluator(features, references) as evaluator:
        for run, own in files.items():
            model = run.config.model
            report = evaluator.measure(own, token_size=model.patch[2] * model.latent_stride[2])
            figures[run] = {name: report[name] for name in _EVALUATED if report.get(name) is not None}
            remarks += [warning for warning in report["warnings"] if warning not in remarks]
    return figures


def _scoring(config: RunConfig) -> dict[str, object]:
    settings, count = config.settings, config.validation.batches * config.data.batch_size
    return {key: settings[key] for key in _SCORING} | {"validation.batches x data.batch_size": count}


class _Log(NamedTuple):
    """Holds the part of a run's metrics that the comparison needs."""

    last: pd.Series
    validated: pd.DataFrame  # the rows that have a held-out loss
    mass_kept: float  # over the last tenth of the steps, since a step measures it on a few tiles


def _read_log(run: SweepRun) -> _Log:
    rows = run.compared_metrics()
    last, validated = rows.iloc[-1].copy(), rows.dropna(subset="validation_loss")
    if validated.empty:
        raise InputError(f"{run.path} has no held-out loss to compare: that takes two clips or more")
    config = run.config
    if is_users(config.attention.kind) and last.density == 1 and last[["stage", "attention_density"]].isna().all():
        last["density"] = math.nan  # The kind has not said what it reads.
    if config.predictor.warmup_steps and config.schedule.ends_warm_up(last.step):
        # Its steps were dense, and it was scored at the budgets that they set.
        last["density"] = read_json(run.workdir.warmup_report)["density"]
        return _Log(last, validated, math.nan)
    return _Log(last, validated, rows.mass_kept[rows.step > 0.9 * last.step].mean())


def _unequal_terms(arms: Mapping[str, tuple[RunConfig, _Log]]) -> Iterator[str]:
    """Yields a remark wherever an arm with a class of the user's own is not measured as the others are."""
    stretched = [arm for arm, (_, log) in arms.items() if log.last.tile_stretch > 1]
    shaped = [arm for arm, (_, log) in arms.items() if log.last.tile_shapes > 0]
    for arm, (config, log) in arms.items():
        if is_users(config.attention.kind) and math.isnan(log.last.density):
            yield f"{arm} has no density, since its kind neither defines `density` nor calls `context.log(density=...)`"
        if stretched and arm not in stretched and any(map(is_users, (config.attention.kind, config.predictor.kind))):
            yield (
                f"{stretched[0]} ran on stretched tiles, and {arm} on cubes. A class of your own keeps cubes unless "
                "it sets takes_any_order, and sparsity.tile_stretches=(1,) gives them to every arm"
            )
        elif shaped and arm not in shaped and is_users(config.attention.kind):
            yield (
                f"{shaped[0]} gave each head its own shape of tile, and {arm} has one for all. A single value in "
                "sparsity.tile_stretches gives every arm the same tiles"
            )


def _own_figures(log: _Log, videos: Videos | None, shortest: float) -> dict[str, float]:
    last, validated = log.last, log.validated
    figures = {name: last[name] for name in ("validation_loss", "density", "train_seconds")}
    figures["mass_kept"], figures["dense_validation_loss"] = log.mass_kept, last.dense_validation_loss
    if shortest > 0 and last.train_seconds > 0:  # the former is 0 if every step of some run compiled
        figures["loss_at_equal_time"] = np.interp(shortest, validated.train_seconds, validated.validation_loss)
    if videos is not None and videos.shape[1] > 1:
        figures["frame_psnr"] = psnr(videos[:, 1:], videos[:, :-1])
    return figures


def _seed_spread(videos: Videos | None, prompts: Sequence[str]) -> dict[str, float]:
    """Returns the root mean square difference of videos that have one prompt, and so differ only in their noise."""
    pairs = [(a, b) for a, b in itertools.combinations(range(len(prompts)), 2) if prompts[a] == prompts[b]]
    if videos is None or len(videos) != len(prompts) or not pairs:
        return {}
    return {"seed_spread": math.sqrt(np.mean([np.square(videos[a] / 255 - videos[b] / 255).mean() for a, b in pairs]))}


def _relative_figures(log: _Log, videos: Videos | None, first: _Log, first_videos: Videos | None) -> dict[str, float]:
    target, validated = first.last, log.validated
    figures = {"loss_change": log.last.validation_loss / target.validation_loss - 1}
    losses, seconds = validated.validation_loss.to_numpy(), validated.train_seconds.to_numpy()
    reached = np.flatnonzero(losses <= target.validation_loss)
    # A run that starts below that loss says nothing about speed.
    if target.train_seconds > 0 and reached.size and reached[0] > 0:
        ends = [reached[0], reached[0] - 1]
        crossing = np.interp(target.validation_loss, losses[ends], seconds[ends])
        figures["time_to_first_loss"] = crossing / target.train_seconds
    if videos is not None and first_videos is not None and videos.shape == first_videos.shape:
        figures["sample_psnr"] = psnr(videos, first_videos)
        figures["sample_ssim"] = ssim(np.concatenate(videos), np.concatenate(first_videos))
    return figures


def _cell(mean: float, spread: float, form: str) -> str:
    if math.isnan(mean):
        return ""
    return format(mean, form) + ("" if math.isnan(spread) else f" ± {spread:{form.lstrip('+')}}")

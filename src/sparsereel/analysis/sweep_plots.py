"""Plots the losses and samples of a sweep's runs side by side."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from sparsereel.analysis.comparison import read_samples
from sparsereel.analysis.sweep_folder import SweepFolder, SweepRun
from sparsereel.analysis.sweep_origins import find_mismatches
from sparsereel.errors import InputError

_FRAMES, _VIDEOS = 3, 2  # shown of each video, and of each arm
_OFF_THE_SCALE = 2  # times the lowest loss. An arm that never gets below that would flatten the others
_MOST_POINTS = 2000  # in a run's line


def plot_sweep(workdir: str | Path) -> Figure:
    """Plots a sweep's held-out loss against steps and against time, with a line for each run, dashed if unfinished.

    If each run has validated only once after its start, it plots those losses as points, by arm and against time.
    """
    losses = [_held_out_losses(run).assign(arm=arm, seed=seed) for (arm, seed), run in _shown_runs(workdir).items()]
    rows = pd.concat(losses, ignore_index=True)
    if rows.empty:
        raise InputError(f"no run in {workdir} has logged a held-out loss yet")
    later = rows[rows.step != 1]
    is_one_point = len(later) and later.groupby(["arm", "seed"]).size().max() == 1
    if is_one_point:  # Lines from the untrained model's loss would all lie on one another.
        rows = later
    across = ({"arm": ""} if is_one_point else {"step": "step"}) | (
        {"train_seconds": "seconds of training"} if rows.train_seconds.notna().any() else {}
    )
    figure = Figure(figsize=(2 + 4.5 * len(across), 4), layout="constrained")
    panels = figure.subplots(1, len(across), sharey=True, squeeze=False)[0]
    lines = {}
    on_scale = rows.groupby("arm").validation_loss.transform("min") < _OFF_THE_SCALE * rows.validation_loss.min()
    for number, (arm, runs) in enumerate(rows.groupby("arm", sort=False)):
        name = str(arm) if on_scale[runs.index].all() else f"{arm} (off the scale)"
        for _, run in runs.groupby("seed"):
            style = {"color": f"C{number}", "linestyle": "-" if run.finished.all() else "--", "marker": "."}
            if is_one_point:
                style |= {"marker": "o", "linestyle": "none"}
            for axes, (column, label) in zip(panels, across.items(), strict=True):
                (lines[name],) = axes.plot(run[column], run.validation_loss, **style)
                axes.set(xlabel=label)
    panels[0].set(ylabel="held-out loss")
    if is_one_point:
        panels[0].tick_params(axis="x", labelrotation=45)
    shown = rows.validation_loss[on_scale & (rows.step != 1)]  # an untrained model's loss would flatten all else
    if len(shown):
        margin = 0.05 * (shown.max() - shown.min()) or 0.01
        panels[0].set_ylim(shown.min() - margin, shown.max() + margin)
    figure.legend(lines.values(), lines, loc="outside right upper")
    return figure


def plot_samples(workdir: str | Path) -> Figure | None:
    """Plots a row of sampled frames for each arm, from its first seed that has any. Returns None if no run has."""
    strips = {}
    for (arm, _), run in _shown_runs(workdir).items():
        if arm in strips or not run.workdir.has_finished(run.config):
            continue
        videos = read_samples(run)
        if videos is not None:
            frames = np.unique(np.linspace(0, videos.shape[1] - 1, _FRAMES).round().astype(int))
            strips[arm] = np.concatenate([frame for video in videos[:_VIDEOS] for frame in video[frames]], axis=1)
    if not strips:
        return None
    heights = [9 * strip.shape[0] / strip.shape[1] for strip in strips.values()]
    figure = Figure(figsize=(10.5, sum(heights) + 0.1 * len(strips)), layout="compressed")
    rows = figure.subplots(len(strips), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (arm, strip) in zip(rows, strips.items(), strict=True):
        axes.imshow(strip)
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(arm, rotation=0, horizontalalignment="right", verticalalignment="center")
    return figure


def plot_speed(arms: pd.DataFrame) -> Figure | None:
    """Plots each arm's likeness to the first arm's samples against the time of one, or returns None without those."""
    rows = arms.dropna(subset=["sample_psnr", "sample_seconds"])
    if rows.empty:
        return None
    figure, first = Figure(figsize=(7, 4), layout="constrained"), arms.iloc[0]
    axes = figure.subplots()
    for number, row in rows.iterrows():
        axes.errorbar(
            row.sample_seconds, row.sample_psnr, row.sample_psnr_std, fmt="o", color=f"C{number}", label=row.arm
        )
    axes.axvline(first.sample_seconds, color="C0", linestyle=":", label=f"{first.arm}, the reference")
    axes.set(xscale="log", xlabel="seconds to denoise a sample", ylabel=f"PSNR against {first.arm}, in dB")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
    figure.legend(loc="outside right upper")
    return figure


def _shown_runs(workdir: str | Path) -> dict[tuple[str, int], SweepRun]:
    """Returns the runs by arm and seed, without those whose clips or starting weights were not the others'."""
    runs = SweepFolder(workdir).runs()
    begun = [run for run in runs.values() if run.workdir.metrics_file.is_file()]
    begun.sort(key=lambda run: not run.workdir.has_finished(run.config))  # the finished ones decide, as in the tables
    left_out = find_mismatches({run: run.config for run in begun}).left_out
    return {key: run for key, run in runs.items() if run not in left_out}


def _held_out_losses(run: SweepRun) -> pd.DataFrame:
    rows = run.compared_metrics().dropna(subset="validation_loss")
    shown = np.linspace(0, len(rows) - 1, min(len(rows), _MOST_POINTS)).round().astype(int)
    return rows.iloc[shown].assign(finished=run.workdir.has_finished(run.config))

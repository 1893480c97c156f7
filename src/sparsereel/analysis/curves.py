"""A run's loss and density over its steps."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sparsereel.errors import InputError
from sparsereel.training.metrics import read_rows
from sparsereel.training.workdir import Workdir


def read_metrics(workdir: str | Path) -> list[dict[str, Any]]:
    """One row per logged step. `pandas.DataFrame` takes the list as it is."""
    path = Workdir(workdir).metrics_file
    if not path.is_file():
        raise InputError(f"{workdir} is not a training run: it has no {path.name}")
    return list(read_rows(path))


def plot_curves(workdir: str | Path) -> Figure:
    rows = read_metrics(workdir)
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss, density = figure.subplots(1, 2, sharex=True)
    _draw(loss, rows, "loss", label="training", linewidth=0.6, alpha=0.6)
    _draw(loss, rows, "validation_loss", label="held-out clips", marker="o", markersize=3)
    loss.set(title="Loss", yscale="log")
    _draw(density, rows, "mass_kept", label="attention mass kept", color="C2", linewidth=0.6)
    _draw(density, rows, "density", label="density", color="C3")
    density.set(title="Mean over layers", ylim=(0, 1.05))
    switch = next((row["step"] for row in rows if row.get("stage") == 2), None)
    for axes in (loss, density):
        if switch:
            axes.axvline(switch, color="grey", linestyle=":", label="stage 2 starts")
        axes.set_xlabel("step")
        axes.legend()
    return figure


def _draw(axes: Axes, rows: list[dict[str, Any]], key: str, **style: Any) -> None:
    if rows := [row for row in rows if key in row]:
        axes.plot([row["step"] for row in rows], [row[key] for row in rows], **style)

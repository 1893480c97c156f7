"""Plots a trace. A plot that is not against the step shows the trace's newest checkpoint."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sparsereel.analysis.trace import Trace
from sparsereel.errors import InputError

_SCORERS = {
    "single_keys": ("best single keys, for each query", ":"),
    "best": ("best possible tiles", "--"),
    "predictor": ("the predictor's tiles", "-"),
    "pooled": ("mean pooling's", "-"),
    "nearest": ("the nearest tiles", "-"),
}
_MOST_LAYERS = 6  # in the overlay, by default
_ATTENTION_RANGE = 0.1, 100  # as multiples of uniform


def plot_sparsity(trace: Trace) -> Figure:
    """Plots key sparsity by layer and head, by noise level, and by training step.

    Key sparsity is the share of keys that a query can drop while keeping `sparsity.mass` of its attention.
    """
    newest, figure = _newest(trace.heads), Figure(figsize=(13, 3.8), layout="constrained")
    by_head, by_level, by_step = figure.subplots(1, 3)
    table = newest.pivot_table("key_sparsity", index="head", columns="layer")
    table = table.reindex(columns=range(table.columns.max() + 1))  # local layers stay blank
    figure.colorbar(by_head.imshow(table, aspect="auto", vmin=0, vmax=1), label="key sparsity")
    by_head.set(xlabel="layer", ylabel="head", title="Each head")
    for axes, rows, key in ((by_level, newest, "noise_level"), (by_step, trace.heads, "step")):
        low, middle, high = (rows.groupby(key).key_sparsity.quantile(share) for share in (0.1, 0.5, 0.9))
        axes.errorbar(middle.index, middle, (middle - low, high - middle), marker="o", capsize=3, label="checkpoints")
        axes.set(
            xlabel=key.replace("_", " "), ylabel="key sparsity", ylim=(0, 1), title="Median, and 10% to 90% of heads"
        )
    if len(trace.history):
        by_step.plot(trace.history.groupby("step").key_sparsity.median(), label="training's moving average")
        by_step.legend(loc="lower right")
    for axis in (by_head.xaxis, by_head.yaxis, by_step.xaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return figure


def plot_mass(trace: Trace, *, layer: int | None = None) -> Figure:
    """Plots the attention mass that each way of choosing keys keeps, against the share of keys that it reads.

    By default it is the mean over the layers with a predictor, or over all if none has one.
    """
    curves, heads = _newest(trace.curves), _newest(trace.heads)
    if layer is not None:
        _check_layers(trace, [layer])
        curves = curves[curves.layer == layer]
    elif curves.predictor.notna().any():  # every line must be over the same layers
        curves = curves.dropna(subset="predictor")
    heads = heads[heads.layer.isin(curves.layer)]
    figure = Figure(figsize=(6.5, 4.5), layout="constrained")
    axes = figure.subplots()
    means = curves.groupby("density").mean()
    for number, (name, (label, style)) in enumerate(_SCORERS.items()):
        if means[name].notna().any():
            axes.plot(means[name], style, marker=".", color=f"C{number}", label=label)
    axes.plot([0, 1], [0, 1], color="lightgrey", label="by chance", zorder=0)
    if heads.density.min() < 1:
        axes.plot(heads.density.mean(), heads.mass_kept.mean(), "k*", markersize=11, label="as the model runs")
    axes.set(xlabel="density", ylabel="attention mass kept", xlim=(0, 1), ylim=(0, 1.02))
    axes.set_title(f"Mean over {curves.layer.nunique()} layers" if layer is None else f"Layer {layer}")
    axes.legend(loc="lower right")
    return figure


def plot_attention(trace: Trace, *, layers: Sequence[int] | None = None) -> Figure:
    """Plots one query's attention on the video's frames, and outlines the key blocks that were selected for it."""
    example, about = trace.example, trace.about
    if layers is None:
        layers = np.unique(example.layers[np.linspace(0, len(example.layers) - 1, _MOST_LAYERS).astype(int)]).tolist()
    _check_layers(trace, layers)
    frames, rows, columns = example.attention.shape[1:]
    query_frame, query_row, query_column = example.query
    height = 2 * min(rows / columns, 1.5)
    figure = Figure(figsize=(max(2 * frames + 1.5, 8), height * (len(layers) + 1) + 1), layout="compressed")
    top, *grid = figure.subplots(len(layers) + 1, frames, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    extent, norm = (0, columns, rows, 0), LogNorm(*_ATTENTION_RANGE, clip=True)
    for place, (frame, picture) in enumerate(zip(example.frames, example.pictures, strict=True)):
        top[place].imshow(picture, extent=extent)
        top[place].set_title(f"frame {frame}")
        for row, layer in zip(grid, layers, strict=True):
            own, axes = list(example.layers).index(layer), row[place]
            axes.imshow(picture.mean(-1), extent=extent, cmap="gray", vmin=0, vmax=255)
            weights = np.maximum(example.attention[own, place], _ATTENTION_RANGE[0])
            heat = axes.imshow(weights, extent=extent, cmap="inferno", norm=norm, alpha=0.75)
            axes.plot(*_outline(example.selected[own, place]), color="cyan", linewidth=1.5, clip_on=False, zorder=5)
            row[0].set_ylabel(f"layer {layer}\nhead {example.heads[own]}", fontsize="small")
        if frame == query_frame:
            for row in (top, *grid):
                row[place].plot(query_column + 0.5, query_row + 0.5, "+", color="lime", markersize=9)
    figure.colorbar(heat, ax=figure.axes, label="attention, as a multiple of uniform", shrink=0.6)
    chooser = "the predictor's tiles" if example.predicted.all() else "the best tiles, or a DSV layer's predicted ones"
    figure.suptitle(about["example_caption"], wrap=True, parse_math=False)
    figure.supxlabel(
        f"+ the query, at noise level {about['example_noise_level']}. Outlined: {chooser}", fontsize="medium"
    )
    return figure


def _newest(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.step == table.step.max()]


def _check_layers(trace: Trace, layers: Sequence[int]) -> None:
    known = trace.example.layers.tolist()
    if not len(layers) or not set(layers) <= set(known):
        raise InputError(f"the trace has the layers {known}, not {list(layers)}")


def _outline(cells: np.ndarray) -> np.ndarray:
    """Returns the x and y of the edges between chosen cells and the others, with NaN between edges."""
    padded, gap = np.pad(cells, 1), (np.nan, np.nan)
    upright = [[(x, y), (x, y + 1), gap] for y, x in np.argwhere(np.diff(padded[1:-1], axis=1))]
    level = [[(x, y), (x + 1, y), gap] for y, x in np.argwhere(np.diff(padded[:, 1:-1], axis=0))]
    return np.array(upright + level).reshape(-1, 2).T

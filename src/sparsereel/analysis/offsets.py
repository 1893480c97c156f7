"""Plots where deformable attention looks in the frames before and after a query's own."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pallas_kernels.deformable.points import TILE_SIDE
from pallas_kernels.shapes import Float
from pallas_kernels.tiles import run_lengths
from sparsereel.analysis.pictures import grid_pictures
from sparsereel.attention.deformable import Deformable
from sparsereel.config.run import RunConfig
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine.inspection import layer_offsets
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.runs.datasets import open_commonest_size
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.workdir import Workdir

_MOST_FRAMES, _MOST_ARROWS = 6, 12  # in a row of the plot, and along a frame's side
_ARROWS = {0: ("into the frame before", "C0"), -1: ("into the frame after", "C1")}


def plot_offsets(workdir: str | Path, *, clip: int = 0, noise_level: float = 0.7, head: int | None = None) -> Figure:
    """Plots a row of frames for each deformable layer of a run, with its learned offsets as arrows to scale.

    `clip` counts the held-out clips, or the training clips if there are none. By default each layer shows the head
    whose offsets are longest. An arrow is the mean over a frame of the window: the first, or the last.
    """
    run = Workdir(workdir)
    config = run.read_config_for_inference()
    if not has_offsets(config):
        raise InputError(f"{run.path} was trained with {config.attention.kind} attention, so it has no offsets")
    if clip < 0 or not 0 <= noise_level <= 1 or head not in (None, *range(config.model.heads)):
        raise InputError(f"clip must be 0 or more, noise_level in [0, 1], and head below {config.model.heads}")
    config, dataset = open_commonest_size(config)
    dataset.held_out_clips = dataset.held_out_clips or dataset.training_clips
    batch = dataset.validation_batch(range(clip, clip + 1))
    network = Network(config, training=False)
    noise = fixed_noise(1, 1)._replace(levels=np.float32(noise_level)[None])
    inputs, _ = noisy_inputs(network.model.config, batch, noise)
    layers = layer_offsets(network, read_parameters(run, network), inputs)
    pictures = grid_pictures(config, dataset.validation_clip(clip), batch.video[0])

    frames = np.arange(min(config.grid[0], _MOST_FRAMES)) + max(config.grid[0] - _MOST_FRAMES, 0) // 2
    figure = Figure(figsize=(max(2.1 * len(frames), 7), 2.1 * len(layers) + 0.8), layout="constrained")
    rows = figure.subplots(len(layers), len(frames), squeeze=False)
    y, x = _arrow_origins(config)
    stride = math.ceil(max(len(y), len(x)) / _MOST_ARROWS)
    for row, (layer, offsets) in zip(rows, layers.items(), strict=True):
        shifts = _shifts(config, offsets[0])
        shown = int(abs(shifts).mean((0, 1, 2, 4, 5)).argmax()) if head is None else head
        row[0].set_ylabel(f"layer {layer}, head {shown}")
        for axes, frame in zip(row, frames, strict=True):
            axes.imshow(pictures[frame], extent=(0, config.grid[2], config.grid[1], 0), alpha=0.45)
            for side, (label, colour) in _ARROWS.items():
                down, right = np.moveaxis(shifts[frame, ::stride, ::stride, shown, side], -1, 0)
                style = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.015}
                axes.quiver(x[::stride], y[::stride], right, down, color=colour, label=label, **style)
            axes.set(xticks=[], yticks=[], title=f"frame {frame}" if layer == min(layers) else "")
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(dataset.validation_clip(clip).caption, wrap=True, parse_math=False)
    return figure


def has_offsets(config: RunConfig) -> bool:
    return any(isinstance(kind, Deformable) for kind in config.attention_kinds)


def _arrow_origins(config: RunConfig) -> list[np.ndarray]:
    """Returns the centres of the rows and of the columns that have offsets, in tokens."""
    side = TILE_SIDE if config.attention.deformable_form == "tiled" else 1
    lengths = (np.asarray(run_lengths(size, side)) for size in config.grid[1:])
    return [runs.cumsum() - runs / 2 for runs in lengths]


def _shifts(config: RunConfig, offsets: np.ndarray) -> Float[np.ndarray, "T rows columns H frames 2"]:
    """Returns the mean (down, right) offset of the sampling points in each frame of the attention window."""
    by_frame = offsets.reshape(*offsets.shape[:4], config.attention.deformable_window[0], -1, offsets.shape[-1])
    return by_frame[..., -2:].mean(-2)

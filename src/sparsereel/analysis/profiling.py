"""Runs checkpoints on noised clips, and measures each layer's attention as it goes by."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from sparsereel.analysis.attention_statistics import Probe, Queries, Statistics, follow_query, measure
from sparsereel.analysis.pictures import grid_pictures
from sparsereel.analysis.trace import Example, Trace
from sparsereel.attention import Dense
from sparsereel.attention.kind import LayerContext
from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Dataset
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine import programs
from sparsereel.engine.inspection import visit
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.programs import BlockInputs, LayerSpec, Routing
from sparsereel.errors import InputError
from sparsereel.geometry.token_order import Grid
from sparsereel.model.blocks import Block
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.parallel.mesh import BY_SAMPLE
from sparsereel.parallel.processes import all_devices
from sparsereel.planning.exhaustion import explaining_exhaustion
from sparsereel.planning.fit import claim_memory
from sparsereel.progress_bars import progress_bar
from sparsereel.runs.changes import check_can_sample
from sparsereel.runs.checkpoints.arrays import MOMENTS
from sparsereel.runs.checkpoints.folder import whole_steps
from sparsereel.runs.datasets import open_commonest_size
from sparsereel.runs.metrics import read_rows
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.loading import for_pretrained, model_reader
from sparsereel.sparsity.rules import AttentionInputs

NOISE_LEVELS, CLIPS, TILES = (0.3, 0.6, 0.9), 2, 8
_EXAMPLE_FRAMES, _PICTURE_SIDE = 6, 320  # at most
_KEYS = ["step", "noise_level", "layer", "head"]


def profile(
    workdir: str | Path | None,
    *,
    config: RunConfig | None = None,
    steps: Sequence[int] | None = None,
    noise_levels: Sequence[float] | None = None,
    clips: int = CLIPS,
    tiles: int = TILES,
    query: Sequence[int] | None = None,
    head: int | None = None,
    save_layer: int | None = None,
) -> Trace:
    """Measures the attention of every layer of a model, and returns the measurements as a trace.

    It profiles a run's checkpoints at `steps`, by default all of them, or with no `workdir` the config's
    `model.pretrained`. Each is run on `clips` held-out crops at each noise level, and measured on `tiles` query tiles
    of each. The trace's example follows `query`, by default the middle token, in `head`, by default each layer's
    sparsest. The default noise levels are spread over those that the model, or its expert, serves. With `save_layer`,
    the trace also holds that layer's queries, keys and values on the example's clip.
    """
    if workdir is None and (config is None or steps):
        raise InputError("with no work directory, a profile needs a config with model.pretrained, and takes no steps")
    run = None if workdir is None else Workdir(workdir)
    if run is None:
        config = for_pretrained(config, for_profile=True)  # type: ignore[arg-type]
    elif config is None:
        config = run.read_config_for_inference()
    low, high = config.model.level_range
    if noise_levels is None:
        noise_levels = [round(low + (high - low) * level, 6) for level in NOISE_LEVELS]
    if not (len(noise_levels) and all(low <= level <= high for level in noise_levels)) or min(clips, tiles) < 1:
        raise InputError(
            f"a profile needs one or more noise levels in [{low:g}, {high:g}], and one or more clips and tiles"
        )
    if head not in (None, *range(config.model.heads)):
        raise InputError(f"head must be from 0 to {config.model.heads - 1}, not {head}")
    if save_layer not in (None, *range(config.model.layers)):
        raise InputError(f"save_layer must be from 0 to {config.model.layers - 1}, not {save_layer}")
    if run:
        check_can_sample(run, config)
    steps = whole_steps(run.checkpoints, steps, unread=MOMENTS) if run else [0]
    levels = sorted(set(noise_levels))
    config, dataset = open_commonest_size(config.changed({"mesh.data": 1}))
    profiler = _Profiler(Network(config, training=False), dataset, _query_on(config.grid, query))
    claim_memory(profiler.network.config, profiler.network.mesh, training=False)
    tables: list[tuple[pd.DataFrame, pd.DataFrame]] = []
    bar = progress_bar(total=len(steps) * len(levels) * clips, desc="profiling", unit="pass")
    with explaining_exhaustion(profiler.network.config, profiler.network.mesh, training=False), bar:
        for step in steps:
            parameters = None  # so that two checkpoints are never held at once
            if run:
                parameters = read_parameters(run, profiler.network, step)
            else:
                parameters = model_reader(None, profiler.network)().parameters(profiler.network)
            for level, clip in itertools.product(levels, range(clips)):
                tables += profiler.measure(parameters, clip, level, tiles, step)
                bar.update()
        heads, curves = (pd.concat(parts) for parts in zip(*tables, strict=True))
        heads = heads.groupby(_KEYS, as_index=False).mean()
        example_level = levels[len(levels) // 2]
        candidates = heads[(heads.step == steps[-1]) & (heads.noise_level == example_level)]
        if head is not None:
            candidates = candidates[candidates["head"] == head]
        example = profiler.example(parameters, example_level, candidates)  # type: ignore[arg-type]
        qkv = {} if save_layer is None else profiler.qkv(parameters, example_level, save_layer)  # type: ignore[arg-type]
    about = {"grid": list(config.grid), "granule": config.sparsity.granule, "mass": config.sparsity.mass}
    about |= {"clips": clips, "tiles": tiles, "device": all_devices()[0].device_kind}
    about |= {
        "example_step": steps[-1],
        "example_noise_level": example_level,
        "example_caption": dataset.validation_clip(0).caption,
    }
    curves = curves.groupby([*_KEYS, "density"], as_index=False).mean()
    return Trace(about=about, heads=heads, curves=curves, history=_history(run), example=example, qkv=qkv)


@dataclasses.dataclass
class _Profiler:
    """Runs a network on held-out clips, and measures its layers' attention."""

    network: Network
    dataset: Dataset
    query: Grid

    def __post_init__(self) -> None:
        if not self.dataset.held_out_clips:
            logging.getLogger(__name__).warning("no clip of this size is held out, so these are training clips")
            self.dataset.held_out_clips = self.dataset.training_clips

    def measure(
        self, parameters: Parameters, clip: int, level: float, tiles: int, step: int
    ) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Yields each layer's rows of `Trace.heads` and of `Trace.curves`, for one clip at one noise level."""
        probe, heads = self._probe(parameters), np.arange(self.network.config.model.heads)
        queries = Queries.draw(probe, tiles, np.random.default_rng(clip))
        budgets = np.rint(self.network.densities(parameters.pattern)[1] * probe.granules).astype(np.int32)
        found: dict[int, Statistics] = self._apply_to_layers(
            parameters, clip, level, measure, lambda layer: (budgets[layer], queries)
        )
        density = np.tile(probe.budgets / probe.granules, len(heads))
        for layer, (figures, curves) in found.items():
            kind = self.network.config.layers[layer].kind
            if not (kind.predicts or type(kind) is Dense):  # Only the kind itself knows which keys it reads.
                known = kind.density(probe.grid) if kind.knows_density else math.nan
                figures |= {"density": jnp.full(len(heads), known), "mass_kept": jnp.full(len(heads), math.nan)}
            figures["density"] = figures.pop("logged_density", figures["density"])
            keys = {"step": step, "noise_level": level, "layer": layer}
            points: dict[str, Any] = {"head": heads.repeat(len(probe.budgets)), "density": density}
            points |= {name: curve.ravel() for name, curve in curves.items()}
            yield pd.DataFrame({**keys, "head": heads, **figures}), pd.DataFrame({**keys, **points})

    def example(self, parameters: Parameters, level: float, candidates: pd.DataFrame) -> Example:
        """Returns the followed query's attention in each layer's sparsest head among these rows of `Trace.heads`."""
        network, probe = self.network, self._probe(parameters)
        query_frame = self.query[0]
        chosen = candidates.sort_values("key_sparsity").groupby("layer").last()
        token = np.int32(np.flatnonzero((probe.positions == self.query).all(-1))[0])
        heads = chosen["head"]
        found = self._apply_to_layers(parameters, 0, level, follow_query, lambda layer: (np.int32(heads[layer]), token))
        stride = math.ceil(probe.grid[0] / _EXAMPLE_FRAMES)
        frames, maps = np.arange(query_frame % stride, probe.grid[0], stride), []
        for layer, (weights, ranks) in found.items():
            budget = round((1 - chosen.tile_sparsity[layer]) * probe.granules)
            if layer in np.compress(parameters.pattern.is_sparse, network.predicted_layers):
                budget = parameters.pattern.budgets[network.predicted_layers.index(layer), heads[layer]]
            on_grid = np.empty((2, *probe.grid), np.float32)
            on_grid[:, *probe.positions.T] = weights * len(weights), ranks < budget
            maps.append(on_grid[:, frames])
        attention, selected = np.swapaxes(maps, 0, 1)
        video = self.dataset.validation_batch(range(1)).video[0]
        pictures = grid_pictures(network.config, self.dataset.validation_clip(0), video)[frames]
        skip = math.ceil(max(pictures.shape[1:3]) / _PICTURE_SIDE)
        layers = np.array(list(found))
        return Example(
            np.array(self.query),
            frames,
            pictures[:, ::skip, ::skip],
            layers,
            heads.to_numpy(),
            np.isin(layers, network.predicted_layers),
            attention,
            selected > 0,
        )

    def qkv(self, parameters: Parameters, level: float, layer: int) -> dict[str, np.ndarray]:
        """Returns one layer's queries, keys and values, with the position of each of their tokens."""
        found = self._apply_to_layers(parameters, 0, level, _inputs_of, lambda _: (), [layer])[layer]
        return found | {"positions": self._probe(parameters).positions}

    def _probe(self, parameters: Parameters) -> Probe:
        config = self.network.config
        return Probe(config.grid, config.sparsity.granule, config.sparsity.mass, parameters.pattern.stretch)

    def _apply_to_layers(
        self,
        parameters: Parameters,
        clip: int,
        level: float,
        function: Callable[..., Any],
        more: Callable[[int], Any],
        layers: list[int] | None = None,
    ) -> dict[int, Any]:
        """Runs the model on a noised clip, and returns the result of `function` for these layers, or for all.

        It is called as `function(probe, attention_inputs, predictor, is_sparse, *more(layer))`.
        """
        noise = jax.tree.map(lambda x: x[clip:], fixed_noise(clip + 1, 1))._replace(levels=np.float32(level)[None])
        batch = self.dataset.validation_batch(range(clip, clip + 1))
        inputs, _ = noisy_inputs(self.network.model.config, batch, noise)
        layers = layers or list(range(self.network.config.model.layers))
        numbers = iter(layers)

        def apply(spec: LayerSpec, *block: Any) -> Any:
            return _on_whole_video(spec, self._probe(parameters), function, *block, more(next(numbers)))

        return visit(self.network, parameters, inputs, layers, apply)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_whole_video(
    spec: LayerSpec,
    probe: Probe,
    function: Callable[..., Any],
    inputs: BlockInputs,
    routing: Routing,
    more: tuple[Any, ...],
) -> Any:
    """Calls `function` on one layer's attention inputs for the whole video.

    Under a mesh, every device does the same.
    """

    def run(block: Block, inputs: AttentionInputs, context: LayerContext, *more: Any) -> Any:
        whole, predictor = jax.tree.map(context.shard.whole, inputs), context.on_whole_video().predictor
        result = function(probe, whole, predictor, context.sparse is not None, *more)
        if isinstance(result, Statistics) and not spec.attention.is_packaged:
            block.local(inputs, context)  # for the density that it may log
            if "density" in context.report.scalars:
                logged = jnp.float32(context.shard.mean(context.report.scalars["density"]))
                result.heads["logged_density"] = jnp.full_like(result.heads["density"], logged)
        return jax.tree.map(lambda x: x[None], result)

    return jax.tree.map(lambda x: x[0], programs.inspect_block(spec, run, inputs, routing, *more, results=BY_SAMPLE))


def _inputs_of(probe: Probe, inputs: AttentionInputs, *_: object) -> dict[str, jax.Array]:
    return {name: getattr(inputs, name).astype(jnp.float32) for name in "qkv"}


def _query_on(grid: Grid, query: Sequence[int] | None) -> Grid:
    if query is None:
        query = [side // 2 for side in grid]
    if len(query) != 3 or not all(0 <= place < side for place, side in zip(query, grid, strict=True)):
        raise InputError(f"query must be a (frame, row, column) on the token grid {grid}, not {query}")
    frame, row, column = query
    return frame, row, column


def _history(run: Workdir | None) -> pd.DataFrame:
    """Returns the sparsity and the predictor's recall that the run logged while training, by step and layer."""
    names = "key_sparsity", "tile_sparsity", "recall"
    rows: list[tuple[float, ...]] = []
    if run and run.metrics_file.is_file():
        layers = run.read_config().predicted_layers
        for row in (row for row in read_rows(run.metrics_file) if "layer_recall" in row):
            rows += zip(itertools.repeat(row["step"]), layers, *(row[f"layer_{name}"] for name in names))
    return pd.DataFrame(rows, columns=["step", "layer", *names])

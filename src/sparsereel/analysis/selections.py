"""Records the keys that a trained model's layers select, for studying how that work divides among devices."""

import dataclasses
import zipfile
from pathlib import Path

import jax
import numpy as np

from pallas_kernels import TILE
from pallas_kernels.shapes import Float, Int
from pallas_kernels.tiles import count_runs
from sparsereel.diffusion.flow import Noise, fixed_noise
from sparsereel.engine.inspection import layer_selections
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.files import replacing
from sparsereel.geometry.token_order import Grid
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.runs.datasets import open_commonest_size
from sparsereel.runs.restore import read_trained
from sparsereel.runs.workdir import Workdir


@dataclasses.dataclass(frozen=True)
class Recording:
    """Holds the keys that each layer, head and query tile selected on a few samples."""

    grid: Grid
    head_dim: int
    density: Float[np.ndarray, "layers H"]
    selections: Int[np.ndarray, "layers samples H tiles bytes"]  # each layer's `Selections`
    stretch: int = 1  # of the tiles

    def save(self, path: Path) -> None:
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez_compressed(file, **dataclasses.asdict(self))

    @classmethod
    def is_in(cls, path: Path) -> bool:
        """Returns whether the file holds a recording."""
        try:
            cls.load(path)
        except (InputError, OSError):
            return False
        return True

    @classmethod
    def load(cls, path: Path) -> "Recording":
        try:
            with np.load(path) as saved:
                grid, head_dim, density, selections = (
                    saved[key] for key in ("grid", "head_dim", "density", "selections")
                )
                stretch = int(saved.get("stretch", 1))
            tiles = count_runs(int(grid.prod()), TILE)
            if selections.shape != (len(density), selections.shape[1], density.shape[1], tiles, count_runs(tiles, 8)):
                raise ValueError("its arrays' shapes do not agree")
        except (ValueError, KeyError, IndexError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is not a recording of selections: {error}") from error
        return cls(tuple(grid.tolist()), int(head_dim), density, selections, stretch)


def record_selections(workdir: str | Path, samples: int) -> Recording:
    """Records what a run's newest checkpoint selects, with every layer sparse at its learned budgets.

    The samples are training clips, at evenly spread noise levels.
    """
    run = Workdir(workdir)
    config, dataset = open_commonest_size(run.read_config_for_inference())
    network = Network(config, training=False)
    if len(network.predicted_layers) < config.model.layers:
        raise InputError(f"{run.path} was trained with {config.attention.kind} attention, and this needs dsv alone")
    trained = read_trained(run, network)
    pattern = config.changed({"sparsity.dispatch": False}).schedule.pattern(trained.measured, network.dispatcher)
    if pattern.head_stretches is not None:
        raise InputError(
            f"{run.path} gave each head its own shape of tile, and devices that split a sequence need one for all. "
            "Train with a single value in sparsity.tile_stretches"
        )
    parameters = trained.parameters(network)._replace(pattern=pattern)
    noise, recorded = fixed_noise(samples, config.flow.shift, config.model.level_range), []
    for sample in range(samples):
        clip = dataset.training_batch(config.seed, step=sample + 1, share=slice(1))
        own_noise: Noise = jax.tree.map(lambda x, sample=sample: x[sample : sample + 1], noise)
        inputs, _ = noisy_inputs(network.model.config, clip, own_noise)
        recorded.append(list(layer_selections(network, parameters, inputs).values()))
    density, selections = pattern.density, np.concatenate(recorded, axis=1)
    return Recording(config.grid, config.model.head_dim, density, selections, pattern.stretch)

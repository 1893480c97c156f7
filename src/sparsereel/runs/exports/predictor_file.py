"""Reads and writes the file that carries a run's predictors, and the densities that it measured, to another run."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sparsereel.config.run import RunConfig
from sparsereel.engine.network import Network
from sparsereel.engine.state import new_predictors
from sparsereel.errors import InputError
from sparsereel.model.parts import Tree
from sparsereel.model.tensor_format import RUN_ID, TensorFormat
from sparsereel.sparsity.rules import Weights
from sparsereel.sparsity.stages import SparsityState

FORMAT_VERSION = 2  # Version 1 had no calibrated densities and no stretch of the tiles.
PREDICTOR = "predictor.safetensors"
_FORMAT = TensorFormat(
    "sparsereel-predictor", FORMAT_VERSION, "predictor.init_from", "is not a predictor file, such as `export` writes"
)


def write_predictors(
    path: Path, config: RunConfig, predictors: list[Tree], sparsity: SparsityState, run_id: str
) -> None:
    """Writes the predictors' weights, stacked by layer, with the sparsity state and the settings that shaped them."""
    arrays = {name: np.stack([layer[name] for layer in predictors]) for name in predictors[0]}
    arrays |= {name: np.array(value, order="C") for name, value in sparsity._asdict().items() if value is not None}
    _FORMAT.write(path, arrays, settings=json.dumps(_settings(config)), **{RUN_ID: run_id})


def read_predictors(network: Network) -> tuple[list[Weights], SparsityState]:
    """Returns the predictors and sparsity state in `predictor.init_from`, with budgets for this network's video."""
    config, path = network.config, Path(network.config.predictor.init_from).expanduser()
    predictors, sparsity = read_stored_predictors(path, config)
    like = jax.eval_shape(lambda: new_predictors(config, jax.random.key(0)))[0]
    found, wanted = ({name: leaf.shape for name, leaf in weights.items()} for weights in (predictors[0], like))
    if found != wanted:
        raise InputError(f"predictor.init_from: {path} has the weights {found}, and this rule takes {wanted}")
    return predictors, network.stages.resized(sparsity)


def read_stored_predictors(path: Path, config: RunConfig) -> tuple[list[Weights], SparsityState]:
    """Returns a file's predictors and sparsity state as they were written, if they suit this config."""
    with _FORMAT.open(path) as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        stored = json.loads(file.metadata()["settings"])
    for key, value in _settings(config).items():
        if stored.get(key, "") != value:
            raise InputError(f"predictor.init_from: {path} is for {key}={stored.get(key, '')}, not {value}")
    sparsity = SparsityState(**{name: arrays.pop(name) for name in SparsityState._fields if name in arrays})
    sparsity = sparsity._replace(stage=int(sparsity.stage), profiles=int(sparsity.profiles))
    predictors = [{name: stacked[layer] for name, stacked in arrays.items()} for layer in range(len(sparsity.sparse))]
    return predictors, sparsity


def predictor_beside(weights: Path) -> Path:
    """Returns the name of the predictor file that goes with a file of weights."""
    return weights.with_suffix(f".{PREDICTOR}")


def _settings(config: RunConfig) -> dict[str, Any]:
    """Returns the settings on which a predictor file and the run that loads it must agree."""
    return {
        **{f"model.{name}": getattr(config.model, name) for name in ("layers", "heads", "head_dim")},
        "model.expert": config.model.expert,
        "the DSV layers of attention.kind": config.predicted_layers,
        "predictor.kind": config.predictor.kind,
        "predictor.rank": config.predictor.rank,
        "sparsity.granule": config.sparsity.granule,
        "sparsity.mass": config.sparsity.mass,
    }

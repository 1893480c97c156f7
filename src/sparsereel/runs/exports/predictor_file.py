"""Reads and writes the file that carries a run's predictors, and its whole pattern, to another run or to sampling."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sparsereel.config.run import RunConfig
from sparsereel.engine.state import new_predictors
from sparsereel.errors import InputError
from sparsereel.model.parts import Tree
from sparsereel.model.tensor_format import RUN_ID, TensorFormat
from sparsereel.runs.migrations import STATE_ARRAYS, migrated_measurements
from sparsereel.sparsity.measured import Measured
from sparsereel.sparsity.rules import Weights

FORMAT_VERSION = 3  # `runs/migrations.py` reads the earlier ones.
PREDICTOR = "predictor.safetensors"
_FORMAT = TensorFormat(
    "sparsereel-predictor", FORMAT_VERSION, "predictor.init_from", "is not a predictor file, such as `export` writes"
)
# With the measurements, these keys of `sparsity` give the pattern at any size.
_PATTERN_KEYS = ("density", "budget_rule", "cap_density", "cap_keys", "dropped_keys", "dispatch", "break_even")
_LIMITS = ("tolerance", "mean_density")


def write_predictors(
    path: Path, config: RunConfig, predictors: list[Tree], measured: Measured, step: int, run_id: str
) -> None:
    """Writes a step's predictors, stacked by layer, with the measurements and the settings that give its pattern."""
    arrays = {name: np.stack([layer[name] for layer in predictors]) for name in predictors[0]}
    measured = measured._replace(switch_step=int(config.schedule.has_switched(step, measured)))
    pattern = {f"sparsity.{name}": getattr(config.sparsity, name) for name in _PATTERN_KEYS}
    pattern |= {f"sparsity.{name}": getattr(config.sparsity, name) * measured.is_calibrated for name in _LIMITS}
    described = {"settings": _settings(config), "measured": measured.to_json(), "pattern": pattern}
    _FORMAT.write(path, arrays, **{name: json.dumps(value) for name, value in described.items()}, **{RUN_ID: run_id})


def pattern_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys under which the file in `predictor.init_from`, if nested settings name one, was sampled."""
    if not (path := values["predictor"]["init_from"]):
        return {}
    with _FORMAT.open(Path(path).expanduser()) as file:
        if "pattern" in file.metadata():
            return json.loads(file.metadata()["pattern"])
        is_calibrated = "calibrated" in file.keys() and file.get_tensor("calibrated").any()  # noqa: SIM118
    return {} if is_calibrated else {f"sparsity.{name}": 0.0 for name in _LIMITS}


def read_predictors(config: RunConfig, path: Path | None = None) -> tuple[list[Weights], Measured]:
    """Returns the predictors and measurements in a file that suits this config, by default `predictor.init_from`."""
    path = path or Path(config.predictor.init_from).expanduser()
    with _FORMAT.open(path) as file:
        arrays, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    stored = json.loads(metadata["settings"])
    for key, value in _settings(config).items():
        if stored.get(key, "") != value:
            raise InputError(f"predictor.init_from: {path} is for {key}={stored.get(key, '')}, not {value}")
    if "measured" in metadata:
        measured = Measured.from_json(json.loads(metadata["measured"]))
    else:
        measured = migrated_measurements({name: arrays.pop(name) for name in STATE_ARRAYS & arrays.keys()})
    return [
        {name: stacked[layer] for name, stacked in arrays.items()} for layer in range(len(measured.recall))
    ], measured


def starting_predictors(config: RunConfig) -> tuple[list[Weights], Measured] | None:
    """Returns what any `predictor.init_from` holds, after checking its weights against the config's rule."""
    if not (config.predictor.init_from and config.predicts):
        return None
    predictors, measured = read_predictors(config)
    like = jax.eval_shape(lambda: new_predictors(config, jax.random.key(0)))[0]
    found, wanted = ({name: leaf.shape for name, leaf in weights.items()} for weights in (predictors[0], like))
    if found != wanted:
        raise InputError(
            f"predictor.init_from: {config.predictor.init_from} has the weights {found}, and this rule takes {wanted}"
        )
    return predictors, measured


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

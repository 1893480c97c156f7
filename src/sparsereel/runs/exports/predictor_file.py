"""Writes a run's predictor file, and checks one against the config that is to load it."""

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
from sparsereel.sparsity.measured import Measured
from sparsereel.sparsity.predictor_file import DSV_LAYERS, FORMAT, LIMITS, PredictorFile
from sparsereel.sparsity.rules import Weights
from sparsereel.tensor_format import RUN_ID

PREDICTOR = "predictor.safetensors"
# With the measurements, these keys of `sparsity` give the pattern at any size.
_PATTERN_KEYS = ("density", "budget_rule", "cap_density", "cap_keys", "dropped_keys", "dispatch", "break_even")


def write_predictors(
    path: Path, config: RunConfig, predictors: list[Tree], measured: Measured, step: int, run_id: str
) -> None:
    """Writes a step's predictors, stacked by layer, with the measurements and the settings that give its pattern."""
    arrays = {name: np.stack([layer[name] for layer in predictors]) for name in predictors[0]}
    measured = measured._replace(switch_step=int(config.schedule.has_switched(step, measured)))
    pattern = {f"sparsity.{name}": getattr(config.sparsity, name) for name in _PATTERN_KEYS}
    pattern |= {key: config.settings[key] * measured.is_calibrated for key in LIMITS}
    described = {"settings": _settings(config), "measured": measured.to_json(), "pattern": pattern}
    FORMAT.write(path, arrays, **{name: json.dumps(value) for name, value in described.items()}, **{RUN_ID: run_id})


def pattern_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys under which the file in `predictor.init_from`, if nested settings name one, was sampled."""
    path = values["predictor"]["init_from"]
    return PredictorFile.read(path).pattern_keys if path else {}


def read_predictors(config: RunConfig, path: Path | None = None) -> tuple[list[Weights], Measured]:
    """Returns the predictors and measurements in a file that suits this config, by default `predictor.init_from`."""
    file = PredictorFile.read(path or config.predictor.init_from)
    for key, value in _settings(config).items():
        if file.settings.get(key, "") != value:
            raise InputError(f"predictor.init_from: {file.path} is for {key}={file.settings.get(key, '')}, not {value}")
    return file.predictors, file.measured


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
        DSV_LAYERS: config.predicted_layers,
        "predictor.kind": config.predictor.kind,
        "predictor.rank": config.predictor.rank,
        "sparsity.granule": config.sparsity.granule,
        "sparsity.mass": config.sparsity.mass,
    }

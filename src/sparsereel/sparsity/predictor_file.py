"""Reads the file that holds a run's predictors and its whole pattern, for another run or for the drop-in."""

import dataclasses
import functools
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels import TILE
from pallas_kernels.dense import dense_backend
from sparsereel.errors import InputError
from sparsereel.migrations import STATE_ARRAYS, migrated_measurements
from sparsereel.sparsity.attention import sparse_backend
from sparsereel.sparsity.config import PredictorConfig, SparsityConfig
from sparsereel.sparsity.dispatcher import Dispatcher
from sparsereel.sparsity.layer_pattern import LayerPattern
from sparsereel.sparsity.measured import Measured
from sparsereel.sparsity.rules import Weights
from sparsereel.sparsity.schedule import Schedule
from sparsereel.tensor_format import TensorFormat

FORMAT_VERSION = 3  # `migrations.py` reads the earlier ones.
FORMAT = TensorFormat(
    "sparsereel-predictor", FORMAT_VERSION, "predictor.init_from", "is not a predictor file, such as `export` writes"
)
DSV_LAYERS = "the DSV layers of attention.kind"  # among the settings
LIMITS = ("sparsity.tolerance", "sparsity.mean_density")


class LearnedLayer(NamedTuple):
    """Holds how one of a run's layers attends to a video of one size."""

    pattern: LayerPattern
    dropped_keys: str
    weights: Weights  # of its predictor


@dataclasses.dataclass(frozen=True, eq=False)
class PredictorFile:
    """Holds a predictor file's contents."""

    path: Path
    predictors: list[Weights]  # of the DSV layers
    measured: Measured
    settings: dict[str, Any]  # on which the file and whatever loads it must agree
    pattern_keys: dict[str, Any]  # of `sparsity`. With the measurements, they give the pattern at any size.

    @classmethod
    def read(cls, path: str | Path, key: str = FORMAT.key) -> "PredictorFile":
        """`key` is what the user named the file in, for messages."""
        path = Path(path).expanduser()
        with FORMAT._replace(key=key).open(path) as file:
            arrays, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        if "measured" in metadata:
            measured, keys = Measured.from_json(json.loads(metadata["measured"])), json.loads(metadata["pattern"])
        else:
            stored = {name: arrays.pop(name) for name in STATE_ARRAYS & arrays.keys()}
            measured = Measured.from_json(migrated_measurements(stored))
            keys = {} if measured.is_calibrated else dict.fromkeys(LIMITS, 0.0)
        predictors = [{name: x[layer] for name, x in arrays.items()} for layer in range(len(measured.recall))]
        return cls(path, predictors, measured, json.loads(metadata["settings"]), keys)

    def check_for_drop_in(self, layers: int) -> None:
        """Raises unless the drop-in can attend as this file's run did, in a model of so many layers."""
        if (wanted := self.settings["model.layers"]) != layers:
            raise InputError(f"{self.path} is for another model: it has {wanted} layers, and this one has {layers}")
        for key, value in {"predictor.kind": "rotary", "sparsity.granule": TILE}.items():
            if self.settings[key] != value:
                raise InputError(f"{self.path} has {key}={self.settings[key]}, and sparsify takes only {value}")

    def layers_for(self, q: jax.ShapeDtypeStruct) -> dict[int, LearnedLayer]:
        """Returns the layers that the run would make sparse for these queries of a video, by their number."""
        return _layers_for(self, q)


@functools.lru_cache(16)
def _layers_for(file: PredictorFile, q: jax.ShapeDtypeStruct) -> dict[int, LearnedLayer]:
    settings, (_, tokens, heads, head_dim) = file.settings, q.shape
    if (wanted := (settings["model.heads"], settings["model.head_dim"])) != (heads, head_dim):
        raise InputError(f"{file.path} is for another model: (heads, head_dim) = {wanted}, not {(heads, head_dim)}")
    config = SparsityConfig(**{key.removeprefix("sparsity."): value for key, value in file.pattern_keys.items()})
    backends = sparse_backend("auto", q, settings["predictor.rank"], TILE), dense_backend(head_dim, q.dtype)
    shape = {"layers": len(file.predictors), "heads": heads, "can_stretch": True, "can_shape_heads": True}
    schedule = Schedule(config=config, predictor=PredictorConfig(), steps=1, **shape)  # type: ignore[arg-type]
    pattern = schedule.pattern(file.measured, Dispatcher.create(*backends, tokens, config))
    if not pattern.is_sparse.any():
        warnings.warn(f"under {file.path}, no layer gains at {tokens} tokens, so all attend densely", stacklevel=2)
    return {
        settings[DSV_LAYERS][n]: LearnedLayer(
            LayerPattern(*map(tuple, (pattern.stretches_of(n), pattern.density[n], pattern.gains_of(n)))),  # type: ignore[arg-type]
            config.dropped_keys,
            file.predictors[n],
        )
        for n in np.flatnonzero(pattern.is_sparse)
    }

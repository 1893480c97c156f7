"""Defines what a run has measured of its attention. That is all that it saves: the schedule derives the rest."""

from typing import Any, NamedTuple

import numpy as np

from pallas_kernels.shapes import Array, Float

type ByHead = Float[np.ndarray, "layers H"]


class Profile(NamedTuple):
    """Holds what the profiler measured in one layer."""

    key_density: Float[Array, " H"]  # the mean share of a query's keys that are critical: 1 - DSV's sparsity
    best_mass: Float[Array, "H granules"]  # entry b is the mass in the best b + 1 granules
    predicted_mass: Float[Array, "H granules"]  # the same, for the predictor's choice


class Measured(NamedTuple):
    """Holds the profiles' moving averages, what calibration found, and the step of the switch, for the DSV layers."""

    key_density: ByHead  # the share of single keys that holds `sparsity.mass`
    tile_density: ByHead  # the share of granules that does
    recall: Float[np.ndarray, " layers"]  # the mass that the predictor keeps, over the most that the budgets allow
    calibrated: ByHead  # each head's density. Like all that follows, it is 0 until it is known.
    calibrated_granules: int = 0  # in the video on which a tolerance was met
    profiles: int = 0  # how many the averages hold
    tile_stretch: int = 0
    switch_step: int = 0  # the first sparse step, if the run has found it by itself
    head_stretches: ByHead | None = None  # if the heads do better with shapes of their own than with `tile_stretch`
    gains: ByHead | None = None  # on the first-order term

    @classmethod
    def nothing(cls, layers: int, heads: int) -> "Measured":
        full = np.ones((layers, heads), np.float32)
        return cls(full, full, np.zeros(layers, np.float32), np.zeros_like(full))

    @property
    def is_calibrated(self) -> bool:
        return bool(self.calibrated.any())

    def to_json(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in self._asdict().items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Measured":
        return cls(**{name: np.float32(x) if isinstance(x, list) else x for name, x in stored.items()})  # type: ignore[arg-type]

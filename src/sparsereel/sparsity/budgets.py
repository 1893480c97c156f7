"""Defines the three ways in which measurements give each head its density."""

import dataclasses
from typing import Protocol

import numpy as np

from sparsereel.sparsity.measured import ByHead, Measured
from sparsereel.sparsity.pattern import kept_on_smaller


class Budgets(Protocol):
    def densities(self, measured: Measured, granules: int) -> ByHead:
        """Returns the share of a video of so many granules that each head should read."""


@dataclasses.dataclass(frozen=True)
class Fixed:
    """Gives every head one density."""

    density: float

    def densities(self, measured: Measured, granules: int) -> ByHead:
        return np.full(measured.tile_density.shape, self.density)


@dataclasses.dataclass(frozen=True)
class ByMass:
    """Gives each head what the profiler found to hold `sparsity.mass` of its attention, up to a cap."""

    budget_rule: str
    cap_density: float
    cap_keys: int
    granule: int

    def densities(self, measured: Measured, granules: int) -> ByHead:
        return np.minimum(self.needs(measured), self.cap(granules))

    def needs(self, measured: Measured) -> ByHead:
        return (measured.key_density if self.budget_rule == "keys" else measured.tile_density).astype(float)

    def cap(self, granules: int) -> float:
        return max(self.cap_density, self.cap_keys / (granules * self.granule))


class Calibrated:
    """Gives each head what calibration found from the output's error."""

    def densities(self, measured: Measured, granules: int) -> ByHead:
        return kept_on_smaller(measured.calibrated, measured.calibrated_granules, granules)

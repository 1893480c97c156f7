"""Fits sparse attention to a model, by measuring how far its output moves from the dense model's.

The tiles' stretch is the one with the least error. Under `sparsity.tolerance` or `mean_density`, the budgets follow:

1. A dense pass measures each head's error at each of a few densities.
2. A pass for each layer, with only that layer sparse, measures how much of its error reaches the output.
3. For any price on error, each head then has a cheapest density. The price is the highest that keeps to the mean
   density, or else the lowest at which the output's error, measured and not modelled, is within the tolerance.

In bfloat16 and FP8, part of every error is only rounding. That part is measured too, and taken out.
"""

import bisect
import dataclasses
import functools
import logging
import math
from typing import Any

import numpy as np

from pallas_kernels.shapes import Float
from sparsereel.data.batches import Dataset
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import TrainState
from sparsereel.model.blocks import ModelInputs
from sparsereel.sparsity.calibration import DENSITIES, frontier
from sparsereel.sparsity.measured import Measured
from sparsereel.sparsity.pattern import Pattern, budget_for
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.measuring.error_report import (
    CALIBRATION_BATCHES,
    dense_pass,
    output_error,
    predicted_output,
    rounding_error,
    typical_inputs,
)

_logger = logging.getLogger(__name__)
_PROBE = 2  # the place of the density at which stretches are compared, and a layer's effect on the output is measured
_PROBE_DENSITY = float(DENSITIES[_PROBE])
_CLEARLY_LESS = 0.9  # Another stretch replaces the first only if it has under this share of its error.
_ROUNDING_PROBES = 4  # So many layers' rounding errors are measured, and the others' lie between them.
_RESOLUTION = 0.05  # of a squared rounding error: a layer's effect cannot be told from 0 below this
_TINY = float(np.finfo(np.float32).tiny)


@dataclasses.dataclass
class _Sample:
    """Holds one batch, with a noise level for each sample, and what the dense model made of it."""

    network: Network
    dense: Parameters
    inputs: ModelInputs

    def __post_init__(self) -> None:
        self._output = predicted_output(self.network, self.dense, self.inputs)

    def probe(self, density: float = _PROBE_DENSITY, **changes: Any) -> Pattern:
        """Returns the pattern in which every DSV layer is sparse at one density."""
        pattern = self.dense.pattern
        budgets = np.full_like(pattern.budgets, budget_for(density, pattern.granules))
        is_sparse = np.full(len(budgets), density < 1)
        return pattern._replace(budgets=budgets, is_sparse=is_sparse, replaces_kinds=False, **changes)

    def head_errors(self) -> Float[np.ndarray, "densities layers H"]:
        """Returns the squared error of each head's attention at each of `DENSITIES`."""
        trials = [self.dense._replace(pattern=self.probe(density)) for density in DENSITIES.tolist()]
        return dense_pass(self.network, trials, self.inputs)[0][..., 0][:, self.network.predicted_layers]

    def layer_errors(self) -> Float[np.ndarray, " layers"]:
        """Returns the output's squared error with each layer alone sparse, at the probe's density."""
        alone = np.eye(len(self.network.predicted_layers), dtype=bool)
        errors = [self.error(self.probe().keeping(layer)) for layer in alone]
        return np.maximum(errors, _RESOLUTION * self._rounding.min())

    def error(self, pattern: Pattern) -> float:
        """Returns the worst sample's relative squared error under this pattern, less that of rounding."""
        squares = output_error(self.network, self.dense._replace(pattern=pattern), self.inputs, self._output)
        first = min(np.compress(pattern.is_sparse, self.network.predicted_layers), default=0)
        return float(max((_shares(squares) - self._rounding[first]).max(), 0))

    @functools.cached_property
    def _rounding(self) -> Float[np.ndarray, "all_layers B"]:
        """Each sample's squared error from rounding alone, by the first layer that changes."""
        layers = np.arange(self.network.config.model.layers)
        probed = np.unique(np.linspace(0, layers[-1], _ROUNDING_PROBES).round().astype(int))
        found = [_shares(rounding_error(self.network, self.dense, self.inputs, self._output, n)) for n in probed]
        return np.stack([np.interp(layers, probed, by_layer) for by_layer in np.transpose(found)], axis=1)


def measure(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> Measured:
    """Returns the measurements with whatever has become due by this step: the stretch, the budgets and the switch."""
    schedule, measured = networks.config.schedule, state.measured
    due = schedule.due(state.step, measured)
    if due.stretch:
        stretch = _best_stretch(_samples(networks, state, dataset))
        # Profiles of other tiles say little of these, so the next one replaces the averages.
        measured = measured._replace(tile_stretch=stretch, profiles=measured.profiles if stretch == 1 else 0)
    if due.budgets:
        _logger.info("measuring the output's error, to find the heads' budgets")
        samples = _samples(networks, state._replace(measured=measured), dataset)
        measured = _with_best_budgets(samples, networks.base, measured)
    return schedule.with_switch(state.step, measured, networks.base.dispatcher)


def _samples(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> list[_Sample]:
    """Runs the dense model on the next few batches. Other kinds of layer go dense only if none is DSV's."""
    samples, batches = [], min(networks.config.validation.batches, CALIBRATION_BATCHES)
    for network, inputs in typical_inputs(networks, state.step, dataset, batches):
        parameters = networks.parameters(state, network)
        samples.append(
            _Sample(network, parameters.only_dsv_dense() if state.predictors else parameters.all_dense(), inputs)
        )
    return samples


def _best_stretch(samples: list[_Sample]) -> int:
    """Returns the one of `sparsity.tile_stretches` under which the output's error is least."""
    stretches = samples[0].network.config.sparsity.tile_stretches
    errors = np.sqrt([np.mean([own.error(own.probe(stretch=stretch)) for own in samples]) for stretch in stretches])
    best = stretches[errors.argmin() if errors.min() < _CLEARLY_LESS * errors[0] else 0]
    found = ", ".join(f"{error:.3f} with {stretch}" for stretch, error in zip(stretches, errors, strict=True))
    _logger.info("the tiles take a stretch of %d. In a trial, the output's error is %s", best, found)
    return best


def _with_best_budgets(samples: list[_Sample], network: Network, measured: Measured) -> Measured:
    """Takes the frontier's last point within `sparsity.mean_density`, or its first within `sparsity.tolerance`."""
    config, schedule = network.config.sparsity, network.config.schedule
    head_errors = np.mean([sample.head_errors() for sample in samples], axis=0)
    layer_errors = np.mean([sample.layer_errors() for sample in samples], axis=0)
    effects = layer_errors / np.maximum(head_errors[_PROBE].sum(axis=1), _TINY)
    granules = 0 if config.mean_density else max(sample.dense.pattern.granules for sample in samples)
    candidates = [
        measured._replace(calibrated=densities, calibrated_granules=granules)
        for densities in frontier(head_errors * effects[:, None])
    ]
    if config.mean_density:
        read = [schedule.pattern(candidate, network.dispatcher).density.mean() for candidate in candidates]
        return candidates[max(bisect.bisect(read, config.mean_density) - 1, 0)]

    def is_within(candidate: Measured) -> bool:
        errors = (sample.error(schedule.pattern(candidate, sample.network.dispatcher)) for sample in samples)
        return all(math.sqrt(error) <= config.tolerance for error in errors)

    return candidates[bisect.bisect_left(candidates, True, hi=len(candidates) - 1, key=is_within)]  # the last is dense


def _shares(squares: Float[np.ndarray, "B 2"]) -> Float[np.ndarray, " B"]:
    return squares[:, 0] / np.maximum(squares[:, 1], _TINY)

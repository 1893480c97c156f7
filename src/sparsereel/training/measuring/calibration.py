"""Fits sparse attention to a model, by measuring how far its output moves from the dense model's.

The tiles take the stretch with the least error, or each head takes its own if that is clearly better. Under
`sparsity.tolerance` or `mean_density`, the budgets follow:

1. A dense pass measures each head's error at each of a few densities, with its best gain on the first-order term.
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
from collections.abc import Iterable
from typing import Any

import numpy as np

from pallas_kernels.shapes import Float
from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Dataset
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import TrainState
from sparsereel.model.blocks import ModelInputs
from sparsereel.sparsity.calibration import DENSITIES, fit_gains, frontier
from sparsereel.sparsity.measured import ByHead, Measured
from sparsereel.sparsity.pattern import Pattern, budget_for
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.measuring.error_report import (
    CALIBRATION_BATCHES,
    DensePrefix,
    dense_pass,
    output_error,
    predicted_output,
    typical_inputs,
)

_logger = logging.getLogger(__name__)
_PROBE = 2  # the place of the density at which stretches are compared, and a layer's effect on the output is measured
_PROBE_DENSITY = float(DENSITIES[_PROBE])
_CLEARLY_LESS = 0.9  # Other tiles replace simpler ones only if they have under this share of their error.
_LAYER_PASSES = 40  # Effects take a pass for each layer and batch, so a deep model measures them on fewer batches.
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

    def head_sums(self, patterns: Iterable[Pattern]) -> Float[np.ndarray, "patterns layers H 4"]:
        """Returns the `error_sums` of each DSV head's attention, on the dense model's inputs, under each pattern."""
        trials = [self.dense._replace(pattern=pattern) for pattern in patterns]
        with_term = self.network.config.sparsity.dropped_keys == "first_order"
        return dense_pass(self.network, trials, self.inputs, with_term=with_term)[0][:, self.network.predicted_layers]

    def layer_errors(self, gains: ByHead) -> Float[np.ndarray, " layers"]:
        """Returns the output's squared error with each layer alone sparse, at the probe's density."""
        layers, prefix = self.network.predicted_layers, DensePrefix(self.network, self.inputs, self._output)
        errors = []
        for layer, alone in zip(layers, np.eye(len(layers), dtype=bool), strict=True):
            squares = prefix.error(self.dense._replace(pattern=self.probe(gains=gains).keeping(alone)), layer)
            errors.append(self._beyond_rounding(squares, layer))
        return np.maximum(errors, _RESOLUTION * self._rounding.min())

    def error(self, pattern: Pattern) -> float:
        """Returns the worst sample's relative squared error under this pattern, less that of rounding."""
        squares = output_error(self.network, self.dense._replace(pattern=pattern), self.inputs, self._output)
        first = min(np.compress(pattern.is_sparse, self.network.predicted_layers), default=0)
        return self._beyond_rounding(squares, first)

    def _beyond_rounding(self, squares: Float[np.ndarray, "B 2"], first_sparse_layer: int) -> float:
        return float(max((_shares(squares) - self._rounding[first_sparse_layer]).max(), 0))

    @functools.cached_property
    def _rounding(self) -> Float[np.ndarray, "all_layers B"]:
        """Each sample's squared error from rounding alone, by the first layer that changes."""
        layers = np.arange(self.network.config.model.layers)
        probed = np.unique(np.linspace(0, layers[-1], _ROUNDING_PROBES).round().astype(int))
        prefix = DensePrefix(self.network, self.inputs, self._output)
        found = [_shares(prefix.rounding_error(self.dense, layer)) for layer in probed]
        return np.stack([np.interp(layers, probed, by_layer) for by_layer in np.transpose(found)], axis=1)


def measure(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> Measured:
    """Returns the measurements with whatever has become due by this step: the tiles, the budgets and the switch."""
    config, schedule, measured = networks.config, networks.config.schedule, state.measured
    due = schedule.due(state.step, measured)

    def samples(measured: Measured) -> list[_Sample]:
        return _samples(networks, state._replace(measured=measured), dataset)

    if due.stretch:
        measured = _with_best_tiles(samples(measured), config, measured)
        if config.predicts and config.sparsity.dropped_keys == "first_order" and not schedule.calibrates:
            density = config.sparsity.density or _PROBE_DENSITY
            _, gains = fit_gains(np.sum([own.head_sums([own.probe(density)]) for own in samples(measured)], axis=0))
            measured = measured._replace(gains=gains[0])
    if due.budgets:
        _logger.info("measuring the output's error, to find the heads' budgets")
        measured = _with_best_budgets(samples(measured), networks.base, measured)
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


def _with_best_tiles(samples: list[_Sample], config: RunConfig, measured: Measured) -> Measured:
    """Takes the one of `sparsity.tile_stretches` with the least error in the output, and then any better by head."""

    def error(**tiles: Any) -> float:
        return math.sqrt(np.mean([sample.error(sample.probe(**tiles)) for sample in samples]))

    stretches = config.sparsity.tile_stretches
    errors = np.array([error(stretch=stretch) for stretch in stretches])
    best = int(errors.argmin()) if errors.min() < _CLEARLY_LESS * errors[0] else 0
    found = ", ".join(f"{error:.3f} with {stretch}" for stretch, error in zip(stretches, errors, strict=True))
    _logger.info("the tiles take a stretch of %d. In a trial, the output's error is %s", stretches[best], found)
    by_head = None
    if config.schedule.can_shape_heads and config.may_split_by_sequence:
        _logger.info("all heads share it, since their own would cost a split by sequence too much")
    elif config.schedule.can_shape_heads:
        by_head = _best_by_head(samples, np.array(config.schedule.head_stretches, np.float32))
        mixed = error(head_stretches=by_head)
        counts = ", ".join(f"{n} with {own:g}" for own, n in zip(*np.unique(by_head, return_counts=True), strict=True))
        # Each head's own order costs a gather in every layer, so it must be worth a few more keys.
        by_head = by_head if mixed < _CLEARLY_LESS * errors[best] else None
        verdict = "which is too little gain" if by_head is None else "so they keep them"
        _logger.info("with each head's own stretch (%s) it is %.3f, %s", counts, mixed, verdict)
    # Profiles of other tiles say little of these, so the next one replaces the averages.
    profiles = measured.profiles if stretches[best] == 1 and by_head is None else 0
    return measured._replace(tile_stretch=stretches[best], head_stretches=by_head, profiles=profiles)


def _best_by_head(samples: list[_Sample], stretches: Float[np.ndarray, " shapes"]) -> ByHead:
    """Returns the stretch under which each head's attention has the least error, with its best gain."""
    alike = [np.full(samples[0].dense.pattern.budgets.shape, stretch) for stretch in stretches]
    sums = [sample.head_sums(sample.probe(head_stretches=own) for own in alike) for sample in samples]
    errors, _ = fit_gains(np.sum(sums, axis=0))
    return stretches[errors.argmin(axis=0)]


def _with_best_budgets(samples: list[_Sample], network: Network, measured: Measured) -> Measured:
    """Takes the frontier's last point within `sparsity.mean_density`, or its first within `sparsity.tolerance`."""
    config, schedule = network.config.sparsity, network.config.schedule
    sums = np.mean([sample.head_sums(map(sample.probe, DENSITIES.tolist())) for sample in samples], axis=0)
    head_errors, gains = fit_gains(sums)
    count = np.clip(_LAYER_PASSES // len(network.predicted_layers), 1, len(samples))
    probed = [samples[run[len(run) // 2]] for run in np.array_split(range(len(samples)), count)]
    layer_errors = np.mean([sample.layer_errors(gains[_PROBE]) for sample in probed], axis=0)
    effects = layer_errors / np.maximum(head_errors[_PROBE].sum(axis=1), _TINY)
    granules = 0 if config.mean_density else max(sample.dense.pattern.granules for sample in samples)
    candidates = [
        measured._replace(
            calibrated=densities,
            calibrated_granules=granules,
            gains=np.take_along_axis(gains, np.searchsorted(DENSITIES, densities)[None], axis=0)[0],
        )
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

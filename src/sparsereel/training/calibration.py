"""Fits sparse attention to a model, by measuring how far its output moves from the dense model's.

The tiles' stretch is the one with the least error. Under `sparsity.tolerance` or `mean_density`, the budgets follow:

1. A dense pass measures each head's error at each of a few densities.
2. A pass for each layer, with only that layer sparse, measures how much of its error reaches the output.
3. For any price on error, each head then has a cheapest density. The price is the highest that keeps to the mean
   density, or else the lowest at which the output's error, measured and not modelled, is within the tolerance.
"""

import bisect
import logging
import math
from typing import NamedTuple

import numpy as np

from pallas_kernels.shapes import Float
from sparsereel.data.batches import Dataset
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import TrainState
from sparsereel.model.blocks import ModelInputs
from sparsereel.sparsity.stages import SparsityState, budget_for
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.error_report import dense_pass, output_error, predicted_output, typical_inputs

_logger = logging.getLogger(__name__)
DENSITIES = np.array([0.01, 0.02, 0.035, 0.06, 0.1, 0.15, 0.25, 0.4, 0.6, 1.0], np.float32)
_PROBE = 2  # the place of the density at which stretches are compared, and a layer's effect on the output is measured
_CLEARLY_LESS = 0.9  # Another stretch replaces the first only if it has under this share of its error.
_MOST_BATCHES = 4  # The worst sample decides, so a tolerance would be stricter with every further batch.
_TINY = float(np.finfo(np.float32).tiny)

type Densities = Float[np.ndarray, "layers H"]


class _Sample(NamedTuple):
    """Holds one batch, with a noise level for each sample, and what the dense model made of it."""

    network: Network
    parameters: Parameters
    inputs: ModelInputs
    output: Float[np.ndarray, "B N P"]

    def stretched(self, stretch: int) -> "_Sample":
        assert self.parameters.sparsity is not None
        sparsity = self.parameters.sparsity._replace(tile_stretch=stretch)
        return self._replace(parameters=self.parameters._replace(sparsity=sparsity))

    def everywhere(self, density: np.float32) -> Densities:
        return np.full((len(self.network.predicted_layers), self.network.config.model.heads), density)

    def head_errors(self) -> Float[np.ndarray, "densities layers H"]:
        """Returns the squared error of each head's attention at each of `DENSITIES`."""
        trials = [self._at(self.everywhere(density), forced=True) for density in DENSITIES]
        return dense_pass(self.network, trials, self.inputs)[0][..., 0][:, self.network.predicted_layers]

    def layer_errors(self) -> Float[np.ndarray, " layers"]:
        """Returns the output's squared error with each layer alone sparse, at the probe's density."""
        probe = self.everywhere(DENSITIES[_PROBE])
        alone = np.eye(len(probe), dtype=bool)[..., None]
        return np.array([self.error(np.where(layer, probe, 1), forced=True) for layer in alone])

    def error(self, densities: Densities, *, forced: bool = False) -> float:
        """Returns the worst sample's squared error at these densities, relative to its dense output's."""
        error, norm = output_error(self.network, self._at(densities, forced=forced), self.inputs, self.output).T
        return float((error / np.maximum(norm, _TINY)).max())

    def _at(self, densities: Densities, *, forced: bool) -> Parameters:
        """Returns the parameters at these densities. A layer that would not gain is dense, unless it is `forced`."""
        assert self.parameters.sparsity is not None
        stages = self.network.stages
        sparsity = self.parameters.sparsity._replace(stage=2, budgets=budget_for(densities, stages.granules))
        sparse = (densities < 1).any(axis=1) if forced else stages.gains(sparsity)
        return self.parameters._replace(sparsity=sparsity._replace(sparse=sparse))


def calibrated(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> SparsityState | None:
    """Returns the sparsity state with whatever has become due by this step: the tiles' stretch, and the budgets."""
    config, sparsity = networks.base.config, state.sparsity
    if sparsity is None:
        return None
    last = config.calibration_step
    # The predictors get the second half of their dense steps to learn the new tiles, if it is known when those end.
    is_due = state.step >= math.ceil(last / 2) if last else sparsity.stage == 2 or config.calibrates
    if is_due and config.chooses_stretch and not sparsity.tile_stretch:
        stretch = _best_stretch(_samples(networks, state, dataset))
        # Profiles of other tiles say little of these, so the next one replaces the averages.
        sparsity = sparsity._replace(tile_stretch=stretch, profiles=sparsity.profiles if stretch == 1 else 0)
    if config.calibrates and state.step >= last and not sparsity.is_calibrated:
        _logger.info("measuring the output's error, to find the heads' budgets")
        densities = _best_densities(_samples(networks, state._replace(sparsity=sparsity), dataset), networks.base)
        sparsity = networks.base.stages.resized(sparsity._replace(calibrated=densities))
    return sparsity


def frontier(harm: Float[np.ndarray, "densities layers H"], count: int = 512) -> list[Densities]:
    """Returns the heads' best densities at each of many rising prices on their `harm`, from the least to all dense."""
    gains = -np.diff(harm, axis=0) / np.diff(DENSITIES)[:, None, None]
    prices = np.quantile(1 / gains[gains > 0], np.linspace(0, 1, count)) if (gains > 0).any() else np.zeros(0)
    choices = [DENSITIES[np.argmin(DENSITIES[:, None, None] + price * harm, axis=0)] for price in (0, *prices)]
    return [*choices, np.ones(harm.shape[1:], np.float32)]


def _samples(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> list[_Sample]:
    """Runs the dense model on the next few batches."""
    samples, batches = [], min(networks.base.config.validation.batches, _MOST_BATCHES)
    for network, inputs in typical_inputs(networks, state.step, dataset, batches):
        parameters = networks.parameters(state, network)
        samples.append(_Sample(network, parameters, inputs, predicted_output(network, parameters.all_dense(), inputs)))
    return samples


def _best_stretch(samples: list[_Sample]) -> int:
    """Returns the one of `sparsity.tile_stretches` under which the output's error is least."""
    stretches, probe = samples[0].network.config.sparsity.tile_stretches, samples[0].everywhere(DENSITIES[_PROBE])
    errors = np.sqrt([np.mean([own.stretched(n).error(probe, forced=True) for own in samples]) for n in stretches])
    best = stretches[errors.argmin() if errors.min() < _CLEARLY_LESS * errors[0] else 0]
    found = ", ".join(f"{error:.3f} with {stretch}" for stretch, error in zip(stretches, errors, strict=True))
    _logger.info("the tiles take a stretch of %d. At density %.2g, the output's error is %s", best, probe.max(), found)
    return best


def _best_densities(samples: list[_Sample], network: Network) -> Densities:
    """Returns the frontier's last point within `sparsity.mean_density`, or its first within `sparsity.tolerance`."""
    config, granules = network.config.sparsity, network.stages.granules
    head_errors = np.mean([sample.head_errors() for sample in samples], axis=0)
    layer_errors = np.mean([sample.layer_errors() for sample in samples], axis=0)
    effects = layer_errors / np.maximum(head_errors[_PROBE].sum(axis=1), _TINY)
    candidates = frontier(head_errors * effects[:, None])
    if config.mean_density:
        read = [budget_for(densities, granules).mean() for densities in candidates]
        return candidates[max(bisect.bisect(read, config.mean_density * granules) - 1, 0)]

    def is_within(densities: Densities) -> bool:
        return all(math.sqrt(sample.error(densities)) <= config.tolerance for sample in samples)

    return candidates[bisect.bisect_left(candidates, True, hi=len(candidates) - 1, key=is_within)]  # the last is dense

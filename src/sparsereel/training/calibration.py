"""Finds the least budgets under which the model's output stays within `sparsity.tolerance` of the dense model's.

1. One dense pass measures each head's error at each of a few densities.
2. A pass for each layer, with only that layer sparse, measures how much of its error reaches the output.
3. For any price on error, each head then has a cheapest density. Bisection finds the lowest price at which the output's
   error, measured and not modelled, is within the tolerance at every noise level.
"""

import logging
import math
from typing import NamedTuple

import numpy as np

from pallas_kernels.shapes import Float
from sparsereel.data.batches import Dataset
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import TrainState
from sparsereel.model.blocks import ModelInputs
from sparsereel.sparsity.stages import SparsityState
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.error_report import dense_pass, output_error, typical_inputs

_logger = logging.getLogger(__name__)
DENSITIES = np.array([0.03, 0.05, 0.1, 0.15, 0.25, 0.4, 0.6, 1.0], np.float32)
_TINY = float(np.finfo(np.float32).tiny)
_MOST_BATCHES = 4  # The worst sample decides, so a tolerance would be stricter with every further batch.
_PROBE = 2  # the place of the density at which a layer's effect on the output is measured

type Densities = Float[np.ndarray, "layers H"]


class _Sample(NamedTuple):
    """Holds one batch, with a noise level for each sample, and what the dense model made of it."""

    network: Network
    parameters: Parameters
    inputs: ModelInputs
    output: Float[np.ndarray, "B N P"]
    head_errors: Float[np.ndarray, "densities layers H"]  # squared

    def error(self, densities: Densities, *, forced: bool = False) -> float:
        """Returns the worst sample's squared error at these densities, relative to its dense output's."""
        trial = _at(self.network, self.parameters, densities, forced=forced)
        error, norm = output_error(self.network, trial, self.inputs, self.output).T
        return float((error / np.maximum(norm, _TINY)).max())


def calibrated(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> SparsityState:
    """Returns the sparsity state with each head's calibrated density, measured on the next few batches."""
    assert state.sparsity is not None
    config = networks.base.config
    _logger.info("measuring the output's error, to find the least budgets within %g", config.sparsity.tolerance)
    batches = min(config.validation.batches, _MOST_BATCHES)
    samples = [
        _measured(network, networks.parameters(state, network), inputs)
        for network, inputs in typical_inputs(networks, config.warmup_steps, dataset, batches)
    ]
    effects = _effects(samples[len(samples) // 2])
    harm = np.max([own.head_errors for own in samples], axis=0) * effects[:, None]
    candidates = frontier(harm)
    low, high = 0, len(candidates) - 1  # the last is dense, and has no error
    while low < high:
        middle = (low + high) // 2
        is_within = all(math.sqrt(own.error(candidates[middle])) <= config.sparsity.tolerance for own in samples)
        low, high = (low, middle) if is_within else (middle + 1, high)
    return networks.base.stages.resized(state.sparsity._replace(calibrated=candidates[high]))


def frontier(harm: Float[np.ndarray, "densities layers H"], count: int = 128) -> list[Densities]:
    """Returns the heads' best densities at each of many rising prices on their `harm`, from the least to all dense."""
    gains = -np.diff(harm, axis=0) / np.diff(DENSITIES)[:, None, None]
    prices = np.quantile(1 / gains[gains > 0], np.linspace(0, 1, count)) if (gains > 0).any() else np.zeros(0)
    choices = [DENSITIES[np.argmin(DENSITIES[:, None, None] + price * harm, axis=0)] for price in (0, *prices)]
    return [*choices, np.ones(harm.shape[1:], np.float32)]


def _measured(network: Network, parameters: Parameters, inputs: ModelInputs) -> _Sample:
    shape = len(network.predicted_layers), network.config.model.heads
    trials = [_at(network, parameters, np.full(shape, density), forced=True) for density in DENSITIES]
    errors, output = dense_pass(network, trials, inputs)
    return _Sample(network, parameters, inputs, output, errors[..., 0][:, network.predicted_layers])


def _effects(sample: _Sample) -> Float[np.ndarray, " layers"]:
    """Returns the output's squared error for each unit of a layer's own."""
    own = sample.head_errors[_PROBE]
    effects = []
    for layer in range(len(own)):
        densities = np.ones_like(own)
        densities[layer] = DENSITIES[_PROBE]
        effects.append(sample.error(densities, forced=True) / max(own[layer].sum(), _TINY))
    return np.array(effects)


def _at(network: Network, parameters: Parameters, densities: Densities, *, forced: bool) -> Parameters:
    """Returns the parameters at these densities. Unless they are `forced`, a layer that would not gain stays dense."""
    assert parameters.sparsity is not None
    sparsity = network.stages.resized(parameters.sparsity._replace(stage=2, calibrated=densities))
    return parameters._replace(sparsity=sparsity._replace(sparse=(densities < 1).any(axis=1)) if forced else sparsity)

"""Measures what going sparse costs: the relative error of each layer's attention, and of the output."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.data.batches import Dataset
from sparsereel.diffusion.flow import Noise, fixed_noise
from sparsereel.engine import programs
from sparsereel.engine.inspection import attention_error
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.programs import BlockInputs, LayerReport, LayerSpec, Routing
from sparsereel.engine.state import TrainState
from sparsereel.model.blocks import ModelInputs
from sparsereel.runs.datasets import load_batch
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.objectives import noisy_inputs
from sparsereel.training.stopping import reading_data

_logger = logging.getLogger(__name__)


def error_report(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> dict[str, Any]:
    """Returns the contents of warmup.json: the errors against dense attention, on the next few batches."""
    layers, output, densities = [], [], []
    for network, inputs in _micro_batches(networks, state.step, dataset):
        parameters = network.with_worst_case_plan(networks.parameters(state, network))
        errors, dense = _dense_pass(network, parameters, inputs)
        sparse = np.asarray(network.mesh.replicate(network.predict(parameters, inputs)[0]))
        layers.append(errors)
        output.append([np.square(sparse - dense).sum(), np.square(dense).sum()])
        densities.append(network.layer_density(parameters.sparsity))
    errors, density = _relative(layers), np.mean(densities, axis=0)
    return {
        "output_error": float(_relative(output)),
        "layers": [
            {"layer": layer, "density": float(density[layer]), "error": float(errors[layer])}
            for layer in networks.base.predicted_layers
        ],
    }


def log_report(report: dict[str, Any]) -> None:
    rows = (f"{row['layer']:5}{row['density']:9.3f}{row['error']:8.3f}" for row in report["layers"])
    _logger.info(
        "the warm-up is over. Relative error of attention, against dense:\nlayer  density   error\n%s\n"
        "and of the model's output: %.3f",
        "\n".join(rows),
        report["output_error"],
    )


def _micro_batches(
    networks: BucketNetworks, steps_done: int, dataset: Dataset
) -> Iterator[tuple[Network, ModelInputs]]:
    """Yields the inputs of the next few steps, at noise levels that span those of training."""
    config = networks.base.config
    batches, batch_size, size = config.validation.batches, config.data.batch_size, config.micro_batch_size
    steps = itertools.islice(filter(networks.is_typical, itertools.count(steps_done + 1)), batches)
    noise = fixed_noise(batches * batch_size, config.flow.shift, config.model.level_range)
    for number, (step, first) in enumerate(itertools.product(steps, range(0, batch_size, size))):
        network, own = networks.of_step(step), Noise(*(field[number * size :][:size] for field in noise))
        with reading_data():
            batch = load_batch(network, dataset, step, range(first, first + size))
        yield network, noisy_inputs(network.model.config, batch, own)[0]


def _dense_pass(
    network: Network, parameters: Parameters, inputs: ModelInputs
) -> tuple[Float[np.ndarray, "layers 2"], Float[np.ndarray, "B N P"]]:
    """Returns each layer's `attention_error` on the dense model's inputs, and that model's output."""
    assert parameters.sparsity is not None
    sparse_layers = np.compress(parameters.sparsity.sparse, network.predicted_layers)
    errors, numbers = np.tile([0.0, 1.0], (network.config.model.layers, 1)), itertools.count()

    def run_block(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> tuple[Array, None, LayerReport]:
        layer = next(numbers)
        if layer in sparse_layers:
            sparse_spec, sparse_routing = network.layer(parameters, layer)
            errors[layer] = jax.device_get(attention_error(sparse_spec, inputs, sparse_routing))
        return programs.block(spec, inputs, routing)

    dense = network.with_worst_case_plan(parameters.all_dense())  # every such plan places the tiles alike
    forward, _ = network.forward(dense, inputs, run_block)
    return errors, np.asarray(network.mesh.replicate(network.finish(forward)))


def _relative(squares: Any) -> np.ndarray:
    error, norm = np.moveaxis(np.sum(squares, axis=0), -1, 0)
    return np.sqrt(error / np.maximum(norm, np.finfo(np.float32).tiny))

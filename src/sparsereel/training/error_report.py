"""Measures what going sparse costs: the relative error of each layer's attention, and of the output."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Dataset
from sparsereel.diffusion.flow import TIMESTEPS, Noise, fixed_noise
from sparsereel.engine import programs
from sparsereel.engine.inspection import attention_output
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.programs import BlockInputs, LayerReport, LayerSpec, Routing
from sparsereel.engine.state import TrainState
from sparsereel.model.blocks import ModelInputs
from sparsereel.planning.resources import attention_at, schedule
from sparsereel.runs.datasets import load_batch
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.objectives import noisy_inputs
from sparsereel.training.stopping import reading_data

_logger = logging.getLogger(__name__)


def error_report(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> dict[str, Any]:
    """Returns the contents of warmup.json: the errors against dense attention, on the next few batches."""
    config, layers, densities = networks.base.config, [], []
    output: list[np.ndarray] = []
    levels: list[float] = []
    for network, inputs in typical_inputs(networks, state.step, dataset, config.validation.batches):
        parameters = networks.parameters(state, network)
        (errors,), dense = dense_pass(network, [parameters], inputs)
        layers.append(errors.sum(axis=1))
        output.extend(output_error(network, parameters, inputs, dense))
        levels.extend(np.asarray(network.mesh.replicate(inputs.timesteps)) / TIMESTEPS)
        densities.append(network.layer_density(parameters.sparsity))
    errors, density = _relative(layers), np.mean(densities, axis=0)
    return {
        "output_error": float(_relative(output)),
        "output_error_by_noise_level": sorted(
            [float(level), float(_relative([own]))] for level, own in zip(levels, output, strict=True)
        ),
        "density": float(density.mean()),
        "modelled_speed_up": _step_seconds(config, 1) / _step_seconds(config, float(density.mean())),
        "layers": [
            {"layer": layer, "density": float(density[layer]), "error": float(errors[layer])}
            for layer in networks.base.predicted_layers
        ],
    }


def log_report(report: dict[str, Any]) -> None:
    rows = (f"{row['layer']:5}{row['density']:9.3f}{row['error']:8.3f}" for row in report["layers"])
    _logger.info(
        "the warm-up is over. Relative error of attention, against dense:\nlayer  density   error\n%s\n"
        "At density %.3f, the error of the model's output is %.3f, and a training step is modelled to be %.1f times as "
        "fast as a dense one",
        "\n".join(rows),
        report["density"],
        report["output_error"],
        report["modelled_speed_up"],
    )


def typical_inputs(
    networks: BucketNetworks, steps_done: int, dataset: Dataset, batches: int
) -> Iterator[tuple[Network, ModelInputs]]:
    """Yields the inputs of so many next steps, at noise levels that span those of training."""
    config = networks.base.config
    batch_size, size = config.data.batch_size, config.micro_batch_size
    steps = itertools.islice(filter(networks.is_typical, itertools.count(steps_done + 1)), batches)
    noise = fixed_noise(batches * batch_size, config.flow.shift, config.model.level_range)
    for number, (step, first) in enumerate(itertools.product(steps, range(0, batch_size, size))):
        network, own = networks.of_step(step), Noise(*(field[number * size :][:size] for field in noise))
        with reading_data():
            batch = load_batch(network, dataset, step, range(first, first + size))
        yield network, noisy_inputs(network.model.config, batch, own)[0]


def dense_pass(
    network: Network, trials: Sequence[Parameters], inputs: ModelInputs
) -> tuple[Float[np.ndarray, "trials layers H 2"], Float[np.ndarray, "B N P"]]:
    """Runs the dense model, and returns each head's `_squared_norms` on its inputs in each trial, and its output.

    The trials have the same weights, and differ in their budgets.
    """
    trials, model = list(map(network.with_worst_case_plan, trials)), network.config.model
    errors, numbers = np.tile([0.0, 1.0], (len(trials), model.layers, model.heads, 1)), itertools.count()

    def run_block(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> tuple[Array, None, LayerReport]:
        layer = next(numbers)
        exact = attention_output(spec, inputs, routing) if layer in network.predicted_layers else None
        for own, trial in zip(errors, trials, strict=True):
            if trial.sparsity is not None and layer in np.compress(trial.sparsity.sparse, network.predicted_layers):
                sparse_spec, sparse_routing = network.layer(trial, layer)
                sparse = attention_output(sparse_spec, inputs, sparse_routing)
                own[layer] = jax.device_get(network.mesh.replicate(_squared_norms(sparse, exact)))
        return programs.block(spec, inputs, routing)

    dense = network.with_worst_case_plan(trials[0].all_dense())  # every such plan places the tiles alike
    forward, _ = network.forward(dense, inputs, run_block)
    return errors, _predicted(network, network.finish(forward), inputs)


def output_error(
    network: Network, parameters: Parameters, inputs: ModelInputs, dense: np.ndarray
) -> Float[np.ndarray, "B 2"]:
    """Returns the squared norms of each sample's difference from the `dense` output, and of the latter."""
    sparse = predicted_output(network, parameters, inputs)
    return np.stack([np.square(x).sum(axis=(1, 2)) for x in (sparse - dense, dense)], axis=1)


def predicted_output(network: Network, parameters: Parameters, inputs: ModelInputs) -> Float[np.ndarray, "B M P"]:
    """Returns the model's output on the host, at the tokens whose prediction counts."""
    return _predicted(network, network.predict(network.with_worst_case_plan(parameters), inputs)[0], inputs)


@jax.jit
def _squared_norms(sparse: Float[Array, "B N H D"], dense: Float[Array, "B N H D"]) -> Float[Array, "H 2"]:
    """Returns the squared norms of each head's difference from dense attention, and of the latter."""
    sparse, dense = sparse.astype(jnp.float32), dense.astype(jnp.float32)
    return jnp.stack([jnp.square(x).sum((0, 1, 3)) for x in (sparse - dense, dense)], axis=1)


def _predicted(network: Network, output: Array, inputs: ModelInputs) -> Float[np.ndarray, "B M P"]:
    tokens = network.predicted_tokens(inputs)
    return np.asarray(network.mesh.replicate(output))[:, slice(None) if tokens is None else tokens]


def _step_seconds(config: RunConfig, density: float) -> float:
    return schedule(config, attention_at(config, density)).seconds


def _relative(squares: Any) -> np.ndarray:
    error, norm = np.moveaxis(np.sum(squares, axis=0), -1, 0)
    return np.sqrt(error / np.maximum(norm, np.finfo(np.float32).tiny))

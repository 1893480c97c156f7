"""Measures what going sparse costs: the relative error of each layer's attention, and of the output."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Dataset
from sparsereel.diffusion.flow import TIMESTEPS, Noise, fixed_noise, noise_at
from sparsereel.engine import programs
from sparsereel.engine.inspection import attention_output
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.programs import BlockInputs, LayerReport, LayerSpec, Routing
from sparsereel.engine.state import TrainState
from sparsereel.model.blocks import ModelInputs
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.planning.resources import attention_at, step_time
from sparsereel.runs.datasets import load_batch
from sparsereel.sparsity.calibration import error_sums
from sparsereel.sparsity.pattern import Pattern
from sparsereel.sparsity.raster_attention import Heads
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.stopping import reading_data

_logger = logging.getLogger(__name__)
CALIBRATION_BATCHES = 4  # The worst sample decides, so a tolerance would be stricter with every further batch.


def error_report(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> dict[str, Any]:
    """Returns warmup.json: the errors against dense attention, on other batches than calibration's."""
    layers, densities, speed_ups, levels = [], [], [], list[float]()
    output, rounding = list[np.ndarray](), list[np.ndarray]()
    for network, inputs in typical_inputs(
        networks, state.step, dataset, networks.config.validation.batches, fresh=True
    ):
        parameters = networks.parameters(state, network)
        (errors,), dense = dense_pass(network, [parameters], inputs)
        layers.append(errors.sum(axis=1)[:, [0, -1]])
        output.extend(output_error(network, parameters, inputs, dense))
        rounding.extend(DensePrefix(network, inputs, dense).rounding_error(parameters.only_dsv_dense(), layer=0))
        levels.extend(np.asarray(network.mesh.replicate(inputs.timesteps)) / TIMESTEPS)
        densities.append(network.layer_density(parameters.pattern))
        speed_ups.append(modelled_speed_up(network, parameters.pattern))
    errors, density = _relative(layers), np.mean(densities, axis=0)
    return {
        "output_error": float(_relative(output)),
        "output_error_by_noise_level": sorted(
            [float(level), float(_relative([own]))] for level, own in zip(levels, output, strict=True)
        ),
        "rounding_error": float(_relative(rounding)),
        "density": float(density.mean()),
        "modelled_speed_up": float(np.mean(speed_ups)),
        "layers": [
            {"layer": layer, "density": float(density[layer]), "error": float(errors[layer])}
            for layer in networks.base.predicted_layers
        ],
    }


def modelled_speed_up(network: Network, pattern: Pattern) -> float:
    """Returns the modelled speed of a training step over a dense one's, by the figures that the dispatcher goes by."""
    config, shares = network.config, np.ones(network.config.model.layers)
    shares[network.predicted_layers] = np.where(pattern.is_sparse, network.dispatcher.relative_time(pattern.density), 1)
    dense = attention_at(config, 1)
    sparse = [cost._replace(seconds=share * cost.seconds) for cost, share in zip(dense, shares, strict=True)]
    return step_time(config, dense).seconds / step_time(config, sparse).seconds


def log_report(report: dict[str, Any], config: RunConfig) -> None:
    rows = (f"{row['layer']:5}{row['density']:9.3f}{row['error']:8.3f}" for row in report["layers"])
    _logger.info(
        "the warm-up is over. Relative error of attention, against dense:\nlayer  density   error\n%s\n"
        "At density %.3f, the error of the model's output is %.3f, where rounding alone gives %.3f. A training step is "
        "modelled to be %.1f times as fast as a dense one%s",
        "\n".join(rows),
        *(report[name] for name in ("density", "output_error", "rounding_error", "modelled_speed_up")),
        "" if config.sparsity.dispatches else ". The config asks for sparse layers whether or not they pay",
    )


def typical_inputs(
    networks: BucketNetworks, steps_done: int, dataset: Dataset, batches: int, *, fresh: bool = False
) -> Iterator[tuple[Network, ModelInputs]]:
    """Yields the inputs of so many next steps, at noise levels that span those of training.

    `fresh` ones have other noise, and come after any steps that calibration takes.
    """
    config, skipped = networks.config, CALIBRATION_BATCHES * fresh
    batch_size, size = config.data.batch_size, config.micro_batch_size
    steps = itertools.islice(filter(networks.is_typical, itertools.count(steps_done + 1)), skipped, skipped + batches)
    noise = fixed_noise(batches * batch_size, config.flow.shift, config.model.level_range)
    if fresh:
        noise = noise_at(noise.levels, np.random.default_rng(1))
    for number, (step, first) in enumerate(itertools.product(steps, range(0, batch_size, size))):
        network, own = networks.of_step(step), Noise(*(field[number * size :][:size] for field in noise))
        with reading_data():
            batch = load_batch(network, dataset, step, range(first, first + size))
        yield network, noisy_inputs(network.model.config, batch, own)[0]


def dense_pass(
    network: Network, trials: Sequence[Parameters], inputs: ModelInputs, *, with_term: bool = False
) -> tuple[Float[np.ndarray, "trials layers H 4"], Float[np.ndarray, "B N P"]]:
    """Runs the dense model, and returns each head's `error_sums` on its inputs in each trial, and its output.

    The trials have the same weights, and differ in their patterns. `with_term` measures each head without the
    first-order term, and the term apart, so that a gain can be fitted. Otherwise the term counts as 0.
    """
    trials, model = list(map(network.with_default_plan, trials)), network.config.model
    errors, numbers = np.tile([0.0, 0, 0, 1], (len(trials), model.layers, model.heads, 1)), itertools.count()
    measured: list[tuple[np.ndarray, Array]] = []  # They are fetched at the end, so that the device never waits.

    def run_block(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> tuple[Array, None, LayerReport]:
        layer = next(numbers)
        exact = attention_output(spec, inputs, routing) if layer in network.predicted_layers else None
        for sums, trial in zip(errors, trials, strict=True):
            if layer in np.compress(trial.pattern.is_sparse, network.predicted_layers):
                sparse_spec, route = network.layer(trial, layer)
                found = _sums(sparse_spec, with_term, inputs, route._replace(moment=routing.moment), exact)
                measured.append((sums[layer], network.mesh.replicate(found)))
        return programs.block(spec, inputs, routing)

    # Every such plan places the tiles alike.
    dense = network.with_default_plan(trials[0].only_dsv_dense())
    forward, _ = network.forward(dense, inputs, run_block)
    for place, found in measured:
        place[...] = found
    return errors, _predicted(network, network.finish(forward), inputs)


def output_error(
    network: Network, parameters: Parameters, inputs: ModelInputs, dense: np.ndarray
) -> Float[np.ndarray, "B 2"]:
    """Returns the squared norms of each sample's difference from the `dense` output, and of the latter."""
    return _against(predicted_output(network, parameters, inputs), dense)


class DensePrefix:
    """Measures models that are the dense one up to some layer, and computes the layers before that only once.

    Ask for the layers in rising order. Each result is an `output_error`.
    """

    def __init__(self, network: Network, inputs: ModelInputs, dense: np.ndarray) -> None:
        self._network, self._inputs, self._dense = network, inputs, dense
        self._layer = 0  # the last that was asked for
        self._x: Array | None = None  # its input

    def error(
        self, parameters: Parameters, layer: int, change: Callable[[Array], Array] = lambda x: x
    ) -> Float[np.ndarray, "B 2"]:
        """Returns the error under parameters whose first sparse layer is this one, after any change to its input."""
        network, numbers = self._network, itertools.count()
        assert layer >= self._layer

        def run_block(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> tuple[Any, None, LayerReport]:
            number = next(numbers)
            if number < self._layer:
                return self._x, None, LayerReport()
            if number == layer:
                self._layer, self._x = layer, inputs.x
                inputs = inputs._replace(x=change(inputs.x))
            return programs.block(spec, inputs, routing)

        forward, _ = network.forward(network.with_default_plan(parameters), self._inputs, run_block)
        return _against(_predicted(network, network.finish(forward), self._inputs), self._dense)

    def rounding_error(self, parameters: Parameters, layer: int) -> Float[np.ndarray, "B 2"]:
        """Returns the error under the dense model's own parameters, when this layer's input changes in its last bit.

        Any change makes the later layers round differently, so sparse attention cannot show a smaller error than this.
        """
        if self._network.config.model.dtype == "float32":
            return _against(self._dense, self._dense)
        return self.error(parameters, layer, _nudged)


@jax.jit
def _nudged(x: Float[Array, "B N W"]) -> Float[Array, "B N W"]:
    """Flips the last bit of a quarter of the values. Their other bits choose which, so that any mesh agrees."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint16)
    return jax.lax.bitcast_convert_type(bits ^ (bits & 6 == 2), x.dtype)


def _against(output: np.ndarray, dense: np.ndarray) -> Float[np.ndarray, "B 2"]:
    return np.stack([np.square(x).sum(axis=(1, 2)) for x in (output - dense, dense)], axis=1)


def predicted_output(network: Network, parameters: Parameters, inputs: ModelInputs) -> Float[np.ndarray, "B M P"]:
    """Returns the model's output on the host, at the tokens whose prediction counts."""
    return _predicted(network, network.predict(network.with_default_plan(parameters), inputs)[0], inputs)


@programs.attention_program(static_argnums=(0, 1))
def _sums(spec: LayerSpec, with_term: bool, inputs: BlockInputs, routing: Routing, dense: Heads) -> Float[Array, "H 4"]:
    """Attends with gains of 0 and of 1 in one program, in which XLA computes what the two share once."""
    gains: Any = [np.full(dense.shape[2], gain, np.float32) for gain in (0, 1)] if with_term else [routing.gains]
    outputs = [attention_output(spec, inputs, routing._replace(gains=own)) for own in gains]
    return error_sums(dense, outputs[0], outputs[-1].astype(jnp.float32) - outputs[0])


def _predicted(network: Network, output: Array, inputs: ModelInputs) -> Float[np.ndarray, "B M P"]:
    tokens = network.predicted_tokens(inputs)
    return np.asarray(network.mesh.replicate(output))[:, slice(None) if tokens is None else tokens]


def _relative(squares: Any) -> np.ndarray:
    error, norm = np.moveaxis(np.sum(squares, axis=0), -1, 0)
    return np.sqrt(error / np.maximum(norm, np.finfo(np.float32).tiny))

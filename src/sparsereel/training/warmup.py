"""The predictors' warm-up on a frozen model: its pass, its end, and the report of what going sparse costs."""

import itertools
import logging
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array
from sparsereel.data.batches import Batch
from sparsereel.diffusion.flow import Noise, flow_loss
from sparsereel.training import programs
from sparsereel.training.backward import Pass
from sparsereel.training.network import Network, Parameters
from sparsereel.training.programs import BlockInputs, Inputs, LayerPlan, Report, Routing

_logger = logging.getLogger(__name__)


def teach_predictors(
    network: Network, parameters: Parameters, batch: Batch, noise: Noise, phase: float, *, profile: bool
) -> Pass:
    """A forward pass alone."""
    inputs, target = programs.noisy_inputs(network.site.model, batch, noise)
    device_phase = jnp.asarray(np.float32(phase))

    def run_block(plan: LayerPlan, inputs: BlockInputs, routing: Routing) -> tuple[Array, Report, None]:
        measured = None
        if profile and routing.selector is not None:
            measured = programs.block_profile(plan.site, network.config.sparsity, inputs, routing, device_phase)
        y, report = programs.block_teaching(plan, inputs, routing, device_phase)
        return y, report._replace(profile=measured), None

    outputs, _, reports, plan = network.forward(parameters, inputs, run_block)
    loss = _flow_loss(network.finish(parameters._replace(plan=plan), outputs), target)
    return Pass.of(loss, reports, plan)


def error_report(cases: Iterable[tuple[Network, Parameters, Inputs]]) -> dict[str, Any]:
    """Relative errors against dense: of each layer's attention on the dense model's inputs, and of the output."""
    layers, output, densities = [], [], []
    for network, parameters, inputs in cases:
        errors, dense = _layer_errors(network, network.with_roomy_plan(parameters), inputs)
        sparse = np.asarray(network.velocity(network.with_roomy_plan(parameters))(*inputs))
        layers.append(errors)
        output.append([np.square(sparse - dense).sum(), np.square(dense).sum()])
        densities.append(network.layer_density(parameters.sparsity))
    rows = zip(_relative(layers).tolist(), np.mean(densities, axis=0).tolist(), strict=True)
    return {
        "output_error": float(_relative(output)),
        "layers": [
            {"layer": layer, "density": density, "error": error}
            for layer, (error, density) in enumerate(rows)
            if layer in network.predicted_layers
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


def _layer_errors(network: Network, parameters: Parameters, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Each layer's `block_error`, and the dense model's output."""
    sparse, numbers = network.densities(parameters.sparsity)[0], itertools.count()
    errors = np.tile([0.0, 1.0], (len(sparse), 1))

    def run_block(plan: LayerPlan, *block: Any) -> tuple[Array, Report, None]:
        if sparse[layer := next(numbers)]:
            errors[layer] = jax.device_get(programs.block_error(plan, *block))
        y, report = programs.block(plan._replace(sparse=None), *block)
        return y, report, None

    outputs, _, _, plan = network.forward(parameters, inputs, run_block)
    return errors, np.asarray(network.mesh.replicate(network.finish(parameters._replace(plan=plan), outputs)))


def _relative(squares: Any) -> np.ndarray:
    error, norm = np.moveaxis(np.sum(squares, axis=0), -1, 0)
    return np.sqrt(error / np.maximum(norm, np.finfo(np.float32).tiny))


_flow_loss = jax.jit(flow_loss)

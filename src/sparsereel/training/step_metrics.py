"""Computes the figures that a step logs about its attention. docs/training.md defines them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.sparsity.measured import Measured
from sparsereel.sparsity.pattern import Pattern
from sparsereel.sparsity.predictor import PredictorGradients
from sparsereel.sparsity.schedule import Phase

type Metrics = dict[str, Any]


@jax.jit
def predictor_figures(layers: list[PredictorGradients]) -> Float[Array, "layers 2"]:
    """Stacks each layer's loss and mass kept, so that one transfer fetches them all."""
    return jnp.array([[layer.loss, layer.mass_kept] for layer in layers])


def layer_metrics(budgeted: Float[np.ndarray, " layers"], logged: list[dict[str, Any]]) -> Metrics:
    """Averages what the layers have logged. A layer that has logged no density has that of its budgets or its kind."""
    density = np.array([scalars.get("density", usual) for scalars, usual in zip(logged, budgeted, strict=True)], float)
    metrics = {"density": float(density.mean()), "layer_density": _rounded(density)}
    for name in sorted(set().union(*logged)):
        values = [scalars[name] for scalars in logged if name in scalars]
        metrics[f"attention_{name}"] = float(np.sum(values) if name == "loss" else np.mean(values))
    return metrics


def sparsity_metrics(phase: Phase, pattern: Pattern, figures: Float[np.ndarray, "layers 2"]) -> Metrics:
    loss, kept = figures.T
    mass_kept = np.where(pattern.is_sparse, kept, 1.0)
    return {
        "stage": 2 if phase.is_sparse else 1,  # as DSV numbers them
        "mass_kept": float(mass_kept.mean()),
        "predictor_loss": float(loss.mean()),
        "layer_mass_kept": _rounded(mass_kept),
    }


def profile_metrics(measured: Measured) -> Metrics:
    return {
        "layer_key_sparsity": _rounded(1 - measured.key_density.mean(axis=1)),
        "layer_tile_sparsity": _rounded(1 - measured.tile_density.mean(axis=1)),
        "layer_recall": _rounded(measured.recall),
    }


def _rounded(values: np.ndarray) -> list[float]:
    return values.astype(np.float64).round(4).tolist()

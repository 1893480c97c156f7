"""The objective. The input is (1 - level) * clean + level * noise, and the target is noise - clean."""

import statistics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float, Int

TIMESTEPS = 1000  # the model's timestep at pure noise


class Noise(NamedTuple):
    """Each sample's own level and seed, so that splitting a batch never changes its noise."""

    levels: Float[np.ndarray, " B"]
    seeds: Int[np.ndarray, "B 2"]


def shifted(levels: np.ndarray, shift: float) -> np.ndarray:
    return (shift * levels / (1 + (shift - 1) * levels)).astype(np.float32)


def random_noise(rng: np.random.Generator, count: int, shift: float) -> Noise:
    """Logit-normal levels, shifted."""
    return _noise_at(rng.standard_normal(count), rng, shift)


def fixed_noise(count: int, shift: float) -> Noise:
    """Evenly spaced quantiles of the training levels, and the same seeds in every run."""
    quantiles = [statistics.NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)]
    return _noise_at(np.array(quantiles), np.random.default_rng(0), shift)


def add_noise(clean: Float[Array, "B N P"], noise: Noise) -> tuple[Float[Array, "B N P"], Float[Array, "B N P"]]:
    """The model's input and its target."""
    keys = jax.random.wrap_key_data(jnp.asarray(noise.seeds), impl="threefry2x32")
    velocity = jax.vmap(lambda key: jax.random.normal(key, clean.shape[1:]))(keys) - clean
    return clean + noise.levels[:, None, None] * velocity, velocity


def flow_loss(prediction: Float[Array, "B N P"], target: Float[Array, "B N P"]) -> Float[Array, ""]:
    return jnp.square(prediction.astype(jnp.float32) - target).mean()


def _noise_at(logits: np.ndarray, rng: np.random.Generator, shift: float) -> Noise:
    return Noise(shifted(1 / (1 + np.exp(-logits)), shift), rng.integers(2**32, size=(len(logits), 2), dtype=np.uint32))

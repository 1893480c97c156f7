"""Defines rectified flow's noising process and loss.

The model's input is (1 - level) * clean + level * noise, and its target is the velocity, noise - clean.
"""

import statistics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which loads `special` only once it is used

from pallas_kernels.shapes import Array, Float, Int

TIMESTEPS = 1000  # the model's timestep at pure noise


class Noise(NamedTuple):
    """Holds each sample's own noise level and seed, so that splitting a batch never changes its noise."""

    levels: Float[np.ndarray, " B"]
    seeds: Int[np.ndarray, "B 2"]


def shifted(levels: np.ndarray, shift: float) -> np.ndarray:
    """Applies the timestep shift to noise levels. A shift above 1 moves them towards pure noise."""
    return (shift * levels / (1 + (shift - 1) * levels)).astype(np.float32)


def logit_normal_levels(logits: Float[np.ndarray, " B"], shift: float) -> Float[np.ndarray, " B"]:
    return shifted(1 / (1 + np.exp(-logits)), shift)


def noise_at(levels: Float[np.ndarray, " B"], rng: np.random.Generator) -> Noise:
    """Returns the noise for samples at these levels, drawing a seed for each."""
    return Noise(levels, rng.integers(2**32, size=(len(levels), 2), dtype=np.uint32))


def fixed_noise(count: int, shift: float, level_range: tuple[float, float] = (0, 1)) -> Noise:
    """Returns evenly spaced quantiles of the default noise levels within a range, with the same seeds in every run."""
    low, high = scipy.special.ndtr(scipy.special.logit(shifted(np.array(level_range), 1 / shift).astype(float)))
    quantiles = [statistics.NormalDist().inv_cdf(low + (high - low) * (index + 0.5) / count) for index in range(count)]
    return noise_at(logit_normal_levels(np.array(quantiles), shift), np.random.default_rng(0))


def add_noise(clean: Float[Array, "B N P"], noise: Noise) -> tuple[Float[Array, "B N P"], Float[Array, "B N P"]]:
    """Returns the noised tokens and the velocity that the model should predict from them."""
    keys = jax.random.wrap_key_data(jnp.asarray(noise.seeds), impl="threefry2x32")
    velocity = jax.vmap(lambda key: jax.random.normal(key, clean.shape[1:]))(keys) - clean
    return clean + noise.levels[:, None, None] * velocity, velocity


@jax.jit
def flow_loss(prediction: Float[Array, "B N P"], target: Float[Array, "B N P"]) -> Float[Array, ""]:
    return jnp.square(prediction.astype(jnp.float32) - target).mean()

"""Euler sampling with classifier-free guidance."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.diffusion.config import SamplerConfig
from sparsereel.diffusion.flow import TIMESTEPS, shifted

type Velocity = Callable[[Array, np.ndarray, np.ndarray], Array]  # (tokens, timesteps, text) -> velocity


def sample_euler(
    velocity: Velocity,
    noise: Float[Array, "1 N P"],
    text: np.ndarray,
    empty_text: np.ndarray,
    config: SamplerConfig,
    shift: float,
) -> Float[Array, "1 N P"]:
    texts = text[None] if config.guidance == 1 else np.stack([text, empty_text])
    x = jnp.repeat(noise, len(texts), axis=0)  # both branches run as one batch
    for level, next_level in itertools.pairwise(shifted(np.linspace(1, 0, config.steps + 1), shift)):
        prediction = velocity(x, np.full(len(texts), TIMESTEPS * level, np.float32), texts)
        x = _step(x, prediction, config.guidance, next_level - level)
    return x[:1]


@jax.jit
def _step(x: Array, prediction: Array, guidance: float, distance: float) -> Array:
    conditional, unconditional = prediction[0].astype(jnp.float32), prediction[-1].astype(jnp.float32)
    return x + distance * (unconditional + guidance * (conditional - unconditional))

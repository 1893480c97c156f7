"""Sampling with classifier-free guidance."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.diffusion.config import SamplerConfig
from sparsereel.diffusion.solvers import SOLVERS

type Velocity = Callable[[Array, Any, Any], Array]  # (tokens, timesteps, text) -> velocity


def denoise(
    velocity: Velocity,
    noise: Float[Array, "1 N P"],
    text: np.ndarray,
    negative_text: np.ndarray,
    config: SamplerConfig,
    shift: float,
) -> Float[Array, "1 N P"]:
    """It calls `velocity` once a step."""
    texts = text[None] if config.guidance == 1 else np.stack([text, negative_text])

    def guided(x: Float[Array, "1 N P"], timestep: float) -> Float[Array, "1 N P"]:
        both = velocity(jnp.repeat(x, len(texts), axis=0), np.full(len(texts), timestep, np.float32), texts)
        return _guide(both, config.guidance)

    return SOLVERS[config.solver](guided, noise, config.steps, shift)


@jax.jit
def _guide(prediction: Float[Array, "branches N P"], guidance: float) -> Float[Array, "1 N P"]:
    conditional, unconditional = prediction[:1].astype(jnp.float32), prediction[-1:].astype(jnp.float32)
    return unconditional + guidance * (conditional - unconditional)

"""Samples with classifier-free guidance."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.conditions import Conditions
from sparsereel.diffusion.config import SamplerConfig
from sparsereel.diffusion.solvers import euler, even_levels, fresh_noise, unipc

type Velocity = Callable[[Array, Any, Any], Array]  # (tokens, timesteps, conditions) -> velocity


def denoise(
    velocity: Velocity,
    noise: Float[Array, "1 N P"],
    conditions: Conditions,
    negative: Conditions,
    config: SamplerConfig,
    shift: float,
) -> Float[Array, "1 N P"]:
    """Follows the guided velocity from noise to a clean sample. It calls `velocity` once a step, on both branches."""
    config = config.in_effect()
    branches = [conditions] if config.guidance == 1 else [conditions, negative]
    stacked = jax.tree.map(lambda *arrays: jnp.asarray(np.concatenate(arrays)), *branches)  # uploaded once

    def guided(x: Float[Array, "1 N P"], timestep: float) -> Float[Array, "1 N P"]:
        both = velocity(jnp.repeat(x, len(branches), axis=0), np.full(len(branches), timestep, np.float32), stacked)
        return _guide(both, config.guidance)

    if config.solver == "unipc":
        return unipc(guided, noise, config.steps, shift)
    solver = {"euler": euler, "fresh_noise": fresh_noise}[config.solver]
    return solver(guided, noise, config.levels or even_levels(config.steps, shift))


@jax.jit
def _guide(prediction: Float[Array, "branches N P"], guidance: float) -> Float[Array, "1 N P"]:
    conditional, unconditional = prediction[:1].astype(jnp.float32), prediction[-1:].astype(jnp.float32)
    return unconditional + guidance * (conditional - unconditional)

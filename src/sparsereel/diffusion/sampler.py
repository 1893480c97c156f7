"""Samples with classifier-free guidance."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.conditions import Conditions
from sparsereel.diffusion.config import SamplerConfig
from sparsereel.diffusion.flow import TIMESTEPS
from sparsereel.diffusion.solvers import euler, even_levels, fresh_noise, unipc

type Velocity = Callable[[Array, Any, Any], Array]  # (tokens, timesteps, conditions) -> velocity


class Start(NamedTuple):
    """Says where denoising starts: at pure noise, or part of the way, at a video that is noised to that level."""

    clean: Float[Array, "1 N P"] | None = None
    strength: float = 1  # the share of the steps that is taken

    def steps(self, of_all: int) -> int:
        return max(round(self.strength * of_all), 1)


FROM_NOISE = Start()


def denoise(
    velocity: Velocity,
    noise: Float[Array, "1 N P"],
    conditions: Conditions,
    negative: Conditions,
    config: SamplerConfig,
    shift: float,
    boundary: float = 0,
    start: Start = FROM_NOISE,
) -> Float[Array, "1 N P"]:
    """Follows the guided velocity from noise to a clean sample. It calls `velocity` once a step, on both branches.

    Noise levels below the `boundary` have the low-noise expert's guidance.
    """
    config = config.in_effect()

    @functools.cache  # so that they are uploaded once
    def stacked(branches: int) -> Conditions:
        return jax.tree.map(lambda *arrays: jnp.asarray(np.concatenate(arrays)), *[conditions, negative][:branches])

    def guided(x: Float[Array, "1 N P"], timestep: float) -> Float[Array, "1 N P"]:
        guidance = config.low_noise_guidance if is_low_noise(timestep, boundary) else config.guidance
        branches = 1 if guidance == 1 else 2
        both = velocity(jnp.repeat(x, branches, axis=0), np.full(branches, timestep, np.float32), stacked(branches))
        return _guide(both, guidance)

    skipped = config.steps - start.steps(config.steps)
    if config.solver == "unipc":
        return unipc(guided, noise, config.steps, shift, start.clean, skipped)
    solver = {"euler": euler, "fresh_noise": fresh_noise}[config.solver]
    return solver(guided, noise, (config.levels or even_levels(config.steps, shift))[skipped:], start.clean)


def is_low_noise(timestep: float, boundary: float) -> bool:
    """Returns whether a timestep lies below the noise level at which two experts change over."""
    return bool(np.float32(timestep) < np.float32(TIMESTEPS * boundary))


@jax.jit
def _guide(prediction: Float[Array, "branches N P"], guidance: float) -> Float[Array, "1 N P"]:
    conditional, unconditional = prediction[:1].astype(jnp.float32), prediction[-1:].astype(jnp.float32)
    return unconditional + guidance * (conditional - unconditional)

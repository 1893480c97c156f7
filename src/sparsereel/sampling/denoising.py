"""Denoises one video with a model that has been loaded."""

import itertools
from collections.abc import Generator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from pallas_kernels.shapes import Array, Float
from sparsereel.conditions import Conditions
from sparsereel.data.texts import Texts
from sparsereel.diffusion.flow import TIMESTEPS
from sparsereel.diffusion.sampler import Velocity, denoise
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.replanning import replan
from sparsereel.geometry.token_order import from_tokens
from sparsereel.model.blocks import ModelInputs


def random_noise(network: Network, seed: int) -> Float[Array, "1 N P"]:
    return jax.random.normal(jax.random.key(seed), (1, network.tokens, network.config.model.patch_values))


def generate(
    network: Network,
    parameters: Parameters,
    texts: Texts,
    prompt: str,
    noise: Float[Array, "1 N P"],
    *,
    progress: bool = False,
) -> Float[np.ndarray, "T Y X C"]:
    """Denoises one video for the prompt, and returns its latents, or its pixels in [-1, 1]."""
    config = network.config
    wanted, negative = (Conditions.of_text(texts[text][None]) for text in (prompt, config.sampler.negative_prompt))
    velocities = _velocities(network, parameters, noise, wanted)
    with tqdm(
        total=config.sampler.in_effect().steps, desc="sampling", delay=1, leave=False, disable=not progress
    ) as bar:

        def velocity(*arguments: Any) -> Array:
            result = next(velocities)(*arguments).block_until_ready()
            bar.update()
            return result

        tokens = np.asarray(denoise(velocity, noise, wanted, negative, config.sampler, config.flow.shift))
    return from_tokens(tokens, config.grid, config.model.patch)[0]  # type: ignore[arg-type, return-value]


def velocity_of(network: Network, parameters: Parameters) -> Velocity:
    """Returns the model as a function of any number of samples. It keeps any room that its calls add to the plan."""

    def velocity(tokens: Float[Array, "B N P"], timesteps: Any, conditions: Conditions) -> Float[Array, "B N P"]:
        nonlocal parameters
        if network.config.mesh.data == 1 and np.ndim(timesteps) == 1 and len(np.unique(timesteps)) == 1:
            timesteps = timesteps[:1]  # the samples then share their gates, which go into the matrices
        prediction, reports = network.predict(parameters, network.fill_mesh(ModelInputs(tokens, timesteps, conditions)))
        parameters = parameters._replace(plan=reports.plan)
        return network.mesh.replicate(prediction)[: len(tokens)]

    return velocity


def planned_for_sampling(
    network: Network, parameters: Parameters, noise: Float[Array, "1 N P"], conditions: Conditions
) -> Parameters:
    """Returns the parameters with training's parallel plan if that applies, and else with one from the first step."""
    if not network.needs_plan(parameters):
        return parameters
    first_step = ModelInputs(noise, jnp.full(1, TIMESTEPS, jnp.float32), jax.tree.map(jnp.asarray, conditions))
    return parameters._replace(plan=replan(network, parameters, network.fill_mesh(first_step)))


def _velocities(network: Network, parameters: Parameters, noise: Array, conditions: Conditions) -> Generator[Velocity]:
    """Yields the model for each step in turn: dense for `sampler.dense_steps`, and then as it was trained."""
    if dense_steps := network.config.sampler.dense_steps:
        dense = planned_for_sampling(network, parameters.all_dense(), noise, conditions)
        yield from itertools.repeat(velocity_of(network, dense), dense_steps)
    yield from itertools.repeat(velocity_of(network, planned_for_sampling(network, parameters, noise, conditions)))

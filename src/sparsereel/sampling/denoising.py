"""Denoises one video with a model that has been loaded."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.attention import Dense
from sparsereel.conditions import FIRST_FRAME, Conditions
from sparsereel.config.run import RunConfig
from sparsereel.diffusion.flow import TIMESTEPS
from sparsereel.diffusion.sampler import FROM_NOISE, Start, Velocity, denoise, is_low_noise
from sparsereel.encoders.folders import Vae
from sparsereel.encoders.running import Encoders, Frames
from sparsereel.engine import programs
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.programs import BlockInputs, LayerReport, LayerSpec, Routing
from sparsereel.engine.replanning import replan
from sparsereel.errors import DivergedError, InputError
from sparsereel.geometry.token_order import from_tokens
from sparsereel.model.blocks import ModelInputs, in_patches
from sparsereel.objectives.few_step import projection_for_step
from sparsereel.offload.host import from_numpy, to_device
from sparsereel.progress_bars import progress_bar

_logger = logging.getLogger(__name__)


def random_noise(network: Network, seed: int) -> Float[Array, "1 N P"]:
    return jax.random.normal(jax.random.key(seed), (1, network.tokens, network.config.model.patch_values))


def generate(
    config: RunConfig,
    load: Callable[[str], tuple[Network, Parameters]],
    wanted: Conditions,
    negative: Conditions,
    noise: Float[Array, "1 N P"],
    *,
    start: Start = FROM_NOISE,
    progress: bool = False,
) -> Float[np.ndarray, "T Y X C"]:
    """Denoises one video, and returns its latents, or its pixels in [-1, 1].

    `load` gives an expert by its name, or the whole model for an empty name. The conditions are those of the two
    branches of guidance, as in a batch of one.
    """
    sampler, patch = config.sampler_in_effect, config.model.patch
    wanted, negative = (in_patches(conditions, patch) for conditions in (wanted, negative))
    started, described = time.perf_counter(), dict[str, str]()
    steps, in_use = itertools.count(), dict[tuple[str, bool], Velocity]()

    def velocity(tokens: Float[Array, "B N P"], timesteps: Any, conditions: Conditions) -> Float[Array, "B N P"]:
        expert = (
            "" if not config.model.expert else "low" if is_low_noise(timesteps[0], config.model.boundary) else "high"
        )
        is_dense = next(steps) < sampler.dense_steps
        if (expert, is_dense) not in in_use:
            tokens.block_until_ready()
            in_use.clear()  # so that one expert can leave the device before the other arrives
            network, parameters = load(expert)
            described[expert] = _describe(network, parameters)
            parameters = parameters.only_dsv_dense() if is_dense else parameters
            parameters = planned_for_sampling(network, parameters, noise, wanted)
            in_use[expert, is_dense] = velocity_of(network, parameters)
        result = in_use[expert, is_dense](tokens, timesteps, conditions)
        tokens.block_until_ready()  # The bar follows a step behind, so that the device never waits for the host.
        bar.update()
        return result

    with progress_bar(total=start.steps(sampler.steps), desc="sampling", is_shown=progress) as bar:
        tokens = denoise(velocity, noise, wanted, negative, sampler, config.flow.shift, config.model.boundary, start)
    video = np.array(from_tokens(np.asarray(tokens), config.grid, patch)[0])  # type: ignore[arg-type]
    if not np.isfinite(video).all():
        raise DivergedError(
            "the sample is not finite, so there is no video. Check the weights, any LoRA's strength and the guidance"
        )
    first = f" (dense for {sampler.dense_steps} steps)" if sampler.dense_steps else ""
    models = ", then ".join(described.values())
    _logger.info("sampled %s%s: %d steps in %.1f s", models, first, next(steps), time.perf_counter() - started)
    if FIRST_FRAME in wanted.per_sample:
        video[:1] = wanted.per_sample[FIRST_FRAME][0]
    return video


def compile_blocks(network: Network, parameters: Parameters, conditions: Conditions) -> None:
    """Compiles the blocks that `generate` will run on one device. It runs none, so the encoders keep their room."""
    config, compiled = network.config, set[LayerSpec]()
    branches = 1 if config.sampler_in_effect.guidance == 1 else 2
    stacked = jax.tree.map(lambda x: np.repeat(x, branches, axis=0), in_patches(conditions, config.model.patch))
    tokens = np.zeros((branches, network.tokens, config.model.patch_values), np.float32)
    on_host: Any = tokens, np.float32([TIMESTEPS]), stacked

    def compile_block(spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> tuple[Array, None, LayerReport]:
        if spec not in compiled:
            programs.block.lower(spec, inputs, routing).compile()
            compiled.add(spec)
        return inputs.x, None, LayerReport()

    network.forward(parameters, from_numpy(ModelInputs(*on_host)), compile_block)


def _describe(network: Network, parameters: Parameters) -> str:
    config, pattern = network.config, parameters.pattern
    attention = f"{config.attention.kind} attention"
    if all(kind.knows_density for kind in config.attention_kinds):
        attention += f" at density {network.layer_density(pattern).mean():.3f}"
    has_other_kinds = any(not (kind.predicts or type(kind) is Dense) for kind in config.attention_kinds)
    is_dense = pattern.replaces_kinds or not (has_other_kinds or pattern.is_sparse.any())
    weights = f"step {parameters.step}" if parameters.step else "the given weights"
    return f"{weights} with {'dense attention' if is_dense else attention}"


def velocity_of(network: Network, parameters: Parameters) -> Velocity:
    """Returns the model as a function of any number of samples. Its calls share one parallel plan."""

    def velocity(tokens: Float[Array, "B N P"], timesteps: Any, conditions: Conditions) -> Float[Array, "B N P"]:
        nonlocal parameters
        if network.config.mesh.data == 1 and np.ndim(timesteps) == 1 and len(np.unique(timesteps)) == 1:
            timesteps = timesteps[:1]  # the samples then share their gates, which go into the matrices
        own = _for_step(network.config, parameters, timesteps)
        prediction, reports = network.predict(own, network.fill_mesh(ModelInputs(tokens, timesteps, conditions)))
        parameters = parameters._replace(plan=reports.plan)
        return network.mesh.replicate(prediction)[: len(tokens)]

    return velocity


def _for_step(config: RunConfig, parameters: Parameters, timesteps: Any) -> Parameters:
    """Returns the parameters with a few-step model's heads folded in, if it takes other steps than its own."""
    own, steps = config.objective.few_steps, config.sampler.steps
    if own in (0, steps):
        return parameters
    if parameters.interval_heads is None:
        raise InputError(
            f"other numbers of steps than {own} need the checkpoint of step {parameters.step}, which is gone"
        )
    grid, head = config.intervals(config.model.expert), to_device(parameters.weights.head)
    out = projection_for_step(head["out"], parameters.interval_heads, grid, steps * grid.steps // own, timesteps[0])
    return parameters._replace(weights=parameters.weights._replace(head=head | {"out": out}))


def planned_for_sampling(
    network: Network, parameters: Parameters, noise: Float[Array, "1 N P"], conditions: Conditions
) -> Parameters:
    """Returns the parameters with training's parallel plan if that applies, and else with one from the first step."""
    if not network.needs_plan(parameters):
        return parameters
    first_step = ModelInputs(noise, jnp.full(1, TIMESTEPS, jnp.float32), jax.tree.map(jnp.asarray, conditions))
    return parameters._replace(plan=replan(network, parameters, network.fill_mesh(first_step)))


def to_frames(video: Float[np.ndarray, "t y x C"], config: RunConfig, encoders: Encoders) -> Frames:
    """Returns the uint8 frames of what `generate` gave."""
    if vae := vae_of(config):
        return encoders.decode_video(vae, video, config.model.dtype)
    return np.rint((np.clip(video, -1, 1) + 1) * 127.5).astype(np.uint8)


def try_decoding(config: RunConfig, encoders: Encoders) -> None:
    """Loads and compiles any VAE, and runs it once. If it is another model, or has no room, no denoising is lost."""
    if vae := vae_of(config):
        encoders.try_decoding(vae, config.latent_size[1:], config.model.dtype)


def vae_of(config: RunConfig) -> Vae | None:
    """Returns the config's VAE, ready to load, or None for a model of pixels."""
    if not config.model.takes_latents:
        return None
    if not (source := config.encoded_data.vae):
        raise InputError("data.vae is not set, so latents cannot be decoded")
    return Vae(source).fetched()

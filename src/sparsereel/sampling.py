"""Turns prompts into frames, with a run's newest checkpoint or with a pretrained model."""

import itertools
from collections.abc import Callable, Collection, Generator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from pallas_kernels.shapes import Array, Float, Int
from sparsereel.conditions import Conditions
from sparsereel.config.pretrained import with_defaults_of, with_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.data.texts import Texts
from sparsereel.diffusion.flow import TIMESTEPS
from sparsereel.diffusion.sampler import Velocity, denoise
from sparsereel.encoders.folders import Vae
from sparsereel.encoders.interpreter import torch_python
from sparsereel.encoders.worker import Worker
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.replanning import replan
from sparsereel.engine.state import frozen_weights, new_predictors
from sparsereel.errors import InputError, no_effect
from sparsereel.geometry.token_order import from_tokens
from sparsereel.model.blocks import ModelInputs
from sparsereel.parallel.processes import barrier, is_leader, leader_first
from sparsereel.planning.exhaustion import explaining_exhaustion
from sparsereel.planning.fit import claim_memory
from sparsereel.runs.changes import check_can_sample
from sparsereel.runs.datasets import check_encoders
from sparsereel.runs.predictor_file import read_predictors
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.starting_weights import starting_weights
from sparsereel.runs.workdir import Workdir

type Frames = Int[np.ndarray, "T Y X 3"]


def sample(
    workdir: str | Path | None, prompt: str, *, seed: int | None = None, config: RunConfig | None = None
) -> Frames:
    """Returns uint8 frames from a run's newest checkpoint or, with no `workdir`, from `model.pretrained`.

    For a run, `config` may change the sampler, shift, size, attention, mesh or offload.
    `seed` chooses the noise, and is the config's by default.
    """
    if config is None:
        if workdir is None:
            raise InputError("sampling needs a work directory, or a config with model.pretrained")
        config = Workdir(workdir).read_config_for_inference()
    if workdir is None:
        config = for_pretrained(config)
    else:
        trained = Workdir(workdir).read_config()
        config = with_defaults_of(trained, config)
    (video,) = sample_videos(workdir, [(prompt, config if seed is None else config.changed({"seed": seed}))])
    with Worker() as worker:
        return to_frames(video, vae_of(config), worker)


def sample_videos(
    workdir: str | Path | None, prompts: Sequence[tuple[str, RunConfig]], given: Collection[str] = ()
) -> Generator[np.ndarray]:
    """Yields what the model gives, for `to_frames`. The configs may differ in size, seed and sampler.

    `given` has the keys that were set by name, and so must have an effect.
    """
    networks = [Network(config, training=False) for _, config in prompts]
    config = (first := networks[0]).config
    read = parameter_reader(workdir, first, given)
    check_encoders(config)
    vae_of(config)  # so that it fails now, and not after the sampling
    texts = Texts(config.model.text_length, config.model.vocabulary)
    with leader_first():
        wanted = [text for prompt, own in prompts for text in (prompt, own.sampler.negative_prompt)]
        texts.add(wanted, config.encoded_data.text_encoder)
    claim_memory(first.config, first.mesh, training=False)
    with explaining_exhaustion(first.config, first.mesh, training=False):
        parameters = read()
    barrier()  # reading the weights can take one process far longer than a first collective would wait
    for (prompt, own), network in zip(prompts, networks, strict=True):
        with explaining_exhaustion(network.config, network.mesh, training=False):
            fitted = parameters if own.grid == config.grid else network.resized(parameters)
            video = generate(network, fitted, texts, prompt, random_noise(network, own.seed), progress=is_leader())
        yield video


def for_pretrained(config: RunConfig, *, for_profile: bool = False) -> RunConfig:
    """Returns the config that runs `model.init_from` or `model.pretrained` as it is, with no new LoRA.

    It attends densely unless it has a way to select keys. Only a profile may then have a density, since it reports
    the density that it ran at.
    """
    if not (config.model.pretrained or config.model.init_from):
        raise InputError("with no work directory, sampling needs --config.model.pretrained or --config.model.init_from")
    if any(config.local_parts) and not config.model.init_from:
        raise InputError(
            f"a pretrained model has no offsets or convolutions for attention.kind={config.attention.kind}"
        )
    kind, density = config.attention.kind, config.sparsity.density
    can_select = config.predictor.init_from or (density and config.predicts and not config.selection_rule.has_weights)
    if config.predicts and not can_select:
        if density and not for_profile:
            raise no_effect(
                "sparsity.density",
                f"predictor.kind={config.predictor.kind} has yet to learn this model. Name an exported one in "
                "predictor.init_from, or use predictor.kind=pooled, which needs no training, or attention.kind=dense",
            )
        pattern = zip(config.attention.pattern, config.layers, strict=False)
        kind = ",".join("dense" if layer.kind.predicts else name for name, layer in pattern)
    # The optimizer's state is set for the memory model alone: the blocks' matrices are held in the computation's type.
    state = "compact" if config.model.dtype == "bfloat16" else "float32"
    return with_pretrained(config.changed({"lora.rank": 0, "attention.kind": kind, "optimizer.state": state}))


def parameter_reader(
    workdir: str | Path | None, network: Network, given: Collection[str] = ()
) -> Callable[[], Parameters]:
    """Returns a function that loads the model. The checks that cost little are made at once."""
    if workdir is not None:
        run = Workdir(workdir)
        check_can_sample(run, network.config)
        return lambda: read_parameters(run, network, given=given)
    config, predictors, sparsity = network.config, None, None
    parts = starting_weights(config, complete=True).parts
    assert parts is not None  # `for_pretrained` has seen to that
    if network.predicted_layers and config.predictor.init_from:
        predictors, sparsity = read_predictors(network)
    elif network.predicted_layers:
        predictors = new_predictors(config, jax.random.key(0))
        sparsity = network.stages.initial_state(len(predictors), config.model.heads)
    if sparsity is not None:
        sparsity = network.stages.for_sampling(sparsity, {*given, "sparsity.density"})
    return lambda: Parameters(frozen_weights(network, parts), predictors, sparsity)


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
    with tqdm(total=config.sampler.steps, desc="sampling", delay=1, leave=False, disable=not progress) as bar:

        def velocity(*arguments: Any) -> Array:
            result = next(velocities)(*arguments).block_until_ready()
            bar.update()
            return result

        tokens = np.asarray(denoise(velocity, noise, wanted, negative, config.sampler, config.flow.shift))
    return from_tokens(tokens, config.grid, config.model.patch)[0]  # type: ignore[arg-type, return-value]


def vae_of(config: RunConfig) -> Vae | None:
    """Returns the config's VAE, ready to decode, or None for a model of pixels."""
    if not config.model.takes_latents:
        return None
    source = config.encoded_data.vae
    if not source:
        raise InputError("data.vae is not set, so latents cannot be decoded")
    torch_python()
    return Vae(source).fetched()


def to_frames(video: Float[np.ndarray, "t y x C"], vae: Vae | None, worker: Worker) -> Frames:
    if vae:
        return worker.decode_video(vae, video)
    return np.rint((np.clip(video, -1, 1) + 1) * 127.5).astype(np.uint8)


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

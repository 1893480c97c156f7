"""Variants of the smoke config. They share its shapes, and so its compiled programs."""

import types

import jax
import numpy as np
import pytest

from sparsereel.conditions import Conditions
from sparsereel.data.batches import Batch
from sparsereel.data.texts import Texts
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine import programs
from sparsereel.engine.gradients import Accumulator, Store
from sparsereel.engine.programs import BlockInputs
from sparsereel.engine.state import abstract_state, initial_state
from sparsereel.experiments.command_line import load_config
from sparsereel.model.blocks import Positions
from sparsereel.model.parts import Parts
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.runs.restore import starting_state
from sparsereel.sampling.denoising import generate, random_noise, to_frames
from sparsereel.sparsity.pattern import NO_PATTERN
from sparsereel.training.objective_calls import loss_and_gradients
from sparsereel.training.step import learn, next_parameters

needs_eight_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices, as on a CPU")


def require_devices(count):
    """Skips the test unless a mesh of this size fits the devices: the GPUs if there are any, or else eight CPUs."""
    if jax.device_count() % count:
        pytest.skip(f"needs a multiple of {count} devices")


def flags(**settings):
    """`model__layers=2` becomes --config.model.layers=2."""
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]


def smoke(**settings):
    return load_config("smoke", flags(**settings))


def random_batch(config):
    rng, samples = np.random.default_rng(0), config.data.batch_size
    video = rng.integers(256, size=(samples, *config.latent_size, 3), dtype=np.uint8)
    text = rng.integers(config.model.vocabulary, size=(samples, config.model.text_length), dtype=np.int32)
    return Batch(video, Conditions.of_text(text))


def shaken_state(network):
    """Every weight is random: the output layer starts at zero, which would hide the others' gradients."""
    rng = np.random.default_rng(0)
    shapes = abstract_state(network).parameters(NO_PATTERN).weights

    def draw(path, leaf):
        return (path[-1].key == "scale") + rng.standard_normal(leaf.shape, np.float32) / leaf.shape[0] ** 0.5

    return initial_state(network, jax.tree.map_with_path(draw, shapes))


def assert_close(got, want, tolerance):
    """Leaf by leaf, relative to the leaf's norm. A leaf that is zero but for rounding is held to the tree's scale."""
    floor = 1e-3 * max(np.linalg.norm(leaf) for leaf in jax.tree.leaves(want))
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(np.subtract(a, b)) <= tolerance * max(np.linalg.norm(b), floor), jax.tree_util.keystr(
            path
        )


def sampled(network, state, prompt):
    """In levels of 0 to 255."""
    texts = Texts(network.config.model.text_length, network.config.model.vocabulary)
    wanted, negative = (Conditions.of_text(texts[text][None]) for text in (prompt, ""))
    video = generate(
        network.config, lambda _: (network, next_parameters(network, state)), wanted, negative, random_noise(network, 0)
    )
    return to_frames(video, network.config, None).astype(int)


def differentiated(network, parameters, batch, noise):
    """One pass's results, and its gradients."""
    inputs, target = noisy_inputs(network.model.config, batch, noise)
    prediction, backward, reports = network.vjp(parameters, inputs, offset=np.float32(0.5))
    loss, d_prediction, _ = loss_and_gradients(network.config.built_objective, prediction, target, noise)
    backward(d_prediction, into=(held := Store(network.config)))
    return types.SimpleNamespace(loss=loss, plan=reports.plan, layers=reports.layers), Parts.of(held.parts)


def step_gradients(network, state):
    """The next step's results, its gradients and their norm."""
    schedule, step = network.config.schedule, state.step + 1
    profile = schedule.wants_profile(range(step, step + 1), schedule.phase(step, state.measured))
    batch, held = random_batch(network.config), Store(network.config)
    result, norm, _ = learn(network, state, batch, Accumulator(network.config, state.step + 1, held), profile=profile)
    return result, Parts.of(held.parts), norm


def block_inputs(network, parameters, batch):
    """The first block's spec, inputs and routing, as shapes."""
    inputs, _ = noisy_inputs.eval_shape(network.model.config, batch, fixed_noise(len(batch.video), 3))
    layout = network.layout(parameters)
    x, embeddings = programs.stem.eval_shape(network.model, parameters.weights.stem, inputs, layout.placement)
    spec, routing = network.layer(parameters, 0, offset=np.float32(0))
    return spec, BlockInputs(parameters.weights.blocks[0], x, embeddings, Positions(layout.rotary)), routing


def shaken_parameters(network):
    return next_parameters(network, shaken_state(network))


def started_state(workdir, network, fingerprint):
    return starting_state(workdir, network.config, network, fingerprint)

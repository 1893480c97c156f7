"""Variants of the smoke config. They share its shapes, and so its compiled programs."""

import jax
import numpy as np
import pytest

from sparsereel.data.batches import Batch
from sparsereel.experiments.command_line import load_config
from sparsereel.model.parts import Parts
from sparsereel.training.backward import differentiate
from sparsereel.training.sinks import Hold
from sparsereel.training.state import abstract_state, initial_state
from sparsereel.training.step import batch_gradients

needs_eight_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices, as on a CPU")


def flags(**settings):
    """`model__layers=2` becomes --config.model.layers=2."""
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]


def smoke(**settings):
    return load_config("smoke", flags(**settings))


def random_batch(config):
    rng, samples = np.random.default_rng(0), config.data.batch_size
    video = rng.integers(256, size=(samples, *config.latent_size, 3), dtype=np.uint8)
    return Batch(video, rng.integers(config.model.vocabulary, size=(samples, config.model.text_length), dtype=np.int32))


def shaken_state(network):
    """Every weight is random: the output layer starts at zero, which would hide the others' gradients."""
    rng = np.random.default_rng(0)
    shapes = abstract_state(network).parameters().weights

    def draw(path, leaf):
        return (path[-1].key == "scale") + rng.standard_normal(leaf.shape, np.float32) / leaf.shape[0] ** 0.5

    state = initial_state(network, jax.tree.map_with_path(draw, shapes))
    return state._replace(sparsity=state.sparsity and network.stages.advance(state.sparsity, step=1))


def assert_close(got, want, tolerance):
    """Leaf by leaf, relative to the leaf's norm. A leaf that is zero but for rounding is held to the tree's scale."""
    floor = 1e-3 * max(np.linalg.norm(leaf) for leaf in jax.tree.leaves(want))
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(np.subtract(a, b)) <= tolerance * max(np.linalg.norm(b), floor), jax.tree_util.keystr(
            path
        )


def differentiated(network, parameters, batch, noise):
    """The pass, and its gradients."""
    result = differentiate(network, parameters, batch, noise, 0.5, held := Hold(network.config))
    return result, Parts.of(held.parts)


def step_gradients(network, state):
    """The next step's pass, its gradients and their norm."""
    result, norm = batch_gradients(network, state, random_batch(network.config), held := Hold(network.config))
    return result, Parts.of(held.parts), norm

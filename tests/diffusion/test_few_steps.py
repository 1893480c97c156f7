"""Sampling at listed noise levels, as distilled checkpoints need."""

import jax
import numpy as np
import pytest

from sparsereel.conditions import Conditions
from sparsereel.diffusion.config import SamplerConfig
from sparsereel.diffusion.flow import shifted
from sparsereel.diffusion.sampler import denoise
from sparsereel.errors import InputError
from sparsereel.experiments.command_line import load_for
from tests.training.setups import flags

NOISE, CLEAN, TEXT = jax.random.normal(jax.random.key(0), (1, 500, 40)), 0.5, Conditions.of_text(np.zeros((1, 2)))


def calls_of(config, noise=NOISE):
    """Samples with the exact velocity of a constant video, and returns each call's level and the noise in its input."""
    calls = []

    def velocity(x, timesteps, conditions):
        level = timesteps[0] / 1000
        calls.append((level, np.asarray(x - (1 - level) * CLEAN) / level))
        return (x - CLEAN) / level

    np.testing.assert_allclose(denoise(velocity, noise, TEXT, TEXT, config, shift=7), CLEAN, atol=1e-5)
    return calls


@pytest.mark.parametrize(
    ("schedule", "levels"),
    [
        ("lightx2v", shifted(np.array([1, 0.75, 0.5, 0.25]), 5)),
        ("fastwan", [1, 0.757, 0.522]),
        ("rcm", [80 / 81, 0.9338, 0.8529, 0.609]),
    ],
)
def test_a_schedule_has_its_own_levels_unshifted_and_no_guidance(schedule, levels):
    calls = calls_of(SamplerConfig(schedule=schedule, guidance=5, solver="unipc"))
    np.testing.assert_allclose([level for level, _ in calls], levels, rtol=1e-6)
    assert all(len(noise) == 1 for _, noise in calls)


def test_euler_keeps_the_first_noise_and_fresh_noise_draws_anew_from_it():
    settings = {"levels": (1.0, 0.7, 0.3), "guidance": 1}
    for _, noise in calls_of(SamplerConfig(**settings)):
        np.testing.assert_allclose(noise, NOISE, atol=1e-5)
    config = SamplerConfig(solver="fresh_noise", **settings)
    first, again, other = ([x.ravel() for _, x in calls_of(config, noise)] for noise in (NOISE, NOISE, -NOISE))
    np.testing.assert_allclose(np.cov([*first, *other[1:]]), np.eye(5), atol=0.04)
    np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler__levels": (1000, 750)}, "must fall, from at most 1"),
        ({"sampler__levels": (0.5, 0.7)}, "must fall"),
        ({"sampler__levels": (1.0, 0.0)}, "to above 0"),
        ({"sampler__levels": (1.0, 0.5), "sampler__solver": "unipc"}, "and not unipc"),
        ({"sampler__levels": (1.0, 0.5), "sampler__steps": 4}, r"sampler\.steps would have no effect"),
        ({"sampler__schedule": "rcm", "sampler__guidance": 3}, r"sampler\.guidance would have no effect"),
        ({"sampler__schedule": "rcm", "flow__shift": 3}, "are not shifted"),
        ({"sampler__schedule": "turbo"}, "lightx2v"),
    ],
)
def test_settings_that_contradict_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_for("sample", "smoke", flags(**settings))

import numpy as np
import pytest
from scipy import special, stats

from sparsereel.diffusion.flow import Noise
from sparsereel.errors import InputError
from tests.training.setups import smoke

DRAWS = np.random.default_rng(0).standard_normal(50_000)


def objective(**settings):
    return smoke(**{f"objective__{name}": value for name, value in settings.items()}).built_objective


def test_the_logits_of_the_levels_have_the_given_mean_and_spread_before_the_shift():
    logits = special.logit(objective(logit_mean=-0.5, logit_std=1.5).levels(DRAWS, shift=3)) - np.log(3)
    assert (logits.mean(), logits.std()) == pytest.approx((-0.5, 1.5), abs=0.02)


def test_uniform_levels_are_uniform():
    assert stats.kstest(objective(distribution="uniform").levels(DRAWS, shift=1), "uniform").statistic < 0.01


@pytest.mark.parametrize("distribution", ["logit_normal", "uniform"])
@pytest.mark.parametrize(("low", "high"), [(0.2, 0.7), (0.875, 1), (0, 0.5)])
def test_a_range_keeps_that_part_of_the_shifted_distribution(distribution, low, high):
    whole = objective(distribution=distribution).levels(DRAWS, shift=3)
    cut = objective(distribution=distribution, min_level=low, max_level=high).levels(DRAWS, shift=3)
    assert stats.ks_2samp(cut, whole[(low <= whole) & (whole <= high)]).statistic < 0.02


def test_a_weighting_is_the_error_of_what_it_names():
    clean, gaussian, predicted = np.random.default_rng(0).standard_normal((3, 2, 5, 4), np.float32)
    noise = Noise(np.float32([0.2, 0.9]), None)
    levels = noise.levels[:, None, None]
    noisy = (1 - levels) * clean + levels * gaussian
    errors = {"clean": noisy - levels * predicted - clean, "noise": noisy + (1 - levels) * predicted - gaussian}
    for weighting, error in errors.items():
        loss = objective(weighting=weighting).loss(predicted, gaussian - clean, noise)
        assert loss == pytest.approx(np.square(error).mean(), rel=1e-5)
    # CosMap's weights are a density over the levels.
    assert objective(weighting="cosmap").weights(np.linspace(0, 1, 10_001)).mean() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("settings", [{"min_level": 0.6, "max_level": 0.5}, {"logit_std": 0}, {"weighting": "snr"}])
def test_an_impossible_objective_is_refused(settings):
    with pytest.raises(InputError, match=f"objective.{next(iter(settings))}"):
        objective(**settings)

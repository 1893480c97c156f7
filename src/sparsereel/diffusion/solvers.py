"""Integrates the flow's ODE, following the predicted velocity from pure noise to a clean sample."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.shapes import Array
from sparsereel.diffusion.flow import TIMESTEPS, shifted

type Field = Callable[[Array, float], Array]  # (x, timestep) -> velocity

_BELOW_PURE_NOISE = 1e-6  # where UniPC starts, since the signal-to-noise ratio must have a logarithm


def even_levels(steps: int, shift: float) -> list[float]:
    """Returns the noise level of each step, evenly spaced before the shift."""
    return list(shifted(np.linspace(1, 0, steps + 1), shift)[:-1])


def noised(clean: Array | None, noise: Array, level: float) -> Array:
    """Returns the point from which a solver starts: a clean sample, or else zeros, at this noise level."""
    return _combine((level,), (noise,)) if clean is None else _combine((level, 1 - level), (noise, clean))


def euler(field: Field, noise: Array, levels: Sequence[float], clean: Array | None = None) -> Array:
    """Returns the sample that Euler's method reaches from the noise, with a step from each of these levels."""
    x = noised(clean, noise, levels[0])
    for level, next_level in itertools.pairwise((*levels, 0)):
        x = _combine((1.0, next_level - level), (x, field(x, TIMESTEPS * level)))
    return x


def fresh_noise(field: Field, noise: Array, levels: Sequence[float], clean: Array | None = None) -> Array:
    """Estimates the clean sample at each level, and noises it anew for the next, as distilled models were trained.

    The later noise follows from the first, so one seed decides it all.
    """
    x = noised(clean, noise, levels[0])
    for step, (level, next_level) in enumerate(itertools.pairwise((*levels, 0))):
        estimate = _combine((1.0, -level), (x, field(x, TIMESTEPS * level)))
        x = _combine((1 - next_level, next_level), (estimate, _later_noise(noise, step)))
    return x


@jax.jit
def _later_noise(first: Array, step: int) -> Array:
    key = jax.random.key(first.ravel()[0].view(np.uint32))
    return jax.random.normal(jax.random.fold_in(key, step), first.shape)


class _Estimate(NamedTuple):
    level: float
    clean: Array


def unipc(field: Field, x: Array, steps: int, shift: float, clean: Array | None = None, skipped: int = 0) -> Array:
    """Returns the sample that UniPC reaches from the noise `x`, or from a `clean` sample after so many `skipped` steps.

    This is order 2 in its bh2 form (Zhao et al., 2023), on the grid of diffusers 0.37 and later.
    """
    grid = np.linspace(1, 1 / TIMESTEPS, steps + 1)[:-1]
    levels = shift * grid / (1 + (shift - 1) * grid)
    levels[0] -= _BELOW_PURE_NOISE
    levels = levels[skipped:]
    x = x if clean is None else noised(clean, x, float(levels[0]))
    timesteps = np.trunc(TIMESTEPS * levels)
    recent: list[_Estimate] = []  # the newest first
    start = x  # of the last step
    for timestep, level, target in zip(timesteps, levels.astype(np.float32).tolist(), [*levels[1:], 0], strict=True):
        estimate = _Estimate(level, _combine((1.0, -level), (x, field(x, timestep))))
        start = _advance(start, recent, level, estimate.clean) if recent else x
        recent = [estimate, *recent[:1]]
        x = _advance(start, recent, float(np.float32(target))) if target else estimate.clean
    return x


def _advance(x: Array, recent: list[_Estimate], level: float, clean_there: Array | None = None) -> Array:
    """Moves `x` from the newest estimate's noise level to `level`.

    This is UniPC's predictor, or its corrector when given `clean_there`, the clean sample as estimated at `level`.
    """
    newest, *older = recent
    step = _log_snr(level) - _log_snr(newest.level)
    gain = -math.expm1(-step)
    # The weights of the other estimates' differences from the newest.
    others, weights = [estimate.clean for estimate in older], []
    back = (_log_snr(older[0].level) - _log_snr(newest.level)) / step if older else 0
    if clean_there is None:
        weights = [0.5 / back] if older else []
    elif not older:
        others, weights = [clean_there], [0.5]
    else:
        first = (1 - gain / step) / gain
        second = 2 * (0.5 - (1 - gain / step) / step) / gain
        old_weight = (first - second) / (1 - back)
        others, weights = [*others, clean_there], [old_weight / back, first - old_weight]
    scaled = [(1 - level) * gain * weight for weight in (1 - sum(weights), *weights)]
    return _combine((level / newest.level, *scaled), (x, newest.clean, *others))


def _log_snr(level: float) -> float:
    return math.log((1 - level) / level)


@jax.jit
def _combine(weights: tuple[float, ...], arrays: tuple[Array, ...]) -> Array:
    return sum((weight * array for weight, array in zip(weights[1:], arrays[1:], strict=True)), weights[0] * arrays[0])

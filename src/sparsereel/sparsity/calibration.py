"""Finds each head's tile shape, density and gain, from the error that they cause in one layer's attention."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tiles import count_runs
from sparsereel.errors import InputError
from sparsereel.geometry.token_order import Grid
from sparsereel.sparsity import first_order, raster_attention
from sparsereel.sparsity.baselines import EveryKeyRule
from sparsereel.sparsity.drop_in_arguments import GlobalTokens, call_for
from sparsereel.sparsity.layer_pattern import STRETCHES, LayerPattern
from sparsereel.sparsity.pattern import budget_for
from sparsereel.sparsity.raster_attention import ByHead, Call, Heads, Mask, orders_of
from sparsereel.sparsity.sharded_attention import for_each_query_head

DENSITIES = np.array([0.01, 0.02, 0.035, 0.06, 0.1, 0.15, 0.25, 0.4, 0.6, 1.0], np.float32)
_MOST_GAIN = 1.5  # A larger one would rest on a term that was next to nothing in calibration.


class Trials(NamedTuple):
    """Holds sums over one layer's samples, for each shape, budget and head. Those of several calls add up."""

    sums: Float[np.ndarray, "shapes budgets H 4"]  # from `error_sums`
    tiles: int

    def plus(self, other: "Trials") -> "Trials":
        if other.tiles != self.tiles:
            raise InputError(f"calibrate on videos of one size, and not of {self.tiles} and {other.tiles} tiles")
        return Trials(self.sums + other.sums, self.tiles)


def calibrate(
    q: Heads,
    k: Heads,
    v: Heads,
    *,
    grid: Grid,
    density: float | None = None,
    tolerance: float | None = None,
    global_tokens: GlobalTokens = 0,
    global_mask: Mask = None,
    scale: float | None = None,
) -> LayerPattern:
    """Returns the pattern under which one layer's `sparse_attention` is nearest to dense attention on these samples.

    Give either the heads' mean `density`, or the `tolerance` for the output's relative error. The other arguments are
    those of `sparse_attention`. It takes as long as about eight dense passes, and cannot run under `jit`.
    """
    check_limit(density, tolerance)
    trials = run_trials(q, k, v, global_mask, grid=grid, global_tokens=global_tokens, scale=scale)
    return best_pattern(trials, density, tolerance)


def check_limit(density: float | None, tolerance: float | None) -> None:
    if (density is None) == (tolerance is None) or not 0 < (density or tolerance or 0) <= 1:
        raise InputError(f"give either a density or a tolerance, in (0, 1], and not {density} and {tolerance}")


def run_trials(q: Heads, k: Heads, v: Heads, mask: Mask, **layout: Any) -> Trials:
    """Attends with every shape and budget. `layout` is the `grid`, `global_tokens` and `scale`."""
    call, heads = call_for(q, k, v, mask, density=1, **layout)
    if any(isinstance(x, jax.core.Tracer) for x in (q, k, v, mask)):
        raise InputError("calibrate needs the values of q, k and v, so call it outside jit")
    tiles = count_runs(math.prod(call.grid))
    call = call._replace(rule=EveryKeyRule(), dropped_keys="first_order", stretches=STRETCHES)
    sums = np.asarray(_trials(call, heads, mask, q, k, v), float)
    if not np.isfinite(sums).all():
        raise InputError("calibration was given a q, k or v that is not finite")
    return Trials(sums, tiles)


def best_pattern(trials: Trials, density: float | None, tolerance: float | None) -> LayerPattern:
    """Returns the pattern with the least error at this mean density, or the least density within this tolerance."""
    errors, gains = fit_gains(trials.sums)
    ladder, heads = _budgets(trials.tiles) / trials.tiles, np.arange(errors.shape[-1])
    if density is not None:  # It is rounded up to whole tiles, as `sparse_attention` rounds it.
        # Errors fall about as a power of the budget. Budgets between those tried let the heads use all the density.
        tried, ladder = (
            np.log(ladder),
            np.unique(budget_for(np.geomspace(ladder[0], 1, 64), trials.tiles)) / trials.tiles,
        )
        between = functools.partial(np.apply_along_axis, functools.partial(np.interp, np.log(ladder), tried), 1)
        floor = 1e-4 * errors.max(axis=(0, 1)) + np.finfo(float).tiny
        errors, gains = np.exp(between(np.log(np.maximum(errors, 0) + floor))), between(gains)
    steps = np.searchsorted(ladder, frontier(errors.min(axis=0), ladder))
    if density is not None:
        fits = ladder[steps].mean(axis=1) <= (1 + 1e-6) * budget_for(density, trials.tiles) / trials.tiles
        step = steps[max(fits.sum() - 1, 0)]
    else:
        allowed = (tolerance or 0) ** 2 * trials.sums[0, 0, :, -1].sum()
        step = steps[np.argmax(errors.min(axis=0)[steps, heads].sum(axis=1) <= allowed)]
    shapes = errors[:, step, heads].argmin(axis=0)
    chosen = np.array(STRETCHES)[shapes], ladder[step], gains[shapes, step, heads]
    return LayerPattern(*map(tuple, chosen), tiles=0 if tolerance is None else trials.tiles)  # type: ignore[arg-type, misc]


@jax.jit
def error_sums(dense: Heads, sparse: Heads, term: Heads) -> Float[Array, "H 4"]:
    """Returns each head's e . e, e . t, t . t and dense . dense, for the error e and a first-order term t."""
    dense, term = dense.astype(jnp.float32), term.astype(jnp.float32)
    error = dense - sparse
    pairs = (error, error), (error, term), (term, term), (dense, dense)
    return jnp.stack([(a * b).sum(axis=(0, 1, 3)) for a, b in pairs], axis=1)


def fit_gains(sums: Float[np.ndarray, "*heads 4"]) -> tuple[Float[np.ndarray, "*heads"], Float[np.ndarray, "*heads"]]:
    """Returns each head's least squared error, and the gain on the first-order term that gives it, or 1 for no term."""
    errors, aligned, terms, _ = np.moveaxis(sums, -1, 0)
    gains = np.divide(aligned, terms, out=np.ones_like(terms), where=terms > 0).clip(-_MOST_GAIN, _MOST_GAIN)
    return errors - 2 * gains * aligned + gains**2 * terms, gains.astype(np.float32)


def frontier(
    harm: Float[np.ndarray, "densities ... H"], densities: Float[np.ndarray, " densities"] = DENSITIES
) -> list[Float[np.ndarray, "... H"]]:
    """Returns the heads' best densities at each of many rising prices on their `harm`, from the least to all dense."""
    costs = densities.reshape(-1, *[1] * (harm.ndim - 1))
    gains = -np.diff(harm, axis=0) / np.diff(costs, axis=0)
    prices = np.quantile(1 / gains[gains > 0], np.linspace(0, 1, 512)) if (gains > 0).any() else np.zeros(0)
    choices = [densities[np.argmin(costs + price * harm, axis=0)] for price in (0, *prices)]
    return [*choices, np.ones_like(choices[0])]


def _budgets(tiles: int) -> np.ndarray:
    return np.unique(budget_for(DENSITIES, tiles))


@functools.partial(jax.jit, static_argnums=0)
def _trials(call: Call, heads: ByHead, mask: Mask, q: Heads, k: Heads, v: Heads) -> Float[Array, "shapes budgets H 4"]:
    k, v, count = for_each_query_head(k, q), for_each_query_head(v, q), q.shape[2]
    keys = raster_attention.with_global_keys(call, mask, (k, v), (k[:, call.video], v[:, call.video]))
    in_raster = (
        q[:, call.video],
        k[:, call.video],
        v[:, call.video],
        raster_attention.read_everything(q[:, call.video], keys, call),
    )

    def of_shape(shape: Array) -> Float[Array, "budgets H 4"]:
        own_q, own_k, own_v, dense = (orders_of(call, jnp.full(count, shape)).entering(x) for x in in_raster)
        keys, dense = raster_attention.with_global_keys(call, mask, (k, v), (own_k, own_v)), dense.astype(jnp.float32)

        def of_budget(budget: Array) -> Float[Array, "H 4"]:
            own = heads._replace(budgets=jnp.full(count, budget))
            out, shares = raster_attention.attend_in_tiles(call, own, own_q, own_k, keys)
            assert shares is not None
            term = first_order.corrected(0 * dense, raster_attention.scaled(own_q, call), own_k, own_v, shares, TILE)
            return error_sums(dense, out, term)

        at_full_density = error_sums(dense, dense, 0 * dense)[None]
        return jnp.concatenate([jax.lax.map(of_budget, _budgets(count_runs(dense.shape[1]))[:-1]), at_full_density])

    return jax.lax.map(of_shape, jnp.arange(len(STRETCHES)))

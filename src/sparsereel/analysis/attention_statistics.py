"""Measures one layer's exact attention, holding the scores of one head and one query tile at a time.

A tile is 128 consecutive queries, and a granule is a block of consecutive keys that is selected or skipped as a whole.
A query's critical keys are the most probable ones that together hold a given share of its attention.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Bool, Float, Int
from pallas_kernels.tiles import count_runs, run_means
from sparsereel.geometry.token_order import Grid, token_positions
from sparsereel.sparsity.baselines import PooledRule
from sparsereel.sparsity.mass import exact_scores, mass_by_budget, tile_mass
from sparsereel.sparsity.predictor import Predictor
from sparsereel.sparsity.rules import AttentionInputs, SelectionContext

NEAR, FAR = 5, 10  # distances on the token grid, as in DSV
_TOP_SHARE = 0.1
_DENSITIES = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)
_CUBES_A_TILE = 4


class Probe(NamedTuple):
    """Holds the settings of a measurement that are static under `jit`."""

    grid: Grid
    granule: int  # keys in a key block
    mass: float  # the share of a query's attention that its critical keys hold
    stretch: int = 1  # of the tiles

    @property
    def positions(self) -> Int[np.ndarray, "N 3"]:
        """Returns the (frame, row, column) of each token, in the order in which the layers hold them."""
        return token_positions(self.grid, self.stretch)

    @property
    def granules(self) -> int:
        return count_runs(math.prod(self.grid), self.granule)

    @property
    def budgets(self) -> Int[np.ndarray, " points"]:
        """Returns the numbers of key blocks at which the curves of kept attention mass are measured."""
        return np.unique(np.ceil(np.array(_DENSITIES) * self.granules).astype(int))


class Queries(NamedTuple):
    """Holds the queries that are measured: whole tiles, and 2 x 2 x 2 cubes of neighbouring tokens."""

    tiles: Int[Array, " S"]
    cubes: Int[Array, "cubes 8"]  # tokens; fewer where the grid has a side of 1

    @classmethod
    def draw(cls, probe: Probe, tiles: int, rng: np.random.Generator) -> "Queries":
        grid, positions = probe.grid, probe.positions
        sides = np.minimum(grid, 2)
        available = count_runs(len(positions))
        token_at = np.empty(grid, np.int32)
        token_at[tuple(positions.T)] = np.arange(len(positions))
        chosen = np.sort(rng.choice(available, min(tiles, available), replace=False))
        corners = sides * rng.integers(np.array(grid) // sides, size=(_CUBES_A_TILE * len(chosen), 1, 3))
        cubes = corners + np.array(list(itertools.product(*map(range, sides))))
        return cls(jnp.asarray(chosen), jnp.asarray(token_at[tuple(np.moveaxis(cubes, -1, 0))]))


class Statistics(NamedTuple):
    """Holds one layer's measurements, keyed by the column names of `Trace.heads` and `Trace.curves`."""

    heads: dict[str, Float[Array, " H"]]
    curves: dict[str, Float[Array, "H points"]]


def measure(
    probe: Probe,
    inputs: AttentionInputs,
    predictor: Predictor | None,
    is_sparse: bool,
    budgets: Int[Array, " H"],
    queries: Queries,
) -> Statistics:
    """Returns the attention statistics of one layer on one sample, in which head h reads `budgets[h]` key blocks."""
    by_head = (inputs.q[0].swapaxes(0, 1), inputs.k[0].swapaxes(0, 1))
    heads, by_keys = lax.map(lambda head: _measure_head(probe, head[0], head[1], queries), by_head)
    positions = _for_each_head(jnp.asarray(probe.positions, jnp.float32), inputs, predictor)
    inputs = inputs if predictor is None else predictor.in_tiles(inputs)
    mass = tile_mass(inputs.q, inputs.k, queries.tiles, probe.granule)
    rankings = {"best": mass, "nearest": _nearness(positions, queries.tiles, probe.granule)}
    context = SelectionContext(budgets=budgets, slots=probe.granules, granule=probe.granule)
    pooled = Predictor(PooledRule(), {}, context)
    for name, scorer in {"pooled": pooled, "predictor": predictor}.items():
        if scorer is not None and scorer.rule.has_scores:
            rankings[name] = scorer.scores(inputs, queries.tiles)
    kept = {name: mass_by_budget(mass, ranking) for name, ranking in rankings.items()}
    needed = jnp.minimum((kept["best"] < probe.mass).sum(-1) + 1, probe.granules)
    heads |= {"tile_sparsity": 1 - needed / probe.granules, "density": budgets / probe.granules}
    heads["mass_kept"] = kept.get("predictor", kept["best"])[jnp.arange(len(budgets)), budgets - 1]
    if is_sparse and predictor is not None and not predictor.rule.fills_budgets:
        listed = predictor.listed(inputs, queries.tiles)
        heads |= {"density": listed.mean((0, 1, 3)), "mass_kept": (mass * listed).sum(-1).mean((0, 1))}
    curves = {"single_keys": by_keys, **{name: curve[:, probe.budgets - 1] for name, curve in kept.items()}}
    return Statistics(heads, {"predictor": jnp.full_like(by_keys, jnp.nan), **curves})


def follow_query(
    probe: Probe,
    inputs: AttentionInputs,
    predictor: Predictor | None,
    is_sparse: bool,
    head: Int[Array, ""],
    token: Int[Array, ""],
) -> tuple[Float[Array, " N"], Int[Array, " N"]]:
    """Returns one query's attention probabilities, and the rank of each key's block for that query's tile, from 0.

    The ranks are the predictor's. With no predictor they follow the exact attention mass, which ranks blocks best.
    """
    places = jnp.argsort(_for_each_head(jnp.arange(inputs.q.shape[1])[:, None], inputs, predictor)[0, :, head, 0])
    tile = (places[token] // TILE)[None]
    if predictor is None:
        ranking = tile_mass(inputs.q, inputs.k, tile, probe.granule)
    else:
        ranking = predictor.scores(predictor.in_tiles(inputs), tile)
    ranks = jnp.argsort(jnp.argsort(-ranking[0, 0, head]))[places // probe.granule]
    return _probabilities(inputs.q[0, token, head][None], inputs.k[0, :, head])[0], ranks


def _measure_head(
    probe: Probe, q: Float[Array, "N D"], k: Float[Array, "N D"], queries: Queries
) -> tuple[dict[str, Float[Array, ""]], Float[Array, " points"]]:
    tokens, positions = len(k), jnp.asarray(probe.positions)
    key_budgets = np.ceil(probe.budgets / probe.granules * tokens).astype(int)

    def measure_tile(tile: Array) -> tuple[dict[str, Array], Array]:
        rows = tile * TILE + jnp.arange(TILE)
        real = rows < tokens  # the last tile may be partial
        rows = jnp.minimum(rows, tokens - 1)
        critical, cumulative = _critical_keys(_probabilities(q[rows], k), probe.mass)
        squared = jnp.square(positions[rows, None] - positions).sum(-1)
        top = cumulative[:, math.ceil(_TOP_SHARE * tokens) - 1]
        near, far = squared <= NEAR**2, squared > FAR**2
        figures = {
            "key_sparsity": 1 - jnp.minimum((cumulative < probe.mass).sum(-1) + 1, tokens) / tokens,
            "top_tenth_mass": top,
            "concentrated": top >= probe.mass,
            "near": near.mean(-1, where=critical),
            "far": far.mean(-1, where=critical),
            "near_by_chance": near.mean(-1),
            "far_by_chance": far.mean(-1),
        }
        curve = cumulative[:, key_budgets - 1].mean(0, where=real[:, None])
        return {name: by_query.mean(where=real) for name, by_query in figures.items()}, curve

    def overlap(cube: Array) -> Array:
        critical = _critical_keys(_probabilities(q[cube], k), probe.mass)[0].astype(jnp.float32)
        shared = critical @ critical.T / critical.sum(-1, keepdims=True)
        return shared.mean(where=~jnp.eye(len(cube), dtype=bool))

    figures, curve = jax.tree.map(functools.partial(jnp.mean, axis=0), lax.map(measure_tile, queries.tiles))
    return figures | {"cube_overlap": lax.map(overlap, queries.cubes).mean()}, curve


def _probabilities(q: Float[Array, "Q D"], k: Float[Array, "N D"]) -> Float[Array, "Q N"]:
    return jax.nn.softmax(exact_scores(q[None, :, None], k[None, :, None])[0, 0])


def _critical_keys(weights: Float[Array, "Q N"], mass: float) -> tuple[Bool[Array, "Q N"], Float[Array, "Q N"]]:
    """Returns a mask of each query's critical keys, and the cumulative sum of its probabilities from the largest down.

    The critical keys are the most probable ones that together hold `mass`, with any that tie.
    """
    ordered = jnp.sort(weights, descending=True, stable=False)
    cumulative = ordered.cumsum(-1)
    last = jnp.minimum((cumulative < mass).sum(-1, keepdims=True), weights.shape[-1] - 1)
    return weights >= jnp.take_along_axis(ordered, last, axis=-1), cumulative


def _for_each_head(
    x: Float[Array, "N C"], inputs: AttentionInputs, predictor: Predictor | None
) -> Float[Array, "1 N H C"]:
    """Returns some values of each token, in the order of each head's tiles."""
    x = jnp.broadcast_to(x[None, :, None], (1, len(x), inputs.q.shape[2], x.shape[1]))
    return x if predictor is None or predictor.orders is None else predictor.orders.entering(x)


def _nearness(
    positions: Float[Array, "1 N H 3"], tiles: Int[Array, " S"], granule: int
) -> Float[Array, "S 1 H granules"]:
    """Scores each key block by how near it lies to each query tile on the token grid."""
    centres, granule_centres = (run_means(positions, run)[0] for run in (TILE, granule))
    return -jnp.square(centres[tiles, None] - granule_centres).sum(-1).swapaxes(1, 2)[:, None]

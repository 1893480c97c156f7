"""The profile's figures, against the whole attention matrix in NumPy."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import softmax

from sparsereel.analysis.attention_statistics import Probe, Queries, follow_query, measure
from sparsereel.geometry.token_order import token_positions
from sparsereel.sparsity.baselines import OracleRule
from sparsereel.sparsity.predictor import Predictor
from sparsereel.sparsity.rules import AttentionInputs, SelectionContext

GRID, TOKENS, DIM = (3, 8, 15), 360, 8  # the last tile is partial
PROBE = Probe(GRID, granule=32, mass=0.8)
Q, K = 1.6 * np.random.default_rng(0).standard_normal((2, 1, TOKENS, 2, DIM), np.float32)
INPUTS = AttentionInputs(Q, K, K, None)
WEIGHTS = softmax(np.einsum("qhd,khd->hqk", Q[0], K[0], dtype=np.float64) / DIM**0.5, axis=-1)


def tiles(x, run=128):
    return np.split(x, range(run, len(x), run))


def mean_of_tiles(by_query):
    return np.mean([tile.mean(0) for tile in tiles(by_query)], axis=0)


@pytest.mark.parametrize("head", [0, 1])
def test_each_figure_follows_its_definition(head):
    queries, read = Queries.draw(PROBE, 9, np.random.default_rng(0)), np.array([3, 12])
    oracle = Predictor(OracleRule(), {}, SelectionContext(budgets=read, slots=12, granule=PROBE.granule))
    figures, curves = jax.jit(lambda inputs: measure(PROBE, inputs, oracle, True, read, queries))(INPUTS)

    weights, positions = WEIGHTS[head], token_positions(GRID)
    held = np.sort(weights)[:, ::-1].cumsum(-1)
    critical = np.argsort(np.argsort(-weights)) <= (held < 0.8).sum(-1, keepdims=True)
    distance = np.linalg.norm(positions[:, None] - positions, axis=-1)
    by_query = {
        "key_sparsity": 1 - critical.mean(-1),
        "top_tenth_mass": held[:, 35],
        "concentrated": held[:, 35] >= 0.8,
        "near": (distance <= 5).mean(-1, where=critical),
        "far": (distance > 10).mean(-1, where=critical),
        "near_by_chance": (distance <= 5).mean(-1),
        "far_by_chance": (distance > 10).mean(-1),
    }
    pairs = [pair for cube in np.asarray(queries.cubes) for pair in itertools.permutations(cube, 2)]
    mass = np.array([[granule.sum() for granule in tiles(tile.mean(0), 32)] for tile in tiles(weights)])
    best = np.sort(mass)[:, ::-1].mean(0).cumsum()
    want = {name: mean_of_tiles(values) for name, values in by_query.items()} | {
        "cube_overlap": np.mean([critical[b][critical[a]].mean() for a, b in pairs]),
        "tile_sparsity": 1 - ((best < 0.8).sum() + 1) / 12,
        "density": read[head] / 12,
        "mass_kept": best[read[head] - 1],
    }
    assert {name: float(values[head]) for name, values in figures.items()} == pytest.approx(want, abs=1e-4)

    centres, granule_centres = (np.array([x.mean(0) for x in tiles(positions, run)]) for run in (128, 32))
    nearest = np.argsort(np.linalg.norm(centres[:, None] - granule_centres, axis=-1), kind="stable")
    for name, curve in {
        "best": best,
        "predictor": best,
        "nearest": np.take_along_axis(mass, nearest, -1).mean(0).cumsum(),
        "single_keys": mean_of_tiles(held)[29::30],
    }.items():
        np.testing.assert_allclose(curves[name][head], curve[PROBE.budgets - 1], atol=1e-4, err_msg=name)


@pytest.mark.parametrize(("grid", "size"), [(GRID, 8), ((1, 9, 20), 4)])
def test_a_cube_is_neighbouring_tokens(grid, size):
    places = token_positions(grid)[Queries.draw(PROBE._replace(grid=grid), 2, np.random.default_rng(0)).cubes]
    assert all(len(np.unique(cube, axis=0)) == size and np.ptp(cube, axis=0).max() == 1 for cube in places)


def test_the_followed_query_is_its_row_of_the_matrix():
    weights, ranking = follow_query(PROBE, INPUTS, None, False, np.int32(1), np.int32(300))
    np.testing.assert_allclose(weights, WEIGHTS[1, 300], atol=1e-5)
    mass = np.array([x.sum() for x in tiles(WEIGHTS[1, 256:].mean(0), 32)])
    np.testing.assert_array_equal(ranking, (-mass).argsort().argsort().repeat(32)[: len(ranking)])

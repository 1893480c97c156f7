"""One suite for every backend of `lowrank_topk`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import block_sparse_attention, lowrank_topk
from tests.kernels.harness import running

ALL_BACKENDS = ["reference", "xla", "hopper"]
TOKENS, GRANULES = 700, 6
BUDGETS = np.array([max(1, math.ceil(share * GRANULES)) for share in (0.01, 0.5, 1)])


def make_inputs(tokens=TOKENS, tiles=GRANULES, batch=1, heads=3, rank=16):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((batch, n, heads, rank), np.float32).astype(jnp.bfloat16) for n in (tiles, tokens)]


def select(q_low, k_low, budgets, backend, slots=GRANULES, granule=128):
    with running(backend):
        return jax.device_get(lowrank_topk(q_low, k_low, budgets, slots=slots, granule=granule, backend=backend))


def assert_best(selection, q_low, k_low, budgets, granule=128):
    """No granule left out beats one chosen, in float64, by more than float32 rounding."""
    scores = np.einsum("bthr,bnhr->bhtn", q_low.astype(np.float64), k_low.astype(np.float64), optimize=True)
    scores = np.logaddexp.reduceat(scores, np.arange(0, scores.shape[-1], granule), axis=-1)
    indices, counts = selection
    assert indices.dtype == counts.dtype == np.int32
    for row in np.ndindex(counts.shape):
        assert counts[row] == min(budgets[row[1]], scores.shape[-1])
        chosen, unused = np.split(indices[row], [counts[row]])
        assert (np.diff(chosen) > 0).all() and (chosen >= 0).all() and not unused.any()
        assert scores[row][chosen].min(initial=np.inf) >= np.delete(scores[row], chosen).max(initial=-np.inf) - 1e-4


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_keeps_the_best_granules(backend):
    q_low, k_low = make_inputs()
    assert_best(select(q_low, k_low, BUDGETS, backend), q_low, k_low, BUDGETS)


@pytest.mark.parametrize("backend", ["reference", "xla", pytest.param("hopper", marks=pytest.mark.slow)])
def test_ties_go_to_the_lower_index_and_minus_infinity_loses(backend):
    q_low, k_low = (np.ones_like(x) for x in make_inputs())
    indices, _ = select(q_low, k_low, BUDGETS, backend)
    assert (indices[0] == np.array([[0] * 6, [0, 1, 2, 0, 0, 0], range(6)])[:, None]).all()
    k_low[:, :256], k_low[:, 256:384], k_low[:, 384:390] = -np.inf, np.nan, -np.inf
    indices, _ = select(q_low, k_low, np.array([1, 5, 6]), backend)
    assert (indices[0] == np.array([[4] + [0] * 5, [0, 1, 3, 4, 5, 0], range(6)])[:, None]).all()


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_padding_does_not_score(backend):
    q_low, k_low = (np.ones_like(x) for x in make_inputs())
    k_low[:, :640], k_low[:, 640:] = -1, -2  # a padded key, scoring 0, would make the last granule win
    indices, counts = select(q_low, k_low, np.array([1, 0, 5]), backend)
    assert (counts[0].T == [1, 0, 5]).all() and (indices != 5).all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "xla", "hopper"])
def test_many_tiles_and_granules_at_an_odd_rank(backend):
    q_low, k_low = make_inputs(tokens=70 * 128 - 5, tiles=66, batch=2, heads=1, rank=20)
    assert_best(select(q_low, k_low, np.array([9]), backend, slots=12), q_low, k_low, [9])


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "rank"), [(1, 16), (20000, 48), (20000, 64), (32760, 16), (9000, 128)])
def test_hopper_at_size(tokens, rank):
    tiles = -(-tokens // 128)
    q_low, k_low = make_inputs(tokens, tiles, heads=4, rank=rank)
    budgets = np.array([max(1, math.ceil(share * tiles)) for share in (0, 0.01, 0.5, 1)])
    first = select(q_low, k_low, budgets, "hopper", slots=tiles)
    assert_best(first, q_low, k_low, budgets)
    for _ in range(10):
        np.testing.assert_array_equal(select(q_low, k_low, budgets, "hopper", slots=tiles)[0], first[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "granule", "slots"), [(32760, 1, 3276), (32760, 2, 500), (32768, 16, 205)])
def test_hopper_at_size_with_fine_granules(tokens, granule, slots):
    q_low, k_low = make_inputs(tokens, tiles=70, heads=2)
    k_low[:, :, 1] = np.round(k_low[:, :, 1] / 4)  # many ties
    budgets = np.array([slots, slots // 3])
    first = select(q_low, k_low, budgets, "hopper", slots, granule)
    assert_best(first, q_low, k_low, budgets, granule)
    np.testing.assert_array_equal(select(q_low, k_low, budgets, "hopper", slots, granule)[0], first[0])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_ties_among_single_keys_go_to_the_lower_indices(backend):
    q_low, k_low = (np.ones_like(x) for x in make_inputs(heads=1))
    k_low[:, ::7], k_low[:, 1::7] = 2, np.nan
    indices, _ = select(q_low, k_low, np.array([400]), backend, slots=400, granule=1)
    ties = [key for key in range(TOKENS) if key % 7 > 1][:300]
    assert (indices == sorted([*range(0, TOKENS, 7), *ties])).all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize(("granule", "slots"), [(16, 50), (1, 40), (2, 40), (8, 40), (128, 40)])
def test_other_granules_and_spare_slots(backend, granule, slots):
    q_low, k_low = make_inputs()
    budgets = np.array([1, 17, 40])
    selection = select(q_low, k_low, budgets, backend, slots, granule)
    assert selection[0].shape == (1, 3, GRANULES, slots)
    assert_best(selection, q_low, k_low, budgets, granule)


def test_a_full_budget_gives_dense_attention():
    q_low, k_low = make_inputs()
    q, k, v = np.random.default_rng(1).standard_normal((3, 1, TOKENS, 3, 64), np.float32).astype(jnp.bfloat16)
    out = block_sparse_attention(q, k, v, *lowrank_topk(q_low, k_low, np.full(3, GRANULES), slots=GRANULES))
    with jax.default_matmul_precision("highest"):
        dense = jax.nn.dot_product_attention(*(x.astype(np.float32) for x in (q, k, v)))
    assert np.linalg.norm(out - dense) < 2**-8 * np.linalg.norm(dense)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"budgets": np.array([1, 2, 7])}, "budgets must lie in 0..6"),
        ({"budgets": np.array([1, 2])}, "one integer per head"),
        ({"slots": 0}, "slots must be 1 or more"),
        ({"k_low": np.zeros((1, TOKENS, 3, 8), jnp.bfloat16)}, "q_low must be"),
        ({"k_low": np.zeros((1, TOKENS, 3, 16), np.float32)}, "one floating type"),
        ({"granule": 3}, "granule must be one of"),
    ],
)
def test_bad_input_is_named(change, message):
    q_low, k_low = make_inputs()
    with pytest.raises(ValueError, match=message):
        lowrank_topk(**{"q_low": q_low, "k_low": k_low, "budgets": BUDGETS, "slots": GRANULES, **change})

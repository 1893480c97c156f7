import jax
import numpy as np
import pytest

from sparsereel.geometry.token_order import from_grid, from_tokens, to_grid, to_tokens, token_positions


@pytest.mark.parametrize("grid", [(1, 1, 1), (3, 5, 7), (1, 40, 9), (21, 30, 52)])
def test_every_position_appears_once(grid):
    assert sorted(map(tuple, token_positions(grid))) == list(np.ndindex(grid))


@pytest.mark.parametrize("grid", [(16, 16, 16), (21, 30, 52), (31, 22, 40)])
@pytest.mark.parametrize(("run", "longest_side"), [(128, 9), (16, 5)])
def test_runs_are_compact(grid, run, longest_side):
    positions = token_positions(grid)
    sides = np.array([np.ptp(part, axis=0) + 1 for part in np.split(positions, range(run, len(positions), run))])
    assert sides.max() <= longest_side
    assert sides.prod(axis=1).mean() < 2.5 * run


def test_a_token_holds_the_patch_at_its_position():
    video, patch, grid = np.random.default_rng(0).random((2, 6, 20, 21, 3)), (2, 2, 3), (3, 10, 7)
    tokens = to_tokens(video, patch)
    t, y, x = token_positions(grid)[150] * patch
    np.testing.assert_array_equal(tokens[1, 150], video[1, t : t + 2, y : y + 2, x : x + 3].ravel())
    np.testing.assert_array_equal(from_tokens(tokens, grid, patch), video)


def test_the_gradient_of_laying_tokens_out_puts_them_back():
    grid, (x, d_out) = (3, 9, 7), np.random.default_rng(0).standard_normal((2, 1, 189, 2), np.float32)
    d_out = d_out.reshape(1, *grid, 2)
    laid_out, pullback = jax.vjp(lambda x: to_grid(x, grid), x)
    assert np.vdot(laid_out, d_out) == pytest.approx(np.vdot(x, *pullback(d_out)), rel=1e-5)
    np.testing.assert_array_equal(*jax.vjp(from_grid, laid_out)[1](x), laid_out)

"""The exact attention that each tile of keys gets, from which the predictor learns and the profiler measures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import tile_scores
from pallas_kernels.tiles import run_lengths
from sparsereel.sparsity import mass
from tests.kernels.harness import running


def random_heads(tokens, head_dim, seed):
    return 2 * jax.random.normal(jax.random.key(seed), (2, tokens, 2, head_dim), jnp.bfloat16)


@pytest.mark.parametrize(
    ("queries", "keys", "head_dim"),
    [
        (40, 300, 64),
        pytest.param(70, 2200, 128, marks=pytest.mark.slow),
        *(pytest.param(256, 32760, head_dim, marks=pytest.mark.gpu) for head_dim in (96, 128, 256)),
    ],
)
def test_the_kernel_matches_the_reference_with_short_and_empty_tiles(queries, keys, head_dim):
    q, k = random_heads(queries, head_dim, 0), random_heads(keys, head_dim, 1)
    lengths = jnp.asarray(run_lengths(keys)).at[0].set(0).at[1].set(5)
    with running("hopper"):
        found = jax.jit(tile_scores.hopper)(q, k, lengths).block_until_ready()
    np.testing.assert_allclose(found, tile_scores.reference(q, k, lengths), rtol=1e-4, atol=1e-3)


def test_the_sampled_mass_is_the_same_on_the_kernel():
    q, k = random_heads(300, 64, 0), random_heads(300, 64, 1)
    _, queries = mass.sample_queries(300, 3, 8, np.float32(0.4))
    with running("hopper"):
        found = jax.jit(lambda: mass.sampled_mass(q, k, queries, 128))().block_until_ready()
    np.testing.assert_allclose(found, mass.sampled_mass(q, k, queries, 128, backend="xla"), atol=1e-4)

"""The first-order correction of pooled keys, against dense attention and against its definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import block_sparse_attention
from sparsereel.sparsity.attention import SparseOptions, listed_attention
from tests.training.setups import assert_close

TOKENS, DIM = 421, 8  # the last tile and the last granule are partial


def problem(granule, kept, sharpness):
    rng, granules = np.random.default_rng(0), -(-TOKENS // granule)
    q, k, noise = rng.standard_normal((3, 2, TOKENS, 2, DIM), np.float32)
    indices = rng.random((2, 2, 4, granules)).argsort(-1).astype(np.int32)
    lists = indices, np.full((2, 2, 4), round(kept * granules), np.int32)
    return (sharpness * q, k + 1, np.roll(k, 1, axis=-1) + 0.3 * noise), lists


def attend(arrays, lists, granule, corrects=True):
    options = SparseOptions("auto", granule, lists[0].shape[-1], dropped_keys="first_order" if corrects else "pooled")
    return listed_attention(*arrays, lists, options)


def by_definition(arrays, lists, granule):
    q, k, v = arrays
    out, lse = block_sparse_attention(
        *arrays, *lists, granule=granule, dropped_keys="pooled", return_lse=True, backend="reference"
    )
    granules, stride = np.split(np.arange(TOKENS), range(granule, TOKENS, granule)), max(granule // 16, 1)
    sampled = [own[::stride] for own in granules]
    keys, values = (jnp.hstack([x[:, own] - x[:, own].mean(1, keepdims=True) for own in sampled]) for x in (k, v))
    covariance = jnp.einsum("bnhd,bnhe->bhde", keys, values) / keys.shape[1]
    mean_k, sizes = jnp.stack([k[:, own].mean(1) for own in granules], axis=2), np.array(list(map(len, granules)))
    is_dropped = lists[0].argsort(-1) >= lists[1][..., None]
    for number, tile in enumerate(np.split(np.arange(TOKENS), range(128, TOKENS, 128))):
        scores = jnp.einsum("bhd,bhgd->bhg", q[:, tile].mean(1), mean_k) / DIM**0.5
        share = (is_dropped[:, :, number] * sizes * jnp.exp(scores - lse[:, tile].mean(1)[..., None])).sum(-1)
        out = out.at[:, tile].add(jnp.einsum("bh,bnhd,bhde->bnhe", share, q[:, tile], covariance) / DIM**0.5)
    return out


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("granule", [128, pytest.param(8, marks=pytest.mark.slow)])
def test_it_follows_its_definition_in_values_and_gradients(granule):
    arrays, lists = problem(granule, kept=0.5, sharpness=1)
    got, want = (
        jax.jit(jax.value_and_grad(lambda x, own=own: jnp.sin(own(x, lists, granule)).sum()))(arrays)
        for own in (attend, by_definition)
    )
    assert_close(got, want, 1e-4)


def test_it_removes_most_of_what_pooling_gets_wrong_in_diffuse_attention():
    arrays, lists = problem(16, kept=0.2, sharpness=0.3)
    dense = jax.nn.dot_product_attention(*arrays)
    corrected, pooled = (np.linalg.norm(attend(arrays, lists, 16, corrects) - dense) for corrects in (True, False))
    assert corrected < 0.4 * pooled


def test_it_changes_nothing_where_no_key_is_dropped():
    arrays, lists = problem(128, kept=1, sharpness=1)
    got, want = (
        jax.jit(jax.value_and_grad(lambda x, own=own: jnp.sin(attend(x, lists, 128, own)).sum()))(arrays)
        for own in (True, False)
    )
    assert_close(got, want, 1e-6)


def test_float16_does_not_overflow_where_the_pooled_keys_get_no_attention():
    (q, k, v), lists = problem(128, kept=1, sharpness=1)
    arrays = [jnp.asarray(x, jnp.float16) for x in (40 * q, 40 * k, 400 * v)]
    np.testing.assert_array_equal(attend(arrays, lists, 128), attend(arrays, lists, 128, corrects=False))
    assert np.isfinite(attend(arrays, lists, 128)).all()

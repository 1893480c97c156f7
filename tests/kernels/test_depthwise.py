"""Each backend of the depthwise convolution gives the reference's values and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import BackendError
from pallas_kernels.depthwise import xla
from pallas_kernels.depthwise.api import depthwise_convolution
from tests.kernels.harness import running


def problem(shape, sides, dtype):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(own), dtype) for own in (shape, (*sides, shape[-1]), shape)]


@functools.partial(jax.jit, static_argnums=0)
def results(backend, x, kernel, d_out):
    out, pullback = jax.vjp(functools.partial(depthwise_convolution, backend=backend), x, kernel)
    return [own.astype(jnp.float32) for own in (out, *pullback(d_out))]


@pytest.mark.parametrize(("capability", "run_values"), [(0, 1), (9, 250)])
def test_xla_matches_the_reference(monkeypatch, capability, run_values):
    monkeypatch.setattr(xla, "compute_capability", lambda: capability)
    monkeypatch.setattr(xla, "RUN_VALUES", run_values)
    inputs = problem((2, 4, 2, 6, 3), (3, 5, 3), jnp.float32)
    for got, want in zip(results.__wrapped__("xla", *inputs), results("reference", *inputs), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5)


@pytest.mark.parametrize(
    ("shape", "sides"),
    [
        ((1, 1, 3, 9, 128), (1, 1, 3)),
        pytest.param((2, 3, 5, 9, 256), (3, 3, 1), marks=pytest.mark.slow),
        pytest.param((2, 5, 30, 52, 768), (3, 7, 7), marks=pytest.mark.gpu),
        pytest.param((1, 4, 13, 7, 384), (3, 3, 3), marks=pytest.mark.gpu),
    ],
)
def test_hopper_matches_the_reference_to_a_rounding(shape, sides):
    inputs = problem(shape, sides, jnp.bfloat16)
    with running("hopper"):
        found = jax.block_until_ready(results("hopper", *inputs))
    for got, want in zip(found, results("reference", *inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=2**-7, atol=1e-5 * abs(want).max())


@pytest.mark.parametrize(
    ("width", "sides", "dtype", "reason"),
    [
        (96, (3, 3, 3), jnp.bfloat16, "multiples of 128"),
        (128, (3, 9, 9), jnp.bfloat16, "49 taps"),
        (128, (3, 3, 3), jnp.float32, "not float32"),
    ],
)
def test_hopper_names_what_it_cannot_take(width, sides, dtype, reason):
    x, kernel, _ = problem((1, 1, 2, 2, width), sides, dtype)
    with pytest.raises(BackendError, match=reason):
        depthwise_convolution(x, kernel, backend="hopper")


@pytest.mark.parametrize("sides", [(1, 1, 3), pytest.param((3, 7, 7), marks=pytest.mark.slow)])
def test_hopper_lowers_for_cuda(sides):
    traced = results.trace("hopper", *problem((1, 2, 5, 9, 256), sides, jnp.bfloat16))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") >= 2

"""The token-wise passes of a block, against formulas written out over whole arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import BackendError, fp8
from pallas_kernels.backends import assuming_hopper
from pallas_kernels.permutation import Permutation
from pallas_kernels.tiles import pad_to_multiple
from pallas_kernels.tokenwise.api import tokenwise
from pallas_kernels.tokenwise.operands import Projection
from sparsereel.geometry.rotary import rotary_tables
from sparsereel.model import ModelConfig, norms
from tests.kernels.harness import running

EPS = 1e-6
slow, gpu = pytest.mark.slow, pytest.mark.gpu


def error(found, wanted):
    found, wanted = (np.asarray(x, np.float32) for x in (found, wanted))
    return np.linalg.norm(found - wanted) / max(np.linalg.norm(wanted), 1e-30)


def random_arrays(batch, tokens, width):
    rng = np.random.default_rng(0)
    arrays = {name: jnp.asarray(rng.normal(0.3, 1, (batch, tokens, width)), jnp.bfloat16) for name in "xy"}
    arrays |= {name: rng.normal(size=(batch, 1, width)).astype(np.float32) for name in ("gate", "shift")}
    return arrays | {name: rng.normal(size=width).astype(np.float32) for name in ("gain", "bias")}


def fused(name, config, rotary, x, y, gate, shift, gain, bias):
    y = Projection(y, bias)
    return {
        "layer_norm": lambda: (norms.layer_norm(x, shift, gain, EPS),),
        "norm_for_branch": lambda: norms.norm_for_branch(config, x, shift, gain, products=3),
        "qk_norm": lambda: (norms.qk_norm(config, y, gain, None),),
        "rope": lambda: (norms.qk_norm(config, y, gain, rotary),),
        "add_and_norm": lambda: norms.add_and_norm(config, x, y, gate, shift, gain),
        "ungated": lambda: norms.add_and_norm(config, x, y, None, shift, gain),
    }[name]()


def written_out(name, config, rotary, x, y, gate, shift, gain, bias):
    x, y = x.astype(jnp.float32), y.astype(jnp.float32) + bias

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + EPS) * gain + shift

    q = y / jnp.sqrt((y**2).mean(-1, keepdims=True) + EPS) * gain
    pairs = q.reshape(*q.shape[:2], config.heads, -1, 2)
    turned = (pairs[..., 0] + 1j * pairs[..., 1]) * (rotary.cos[:, 1::2] + 1j * rotary.signed_sin[:, 1::2])[:, None]
    return {
        "layer_norm": (norm(x),),
        "norm_for_branch": (norm(x), norm(x), norm(x), x),
        "qk_norm": (q,),
        "rope": (jnp.stack([turned.real, turned.imag], -1).reshape(q.shape),),
        "add_and_norm": (norm(x + gate * y), x + gate * y),
        "ungated": (norm(x + y), x + y),
    }[name]


def differentiated(function, name, heads, head_dim, tokens):
    config, rotary = ModelConfig(heads=heads, head_dim=head_dim), rotary_tables((1, 1, tokens), head_dim)

    def run(arrays):
        results, pullback = jax.vjp(lambda arrays: function(name, config, rotary, **arrays), arrays)
        draws = (jax.random.normal(jax.random.key(n), x.shape, jnp.bfloat16) for n, x in enumerate(results))
        return results, pullback(tuple(d.astype(x.dtype) for d, x in zip(draws, results, strict=True)))

    return jax.jit(run)


NAMES = ["layer_norm", "norm_for_branch", "qk_norm", "rope", "add_and_norm", "ungated"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("backend", "heads", "head_dim", "tokens"),
    [
        ("xla", 3, 16, 5),
        ("hopper", 2, 128, 5),
        pytest.param("hopper", 12, 64, 35, marks=slow),
        *(pytest.param("hopper", *heads, 99, marks=gpu) for heads in ((8, 64), (2, 256), (3, 256))),
        pytest.param("hopper", 12, 128, 4099, marks=gpu),
        pytest.param("hopper", 40, 128, 1000, marks=gpu),
    ],
)
def test_values_and_gradients_match_the_formulas(name, backend, heads, head_dim, tokens):
    arrays = random_arrays(2, tokens, heads * head_dim)
    with running(backend):
        found = jax.block_until_ready(differentiated(fused, name, heads, head_dim, tokens)(arrays))
    wanted = differentiated(written_out, name, heads, head_dim, tokens)(arrays)
    assert max(jax.tree.leaves(jax.tree.map(error, found, wanted))) < 4e-3  # bfloat16's rounding


@pytest.mark.parametrize("name", NAMES)
def test_each_is_one_kernel_forward_and_one_backward(name):
    with assuming_hopper():
        traced = differentiated(fused, name, 4, 128, 40).trace(random_arrays(2, 40, 512))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 2


@pytest.mark.parametrize(
    ("backend", "heads", "head_dim", "tokens"),
    [
        ("xla", 3, 16, 5),
        ("hopper", 4, 64, 5),
        *(pytest.param("hopper", *heads, 999, marks=gpu) for heads in ((12, 128), (8, 64), (4, 64), (3, 256))),
    ],
)
def test_each_head_is_written_in_its_own_order(backend, heads, head_dim, tokens):
    sources = np.random.default_rng(0).permuted(np.tile(np.arange(tokens, dtype=np.int32), (heads, 1)), axis=1).T
    order = Permutation(sources, np.argsort(sources, axis=0).astype(np.int32))

    def in_order(_, config, rotary, y, gain, bias, **__):
        return (norms.qk_norm(config, Projection(y, bias), gain, rotary, order),)

    def gathered(*arguments, **arrays):
        (q,) = written_out(*arguments, **arrays)
        return (q.reshape(2, tokens, heads, -1)[:, sources, np.arange(heads)].reshape(q.shape),)

    arrays = random_arrays(2, tokens, heads * head_dim)
    with running(backend):
        found = jax.block_until_ready(differentiated(in_order, "rope", heads, head_dim, tokens)(arrays))
    wanted = differentiated(gathered, "rope", heads, head_dim, tokens)(arrays)
    assert max(jax.tree.leaves(jax.tree.map(error, found, wanted))) < 4e-3


def test_frozen_vectors_get_no_sums():
    arrays = random_arrays(1, 40, 256)

    def loss(x):
        return norms.layer_norm(x, arrays["shift"], arrays["gain"], EPS).astype(jnp.float32).sum()

    with assuming_hopper():
        assert "x256xf32>" not in backward_results(jax.jit(jax.grad(loss)).trace(arrays["x"]))


def backward_results(traced):
    calls = [
        line for line in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines() if "@mosaic_gpu" in line
    ]
    (backward,) = (line for line in calls if "layer_norm_backward" in line)
    return backward.rpartition("->")[2]


def test_the_kernel_runs_under_vmap():
    arrays = random_arrays(2, 5, 256)
    norm = functools.partial(norms.layer_norm, shift=arrays["shift"], gain=arrays["gain"], eps=EPS)
    both = jnp.stack([arrays["x"], arrays["y"]])
    with running("hopper"):
        found = jax.block_until_ready(jax.jit(jax.vmap(norm))(both))
    assert error(found, jnp.stack([norm(x) for x in both])) < 1e-3


def test_a_named_backend_that_cannot_run_says_why():
    with assuming_hopper(), pytest.raises(BackendError, match="multiples of 256"):
        tokenwise(lambda x: (x,), jnp.ones((1, 4, 384), jnp.bfloat16), name="copy", dtype="bfloat16", backend="hopper")


@pytest.mark.parametrize(
    ("backend", "tokens", "width"), [("xla", 9, 48), ("hopper", 5, 256), pytest.param("hopper", 999, 8960, marks=gpu)]
)
def test_quantised_results_and_gradients_are_within_fp8s_rounding_at_any_size_of_token(backend, tokens, width):
    sizes = 10.0 ** np.linspace(-6, 6, tokens, dtype=np.float32)[None]
    arrays = random_arrays(1, tokens, width)
    x, d_y = (pad_to_multiple(arrays[name], fp8.TOKEN_UNIT, axis=1) for name in "xy")

    @jax.jit
    def run():
        def double(x):
            options = {"name": "double", "dtype": "bfloat16", "in_fp8": [0], "backend": backend}
            return tokenwise(lambda x: (2 * x,), x, **options)[0]

        y, pullback = jax.vjp(double, fp8.Scaled.of(x, jnp.asarray(sizes), fp8.FP8))
        return y, *pullback(fp8.Scaled(jnp.zeros_like(y.values), jnp.asarray(sizes), d_y))

    with running(backend):
        y, d_x = jax.block_until_ready(run())
    assert y.values.dtype == d_x.carrier.dtype == fp8.FP8
    for values, scales, wanted in ((y.values, y.scales, x), (d_x.carrier, d_x.scales, d_y)):
        assert values.shape == x.shape and not np.asarray(values[:, tokens:], np.float32).any()
        found = np.asarray(values[:, :tokens], np.float32) * np.asarray(scales / sizes)[..., None]
        assert max(map(error, found[0], 2 * np.asarray(wanted[0]))) < 0.04

"""`sparse_attention` and `SparseAttention`, against `jax.nn.dot_product_attention` and a reference in NumPy."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy.special import softmax

from sparsereel.errors import InputError
from sparsereel.sparsity import SparseAttention, sparse_attention, token_positions
from tests.training.setups import needs_eight_devices

GRID = (3, 11, 13)  # the last of its four tiles is partial
VIDEO = 3 * 11 * 13


def inputs(global_tokens=0, heads=4, key_heads=2, dim=16, grid=GRID, batch=2, dtype=jnp.float32):
    rng, tokens = np.random.default_rng(0), global_tokens + int(np.prod(grid))
    return [jnp.asarray(rng.standard_normal((batch, tokens, h, dim)), dtype) for h in (heads, key_heads, key_heads)]


def with_gradients(attend, q, k, v):
    out, backward = jax.vjp(attend, q, k, v)
    return out, *backward(jnp.cos(jnp.arange(out.size, dtype=jnp.float32)).reshape(out.shape).astype(out.dtype))


def assert_all_close(got, want, tolerance=1e-5):
    for a, b in zip(got, want, strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        assert a.shape == b.shape and np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize(("global_tokens", "key_heads", "scale"), [(0, 4, None), (5, 2, 0.4), (130, 1, None)])
def test_at_full_density_it_is_dense_attention_in_values_and_gradients(global_tokens, key_heads, scale):
    arrays = inputs(global_tokens, key_heads=key_heads)
    sparse = functools.partial(sparse_attention, grid=GRID, density=1, global_tokens=global_tokens, scale=scale)
    dense = functools.partial(jax.nn.dot_product_attention, scale=scale)
    assert_all_close(*(jax.jit(with_gradients, static_argnums=0)(attend, *arrays) for attend in (sparse, dense)))


@pytest.mark.parametrize("dropped_keys", ["pooled", "ignored"])
def test_each_tile_reads_the_global_tokens_and_its_best_tiles(dropped_keys):
    q, k, v = inputs(5, heads=1, key_heads=1, batch=1)
    options = {"grid": GRID, "density": 0.5, "global_tokens": 5, "scale": 0.4, "dropped_keys": dropped_keys}
    got = sparse_attention(q, k, v, **options)[0, :, 0]

    q, k, v = (np.asarray(x[0, :, 0], np.float64) for x in (q, k, v))
    tiles = np.split(5 + np.ravel_multi_index(token_positions(GRID).T, GRID), [128, 256, 384])
    sizes, want = np.array([len(tile) for tile in tiles]), softmax(0.4 * q @ k.T, axis=-1) @ v
    mean_k, mean_v = (np.array([x[tile].mean(0) for tile in tiles]) for x in (k, v))
    for tile in tiles:
        ranked = np.argsort(-(0.4 * mean_k @ q[tile].mean(0) + np.log(sizes)))
        read = np.concatenate([np.arange(5), *(tiles[best] for best in ranked[:2])])
        pooled = ranked[2:] if dropped_keys == "pooled" else ranked[:0]
        scores = np.hstack([0.4 * q[tile] @ k[read].T, 0.4 * q[tile] @ mean_k[pooled].T + np.log(sizes[pooled])])
        want[tile] = softmax(scores, axis=-1) @ np.vstack([v[read], mean_v[pooled]])
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_the_first_order_term_brings_it_nearer_to_dense_attention_with_global_tokens_and_a_scale():
    q, k, _ = inputs(5)
    v, options = jnp.roll(k, 1, axis=-1), {"grid": GRID, "density": 0.25, "global_tokens": 5, "scale": 0.1}
    dense = jax.nn.dot_product_attention(q, k, v, scale=0.1)
    corrected, pooled = (
        np.linalg.norm(sparse_attention(q, k, v, dropped_keys=own, **options) - dense)
        for own in ("first_order", "pooled")
    )
    assert corrected < 0.6 * pooled


HALF = functools.partial(sparse_attention, grid=GRID, density=0.5, global_tokens=5)


def test_it_runs_under_vmap():
    arrays = inputs(5)
    mapped = jax.vmap(lambda *arrays: HALF(*(x[None] for x in arrays))[0])
    assert_all_close(*(jax.jit(with_gradients, static_argnums=0)(attend, *arrays) for attend in (mapped, HALF)))


@needs_eight_devices
def test_it_runs_under_shard_map_over_samples_and_heads():
    arrays, spec = inputs(5), jax.P("data", None, "heads")
    mesh = jax.make_mesh((2, 2), ("data", "heads"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    sharded = jax.shard_map(HALF, mesh=mesh, in_specs=(spec,) * 3, out_specs=spec)
    assert_all_close(*(jax.jit(with_gradients, static_argnums=0)(attend, *arrays) for attend in (sharded, HALF)))


@pytest.mark.gpu
@pytest.mark.parametrize("transform", ["jit", "vmap", "shard_map"])
def test_on_a_hopper_gpu_it_runs_on_the_kernels(transform):
    grid = (5, 18, 23)
    arrays = inputs(77, dim=128, grid=grid, dtype=jnp.bfloat16)

    def transformed(density):
        attend = functools.partial(sparse_attention, grid=grid, density=density, global_tokens=77, scale=0.1)
        if transform == "vmap":
            return jax.vmap(lambda *arrays: attend(*(x[None] for x in arrays))[0])
        mesh = jax.make_mesh((1,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
        if transform == "shard_map":
            return jax.shard_map(attend, mesh=mesh, in_specs=(jax.P("data"),) * 3, out_specs=jax.P("data"))
        return attend

    run, exact = jax.jit(with_gradients, static_argnums=0), [x.astype(jnp.float32) for x in arrays]
    want = run(functools.partial(jax.nn.dot_product_attention, scale=0.1), *exact)
    with jax.default_matmul_precision("default"):
        assert "mosaic_gpu" in run.lower(transformed(0.25), *arrays).as_text()
        assert_all_close(run(transformed(1), *arrays), want, tolerance=1e-2)
        assert all(jnp.isfinite(x).all() for x in run(transformed(0.25), *arrays))


def test_the_modules_predictor_learns_which_keys_matter_and_touches_no_other_gradient():
    # Each tile's queries point at the keys of the next tile.
    tile = np.empty(VIDEO, int)
    tile[np.ravel_multi_index(token_positions(GRID).T, GRID)] = np.arange(VIDEO) // 128
    q, k, v = inputs(heads=2, batch=1)
    q, k = (0.3 * x + 4 * np.eye(16, dtype=np.float32)[(tile + shift) % 4, None] for x, shift in ((q, 1), (k, 0)))
    module = SparseAttention(2, 16, density=0.25, rank=4, dropped_keys="ignored", rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(module, optax.adam(3e-2), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer, key):
        loss, (own, d_q) = nnx.value_and_grad(lambda m, q: m.loss(q, k, grid=GRID, key=key), argnums=(0, 1))(module, q)
        optimizer.update(module, own)
        return loss, abs(d_q).max()

    losses, leaks = np.transpose([step(module, optimizer, key) for key in jax.random.split(jax.random.key(0), 40)])
    assert losses[-1] < 0.1 * losses[0] and not leaks.any()
    out, gradients = nnx.value_and_grad(lambda m: m(q, k, v, grid=GRID).sum())(module)
    assert np.isfinite(out) and not any(x.any() for x in jax.tree.leaves(gradients))
    assert_all_close([module(q, k, v, grid=GRID)], [jax.nn.dot_product_attention(q, k, v)], tolerance=0.25)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (3, 11, 12)}, "make 396 tokens, and q has 429"),
        ({"grid": (33, 13)}, "three positive, static sizes"),
        ({"density": 0}, r"density must lie in \(0, 1\]"),
        ({"global_tokens": -1}, "whole number of 0 or more"),
        ({"dropped_keys": "mean"}, "one of first_order, pooled, ignored"),
        ({"scale": -1.0}, "scale must be positive"),
        ({"q": np.zeros((2, VIDEO, 3, 16), "f")}, "3 heads must be a multiple of the 2"),
        ({"v": np.zeros((2, VIDEO, 2, 16), "e")}, "one floating type"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(InputError, match=message):
        sparse_attention(**dict(zip("qkv", inputs(), strict=True)) | {"grid": GRID, "density": 0.5} | change)


def test_it_leaves_the_rest_of_the_process_alone():
    program = """
import logging, os, signal, sys, threading, warnings
import flax.nnx, jax
from jax._src.interpreters import mlir
from jax._src import xla_bridge

def process():
    rules = dict(mlir._lowerings), {name: dict(own) for name, own in mlir._platform_specific_lowerings.items()}
    hooks = sys.unraisablehook, sys.excepthook, threading.excepthook, signal.getsignal(signal.SIGINT)
    return rules, (hooks, dict(os.environ), dict(jax.config.values), list(logging.root.handlers))

import jax.experimental.pallas.mosaic_gpu, jax.experimental.pallas.triton
(common, by_platform), before = process()
from sparsereel.sparsity import sparse_attention
assert not xla_bridge.backends_are_initialized()
assert not {"orbax", "av", "absl.app", "torch"} & sys.modules.keys()
assert process()[1] == before
x = jax.numpy.ones((1, 256, 1, 8))
before = process()[1]
sparse_attention(x, x, x, grid=(1, 16, 16), density=0.5)
(now_common, now_by_platform), after = process()
assert after == before and common.items() <= now_common.items()
assert all(own.items() <= now_by_platform[name].items() for name, own in by_platform.items())
"""
    subprocess.run([sys.executable, "-c", program], check=True)

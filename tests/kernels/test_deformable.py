import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import BackendError, deformable_attention, tiled_deformable_attention
from pallas_kernels.deformable import chunks
from tests.kernels.harness import ON_HOPPER, running

FORMS = {"published": deformable_attention, "tiled": tiled_deformable_attention}
both_forms = pytest.mark.parametrize("form", FORMS)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def offsets_shape(form, grid, window, batch=2, heads=2):
    if form == "published":
        return batch, *grid, heads, math.prod(window), 3
    return batch, grid[0], -(-grid[1] // 8), -(-grid[2] // 8), heads, window[0], 2


def problem(form, grid, window, spread=2.0, dtype=np.float32, dim=8):
    rng = np.random.default_rng(0)
    q, k, v, d_out = rng.standard_normal((4, 2, *grid, 2, dim), np.float32).astype(dtype)
    # In 64ths, which add to a position exactly: the gradient jumps at whole tokens, and some points lie on them.
    offsets = np.round(64 * spread * rng.standard_normal(offsets_shape(form, grid, window), np.float32)) / 64
    return q, k, v, offsets, d_out


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def solve(form, backend, window, q, k, v, offsets, d_out):
    out, pullback = jax.vjp(functools.partial(FORMS[form], window=window, backend=backend), q, k, v, offsets)
    return [x.astype(jnp.float32) for x in (out, *pullback(d_out))]


def assert_matches(got, want, tolerance=1e-5):
    for name, a, b in zip(("out", "dq", "dk", "dv", "d_offsets"), got, want, strict=True):
        assert np.linalg.norm(a - b) <= tolerance * max(np.linalg.norm(b), np.linalg.norm(want[0])), name


CASE = (3, 10, 9), (3, 3, 5)


@both_forms
@pytest.mark.parametrize(
    ("grid", "window", "spread"),
    [
        (*CASE, 2),
        (*CASE, 0),
        (*CASE, 1e30),
        slow((1, 2, 3), (3, 7, 7), 2),
        slow((4, 17, 8), (3, 7, 7), 5),
        slow((1, 1, 1), (1, 1, 1), 1),
        slow((2, 9, 20), (5, 1, 11), 3),
    ],
)
def test_values_and_gradients_match_the_reference(form, grid, window, spread):
    inputs = problem(form, grid, window, spread)
    assert_matches(solve(form, "xla", window, *inputs), solve(form, "reference", window, *inputs))


@both_forms
@pytest.mark.parametrize("backend", ["xla", "reference"])
@pytest.mark.parametrize("shift", [(0, 0), (2, -5)])
def test_whole_offsets_give_neighbourhood_attention(form, backend, shift):
    grid, window = CASE
    q, k, v, offsets, d_out = problem(form, grid, window, spread=0)
    offsets[..., -2:] = shift
    want = np.zeros_like(q)
    for centre in np.ndindex(grid):
        axes = zip(np.add(centre, (0, *shift)), window, grid, strict=True)
        points = itertools.product(*(np.clip(c + np.arange(w) - w // 2, 0, n - 1) for c, w, n in axes))
        keys, values = np.stack([(k[:, *point], v[:, *point]) for point in points], axis=1)
        weights = np.exp((q[:, *centre] * keys).sum(-1, keepdims=True) / 8**0.5)
        want[:, *centre] = (weights * values).sum(0) / weights.sum(0)
    np.testing.assert_allclose(solve(form, backend, window, q, k, v, offsets, d_out)[0], want, atol=1e-5)


@pytest.mark.slow
@both_forms
def test_infinite_offsets_reach_the_border(form):
    q, k, v, offsets, d_out = problem(form, *CASE)
    far, infinite = (
        solve(form, "xla", CASE[1], q, k, v, np.copysign(np.float32(size), offsets), d_out) for size in (99, np.inf)
    )
    assert_matches(infinite, far, 0)
    assert not infinite[-1].any()


@pytest.mark.slow
@both_forms
def test_chunks_that_do_not_divide_the_items(form, monkeypatch):
    grid, window = (1, 9, 11), (1, 3, 3)  # a shape of its own, since programs are cached
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 3000)
    inputs = problem(form, grid, window)
    assert_matches(solve(form, "xla", window, *inputs), solve(form, "reference", window, *inputs))


@pytest.mark.slow
@both_forms
def test_bfloat16(form):
    inputs = problem(form, *CASE, dtype=jnp.bfloat16, dim=64)
    exact = solve(form, "reference", CASE[1], *(x.astype(np.float32) for x in inputs))
    assert_matches(solve(form, "xla", CASE[1], *inputs), exact, 2**-7)


@pytest.mark.parametrize(
    ("grid", "window", "dim", "spread"),
    [
        ((2, 5, 7), (1, 3, 7), 64, 1),
        slow((1, 9, 8), (3, 7, 7), 128, 3),
        slow((1, 3, 2), (1, 1, 1), 96, 1),
        slow((2, 5, 7), (1, 3, 7), 64, 1e30),
        slow((1, 3, 18), (1, 1, 11), 64, 5),
        *(pytest.param((3, 19, 21), (3, 7, 7), dim, 4, marks=pytest.mark.gpu) for dim in (64, 96, 128)),
    ],
)
def test_hopper_matches_the_reference(grid, window, dim, spread):
    q, k, v, offsets, d_out = problem("tiled", grid, window, spread, jnp.bfloat16, dim)
    inputs = [x if ON_HOPPER else x[:1, :, :, :, :1] for x in (q, k, v, offsets, d_out)]  # the interpreter is slow
    with running("hopper"):
        got = jax.block_until_ready(solve("tiled", "hopper", window, *inputs))
    with jax.default_device(jax.devices("cpu")[0]):  # a GPU's deterministic scatter would take minutes
        want = solve("tiled", "reference", window, *(x.astype(np.float32) for x in inputs))
    assert_matches(*jax.device_get((got, want)), 2**-7)


@pytest.mark.slow
@pytest.mark.parametrize("gradient", [1e-20, 1e20, 0])
def test_hopper_takes_gradients_far_outside_float16(gradient):
    q, k, v, offsets, d_out = (x[:1, :, :, :, :1] for x in problem("tiled", (1, 9, 8), (1, 7, 7), dim=64))
    q, k, v, d_out = (x.astype(jnp.bfloat16) for x in (q, k, v, gradient * d_out))
    with running("hopper"):
        got = jax.device_get(solve("tiled", "hopper", (1, 7, 7), q, k, v, offsets, d_out))
    want = solve("tiled", "reference", (1, 7, 7), *(x.astype(np.float32) for x in (q, k, v, offsets, d_out)))
    assert_matches(*([x[0], *(np.float64(d) / (gradient or 1) for d in x[1:])] for x in (got, want)), 2**-7)


def lowered(**changes):
    traced = solve.trace("tiled", "hopper", CASE[1], *problem("tiled", *CASE, **changes))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("dtype", "dim"), [(jnp.bfloat16, 128), slow(jnp.bfloat16, 96), slow(jnp.float16, 64)])
def test_hopper_lowers_for_cuda(dtype, dim):
    assert "custom_call @mosaic_gpu" in lowered(dtype=dtype, dim=dim)


def test_hopper_says_why_it_cannot_run():
    with pytest.raises(BackendError, match="bfloat16 or float16, not float32"):
        lowered(dim=128)
    with pytest.raises(BackendError, match=r"head sizes .* not 8"):
        lowered(dtype=jnp.bfloat16)
    with pytest.raises(BackendError, match="in no set order"):
        inputs = problem("tiled", *CASE, dtype=jnp.bfloat16, dim=64)[:4]
        tiled_deformable_attention(*inputs, window=CASE[1], backend="hopper", deterministic=True)


@pytest.mark.slow
@both_forms
def test_memory_is_linear_with_a_small_constant(form):
    def working_bytes(frames):
        grid, window = (frames, 64, 64), (3, 7, 7)
        q = jax.ShapeDtypeStruct((1, *grid, 2, 128), np.float32)
        offsets = jax.ShapeDtypeStruct(offsets_shape(form, grid, window, batch=1), np.float32)
        compiled = solve.lower(form, "xla", window, q, q, q, offsets, q).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    vectors_a_token = (working_bytes(160) - working_bytes(16)) / (144 * 64 * 64 * 2 * 128 * 4)
    assert vectors_a_token < 16


@both_forms
def test_bad_inputs(form):
    q, k, v, offsets, _ = problem(form, *CASE)
    attend = functools.partial(FORMS[form], window=CASE[1])
    for message, arguments in {
        "share one shape": (q, k[:, 1:], v, offsets),
        "one floating type": (q, k.astype(np.float16), v, offsets),
        r"offsets must be floating, \[batch, frames": (q, k, v, offsets[..., :1]),
        "got int32": (q, k, v, offsets.astype(np.int32)),
    }.items():
        with pytest.raises(ValueError, match=message):
            attend(*arguments)
    for window in (3, (3, 3), (2, 3, 3), (3, -1, 3), (3.0, 3, 3)):
        with pytest.raises(ValueError, match="three odd, positive sides"):
            attend(q, k, v, offsets, window=window)
    with pytest.raises(BackendError, match="no backend 'fast'"):
        attend(q, k, v, offsets, backend="fast")

"""The drop-in with padded text, sharded inputs, and a calibrated pattern for each head."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from sparsereel.errors import InputError
from sparsereel.sparsity import LayerPattern, SparseAttention, calibrate, sparse_attention
from tests.sparsity.test_drop_in import GRID, VIDEO, assert_all_close, inputs, with_gradients
from tests.training.setups import needs_eight_devices

MIXED = LayerPattern(stretches=(1, 1 / 16, 4, 16), densities=(0.25, 0.5, 1, 0.5), gains=(0, 1, 0.5, -0.5))
LONG = (16, 8, 16)


def test_padded_text_on_either_side_is_masked_as_dense_attention_masks_it():
    mask = np.random.default_rng(0).random((2, 140)) < [[0.95], [0]]
    whole = np.hstack([mask[:, :5], np.ones((2, VIDEO), bool), mask[:, 5:]])[:, None, None]
    ours = functools.partial(sparse_attention, grid=GRID, density=1, global_tokens=(5, 135), global_mask=mask)
    dense = functools.partial(jax.nn.dot_product_attention, mask=whole)
    with jax.default_matmul_precision("highest"):
        assert_all_close(*(with_gradients(attend, *inputs(140)) for attend in (ours, dense)))


def test_padding_has_no_effect_on_a_sparse_result():
    q, k, v = inputs(9)
    padded = [x.at[:, -4:].set(jnp.nan) for x in (k, v)]
    mask = np.tile(np.arange(9) < 5, (2, 1))
    got = sparse_attention(q, *padded, grid=GRID, pattern=MIXED, global_tokens=(0, 9), global_mask=mask)
    want = sparse_attention(*(x[:, :-4] for x in (q, k, v)), grid=GRID, pattern=MIXED, global_tokens=(0, 5))
    assert_all_close([got[:, :-4]], [want])


def test_each_head_follows_its_own_pattern_in_values_and_gradients():
    def apart(q, k, v):
        patterns = (LayerPattern(*zip(own)) for own in zip(MIXED.stretches, MIXED.densities, MIXED.gains, strict=True))
        heads = zip(*(jnp.split(x, 4, axis=2) for x in (q, k, v)), patterns, strict=True)
        return jnp.concatenate([sparse_attention(*own, grid=GRID, pattern=pattern) for *own, pattern in heads], axis=2)

    together, arrays = functools.partial(sparse_attention, grid=GRID, pattern=MIXED), inputs(key_heads=4)
    assert_all_close(with_gradients(together, *arrays), with_gradients(apart, *arrays))
    assert_all_close([together(*arrays)[:, :, 2]], [jax.nn.dot_product_attention(*arrays)[:, :, 2]], 1e-3)


def three_kinds_of_head(seed, grid=LONG):
    """The first attends within its frame, the second follows its place through time, and the third is nearly even."""
    rng = np.random.default_rng(seed)
    by_frame, by_place = (rng.standard_normal((*shape, 32)) for shape in ((grid[0], 1, 1), (1, *grid[1:])))
    features = [np.broadcast_to(x, (*grid, 32)) for x in (1.3 * by_frame, 1.3 * by_place, np.zeros(32))]
    base = np.stack(features, axis=-2).reshape(1, -1, 3, 32)
    q, k = jnp.float32(base + 0.3 * rng.standard_normal((2, *base.shape)))
    return q, k, jnp.float32(rng.normal(size=base.shape)).at[:, :, 2].set(k[:, :, 2])


def error(arrays, grid=LONG, **options):
    dense = jax.nn.dot_product_attention(*arrays)
    return np.linalg.norm(sparse_attention(*arrays, grid=grid, **options) - dense) / np.linalg.norm(dense)


def test_calibration_finds_each_heads_shape_and_beats_cubes_on_another_sample():
    pattern = calibrate(*three_kinds_of_head(0), grid=LONG, density=0.125)
    assert pattern.stretches[0] < 1 < pattern.stretches[1] and pattern.density <= 0.125
    assert pattern.gains[2] == pytest.approx(1, abs=0.25)
    assert error(three_kinds_of_head(1), pattern=pattern) < error(three_kinds_of_head(1), density=0.125) / 3


def test_a_tolerance_is_met_and_its_saved_pattern_serves_a_smaller_video(tmp_path):
    loose, strict = (calibrate(*three_kinds_of_head(0), grid=LONG, tolerance=own) for own in (0.05, 0.005))
    assert loose.density < strict.density and error(three_kinds_of_head(0), pattern=strict) <= 0.005
    for pattern in (strict, loose):
        pattern.save(tmp_path / "pattern.json")
    assert LayerPattern.load(tmp_path / "pattern.json") == loose
    assert error(three_kinds_of_head(1, (8, 8, 16)), (8, 8, 16), pattern=loose) <= 0.05


def test_a_pattern_neither_reads_nor_replaces_another_file(tmp_path):
    (file := tmp_path / "notes.json").write_text("[1]")
    for use in (LayerPattern.load, MIXED.save):
        with pytest.raises(InputError, match="is not a file of patterns"):
            use(file)
    assert file.read_text() == "[1]"
    file.write_text(json.dumps({"format": "sparsereel-pattern", "format_version": 2}))
    with pytest.raises(InputError, match="needs a newer sparsereel"):
        LayerPattern.load(file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a density or a pattern"),
        ({"pattern": LayerPattern((1,), (0.5,), (0,))}, "for a layer of 1 heads, and q has 4"),
        ({"density": 0.5, "global_mask": np.ones((2, VIDEO), bool)}, r"global_mask must be bool .* \(2, 0\)"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        sparse_attention(*inputs(), grid=GRID, **options)


@needs_eight_devices
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("learned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_under_plain_jit_sharded_samples_and_heads_stay_on_their_devices(axis_type, learned):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)
    mask, arrays = np.arange(5) < np.array([[2], [4]]), inputs(5)
    attend = functools.partial(sparse_attention, grid=GRID, pattern=MIXED, global_tokens=5, global_mask=mask)
    if learned:
        attend = functools.partial(SparseAttention(4, 16, density=0.5, global_tokens=5, rngs=nnx.Rngs(0)), grid=GRID)

    @jax.jit
    def both_passes(*arrays):
        out, backward = jax.vjp(attend, *arrays)
        return out, *backward(out)

    sharded = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("data", None, "model")))
    want = both_passes(*arrays)
    with jax.set_mesh(mesh):
        compiled = both_passes.lower(*sharded).compile()
    assert not any(name in compiled.as_text() for name in ("all-gather", "all-to-all", "all-reduce"))
    assert_all_close(compiled(*sharded), want)
    assert_all_close([jax.jit(jax.vmap(attend))(*(x[None] for x in sharded))[0]], want[:1])

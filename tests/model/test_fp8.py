"""A block whose products are in FP8, against the same block in bfloat16. A CPU runs the same arithmetic, slowly."""

import dataclasses
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from pallas_kernels import fp8
from sparsereel.engine.precision import cast_matrices, quantise_matrices
from sparsereel.geometry.rotary import rotary_tables
from sparsereel.model import LoraConfig, ModelConfig
from sparsereel.model.blocks import Block, Embeddings, Positions
from sparsereel.model.lora import with_frozen_base
from sparsereel.model.parts import bind, draw_weights
from tests.kernels.test_tokenwise import error

SMALL = ModelConfig(layers=1, heads=2, head_dim=32, ffn_dim=128)
WAN = ModelConfig(layers=1, heads=12, ffn_dim=8960)
SIZES = [(SMALL, 70), pytest.param(WAN, 4104, marks=pytest.mark.gpu)]


def block_weights(config, lora):
    _, weights, _ = draw_weights(config, jax.random.key(0), [None], lora)
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + rng.normal(0, 0.2 * config.width**-0.5, x.shape).astype(np.float32), weights)


def block_pass(config, lora, tokens):
    """Returns a jitted function from a block's weights to its update of the tokens, and all the gradients."""
    keys, width = iter(jax.random.split(jax.random.key(1), 4)), config.width
    x, d_y = (jax.random.normal(next(keys), (2, tokens, width), jnp.bfloat16) for _ in range(2))
    modulation, text = (jax.random.normal(next(keys), shape) for shape in ((2, 1, 6, width), (2, 24, width)))
    positions = Positions(rotary_tables((1, 1, tokens), config.head_dim))

    def run(weights, x, embeddings):
        weights = with_frozen_base(weights) if lora.rank else weights
        return bind(Block, config, weights, None, lora)(x, embeddings, positions)[0].astype(jnp.float32) - x

    def both(weights):
        y, pullback = jax.vjp(run, weights, x, Embeddings(None, 0.5 * modulation, text))
        return y, pullback(1e-6 * d_y.astype(jnp.float32))  # as small as a mean loss makes it

    return jax.jit(both)


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 16])
@pytest.mark.parametrize(("config", "tokens"), SIZES)
def test_the_output_and_every_gradient_are_near_bfloat16s(config, tokens, rank):
    lora = LoraConfig(rank=rank)
    weights = block_weights(config, lora)
    (y, (d_weights, *d_inputs)), (wanted_y, (wanted_weights, *wanted_inputs)) = (
        block_pass(own, lora, tokens)(weights) for own in (dataclasses.replace(config, fp8=True), config)
    )
    assert 0.01 < error(y, wanted_y) < 0.09
    assert max(jax.tree.leaves(jax.tree.map(error, d_inputs, wanted_inputs))) < 0.15
    errors = traverse_util.flatten_dict(jax.tree.map(error, d_weights, wanted_weights), sep=".")
    errors.pop("cross_attention.key.bias")  # a softmax nearly cancels it, which leaves rounding alone
    assert max(errors.values()) < 0.2, errors


@pytest.mark.parametrize(("config", "tokens"), SIZES)
@pytest.mark.slow
def test_frozen_weights_held_in_fp8_give_the_same_results_in_half_the_bytes(config, tokens):
    config, lora = dataclasses.replace(config, fp8=True), LoraConfig(rank=16)
    weights = cast_matrices(block_weights(config, lora), "bfloat16")
    held, run = quantise_matrices(weights), block_pass(config, lora, tokens)
    assert held["feed_forward"]["up"]["kernel"].values.nbytes == weights["feed_forward"]["up"]["kernel"].nbytes / 2
    (y, (d_weights, d_x, _)), (wanted_y, (wanted_weights, wanted_x, _)) = run(held), run(weights)
    found, wanted = (tree["feed_forward"]["up"]["lora_down"] for tree in (d_weights, wanted_weights))
    assert max(map(error, (y, d_x, found), (wanted_y, wanted_x, wanted))) < 0.02


def test_an_update_far_below_fp8s_last_bit_still_reaches_the_output():
    rng = np.random.default_rng(0)
    x, matrix, down, up = (rng.normal(size=s).astype(np.float32) for s in ((1, 16, 64), (64, 32), (64, 4), (4, 32)))
    quantised, weights = fp8.Scaled.of(*jax.vmap(jax.vmap(fp8.quantise))(x), jnp.float32), fp8.Weights.of(matrix)
    plain, adapted = (fp8.product(quantised, weights, adapter=own) for own in (None, (down, 1e-4 * up)))
    change = (adapted.values - plain.values) * plain.scales[..., None] * weights.scales
    assert error(change, 1e-4 * x @ down @ up) < 0.08


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_value_that_is_not_finite_is_not_rounded_to_one_that_is(bad):
    values, scale = fp8.quantise(jnp.array([1, bad]))
    assert not jnp.isfinite(values.astype(jnp.float32) * scale).any()


def test_zeros_stay_zeros():
    values, scale = fp8.quantise(jnp.zeros(4))
    np.testing.assert_array_equal(values.astype(jnp.float32) * scale, 0)


@pytest.mark.gpu
def test_every_product_of_a_block_compiles_to_an_fp8_one():
    config, lora = dataclasses.replace(WAN, fp8=True), LoraConfig()
    program = block_pass(config, lora, 4104).lower(block_weights(config, lora)).compile().as_text()
    assert set(re.findall(r'custom_call_target="(__cublas[^"]*)"', program)) == {"__cublas$lt$matmul$f8"}
    assert " dot(" not in program


@pytest.mark.parametrize(("capability", "can"), [(0, False), (8.0, False), (8.9, True), (9.0, True)])
def test_it_takes_compute_capability_8_9(capability, can):
    with mock.patch.object(fp8, "compute_capability", lambda: capability):
        assert (fp8.unsupported_device_reason() is None) == can

"""A residual is added inside the product where the gate can go into the matrix, and by a pass of its own elsewhere."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pallas_kernels import dense
from sparsereel.attention.dense import Dense
from sparsereel.attention.layer import LayerKind
from sparsereel.geometry.rotary import rotary_tables
from sparsereel.model import LoraConfig, ModelConfig
from sparsereel.model.blocks import Block, Embeddings, Positions
from sparsereel.model.parts import bind
from sparsereel.sparsity.shard import WHOLE
from tests.model.test_fp8 import block_weights
from tests.training.setups import assert_close


def test_a_shared_gate_goes_into_the_local_convolutions_kernel():
    rng, context = np.random.default_rng(0), types.SimpleNamespace(grid=(2, 2, 3), shard=WHOLE)
    attention = LayerKind(Dense(), convolves=True).build(ModelConfig(heads=1, head_dim=8), nnx.Rngs(0))
    attention.convolution.kernel[...] = rng.normal(size=(3, 7, 7, 8))

    def loss(inputs, samples):
        source, gate = inputs
        return jnp.sin(attention.beside(source, gate.repeat(samples, axis=0), context)).sum()

    inputs = [rng.normal(size=shape).astype(np.float32) for shape in ((2, 12, 8), (1, 1, 8))]
    both = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_close(both(inputs, 1), both(inputs, 2), 1e-4)


@pytest.mark.parametrize("rank", [0, 4])
def test_a_shared_gate_gives_what_a_gate_for_each_sample_does(rank):
    config, lora = ModelConfig(layers=1, heads=2, head_dim=16, ffn_dim=48, dtype="float32"), LoraConfig(rank=rank)
    rng, positions = np.random.default_rng(0), Positions(rotary_tables((1, 2, 5), 16))
    x, modulation, text = (
        rng.normal(size=shape).astype(np.float32) for shape in ((2, 10, 32), (1, 1, 6, 32), (2, 3, 32))
    )

    def loss(inputs, samples):
        weights, x, modulation = inputs
        embeddings = Embeddings(None, modulation.repeat(samples, axis=0), text)
        return jnp.sin(bind(Block, config, weights, None, lora)(x, embeddings, positions)[0]).sum()

    both = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    inputs = block_weights(config, lora), x, modulation
    assert_close(both(inputs, 1), both(inputs, 2), 1e-4)


@pytest.mark.parametrize("queries", [4096, 4097])
def test_cross_attention_is_the_same_in_pieces(monkeypatch, queries):
    q, k, v = (jax.random.normal(jax.random.key(n), (2, size, 2, 8)) for n, size in enumerate((queries, 16, 16)))
    both = jax.value_and_grad(lambda arrays: jnp.sin(dense.text_attention(*arrays)).sum())
    wanted, batches = both((q, k, v)), []

    def plain(q, k, v):
        batches.append(len(q))
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(q, k, v)

    monkeypatch.setattr(dense, "dense_backend", lambda *_: "cudnn")
    monkeypatch.setattr(dense, "_cudnn_attention", plain)
    assert_close(both((q, k, v)), wanted, 1e-4)
    assert batches == [2 if queries % 2 else 32]

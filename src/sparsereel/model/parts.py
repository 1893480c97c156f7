"""Handles the DiT's parts as plain pytrees of weights, which are far cheaper than modules to pass to `jit`.

The parts are the stem (the embeddings), each transformer block, and the output layer.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from pallas_kernels import fp8
from pallas_kernels.shapes import Array
from sparsereel.model.blocks import AttentionBuilder, Block, OutputLayer, Stem
from sparsereel.model.config import ModelConfig
from sparsereel.model.lora import NO_LORA, LoraConfig

type Tree = Any


class Parts[T](NamedTuple):
    """Holds one value for each part of the DiT, such as its weights, its gradients or its optimizer state."""

    stem: T
    blocks: list[T]
    head: T  # the output layer, not an attention head

    def flat(self) -> list[T]:
        return [self.stem, *self.blocks, self.head]

    @staticmethod
    def of[V](flat: list[V]) -> "Parts[V]":
        return Parts(flat[0], flat[1:-1], flat[-1])


def bind[M: nnx.Module](part: Callable[..., M], config: ModelConfig, weights: Tree, *options: Any) -> M:
    """Returns a module of the class `part` that holds these weights."""
    # A matrix that is held in FP8 is two arrays in the place of one.
    weights = jax.tree.map(lambda x: nnx.Param(x) if _is_fp8(x) else x, weights, is_leaf=_is_fp8)
    return nnx.merge(_graph(part, config, options), weights)


def draw_weights(
    config: ModelConfig, key: Array, layers: Sequence[AttentionBuilder | None], lora: LoraConfig
) -> Iterator[Tree]:
    """Yields random initial weights for each part of the DiT in turn."""
    yield _init_part(Stem, config, (), key, 0)
    for index, attention in enumerate(layers, start=1):
        yield _init_part(Block, config, (attention, lora), key, index)
    yield _init_part(OutputLayer, config, (), key, config.layers + 1)


def weight_shapes(
    config: ModelConfig, layers: Sequence[AttentionBuilder | None] | None = None, lora: LoraConfig = NO_LORA
) -> list[Tree]:
    """Returns the shapes and dtypes of each part's weights, without allocating them."""
    layers = layers or [None] * config.layers
    return jax.eval_shape(lambda: list(draw_weights(config, jax.random.key(0), layers, lora)))


def part_names(config: ModelConfig) -> list[str]:
    return ["stem", *(f"blocks.{layer}" for layer in range(config.layers)), "head"]


def _is_fp8(node: Tree) -> bool:
    return isinstance(node, fp8.Weights)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _init_part(
    part: Callable[..., nnx.Module], config: ModelConfig, options: tuple[Any, ...], key: Array, index: int
) -> Tree:
    return nnx.to_pure_dict(nnx.state(part(config, nnx.Rngs(jax.random.fold_in(key, index)), *options)))


@functools.cache
def _graph[M: nnx.Module](part: Callable[..., M], config: ModelConfig, options: tuple[Any, ...]) -> nnx.GraphDef[M]:
    return nnx.graphdef(nnx.eval_shape(lambda: part(config, nnx.Rngs(0), *options)))

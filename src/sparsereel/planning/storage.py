"""Counts a model's weights, and the bytes that a run keeps for them.

Vectors, which are a thousandth of the weights, are taken to have the same type as the matrices.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsereel.attention.layer import LayerKind
from sparsereel.model import ModelConfig
from sparsereel.model.lora import LoraConfig, split_frozen
from sparsereel.model.parts import weight_shapes
from sparsereel.model.remat import Remat
from sparsereel.offload import OffloadConfig


class Counts(NamedTuple):
    """Holds the numbers of a model's weights."""

    ends: int  # the stem and the output layer
    block: int  # as Wan has it
    adapters: int  # that a LoRA adds to a block
    local: int  # that a layer's attention adds to it
    largest: int  # in any one array


def count_parts(model: ModelConfig, layer: LayerKind | None = None, lora_rank: int = 0) -> Counts:
    """Counts the weights of a model whose blocks have this attention, from the shapes that building it would give."""
    one_block = dataclasses.replace(model.computation, layers=1, remat="auto", fp8=False)
    return _count_parts(one_block, layer if layer and layer.weight_names else None, lora_rank)


@functools.cache
def _count_parts(model: ModelConfig, layer: LayerKind | None, lora_rank: int) -> Counts:
    stem, block, head = parts = weight_shapes(model, [layer], LoraConfig(rank=lora_rank))
    trained, frozen = split_frozen(block)
    local = trained.pop("local", {})
    totals = (sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in ([stem, head], frozen, trained, local))
    return Counts(*totals, max(leaf.size for leaf in jax.tree.leaves(parts)))  # type: ignore[call-arg]


def count_weights(model: ModelConfig) -> int:
    """Returns the number of weights in the model, without any that its attention kinds or a LoRA add."""
    counts = count_parts(model)
    return counts.ends + model.layers * counts.block


@dataclasses.dataclass(frozen=True, kw_only=True)
class Storage:
    """Describes how a run stores its weights, their gradients and the optimizer's state."""

    model: ModelConfig
    remat: tuple[Remat, ...]  # of each layer
    frozen_in_fp8: bool
    offload: OffloadConfig
    devices: int  # in the whole mesh
    weight_bytes: int
    moments: float  # the optimizer's values for each weight
    averaged: bool
    micro_batches: int
    updates_early: bool
    local_weights: tuple[int, ...]  # of each layer
    lora_rank: int
    has_teacher: bool = False  # a frozen model that makes the targets, which under LoRA is the base

    @functools.cached_property
    def _counts(self) -> Counts:
        return count_parts(self.model, lora_rank=self.lora_rank)

    @property
    def weights(self) -> float:
        """Returns the number of trained weights on one device."""
        adapters = self.model.layers * self._counts.adapters
        return ((adapters or count_weights(self.model)) + sum(self.local_weights)) / self.devices

    @property
    def block_weights(self) -> float:
        """Returns the number of trained weights that the largest block has on one device."""
        return ((self._counts.adapters or self._counts.block) + max(self.local_weights)) / self.devices

    @property
    def frozen_block(self) -> float:
        """Returns the bytes of one block's frozen weights on one device, or 0 if none are frozen."""
        itemsize = 1 if self.frozen_in_fp8 else jnp.dtype(self.model.dtype).itemsize
        return self._counts.block * itemsize / self.devices if self.lora_rank or self.has_teacher else 0

    @property
    def frozen(self) -> float:
        """Returns the bytes of all frozen weights on one device. The stem and the output layer are float32."""
        return self.model.layers * self.frozen_block + 4 * self._counts.ends / self.devices if self.frozen_block else 0

    def keeps_last_product(self, samples: int) -> bool:
        """Returns whether the gate's gradient needs the feed-forward's output, as when it is not part of the matrix."""
        return self.model.fp8 or (samples > 1 and not self.lora_rank)

    @property
    def state_bytes(self) -> float:
        """Returns the bytes of one weight with its moments and its moving average."""
        return self.weight_bytes * (1 + self.moments + self.averaged)

    @property
    def computed_bytes(self) -> int:
        """Returns the bytes of one weight's gradient, which are also those of its working copy."""
        return self.weight_bytes if self.lora_rank else min(self.weight_bytes, jnp.dtype(self.model.dtype).itemsize)

    @property
    def held_gradients(self) -> float:
        """Returns the bytes of the gradients that wait for the update, on one device or in its share of the host."""
        return self.weights * self.computed_bytes * (self.micro_batches > 1 or not self.updates_early)

    @property
    def updates_in_passing(self) -> bool:
        """Returns whether a layer's optimizer state goes through the GPU during that layer's backward pass."""
        return self.offload.active and self.updates_early and not self.offload.updates_on_cpu

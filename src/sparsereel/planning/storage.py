"""Counts a model's weights, and the bytes that a run keeps for them.

Vectors, which are a thousandth of the weights, are taken to have the same type as the matrices.
"""

import dataclasses

import jax.numpy as jnp

from sparsereel.model import ModelConfig
from sparsereel.offload import OffloadConfig


def count_block_weights(model: ModelConfig) -> int:
    """Returns the number of weights in one transformer block, without any that its attention kind adds."""
    for_image = model.width * (2 * model.width + 3) if model.image_dim else 0
    return model.width * (8 * model.width + 2 * model.ffn_dim + 21) + model.ffn_dim + for_image


def count_weights(model: ModelConfig) -> int:
    """Returns the number of weights in the model, without any that its attention kinds or a LoRA add."""
    width, words = model.width, (model.vocabulary + model.text_length) * model.text_dim if model.vocabulary else 0
    ends = (
        width * (model.input_values + model.patch_values + model.freq_dim + model.text_dim + 8 * width + 13)
        + model.patch_values
    )
    image = model.image_dim and model.image_dim * (model.image_dim + width + model.image_positions + 3) + 3 * width
    return model.layers * count_block_weights(model) + ends + words + image


def count_adapter_weights(model: ModelConfig, rank: int) -> int:
    """Returns the number of weights that a LoRA of this rank adds to one block."""
    return rank * ((22 if model.image_dim else 18) * model.width + 2 * model.ffn_dim)


def count_largest_array(model: ModelConfig) -> int:
    """Returns the number of values in the model's largest weight array."""
    widest = max(6 * model.width, model.ffn_dim, model.text_dim, model.patch_values, model.freq_dim)
    return max(model.width * widest, model.vocabulary * model.text_dim)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Storage:
    """Describes how a run stores its weights, their gradients and the optimizer's state."""

    model: ModelConfig
    remat: tuple[str, ...]  # of each layer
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

    @property
    def weights(self) -> float:
        """Returns the number of trained weights on one device."""
        adapters = self.model.layers * count_adapter_weights(self.model, self.lora_rank)
        return ((adapters or count_weights(self.model)) + sum(self.local_weights)) / self.devices

    @property
    def block_weights(self) -> float:
        """Returns the number of trained weights that the largest block has on one device."""
        adapters = count_adapter_weights(self.model, self.lora_rank)
        return ((adapters or count_block_weights(self.model)) + max(self.local_weights)) / self.devices

    @property
    def frozen_block(self) -> float:
        """Returns the bytes of one block's frozen weights on one device, or 0 if none are frozen."""
        itemsize = 1 if self.frozen_in_fp8 else jnp.dtype(self.model.dtype).itemsize
        return count_block_weights(self.model) * itemsize / self.devices if self.lora_rank or self.has_teacher else 0

    @property
    def frozen(self) -> float:
        """Returns the bytes of all frozen weights on one device. The stem and the output layer are float32."""
        ends = count_weights(self.model) - self.model.layers * count_block_weights(self.model)
        return self.model.layers * self.frozen_block + 4 * ends / self.devices if self.frozen_block else 0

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

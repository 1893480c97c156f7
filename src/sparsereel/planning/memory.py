"""Estimates the memory that training takes on each device, and the host memory that is pinned for that device."""

from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels import TILE
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.planning.storage import Storage

# A block's backward pass holds so many arrays of the model's and the feed-forward's width, besides attention's.
_RECOMPUTED = (12, 2)
_FORWARD = (8, 1)  # the same, for a forward pass that keeps nothing, with attention's arrays
_DECODER_VALUES = 7500  # for each pixel of one frame: every convolution's earlier frames, and a chunk's activations
_DECODER_WEIGHTS = {8: 73e6, 16: 555e6}  # of Wan's two VAEs, by their stride


class Memory(NamedTuple):
    """Breaks down the memory of one device, in bytes."""

    state: float  # weights and optimizer state, and the gradients so far under accumulation
    gradients: float
    activations: float
    working: float
    transfers: float  # layers on their way to or from the host, during the backward pass
    update: float  # the same, during an update that follows it

    @property
    def peak(self) -> float:
        """Returns the most bytes held at once. Gradients take the place of activations during the backward pass."""
        return self.state + max(max(self.activations, self.gradients) + self.working + self.transfers, self.update)


def training_memory(storage: Storage, work: Workload, attention: Sequence[Cost]) -> Memory:
    """Estimates one device's memory in a training step, given the cost of each layer's attention."""
    model, offload = storage.model, storage.offload
    # A block's gradient, its rounded matrices if they are float32, and under a mesh the gathered copies of both.
    whole_block = storage.weight_bytes * storage.block_weights * storage.devices * (2 if storage.devices > 1 else 1)
    whole_block += storage.frozen_block * storage.devices * (storage.devices > 1)
    whole_video = 3 * 4 * work.samples * work.tokens * model.patch_values  # clean, noisy and the target
    working = _arrays(storage, work, *_RECOMPUTED) + whole_block + whole_video
    working += max((cost.working_bytes for cost in attention), default=0)
    activations, accumulates = saved_activations(storage, work, attention), storage.micro_batches > 1
    if not offload.active:
        state, held = storage.weights * storage.state_bytes + storage.frozen, storage.held_gradients
        return Memory(state + held * accumulates, held * (not accumulates), activations, working, 0, 0)

    arriving, leaving = 1 + offload.prefetch, min(offload.prefetch, 1)  # layers, with the one that is computing
    gradient = storage.computed_bytes
    if storage.updates_in_passing:
        up = down = storage.state_bytes
    else:
        up, down = storage.weight_bytes * offload.streams, gradient
    freed = 0 if offload.stores_inputs else activations / model.layers  # by the layer whose results are leaving
    update = (arriving + 1) * storage.state_bytes + arriving * gradient
    return Memory(
        state=0 if offload.streams else storage.weights * storage.computed_bytes + storage.frozen,
        gradients=0,
        activations=activations * (min(arriving / model.layers, 1) if offload.stores_inputs else 1),
        working=working,
        transfers=storage.block_weights * arriving * (up + gradient * accumulates)
        + storage.frozen_block * arriving * offload.streams
        + leaving * max(storage.block_weights * down - freed, 0),
        update=0 if storage.updates_early or offload.updates_on_cpu else storage.block_weights * update,
    )


def pinned_memory(storage: Storage, work: Workload, attention: Sequence[Cost]) -> float:
    """Estimates the most bytes that one device has in pinned host memory at once."""
    if not storage.offload.active:
        return 0
    inputs, held = saved_activations(storage, work, attention) * storage.offload.stores_inputs, storage.held_gradients
    state = storage.weights * storage.state_bytes + storage.frozen * storage.offload.streams
    return state + (inputs + held if storage.micro_batches > 1 else max(inputs, held))


def saved_activations(storage: Storage, work: Workload, attention: Sequence[Cost]) -> float:
    """Estimates the bytes that the forward pass keeps for the backward pass, in all the layers."""
    blocks = sum(_arrays(storage, work, policy.wide, policy.wider) for policy in storage.remat)
    if storage.keeps_last_product(work.samples):
        blocks += _arrays(storage, work, sum(bool(policy.matmuls) for policy in storage.remat), 0)
    return blocks + sum(cost.saved_bytes for cost in attention)


def forward_bytes(storage: Storage, work: Workload) -> float:
    """Estimates the most bytes of activations that one device holds in a forward pass that keeps none."""
    return _arrays(storage, work, *_FORWARD)


def decoder_bytes(height: int, width: int, stride: int, value_bytes: int) -> float:
    """Estimates the memory in which Wan's VAE decodes a video of any length."""
    return value_bytes * (_DECODER_WEIGHTS.get(stride, 0) + _DECODER_VALUES * height * width)


def _arrays(storage: Storage, work: Workload, wide: int, wider: int) -> float:
    """Returns one device's bytes for `wide` activations of the model's width and `wider` of the feed-forward's."""
    tokens = work.samples * TILE * work.padded_tiles / work.devices
    return tokens * work.value_bytes * (wide * storage.model.width + wider * storage.model.ffn_dim)

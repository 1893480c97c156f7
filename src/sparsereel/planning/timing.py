"""Estimates a training step's FLOPs, its time on one device, and the bytes that it moves to and from the host."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from sparsereel.model import ModelConfig
from sparsereel.model.remat import HIDDEN, Remat
from sparsereel.parallel import ClusterConfig
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.planning.memory import saved_activations
from sparsereel.planning.storage import Storage

_FP8_TIME = 0.8  # of the products and the work between them, as a share of that in bfloat16
_ADAPTER_FLOPS = 1600  # take as long as a LoRA's passes over one value of a linear layer's input or output
_CPU_WEIGHTS_PER_SECOND = 0.5e9  # of a compact update on 16 cores, with its copy back into pinned memory


class StepTime(NamedTuple):
    """Holds the time of a step or of a part of one, and what it moves between the host and one device."""

    seconds: float
    uploaded: float  # bytes
    downloaded: float


def training_flops(model: ModelConfig, tokens: int, density: float, *, frozen: bool = False) -> float:
    """Returns the model FLOPs of one sample, forward and backward, with self-attention at this mean density.

    Recomputation, selection and predictor training are not counted: they are overhead, not the model.
    Nor are LoRA's adapters, whose `frozen` matrices need no gradients.
    """
    width, text = model.width, model.text_length
    projections = tokens * (6 * width**2 + 2 * width * model.ffn_dim) + text * 2 * width**2
    attention = 2 * tokens * (density * tokens + text) * width
    ends = 2 * tokens * model.patch_values * width + text * (model.text_dim + width) * width
    return (4 if frozen else 6) * (model.layers * projections + ends) + 6 * model.layers * attention


def estimate_step(
    storage: Storage,
    work: Workload,
    attention: Sequence[Cost],
    cluster: ClusterConfig,
    teacher: Sequence[Cost] = (),
    passes: int = 1,
) -> StepTime:
    """Estimates a training step's time and transfers.

    `teacher` is the cost of each layer's attention in any forward pass that makes the targets.
    It leaves out Python's own time, which dominates at small sizes, and FSDP's gathering of the weights.
    """
    model, offload = storage.model, storage.offload
    products, attending = _products_seconds(model, work, cluster), _attending_seconds(attention)
    forward = products + attending
    gradient_products = 1 if storage.lora_rank else 2  # the inputs', and the weights' unless those are frozen
    repeated = statistics.mean(_repeated_share(storage, policy, work.samples) for policy in storage.remat)
    repeated_attention = statistics.mean(not policy.keeps_attention for policy in storage.remat)
    backward = (gradient_products + repeated) * products + (3 + repeated_attention) * attending
    backward += _adapters_seconds(model, work, cluster) if storage.lora_rank else 0
    teaching = passes * (products + _attending_seconds(teacher)) if teacher else 0
    if not offload.active:
        return StepTime(storage.micro_batches * (teaching + forward + backward), 0, 0)

    state, gradients = storage.weights * storage.state_bytes, storage.weights * storage.computed_bytes
    weights = storage.weights * storage.weight_bytes
    streamed, frozen = weights * offload.streams, storage.frozen * offload.streams * bool(storage.lora_rank)
    inputs = saved_activations(storage, work, attention) * offload.stores_inputs
    loops = []  # over the layers, each with its computation alone as its time
    for count in range(1, storage.micro_batches + 1):
        updates = storage.updates_in_passing and count == storage.micro_batches
        up, down = (state, state) if updates else (streamed, gradients)
        up += frozen + inputs + gradients * (count > 1)
        loops += [StepTime(teaching, passes * storage.frozen * offload.streams, 0)] if teacher else []
        loops += [StepTime(forward, streamed + frozen, inputs), StepTime(backward, up, down)]
    if offload.updates_on_cpu:
        loops.append(StepTime(storage.weights / _CPU_WEIGHTS_PER_SECOND, weights - streamed, 0))
    elif not storage.updates_early:
        loops.append(StepTime(0, state + gradients, state))

    def seconds(loop: StepTime) -> float:
        speed = 1e9 * cluster.host_gb_per_second
        times = loop.seconds, loop.uploaded / speed, loop.downloaded / speed
        # With overlap the slowest of the three sets the pace, and the others show only in the first and last layers.
        return max(times) + (sum(times) - max(times)) / (model.layers if offload.prefetch else 1)

    _, uploaded, downloaded = map(sum, zip(*loops, strict=True))
    return StepTime(sum(map(seconds, loops)), uploaded, downloaded)


def forward_seconds(model: ModelConfig, work: Workload, attention: Sequence[Cost], cluster: ClusterConfig) -> float:
    """Estimates the time of a forward pass over one micro-batch."""
    return _products_seconds(model, work, cluster) + _attending_seconds(attention)


def _products_seconds(model: ModelConfig, work: Workload, cluster: ClusterConfig) -> float:
    """Returns the time of a forward pass outside self-attention."""
    seconds = work.samples * training_flops(model, work.tokens, 0) / (3e12 * work.devices * cluster.matmul_tflops)
    return seconds * (_FP8_TIME if model.fp8 else 1)


def _adapters_seconds(model: ModelConfig, work: Workload, cluster: ClusterConfig) -> float:
    """Returns the time that a LoRA adds to a step. Its products are so thin that memory sets it, at any rank."""
    values = work.samples * work.tokens * model.layers * (14 * model.width + 2 * model.ffn_dim)
    return values * _ADAPTER_FLOPS / (1e12 * work.devices * cluster.matmul_tflops)


def _attending_seconds(attention: Sequence[Cost]) -> float:
    """Returns the time of a forward pass in self-attention. The backward pass takes three times as long."""
    return sum(cost.seconds for cost in attention) / 4


def _repeated_share(storage: Storage, policy: Remat, samples: int) -> float:
    """Returns the share of a block's matmuls that the backward pass computes again under a remat policy."""
    model = storage.model
    half = model.ffn_dim / (6 * model.width + 2 * model.ffn_dim)  # each of the feed-forward's two
    if policy.matmuls:
        return 0 if HIDDEN in policy.matmuls else half
    return 1 if storage.keeps_last_product(samples) else 1 - half

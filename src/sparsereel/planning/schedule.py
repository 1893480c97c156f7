"""A model of a training step's time on one device, and of the bytes that it moves to and from the host."""

from collections.abc import Sequence
from typing import NamedTuple

from sparsereel.parallel import ClusterConfig
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.planning.flops import training_flops
from sparsereel.planning.memory import saved_activations
from sparsereel.planning.storage import Storage

_CPU_WEIGHTS_PER_SECOND = 0.5e9  # of a compact update on 16 cores, with its copy back into pinned memory
# The share of a block's products that the backward pass repeats, under each `model.remat`.
_REPEATED = {"inputs": 1, "attention": 1, "projections": 0.25, "products": 0}


class Schedule(NamedTuple):
    seconds: float
    uploaded: float  # bytes
    downloaded: float


def step_schedule(storage: Storage, work: Workload, attention: Sequence[Cost], cluster: ClusterConfig) -> Schedule:
    """It leaves out Python's own time, which rules at small sizes, and a mesh's gathering of the weights."""
    model, offload = storage.model, storage.offload
    products = work.samples * training_flops(model, work.tokens, 0) / (3e12 * work.devices * cluster.matmul_tflops)
    attending = sum(cost.seconds for cost in attention) / 4  # forward; the backward pass takes three times as long
    forward = products + attending
    gradient_products = 1 if storage.lora_rank else 2  # the inputs', and the weights' unless those are frozen
    backward = (gradient_products + _REPEATED[model.remat]) * products + (3 + (model.remat == "inputs")) * attending
    if not offload.active:
        return Schedule(storage.micro_batches * (forward + backward), 0, 0)

    state, gradients = storage.weights * storage.state_bytes, storage.weights * storage.computed_bytes
    weights = storage.weights * storage.weight_bytes
    streamed, frozen = weights * offload.streams, storage.frozen * offload.streams
    inputs = saved_activations(storage, work, attention) * offload.stores_inputs
    loops = []  # over the layers, each with its computation alone as its time
    for count in range(1, storage.micro_batches + 1):
        updates = storage.updates_in_passing and count == storage.micro_batches
        up, down = (state, state) if updates else (streamed, gradients)
        up += frozen + inputs + gradients * (count > 1)
        loops += [Schedule(forward, streamed + frozen, inputs), Schedule(backward, up, down)]
    if offload.updates_on_cpu:
        loops.append(Schedule(storage.weights / _CPU_WEIGHTS_PER_SECOND, weights - streamed, 0))
    elif not storage.updates_early:
        loops.append(Schedule(0, state + gradients, state))

    def seconds(loop: Schedule) -> float:
        times = loop.seconds, *(size / (1e9 * cluster.host_gb_per_second) for size in loop[1:])
        # With overlap the slowest of the three sets the pace, and the others show only in the first and last layers.
        return max(times) + (sum(times) - max(times)) / (model.layers if offload.prefetch else 1)

    _, uploaded, downloaded = map(sum, zip(*loops, strict=True))
    return Schedule(sum(map(seconds, loops)), uploaded, downloaded)

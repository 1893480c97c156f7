"""Applies the planner and the models of memory and time to a run's config. Nothing here starts a JAX backend."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparsereel.config.run import RunConfig
from sparsereel.model.remat import REMAT_POLICIES
from sparsereel.optimizers import count_moments
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.parallel.planner import Planner
from sparsereel.planning import host
from sparsereel.planning.memory import Memory, decoder_bytes, forward_bytes, pinned_memory, training_memory
from sparsereel.planning.storage import Storage, count_parts, count_weights
from sparsereel.planning.timing import StepTime, estimate_step, forward_seconds

_USABLE_MEMORY = 0.9  # the rest goes to the driver, to the collectives' buffers and to fragmentation
_POOL_SLACK = 1.04  # for the gaps between arrays
_PINNING_OVERHEAD = 1.03  # the driver's own, on each pinned byte
_FEATURE_COPIES = 3  # in float32, for an objective that reads them: the features, their gradient, and one reordered
_NEARLY_DENSE = 0.999
_PROCESS_BYTES = 6.5e9  # Python, CUDA's libraries, the compiler and the batches


class Counted(NamedTuple):
    """Holds the bytes that follow exactly from the weights' shapes. Activations and libraries can only be estimated."""

    device: float  # weights, optimizer state and gradients, on each device
    pool: float  # the same, pinned on the host for each device
    buffers: float  # the copy from which a resident run saves


class Needs(NamedTuple):
    """Holds the estimate of a run's memory at its peak, in bytes."""

    device: float
    pool: float  # pinned on the host, for each device
    buffers: float  # in ordinary host memory, for checkpoints and for an update on the CPU
    devices: int  # on one machine
    counted: Counted
    working: float  # the part of `device` that a block takes in one piece

    def host(self, pool_limit_gib: int | None = None, devices_per_process: int = 1) -> float:
        """Returns the bytes on a machine with GPUs. The defaults are the launcher's: its limit, and a process a GPU."""
        pinned = host.pool_size(self.pool, pool_limit_gib or host.limit_for(self.pool))
        processes = math.ceil(self.devices / devices_per_process)
        return self.devices * pinned * _PINNING_OVERHEAD + self.buffers + processes * _PROCESS_BYTES


def needs(config: RunConfig, attention: Sequence[Cost] | None = None, *, training: bool = True) -> Needs:
    """Models a run's memory, by default with attention dense or at the config's density.

    For sampling, it counts the weights, and the larger of the activations and the VAE.
    """
    storage, offload = _storage(config, training=training), config.offload
    devices = min(config.mesh.size, config.cluster.devices_per_node)
    block = storage.block_weights * storage.state_bytes
    buffers = 2e9 * checkpoint_buffer_gb(config)  # compressed and not
    if training:
        fixed, predicts = config.sparsity.fixed_density, config.predicts
        memory = device_memory(config, attention or attention_at(config, fixed if predicts and fixed else 1))
        device = max(memory.peak, memory.state + validation_decoder_bytes(config))
        state_on_device, working = memory.state + memory.gradients, memory.working
        # The pool cannot grow later, so it has room for the longest lists that the profiler could ask for.
        longest = attention_at(config, longest_lists(config))
        pinned = pinned_memory(storage, _workload(config), longest)
        state = storage.weights * storage.state_bytes
        state_on_host = state + storage.frozen * offload.streams if offload.active else 0
        saved_copy = 0 if offload.active or not config.checkpoint.every else devices * state
        buffers = buffers * bool(config.checkpoint.every) if offload.active else saved_copy
        buffers += devices * block * offload.updates_on_cpu
    else:
        resident = {"none": storage.weight_bytes, "optimizer": storage.computed_bytes, "stream": 0}[offload.mode]
        if config.model.fp8 and not offload.active:  # the least that it can be: a pretrained model's arrive quantised
            resident = 1
        device, pinned = storage.weights * resident, storage.weights * storage.weight_bytes * offload.active
        device, pinned = device + storage.frozen * (not offload.streams), pinned + storage.frozen * offload.streams
        state_on_device, state_on_host, saved_copy = device, pinned, 0
        both_branches = dataclasses.replace(_workload(config), samples=math.ceil(2 / config.mesh.data))
        working = forward_bytes(storage, both_branches)
        device += max(working, _decoder_bytes(config))
    pool = _POOL_SLACK * pinned + block + storage.frozen_block if pinned else 0
    return Needs(device, pool, buffers, devices, Counted(state_on_device, state_on_host, saved_copy), working)


def longest_lists(config: RunConfig) -> float:
    """Returns the highest density at which a layer may be sparse, or 1 if none will be."""
    return min(config.sparsity.density or 1, _NEARLY_DENSE) if config.predicts else 1


def unknown_costs(config: RunConfig) -> list[str]:
    """Returns the user's classes whose time and memory the models can only guess."""
    guessed: list[object] = [kind for kind in config.attention_kinds if not kind.knows_cost]
    if config.predicts and not config.selection_rule.is_low_rank:
        guessed.append(config.selection_rule)
    return sorted({type(one).__name__ for one in guessed})


def checkpoint_buffer_gb(config: RunConfig) -> int:
    """Returns how many GB of a checkpoint may be on their way to or from the disk at once, under offload."""
    return math.ceil(2 * 4 * count_parts(config.model).largest / 1e9)


def make_planner(config: RunConfig) -> Planner:
    """Returns the planner of context parallelism for training, which may use the memory that the model leaves free."""
    spare = usable_bytes(config) - device_memory(config, attention=[]).peak
    return Planner(config.parallel, config.cluster, _workload(config), spare)


def make_sampling_planner(config: RunConfig) -> Planner:
    """Returns the planner for both branches of guidance. It weighs time alone, since sampling keeps no activations."""
    work = dataclasses.replace(_workload(config), samples=math.ceil(2 / config.mesh.data))
    return Planner(config.parallel, config.cluster, work, spare_bytes=math.inf)


def usable_bytes(config: RunConfig) -> float:
    """Returns what a run may take of a GPU."""
    return _USABLE_MEMORY * 1e9 * config.cluster.memory_gb


def validation_decoder_bytes(config: RunConfig) -> float:
    """Returns the memory in which any validation videos are decoded, between steps."""
    return _decoder_bytes(config) if config.validation.sample_every else 0


def _decoder_bytes(config: RunConfig) -> float:
    data, model = config.data, config.model
    size = jnp.dtype(model.dtype).itemsize
    return decoder_bytes(data.height, data.width, model.latent_stride[1], size) if model.takes_latents else 0


def device_memory(config: RunConfig, attention: Sequence[Cost]) -> Memory:
    """Estimates one device's memory in a training step, given the cost of each layer's attention."""
    storage, work = _storage(config), _workload(config)
    memory, objective = training_memory(storage, work, attention), config.built_objective
    features = _FEATURE_COPIES * 4 * work.samples * work.tokens * config.model.width * objective.reads_features
    return memory._replace(state=memory.state + _owned_bytes(config, storage), working=memory.working + features)


def _owned_bytes(config: RunConfig, storage: Storage) -> float:
    """Returns one device's bytes of what the objective owns: its weights with two moments, its carry and its critic."""
    objective, model = config.built_objective, config.model
    own = jax.eval_shape(lambda: objective.init(jax.random.key(0), model.computation))
    values: float = 3 * sum(x.size for x in jax.tree.leaves(own))
    if objective.carries:
        conditions = sum(x.size for x in jax.tree.leaves(config.condition_shapes(1)))
        values += (
            2 * config.data.batch_size / config.mesh.data * (math.prod(config.grid) * model.patch_values + conditions)
        )
    return 4 * (values + 3 * storage.weights * bool(objective.critic_learning_rate and not config.offload.active))


def step_time(config: RunConfig, attention: Sequence[Cost]) -> StepTime:
    """Estimates a training step's time and its transfers, given the cost of each layer's attention."""
    passes = config.built_objective.teacher_passes
    teacher = attention_at(config.for_teacher, 1) if passes else []
    return estimate_step(_storage(config), _workload(config), attention, config.cluster, teacher, passes)


def sampling_step(config: RunConfig, attention: Sequence[Cost], branches: int) -> tuple[float, float]:
    """Estimates the seconds of a sampling step with so many branches of guidance, and its bytes on one device.

    `attention` is each layer's cost in training. The weights are taken to be held as a pretrained model's are.
    """
    training, storage, model = _workload(config), _storage(config, training=False), config.model
    work = dataclasses.replace(training, samples=math.ceil(branches / config.mesh.data))
    seconds = forward_seconds(model, training, attention, config.cluster) * work.samples / training.samples
    weights = count_all_weights(config) * (1 if model.fp8 else work.value_bytes) / config.mesh.size
    if config.offload.streams:
        seconds = max(seconds, weights / (1e9 * config.cluster.host_gb_per_second))
        weights *= min((1 + config.offload.prefetch) / model.layers, 1)
    return seconds, weights + max(forward_bytes(storage, work), _decoder_bytes(config))


def attention_at(config: RunConfig, density: float) -> list[Cost]:
    """Returns each layer's cost under the split that needs least memory, with DSV at this density (1 is dense)."""
    planner = Planner(config.parallel, config.cluster, _workload(config), spare_bytes=0)
    return layer_costs(config, [_planned_cost(planner, density if own.kind.predicts else 1) for own in config.layers])


def layer_costs(config: RunConfig, planned: Sequence[Cost]) -> list[Cost]:
    """Returns the cost that each layer's kind gives, from the planner's, which knows of dense and DSV layers alone."""
    work = _workload(config)
    return [layer.cost(work, config.cluster, cost) for layer, cost in zip(config.layers, planned, strict=True)]


def count_all_weights(config: RunConfig) -> int:
    """Returns the number of the model's weights, with those that its attention kinds add."""
    return count_weights(config.model) + sum(_storage(config, training=False).local_weights)


@functools.lru_cache(16)  # the search for settings that fit asks for the same few, many times
def _planned_cost(planner: Planner, density: float) -> Cost:
    return planner.plan(np.array([density < 1]), np.full((1, planner.work.heads), density))[1][0]


def _storage(config: RunConfig, *, training: bool = True) -> Storage:
    """Returns how the config stores its weights. Sampling keeps no moments, and so needs no optimizer class."""
    return Storage(
        model=config.model,
        remat=tuple(REMAT_POLICIES[name] for name in config.remat),
        frozen_in_fp8=config.model.fp8 and bool(config.model.pretrained) and not config.model.init_from,
        offload=config.offload,
        devices=config.mesh.size,
        weight_bytes=4 if config.lora.rank else jnp.dtype(config.optimizer.matrix_dtype).itemsize,
        moments=count_moments(config.update_rule, config.model) if training else 0,
        averaged=bool(config.optimizer.ema),
        micro_batches=config.optimizer.accumulation,
        updates_early=config.optimizer.updates_early,
        local_weights=tuple(count_parts(config.model, layer).local for layer in config.layers),
        lora_rank=config.lora.rank,
        has_teacher=training and config.has_teacher,
    )


def _workload(config: RunConfig) -> Workload:
    return Workload(
        grid=config.grid,
        devices=config.mesh.context,
        samples=config.micro_batch_size // config.mesh.data,
        heads=config.model.heads,
        head_dim=config.model.head_dim,
        value_bytes=jnp.dtype(config.model.dtype).itemsize,
        rank=config.selection_rank,
        granule=config.sparsity.granule,
        overhead=config.pooled_keys_cost + config.passes_cost,
        pools_keys=config.sparsity.pools_dropped_keys,
        keeps_output=set(config.remat) != {"inputs"},
    )

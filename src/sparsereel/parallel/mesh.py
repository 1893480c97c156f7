"""Arranges devices as a data x context mesh, shards arrays over it, and runs functions on each device's share."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from pallas_kernels.shapes import Array, Int
from sparsereel.errors import InputError
from sparsereel.parallel.config import MeshConfig
from sparsereel.parallel.groups import CONTEXT, DATA
from sparsereel.parallel.mesh_shards import SampleShard, TileShard
from sparsereel.parallel.processes import all_devices
from sparsereel.sparsity.shard import WHOLE

type Tree = Any

# How an array's leading axes are shared out.
SHARED, BY_SAMPLE, BY_TOKEN = PartitionSpec(), PartitionSpec(DATA), PartitionSpec(CONTEXT)
BY_SAMPLE_AND_TOKEN = PartitionSpec(DATA, CONTEXT)

_SMALLEST_SHARDED = 2048  # values. Sharing out a smaller weight saves less than gathering it costs
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DeviceMesh:
    """Shards weights, samples and tokens over devices. With one device, every method leaves its arrays as they are."""

    tokens: int
    devices: Mesh

    @classmethod
    def create(cls, config: MeshConfig, tokens: int, devices: Sequence[jax.Device] | None = None) -> "DeviceMesh":
        """Returns a mesh on which neighbouring devices share a video, to keep its exchanges within a node."""
        devices = devices or sorted(all_devices(), key=lambda device: (device.process_index, device.id))
        check_fits(config, devices)
        if 1 < config.size < len(devices):
            _logger.warning("the mesh uses %d of the %d devices", config.size, len(devices))
        return cls(tokens, Mesh(np.array(devices[: config.size]).reshape(config.data, -1), (DATA, CONTEXT)))

    def mapped(
        self,
        function: Callable[..., Tree],
        placement: Int[Array, " tiles"] | None,
        shared: Tree,
        specs: tuple[Any, ...],
        results: Any,
    ) -> Callable[..., Tree]:
        """Returns a function of `(weights, *values)` that runs on each device's share of them.

        There it calls `function(shard, shared, weights, *values)`, with the weights gathered whole, as in FSDP. `specs`
        say how the values are shared out.
        """
        if self.devices.size == 1:
            return functools.partial(function, WHOLE, shared)

        def on_mesh(weights: Tree, *values: Tree) -> Tree:
            layout = jax.tree.map(lambda leaf: self._weight_spec(leaf.shape), weights)

            def on_device(placement: Array | None, shared: Tree, weights: Tree, *values: Tree) -> Tree:
                rows = lax.axis_size(CONTEXT)
                shard = SampleShard() if placement is None else TileShard(self.tokens, placement.reshape(rows, -1))
                return function(shard, shared, jax.tree.map(_gather, weights, layout), *values)

            # The kernels do not say how their results vary between devices, so that check is off.
            in_specs = SHARED, SHARED, layout, *specs
            run = jax.shard_map(on_device, mesh=self.devices, in_specs=in_specs, out_specs=results, check_vma=False)
            return run(placement, shared, weights, *values)

        return on_mesh

    def sharding(self, spec: PartitionSpec = SHARED) -> Sharding:
        if self.devices.size == 1:
            return jax.sharding.make_single_device_sharding(self.devices.devices.item())
        return NamedSharding(self.devices, spec)

    def weight_sharding(self, leaf: Array | jax.ShapeDtypeStruct) -> Sharding:
        """Returns the FSDP sharding of a weight, which its gradient and its optimizer state share."""
        return self.sharding(self._weight_spec(leaf.shape))

    def shard_weights(self, tree: Tree) -> Tree:
        return tree if self.devices.size == 1 else _shard_weights(self, tree)

    def replicate(self, tree: Tree) -> Tree:
        """Copies a tree onto every device, so that every process can read it."""
        return tree if self.devices.size == 1 else _replicate(self, tree)

    def place(self, tree: Tree, specs: Tree = SHARED) -> Tree:
        """Puts a tree on the devices. It is not committed to a single one, or what it meets would compile again."""
        return jax.device_put(tree, None if self.devices.size == 1 else jax.tree.map(self.sharding, specs))

    def local_rows(self, count: int, spec: PartitionSpec) -> slice:
        """Returns which of `count` rows this process's devices hold."""
        indices: Any = self.sharding(spec).addressable_devices_indices_map((count,))
        held = [range(count)[rows] for (rows,) in indices.values()]
        return slice(min(rows.start for rows in held), max(rows.stop for rows in held))

    def from_local_rows(self, tree: Tree, count: int, spec: PartitionSpec) -> Tree:
        """Returns global arrays of `count` rows, made from this process's `local_rows` of them."""
        if self.devices.size == 1:
            return jax.device_put(tree)
        sharding = self.sharding(spec)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x, (count, *x.shape[1:])), tree)

    def _weight_spec(self, shape: tuple[int, ...]) -> PartitionSpec:
        """Shards a weight over all the devices if an axis divides by them, or else over one of the mesh's axes."""
        if np.prod(shape) >= _SMALLEST_SHARDED:
            data, context = self.devices.devices.shape
            choices = (data * context, (DATA, CONTEXT)), *sorted([(data, DATA), (context, CONTEXT)], reverse=True)
            for count, names in choices:
                for axis, size in enumerate(shape):
                    if size % count == 0:
                        return PartitionSpec(*[None] * axis, names)
        return SHARED


def _gather(weight: Array, spec: PartitionSpec) -> Array:
    return lax.all_gather(weight, spec[-1], axis=len(spec) - 1, tiled=True) if len(spec) else weight


@functools.partial(jax.jit, static_argnums=0)
def _shard_weights(mesh: DeviceMesh, tree: Tree) -> Tree:
    return lax.with_sharding_constraint(tree, jax.tree.map(mesh.weight_sharding, tree))


@functools.partial(jax.jit, static_argnums=0)
def _replicate(mesh: DeviceMesh, tree: Tree) -> Tree:
    return lax.with_sharding_constraint(tree, mesh.sharding())


def fits(size: int, devices: int) -> bool:
    """Returns whether a mesh of this size can run on so many devices. With several processes it must use them all."""
    return size == devices or (jax.process_count() == 1 and devices % size == 0)


def check_fits(config: MeshConfig, devices: Sequence[jax.Device]) -> None:
    count, processes = len(devices), jax.process_count()
    if fits(config.size, count):
        return
    meshes = ", ".join(f"{data} x {count // data}" for data in range(1, count + 1) if count % data == 0)
    found = (
        f"there is one {devices[0].platform} device"
        if count == 1
        else f"there are {count} {devices[0].platform} devices"
    )
    if processes > 1:
        found += f" in {processes} processes, which must all take part"
    hint = " JAX_NUM_CPU_DEVICES=N gives a CPU process N devices." if devices[0].platform == "cpu" else ""
    raise InputError(
        f"mesh.data x mesh.context = {config.data} x {config.context} does not fit: {found}. Use {meshes}.{hint}"
    )

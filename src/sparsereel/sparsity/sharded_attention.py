"""Runs the drop-in on inputs that are sharded by batch or by heads, each device on its own part, with no gather."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from sparsereel.errors import InputError
from sparsereel.sparsity.raster_attention import ByHead, Call, Heads, Mask, attend


@functools.partial(jax.jit, static_argnums=0)
def attend_on_shards(call: Call, heads: ByHead, mask: Mask, q: Heads, k: Heads, v: Heads) -> Heads:
    """Attends as `raster_attention.attend` does, under any kind of mesh axis or none. k and v may have fewer heads."""
    arguments = heads, mask, q, for_each_query_head(k, q), for_each_query_head(v, q)
    sharding = jax.typeof(q).sharding
    if any(sharding.spec):  # Explicit axes show in the type.
        if any(sharding.spec[1::2]):
            raise InputError(f"q may be sharded by batch and by heads, and not as {sharding.spec}")
        specs = _specs(sharding.spec, arguments)
        arguments = jax.reshard(arguments, jax.tree.map(functools.partial(NamedSharding, sharding.mesh), specs))
        local = functools.partial(attend, call)
        return jax.shard_map(local, mesh=sharding.mesh, in_specs=specs, out_specs=specs[2])(*arguments)
    is_open = any(sharding.mesh.shape[axis] > 1 for axis in sharding.mesh.auto_axes)
    return (_left_to_the_compiler if is_open else attend)(call, *arguments)


def for_each_query_head(x: Heads, q: Heads) -> Heads:
    repeated = jnp.broadcast_to(x[:, :, :, None], (*x.shape[:3], q.shape[2] // x.shape[2], x.shape[3]))
    return repeated.reshape(q.shape)


def _specs(of_q: PartitionSpec, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns how the heads' settings, the mask and the arrays that follow are sharded, given how q is."""
    batch, _, head = [*of_q, None, None, None][:3]
    specs = PartitionSpec(head), PartitionSpec(batch), *[PartitionSpec(batch, None, head)] * (len(arguments) - 2)
    return jax.tree.broadcast(specs, arguments)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _left_to_the_compiler(call: Call, heads: ByHead, mask: Mask, q: Heads, k: Heads, v: Heads) -> Heads:
    """Attends under automatic axes. A partitioned function has no gradient, so the backward pass is one of its own."""
    return _partitioned(lambda *own: (attend(call, *own),), (heads, mask, q, k, v), results=1)[0]


def _backward(call: Call, arguments: tuple[Any, ...], d_out: Heads) -> tuple[Heads | None, ...]:
    def gradients(heads: ByHead, mask: Mask, q: Heads, k: Heads, v: Heads, d_out: Heads) -> tuple[Heads, ...]:
        return jax.vjp(functools.partial(attend, call, heads, mask), q, k, v)[1](d_out)

    return None, None, *_partitioned(gradients, (*arguments, d_out), results=3)


_left_to_the_compiler.defvjp(lambda call, *own: (_left_to_the_compiler(call, *own), own), _backward)


def _partitioned(
    local: Callable[..., tuple[Heads, ...]], arguments: tuple[Any, ...], results: int
) -> tuple[Heads, ...]:
    """Calls `local`, whose results are shaped like q, and tells XLA that samples and heads are independent in it."""
    leaves, tree = jax.tree.flatten(arguments)

    def flat(*leaves: jax.Array) -> tuple[Heads, ...]:
        return local(*jax.tree.unflatten(tree, leaves))

    def partition(mesh: jax.sharding.Mesh, shapes: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        specs = jax.tree.leaves(_specs(jax.tree.unflatten(tree, shapes)[2].sharding.spec, arguments))
        shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
        return mesh, flat, shardings[-1:] * results, shardings

    names = ["h" + " d r" * (x.ndim > 1) for x in jax.tree.leaves(arguments[0])] + ["b g"] * (arguments[1] is not None)
    rule = f"{', '.join([*names, *['b n h d'] * (len(arguments) - 2)])} -> {', '.join(['b n h d'] * results)}"
    whole = tuple(dict.fromkeys(name for name in rule.replace(",", "").split() if name in "drgn"))
    function = custom_partitioning(jax.jit(flat))  # which takes in the constants that it could not close over
    function.def_partition(partition, sharding_rule=rule, need_replication_factors=whole)
    return sequential_vmap(function)(*leaves)

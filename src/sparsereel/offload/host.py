"""Moves arrays between a device and its pinned host memory. Under a mesh each device moves its own shards."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

_HOST, _DEVICE = "pinned_host", "device"


def on_host(sharding: Sharding) -> Sharding:
    return sharding.with_memory_kind(_HOST)


def is_on_host(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.sharding.memory_kind == _HOST


def to_host[T](tree: T) -> T:
    """Starts the download, which runs once the arrays have been computed."""
    return _move(tree, lambda leaf: isinstance(leaf, jax.Array) and not is_on_host(leaf), _HOST)


def to_device[T](tree: T) -> T:
    """Starts the upload. It waits for all work already given to the device, so start it before what it should overlap.

    NumPy arrays go too, since as a program's arguments they would queue behind the next upload.
    """
    tree = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray | np.generic) else x, tree)
    return _move(tree, is_on_host, _DEVICE)


def overwrite[T](old: T, new: T) -> T:
    """`new`, on the host in the place of `old`, which is deleted. No upload of `old` may still be running.

    XLA cannot copy into an array that exists. But each copy here finds a hole of exactly its size, and so the pool
    does not fragment, which would otherwise exhaust it after some steps.
    """

    def swap(old: jax.Array, new: jax.Array) -> jax.Array:
        sharding = old.sharding
        old.delete()
        return jax.device_put(new, sharding)

    return jax.tree.map(swap, old, new)


def reserve_pool(devices: list[jax.Device], size: int) -> None:
    """Makes each GPU's pinned pool one region. Left to grow, it would waste the end of every region."""
    for device in devices:
        sharding = on_host(jax.sharding.make_single_device_sharding(device))
        jax.jit(_allocate, static_argnums=0, out_shardings=sharding)(size).block_until_ready().delete()


def _allocate(size: int) -> jax.Array:
    return jax.device_put(jax.lax.empty((size >> 20, 1 << 20), np.uint8), jax.memory.Space.Host)


def _move[T](tree: T, moves: Callable[[Any], bool], memory: str) -> T:
    """An array that appears twice is moved once."""
    leaves, structure = jax.tree.flatten(tree)
    moving = {id(leaf): leaf for leaf in leaves if moves(leaf)}
    targets = [leaf.sharding.with_memory_kind(memory) for leaf in moving.values()]
    moved = dict(zip(moving, jax.device_put(list(moving.values()), targets), strict=True))
    return jax.tree.unflatten(structure, [moved.get(id(leaf), leaf) for leaf in leaves])

"""Moves arrays between a device and its pinned host memory. Under a mesh each device moves its own shards.

CUDA lets only about 28 callbacks wait on a stream, and XLA adds one for each copy and for each call that starts copies.
With more waiting, the next program cannot be queued until the device has fallen idle. So copies start in batches, and
vectors, which are most of the arrays and almost none of the bytes, stay on the device.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_HOST, _DEVICE = "pinned_host", "device"


def as_stored(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Returns an abstract array with the sharding that `to_host` would give it."""
    return array.update(sharding=array.sharding.with_memory_kind(_HOST)) if array.ndim > 1 else array


def is_on_host(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.sharding.memory_kind == _HOST


def to_host[T](tree: T) -> T:
    """Starts the download, which runs once the arrays have been computed."""
    return _move(tree, lambda leaf: isinstance(leaf, jax.Array) and leaf.ndim > 1 and not is_on_host(leaf), _HOST)


def to_device[T](tree: T) -> T:
    """Starts the upload. It waits for all work already given to the device, so start it before what it should overlap.

    NumPy arrays go too, since as a program's arguments they would queue behind the next upload.
    """
    return _move(from_numpy(tree), is_on_host, _DEVICE)


def from_numpy[T](tree: T) -> T:
    """Uploads the NumPy arrays alone. `jax.device_put` would refuse an array that spans several processes."""
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray | np.generic) else x, tree)


def overwrite[T](old: T, new: T) -> T:
    """Returns `new`, stored in place of `old`'s host arrays, which are deleted. No upload of `old` may be running.

    XLA cannot copy into an array that exists. But each copy here finds a hole of exactly its size, and so the pool
    does not fragment, which would otherwise exhaust it after some steps.
    """
    stored, (leaves, structure) = jax.tree.leaves(old), jax.tree.flatten(new)
    by_address = sorted((i for i, leaf in enumerate(stored) if is_on_host(leaf)), key=lambda i: _address(stored[i]))
    for batch in (by_address[::2], by_address[1::2]):  # or the holes of neighbours would merge
        targets = [stored[i].sharding for i in batch]
        for i in batch:
            stored[i].delete()
        for i, moved in zip(batch, jax.device_put([leaves[i] for i in batch], targets), strict=True):
            leaves[i] = moved
    return jax.tree.unflatten(structure, leaves)


def reserve_pool(devices: list[jax.Device], size: int) -> None:
    """Makes each GPU's pinned pool one region. Left to grow, it would waste the end of every region."""
    for device in devices:
        sharding = jax.sharding.make_single_device_sharding(device, memory_kind=_HOST)
        jax.jit(_allocate, static_argnums=0, out_shardings=sharding)(size).block_until_ready().delete()


def _address(array: jax.Array) -> int:
    return array.addressable_data(0).unsafe_buffer_pointer()


def _allocate(size: int) -> jax.Array:
    return jax.device_put(jax.lax.empty((size >> 20, 1 << 20), np.uint8), jax.memory.Space.Host)


def _move[T](tree: T, moves: Callable[[Any], bool], memory: str) -> T:
    """Moves the leaves that `moves` picks to this kind of memory. An array that appears twice is moved once."""
    leaves, structure = jax.tree.flatten(tree)
    moving = {id(leaf): leaf for leaf in leaves if moves(leaf)}
    targets = [leaf.sharding.with_memory_kind(memory) for leaf in moving.values()]
    moved = dict(zip(moving, jax.device_put(list(moving.values()), targets), strict=True))
    return jax.tree.unflatten(structure, [moved.get(id(leaf), leaf) for leaf in leaves])

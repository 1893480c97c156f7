"""Resolves `model.remat=auto`: each layer keeps as many activations as the memory estimate has room for."""

import collections
import math
import os

import jax

from sparsereel.config.run import RunConfig
from sparsereel.model.remat import REMAT_POLICIES
from sparsereel.parallel.processes import all_devices, barrier, largest_of_all
from sparsereel.planning.host import host_memory
from sparsereel.planning.resources import attention_at, device_memory, longest_lists, unknown_costs, usable_bytes

_FILLED = 0.92  # of JAX's pool on a GPU. The rest is for fragmentation, and for the estimate's error
_FEWEST_UPGRADED = 0.2  # of the layers, since a second policy compiles a second block


def with_remat(config: RunConfig, device_bytes: float, *, is_shared: bool = False) -> RunConfig:
    """Returns the config with the fastest policy for each layer that fits so many bytes, in the place of `auto`.

    It keeps no more than attention's results if a cost is only guessed, or if other runs share the device.
    """
    if config.model.remat != "auto" or config.offload.streams:
        return config

    def using(policies: list[str]) -> RunConfig:
        return config.changed({"model.remat": ",".join(policies)})

    def peak(policy: str) -> float:
        own = using([policy])
        return max(device_memory(own, attention_at(own, density)).peak for density in (1, longest_lists(own)))

    leanest, usual, *faster = REMAT_POLICIES
    lean, lean_peak = usual, peak(usual)
    if lean_peak > device_bytes:
        return using([leanest])
    if is_shared or unknown_costs(config):
        return using([usual])
    if config.mesh.context > 1:  # the planner needs room too, for its faster splits
        device_bytes = (device_bytes + lean_peak) / 2
    for policy in faster:
        full_peak, layers = peak(policy), config.model.layers
        if full_peak > device_bytes:
            upgraded = math.floor(layers * (device_bytes - lean_peak) / (full_peak - lean_peak))
            mixed = using([lean] * (layers - upgraded) + [policy] * upgraded)
            return mixed if upgraded >= _FEWEST_UPGRADED * layers else using([lean])
        lean, lean_peak = policy, full_peak
    return using([lean])


def with_remat_here(config: RunConfig) -> RunConfig:
    """Resolves `auto` for this machine's devices. Every process must call it, and all get the same policies."""
    if config.model.remat != "auto":
        return config
    device = next(own for own in all_devices() if own.process_index == jax.process_index())
    if device.platform == "cpu":
        return with_remat(config, _smallest(host_memory(shared=True) / (2 * config.mesh.size)))
    limit = (device.memory_stats() or {}).get("bytes_limit")
    is_shared = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() in ("false", "0")
    return with_remat(config, _smallest(_FILLED * limit if limit else usable_bytes(config)), is_shared=is_shared)


def describe_remat(config: RunConfig) -> str:
    """Returns a phrase that counts the layers under each policy."""
    counts = collections.Counter(config.remat)
    return " and ".join(f"{policy} in {count} layer{'s' * (count > 1)}" for policy, count in counts.items())


def _smallest(size: float) -> float:
    """Returns the smallest of the sizes that the processes give, to a megabyte."""
    barrier()
    return -1e6 * largest_of_all(-int(size / 1e6))

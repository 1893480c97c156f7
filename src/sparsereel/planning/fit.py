"""Checks, before anything is allocated, whether a run fits its machine, and finds settings that would make it fit."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from sparsereel.config.run import RunConfig
from sparsereel.errors import InputError
from sparsereel.offload.cpu import cpu_device
from sparsereel.offload.host import reserve_pool
from sparsereel.parallel.mesh import DeviceMesh
from sparsereel.planning import host
from sparsereel.planning.resources import Needs, needs, unknown_costs

_logger = logging.getLogger(__name__)

type _Changes = tuple[tuple[str, Any], ...]  # config keys, each with its new value

_NO_VIDEOS = ("validation.sample_every", 0)


class Machine(NamedTuple):
    """Describes the memory of the machine that a run is on."""

    device_bytes: float | None  # None for CPU devices, whose memory is the host's
    host_bytes: float
    pool_limit_gib: int | None = None  # None if the launcher has yet to choose it
    devices_per_process: int = 1

    def host_peak(self, wanted: Needs) -> float:
        """Returns the most bytes of host memory that the run is estimated to take on this machine."""
        if self.device_bytes is None:
            return wanted.devices * (wanted.device + wanted.pool) + wanted.buffers
        return wanted.host(self.pool_limit_gib, self.devices_per_process)

    def certainly_lacks(self, wanted: Needs) -> bool:
        """Returns whether the sizes that are counted exactly are too large by themselves."""
        counted = wanted.counted
        if self.device_bytes is None:
            return wanted.devices * (counted.device + counted.pool) + counted.buffers > self.host_bytes
        # The whole pool is pinned before the first step, whatever the run then puts in it.
        limit = self.pool_limit_gib or host.limit_for(wanted.pool)
        pinned = max(counted.pool, host.pool_size(min(wanted.pool, limit * host.GIB), limit))
        return counted.device > self.device_bytes or wanted.devices * pinned + counted.buffers > self.host_bytes

    def shortfalls(self, wanted: Needs) -> list[str]:
        """Returns a phrase for each kind of memory of which the estimate exceeds what there is."""
        sizes = [
            ("on each GPU", wanted.device, self.device_bytes or math.inf),
            ("of host memory", self.host_peak(wanted), self.host_bytes),
        ]
        return [
            f"{needed / 1e9:,.1f} GB {where}, and there is {there / 1e9:,.1f} GB"
            for where, needed, there in sizes
            if needed > there
        ]


def refusal(config: RunConfig, machine: Machine, *, training: bool = True) -> str | None:
    """Returns why the run is estimated not to fit and what would make it fit, or None if it fits."""
    shortfalls = machine.shortfalls(needs(config, training=training))
    if not shortfalls:
        return None
    return f"this run needs {'; and '.join(shortfalls)}. {advice(config, machine, training=training)}"


def advice(config: RunConfig, machine: Machine, *, training: bool, outcome: str = "fit") -> str:
    """Returns a sentence that names the settings under which the run would fit this machine."""

    def fits(changes: _Changes) -> bool:
        unlaunched = machine._replace(pool_limit_gib=None)
        return not unlaunched.shortfalls(needs(config.changed(dict(changes)), training=training))

    changes = next(filter(fits, _remedies(config, videos_take_room=training and config.model.takes_latents)), None)
    if changes is None:
        otherwise = "use more machines, or a smaller model or video"
        return f"No setting of offload or the optimizer makes it {outcome}: {otherwise}"
    flags = " ".join(f"--config.{key}={value}" for key, value in changes)
    return f"It would {outcome} with {flags or _tight_limit(needs(config, training=training))}"


def this_machine(config: RunConfig, mesh: DeviceMesh) -> Machine:
    """Returns the memory that this process has, on the host and on each of its devices."""
    devices = mesh.devices.local_devices
    host_bytes = 1e9 * config.cluster.host_memory_gb or host.host_memory(shared=jax.process_count() > 1)
    machine = Machine(None, host_bytes, host.current_limit(), len(devices))
    if devices[0].platform == "cpu":
        return machine
    limit = (devices[0].memory_stats() or {}).get("bytes_limit") or 0
    return machine._replace(device_bytes=limit or math.inf)


def claim_memory(config: RunConfig, mesh: DeviceMesh, *, training: bool = True) -> None:
    """Refuses a run that is certain not to fit this machine, warns of one that may not, and pins the run's pool."""
    wanted, machine, limit = needs(config, training=training), this_machine(config, mesh), host.current_limit()
    if training and config.offload.updates_on_cpu:
        cpu_device()
    if reason := refusal(config, machine, training=training):
        if machine.certainly_lacks(wanted):
            raise InputError(reason)
        _logger.warning("trying anyway, since a part of this is estimated: %s", reason)
    unknown = unknown_costs(config) if training else []
    if unknown:
        _logger.warning("the memory check leaves out %s, whose cost is not known", " and ".join(unknown))
    if machine.device_bytes is None or not wanted.pool:
        return
    allowed, devices = limit * host.GIB, mesh.devices.local_devices
    if wanted.pool > allowed:
        reason = (
            f"this run needs {wanted.pool / 1e9:,.1f} GB of pinned host memory for each GPU, and XLA allows "
            f"{allowed / 1e9:,.1f} GB. Use {_tight_limit(wanted)}"
        )
        if wanted.counted.pool > allowed:
            raise InputError(reason)
        _logger.warning("trying anyway, since a part of this is estimated: %s", reason)
    pool = min(wanted.pool, allowed)
    _logger.info("pinning %.1f GB of host memory", len(devices) * host.pool_size(pool, limit) / 1e9)
    reserve_pool(devices, int(pool))


def _tight_limit(wanted: Needs) -> str:
    return f"{host.POOL_LIMIT}={host.limit_for(wanted.pool)} in the environment, set before JAX starts"


def _remedies(config: RunConfig, *, videos_take_room: bool) -> Iterator[_Changes]:
    """Yields sets of changed settings: first those that leave the results alone, and among those the smallest."""
    samples = config.data.batch_size // config.mesh.data
    harmless: list[tuple[str, Any]] = [
        ("model.remat", "attention"),
        ("optimizer.accumulation", samples),
        ("optimizer.accumulation", 1),
        ("model.remat", "inputs"),
        ("offload.mode", "optimizer"),
        ("offload.mode", "stream"),
        ("offload.inputs", "host"),
        ("offload.inputs", "gpu"),
        ("offload.prefetch", 0),
        ("offload.update_on", "cpu"),
    ]
    lossy = [("optimizer.state", "compact"), ("optimizer.clip_rule", "early"), ("optimizer.ema", 0.0)]
    for losses in _subsets(config, lossy):
        for videos in _subsets(config, [_NO_VIDEOS] if videos_take_room else []):
            for changes in _subsets(config, harmless):
                yield changes + videos + losses


def _subsets(config: RunConfig, settings: list[tuple[str, Any]]) -> Iterator[_Changes]:
    """Yields each combination of the settings that would change the config, smallest first."""
    new = [(key, value) for key, value in settings if functools.reduce(getattr, key.split("."), config) != value]
    for size in range(len(new) + 1):
        yield from (changes for changes in itertools.combinations(new, size) if len(dict(changes)) == size)

"""Turns nested settings into frozen dataclasses, with a clear error for each unknown key and each wrong value."""

import dataclasses
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sparsereel.errors import InputError, unknown_name
from sparsereel.settings import Options

_LARGEST_COUNT = 2**63 - 1
# Far above any real value, and below those that would overflow an index, or hang before the memory check.
_LARGEST = {
    **dict.fromkeys(["model.layers", "model.heads", "model.head_dim", "offload.prefetch"], 2**12),
    **dict.fromkeys(["model.channels", "model.condition_channels"], 2**12),
    **dict.fromkeys(["model.patch", "model.latent_stride", "attention.swin_window"], 2**12),
    **dict.fromkeys(["data.frames", "data.height", "data.width", "data.frame_buckets", "data.batch_size"], 2**16),
    **dict.fromkeys(["mesh.data", "mesh.context", "cluster.devices_per_node", "lora.rank", "predictor.rank"], 2**16),
    **dict.fromkeys(["model.text_dim", "model.text_length", "model.freq_dim", "validation.batches"], 2**16),
    **dict.fromkeys(["model.ffn_dim", "model.vocabulary", "sampler.steps"], 2**24),
    **dict.fromkeys(["optimizer.warmup_steps", "optimizer.decay_steps"], 2**31 - 1),
    **dict.fromkeys(["attention.deformable_window", "attention.match_reach"], 2**7),
}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings by dotted key."""
    flat = {}
    for name, value in values.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value})
    return flat


def is_option(key: str) -> bool:
    """Returns whether a dotted key is an argument of a user's class, such as `predictor.options.mass`."""
    return key.split(".")[1:2] == ["options"] and key.count(".") > 1


def convert(value: Any, kind: Any, key: str) -> Any:
    """Returns the value as the type `kind`. `key` is its dotted name, or "" for a whole config."""
    if dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        fields, prefix = typing.get_type_hints(kind), f"{key}." if key else ""
        if unknown := sorted(value.keys() - fields.keys()):
            raise unknown_name("config key", prefix + unknown[0], [prefix + name for name in fields])
        return kind(**{name: convert(item, fields[name], prefix + name) for name, item in value.items()})  # type: ignore[operator]
    if kind is Options and isinstance(value, Mapping):
        return {name: _option(item, f"{key}.{name}") for name, item in sorted(value.items())}
    if typing.get_origin(kind) is tuple and isinstance(value, list | tuple):
        return tuple(convert(item, typing.get_args(kind)[0], key) for item in value)
    value = _plain(value)
    largest = _LARGEST.get(key, _LARGEST_COUNT)
    if type(value) is int and abs(value) > largest:
        raise InputError(f"{key} is out of range: the largest whole number that it takes is {largest:,}")
    if type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    raise InputError(f"{key} must be of type {'dict' if kind is Options else kind.__name__}, not {value!r}")


def _option(value: Any, key: str) -> Any:
    """Returns an option as a value that is hashable, and that survives config.json."""
    if isinstance(value, list | tuple):
        return tuple(_option(item, key) for item in value)
    value = _plain(value)
    if value is not None and type(value) not in (bool, int, float, str):
        raise InputError(f"{key} must be a number, a string, a bool, None or a tuple of those, not {value!r}")
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):  # as from a sweep over np.logspace
        return value.item()
    return str(value) if isinstance(value, Path) else value

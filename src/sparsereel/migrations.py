"""Brings what earlier releases stored up to date. Nothing on the disk is changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

# What sparsereel 0.1 did, before these keys existed.
_FIRST_RELEASE: dict[str, dict[str, Any]] = {
    "data": {"windows": "first", "deinterlace": False},
    "sparsity": {"tile_stretches": (1,)},
}
# Formats 1 and 2 of a predictor file had these arrays among the weights.
STATE_ARRAYS = {"stage", "profiles", "key_density", "tile_density", "recall", "budgets", "sparse"}
STATE_ARRAYS |= {"calibrated", "tile_stretch"}


def migrated_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's config.json with a value for each key whose default is not what that run did."""
    values = {**stored, **{section: earlier | stored[section] for section, earlier in _FIRST_RELEASE.items()}}
    # Before the version was recorded, these two settings were what selected version 1.
    is_first = values["data"]["windows"] == "first" and not values["data"]["deinterlace"]
    values["data"].setdefault("version", 1 if is_first else 2)
    return values


def migrated_measurements(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored form of `Measured`, from the arrays in formats 1 and 2 of checkpoints and predictor files."""
    calibrated = arrays.get("calibrated", np.zeros_like(arrays["tile_density"]))
    return {name: arrays[name] for name in ("key_density", "tile_density", "recall")} | {
        "calibrated": calibrated,
        "profiles": int(arrays["profiles"]),
        "tile_stretch": int(arrays.get("tile_stretch", 0)),
        "switch_step": int(arrays["stage"] == 2 or calibrated.any()),  # A dense finish went back to stage 1.
    }


def migrated_split(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a layer's split from a parallel plan, without the sizes of buffers that formats 1 and 2 also stored."""
    return {name: value for name, value in stored.items() if name != "capacities"}

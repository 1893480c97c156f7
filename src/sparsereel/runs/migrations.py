"""Brings what earlier releases stored in a run's folder up to date. Nothing on the disk is changed."""

from collections.abc import Mapping
from typing import Any

# What sparsereel 0.1 did, before these keys existed.
_FIRST_RELEASE: dict[str, dict[str, Any]] = {
    "data": {"windows": "first", "deinterlace": False},
    "sparsity": {"tile_stretches": (1,)},
}


def migrated_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's config.json with a value for each key whose default is not what that run did."""
    values = {**stored, **{section: earlier | stored[section] for section, earlier in _FIRST_RELEASE.items()}}
    # Before the version was recorded, these two settings were what selected version 1.
    is_first = values["data"]["windows"] == "first" and not values["data"]["deinterlace"]
    values["data"].setdefault("version", 1 if is_first else 2)
    return values

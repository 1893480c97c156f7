"""Defines the parallel plan, which says which device holds each tile and how each layer divides its attention."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.migrations import migrated_split


class Split(NamedTuple):
    """Holds all that is static about a layer's parallel attention.

    A head group pools its tokens and divides the heads. A sequence group holds the same heads, and trades key tiles.
    """

    head_degree: int
    sequence_degree: int
    head_slots: int  # the most heads that a device can hold
    heads_adjacent: bool = True  # whether neighbouring devices form the head groups, or the sequence groups

    @property
    def ranks(self) -> Int[np.ndarray, "sequence_degree head_degree"]:
        """Returns the devices of the context axis. Each row is a head group, and each column a sequence group."""
        ranks = np.arange(self.head_degree * self.sequence_degree)
        return ranks.reshape(-1, self.head_degree) if self.heads_adjacent else ranks.reshape(self.head_degree, -1).T

    @property
    def peers(self) -> Int[np.ndarray, "others sequence_degree"]:
        """Returns the other members of each member's sequence group."""
        members = np.arange(self.sequence_degree)
        return (members + members[1:, None]) % len(members)


class LayerAssignment(NamedTuple):
    """Holds one layer's split, and the device that each of its heads is assigned to."""

    split: Split
    head_places: tuple[int, ...]  # for each head: its device in the head group x head_slots + its slot there
    sparse: bool

    @property
    def trades_tiles(self) -> bool:
        return self.sparse and self.split.sequence_degree > 1


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ParallelPlan:
    """Says which device holds each tile, and how each layer divides its attention. It is plain data, on the host."""

    placement: tuple[int, ...]  # the tiles of each device in turn. Numbers past the video's last tile are padding
    layers: tuple[LayerAssignment, ...]
    settings: str  # of the planner that made it. Under others it does not apply

    def to_json(self) -> dict[str, Any]:
        layers = [layer._asdict() | {"split": layer.split._asdict()} for layer in self.layers]
        return {"placement": self.placement, "layers": layers, "settings": self.settings}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "ParallelPlan":
        def read(layer: Mapping[str, Any]) -> LayerAssignment:
            split = Split(**migrated_split(layer["split"]))
            return LayerAssignment(split, tuple(layer["head_places"]), layer["sparse"])

        return cls(tuple(saved["placement"]), tuple(map(read, saved["layers"])), saved["settings"])

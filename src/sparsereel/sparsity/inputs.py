"""What a block hands to its attention function."""

from typing import NamedTuple

from pallas_kernels.shapes import Array, Float


class AttentionInputs(NamedTuple):
    q: Float[Array, "B N H D"]  # normalised and rotated, like k
    k: Float[Array, "B N H D"]
    v: Float[Array, "B N H D"]
    source: Float[Array, "B N W"]  # what the three were projected from

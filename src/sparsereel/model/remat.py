"""Describes each choice of `model.remat`: what a block keeps for the backward pass, which recomputes the rest."""

from typing import NamedTuple

PROJECTION, HIDDEN = "projection", "hidden"  # The layers give these names to their matmuls' results.


class Remat(NamedTuple):
    """Says what is kept besides the block's input and its selection of keys."""

    keeps_attention: bool
    matmuls: tuple[str, ...]
    # The size of all that but for self-attention's results, in arrays of the model's and of the feed-forward's width.
    wide: int
    wider: int = 0


REMAT_POLICIES = {  # Each keeps more than the last.
    "inputs": Remat(False, (), wide=1),
    "attention": Remat(True, (), wide=2),
    "projections": Remat(True, (PROJECTION,), wide=8),
    "products": Remat(True, (PROJECTION, HIDDEN), wide=8, wider=1),
}

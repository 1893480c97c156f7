"""Defines the pattern of sparse attention, which is all that the engine knows of sparsity."""

from typing import NamedTuple

import numpy as np

from pallas_kernels.shapes import Bool, Float, Int


class Pattern(NamedTuple):
    """Says how much each head of the DSV layers reads of a video of one size, and what shape the tiles have."""

    granules: int  # in the video
    budgets: Int[np.ndarray, "layers H"]  # in granules. A dense layer's heads have them all.
    is_sparse: Bool[np.ndarray, " layers"]
    stretch: int = 1  # how many times as long in frames as in rows or columns a tile is
    replaces_kinds: bool = False  # whether the layers of every other kind attend densely too
    head_stretches: Float[np.ndarray, "layers H"] | None = None  # if the DSV heads have their own, in its place
    gains: Float[np.ndarray, "layers H"] | None = None  # on the first-order term. With None they are 1.

    @property
    def density(self) -> Float[np.ndarray, "layers H"]:
        return self.budgets / self.granules

    def stretches_of(self, layer: int) -> Float[np.ndarray, " H"]:
        """Returns the stretch of each head's tiles in a DSV layer, whether or not the heads have their own."""
        heads = self.budgets.shape[1]
        return np.full(heads, self.stretch) if self.head_stretches is None else self.head_stretches[layer]

    def gains_of(self, layer: int) -> Float[np.ndarray, " H"]:
        return np.ones(self.budgets.shape[1], np.float32) if self.gains is None else np.float32(self.gains[layer])

    def keeping(self, layers: Bool[np.ndarray, " layers"] | bool) -> "Pattern":
        """Returns the pattern in which only these DSV layers are still sparse."""
        is_sparse = self.is_sparse & layers
        return self._replace(budgets=np.where(is_sparse[:, None], self.budgets, self.granules), is_sparse=is_sparse)

    def all_dense(self) -> "Pattern":
        """Returns the pattern under which every layer reads every key, whatever its kind."""
        return self.keeping(False)._replace(replaces_kinds=True)


NO_PATTERN = Pattern(1, np.zeros((0, 1), np.int32), np.zeros(0, bool))  # for a model with no DSV layers


def budget_for(density: Float[np.ndarray, "*heads"] | float, granules: int) -> Int[np.ndarray, "*heads"]:
    """Returns the whole granules that make up a density, rounding up."""
    # The allowance keeps a rounding error, as in 0.07 x 100, from costing a whole granule.
    return np.ceil(np.asarray(density, float) * granules * (1 - 1e-6)).clip(1, granules).astype(np.int32)


def kept_on_smaller(density: Float[np.ndarray, "*heads"], was: int, granules: int) -> Float[np.ndarray, "*heads"]:
    """Returns the densities for a video of so many granules, from those that met a tolerance on one that had `was`.

    A smaller video is less sparse. Its heads keep their number of keys, and so keep within the tolerance.
    """
    return np.minimum(density * max(was / granules, 1), 1)

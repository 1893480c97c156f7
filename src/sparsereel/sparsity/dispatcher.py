"""Decides which layers gain from sparse attention, from a stored table and never from live timings."""

import dataclasses

import numpy as np

from pallas_kernels.shapes import Bool, Float
from pallas_kernels.tiles import count_runs
from sparsereel.sparsity.attention import passes_cost, pooled_keys_cost
from sparsereel.sparsity.config import SparsityConfig

# The density at which selection plus sparse attention costs what dense attention does, forward and backward, by
# (sparse backend, dense backend) and length. From `sparsereel bench break_even`; docs/benchmarks.md has the method.
_BREAK_EVEN: dict[tuple[str, str], dict[int, float]] = {
    ("hopper", "cudnn"): {512: 0.0, 1024: 0.82, 4096: 1.0, 32768: 1.0},
    ("triton", "cudnn"): {1024: 0.67, 4096: 0.68, 32768: 0.70},
    ("triton", "xla"): {1024: 1.0},  # not measured: on a GPU, XLA's dense attention is far slower than any kernel
    ("xla", "cudnn"): {1024: 0.0, 8192: 0.0},
    ("xla", "xla"): {512: 1.0, 1024: 0.94, 4096: 0.99},
}
# Dropping keys costs some quality, so a layer must save at least a tenth of the time.
_MARGIN = 0.9


@dataclasses.dataclass(frozen=True)
class Dispatcher:
    """Leaves a layer dense unless its density is safely below that at which sparse attention is as slow."""

    granules: int  # in the video that it decides for
    break_even: float
    overhead: float = 0  # the density that would take as long as a sparse layer's other work
    pays_for_densest_head: bool = False  # the XLA backend runs all heads for as long as the longest list

    @classmethod
    def create(cls, sparse_backend: str, dense_backend: str, tokens: int, config: SparsityConfig) -> "Dispatcher":
        """Makes a dispatcher from the table, less the overhead, unless the config has a break-even of its own."""
        overhead = pooled_keys_cost(config.granule) * config.pools_dropped_keys
        if sparse_backend != "xla":  # Beside XLA's slow attention, the passes over memory cost next to nothing.
            overhead += passes_cost(tokens, config.dropped_keys)
        table = _BREAK_EVEN[sparse_backend, dense_backend]
        stored = float(np.interp(np.log(tokens), np.log(list(table)), list(table.values())))
        break_even = config.break_even or max(stored - overhead, 0)
        return cls(count_runs(tokens, config.granule), break_even, overhead, sparse_backend == "xla")

    def gains(self, density: Float[np.ndarray, "layers H"]) -> Bool[np.ndarray, " layers"]:
        return self._paid_for(density) <= _MARGIN * self.break_even

    def relative_time(self, density: Float[np.ndarray, "layers H"]) -> Float[np.ndarray, " layers"]:
        """Returns each layer's time when sparse, as a share of its dense time. It is below 1 wherever a layer gains."""
        return (self._paid_for(density) + self.overhead) / max(self.break_even + self.overhead, 1 / self.granules)

    def _paid_for(self, density: Float[np.ndarray, "layers H"]) -> Float[np.ndarray, " layers"]:
        return density.max(axis=1) if self.pays_for_densest_head else density.mean(axis=1)

"""The `attention`, `sparsity` and `predictor` sections of a config."""

import dataclasses

from pallas_kernels.tiles import GRANULES, TILE
from sparsereel.errors import require_at_least, require_between, require_one_of, require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    kind: str = "dsv"
    backend: str = "auto"
    deterministic: bool = False

    def __post_init__(self) -> None:
        require_one_of(("dense", "dsv"), "attention", self, "kind")
        require_one_of(("auto", "hopper", "triton", "xla"), "attention", self, "backend")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparsityConfig:
    density: float = 0.0  # 0 leaves budgets to the profiler and layers to the dispatcher
    granule: int = TILE
    mass: float = 0.9
    budget_rule: str = "tiles"
    break_even: float = 0.0  # 0 reads the dispatcher's table
    switch_step: int = 0  # 0 switches when the predictor is accurate
    switch_recall: float = 0.95
    min_dense_steps: int = 200
    profile_every_dense: int = 25
    profile_every_sparse: int = 100
    profile_share: float = 1 / 16
    smoothing: float = 0.9

    def __post_init__(self) -> None:
        require_between(0, 1, "sparsity", self, "density", "break_even", "switch_recall")
        require_between(0, 1, "sparsity", self, "mass", "profile_share", ends="(]")
        require_between(0, 1, "sparsity", self, "smoothing", ends="[)")
        require_one_of(GRANULES, "sparsity", self, "granule")
        require_one_of(("tiles", "keys"), "sparsity", self, "budget_rule")
        require_at_least(0, "sparsity", self, "switch_step", "min_dense_steps")
        require_at_least(1, "sparsity", self, "profile_every_dense", "profile_every_sparse")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictorConfig:
    kind: str = "rotary"
    rank: int = 16
    learning_rate: float = 3e-3
    sparse_learning_rate: float = 1e-3
    tiles: int = 8  # query tiles that each step learns from
    queries: int = 32  # queries that stand for each of them

    def __post_init__(self) -> None:
        require_one_of(("rotary", "paper"), "predictor", self, "kind")
        require_at_least(1, "predictor", self, "rank", "tiles")
        require_between(1, 128, "predictor", self, "queries")
        require_positive("predictor", self, "learning_rate", "sparse_learning_rate")

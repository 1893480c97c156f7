"""Defines the `attention`, `sparsity` and `predictor` sections of a config."""

import dataclasses

from pallas_kernels.tiles import GRANULES, TILE
from sparsereel.errors import InputError, require_at_least, require_between, require_one_of, require_positive
from sparsereel.settings import ON_RESUMING, ON_SAMPLING, Options, options, setting

DROPPED_KEYS = ("first_order", "pooled", "ignored")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    kind: str = setting("dsv", ON_SAMPLING)  # or several, between commas, which the layers take in turn
    options: Options = options(ON_SAMPLING)
    backend: str = setting("auto", ON_RESUMING)
    deterministic: bool = setting(False, ON_RESUMING)
    window_share: float = setting(1 / 3, ON_SAMPLING)
    swin_window: tuple[int, int, int] = setting((2, 8, 8), ON_SAMPLING)
    deformable_window: tuple[int, int, int] = (3, 7, 7)
    deformable_form: str = "tiled"
    freeze_offsets: bool = False
    match_reach: int = setting(8, ON_SAMPLING)
    convolution: str = "auto"

    def __post_init__(self) -> None:
        require_one_of(("auto", "hopper", "triton", "xla"), "attention", self, "backend")
        require_between(0, 1, "attention", self, "window_share", ends="(]")
        require_one_of(("tiled", "published"), "attention", self, "deformable_form")
        require_one_of(("auto", "on", "off"), "attention", self, "convolution")
        require_at_least(1, "attention", self, "match_reach")
        for name in ("swin_window", "deformable_window"):
            if len(sides := getattr(self, name)) != 3 or min(sides) < 1:
                raise InputError(f"attention.{name} must be three positive sizes (frames, rows, columns), not {sides}")
        if not all(side % 2 for side in self.deformable_window):
            raise InputError(f"attention.deformable_window is centred, so its sides must be odd: not {sides}")

    @property
    def pattern(self) -> list[str]:
        return [kind.strip() for kind in self.kind.split(",")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparsityConfig:
    density: float = setting(0.0, ON_SAMPLING)  # 0 leaves budgets to the profiler and layers to the dispatcher
    # Either of these has the budgets calibrated: for the least output error at this mean, or within this error.
    mean_density: float = 0.0
    tolerance: float = 0.0
    tile_stretches: tuple[int, ...] = (1, 4, 16)  # A tile's length over its width is the best of these.
    granule: int = TILE
    mass: float = 0.9
    budget_rule: str = "tiles"
    # A profiled budget is cut to the larger of this share and `cap_keys`.
    cap_density: float = setting(0.25, ON_SAMPLING)
    cap_keys: int = setting(4096, ON_SAMPLING)
    dropped_keys: str = setting("pooled", ON_SAMPLING)
    dispatch: bool = setting(True, ON_SAMPLING)
    break_even: float = setting(0.0, ON_SAMPLING)  # 0 reads the dispatcher's table
    switch_step: int = 0  # 0 switches when the predictor is accurate
    switch_recall: float = 0.95
    min_dense_steps: int = 200
    dense_finish: float = 0.0  # This share of the steps after any warm-up, the last ones, attend densely.
    profile_every_dense: int = 25
    profile_every_sparse: int = 100
    profile_share: float = 1 / 16
    smoothing: float = 0.9

    def __post_init__(self) -> None:
        require_between(0, 1, "sparsity", self, "density", "mean_density", "break_even", "switch_recall")
        require_between(0, 1, "sparsity", self, "mass", "cap_density", "profile_share", ends="(]")
        require_between(0, 1, "sparsity", self, "smoothing", "dense_finish", "tolerance", ends="[)")
        require_one_of(GRANULES, "sparsity", self, "granule")
        require_one_of(("tiles", "keys"), "sparsity", self, "budget_rule")
        require_one_of(DROPPED_KEYS, "sparsity", self, "dropped_keys")
        require_at_least(0, "sparsity", self, "cap_keys", "switch_step", "min_dense_steps")
        require_at_least(1, "sparsity", self, "profile_every_dense", "profile_every_sparse")
        if min(self.tile_stretches, default=0) < 1:
            raise InputError(
                f"sparsity.tile_stretches must be one or more numbers from 1 up, not {self.tile_stretches}"
            )

    @property
    def fixed_density(self) -> float:
        """The mean density of the sparse steps if a setting fixes it, and otherwise 0."""
        return self.density or self.mean_density

    @property
    def pools_dropped_keys(self) -> bool:
        return self.dropped_keys != "ignored"

    @property
    def dispatches(self) -> bool:
        """Whether the dispatcher may leave layers dense. If not, a sparse step makes every layer sparse."""
        return self.dispatch and not self.fixed_density


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictorConfig:
    kind: str = "rotary"
    options: Options = options(ON_SAMPLING)
    rank: int = 16
    learning_rate: float = 1e-2
    sparse_learning_rate: float = 3e-3
    tiles: int = 8  # query tiles that each step learns from
    queries: int = 32  # queries that stand for each of them
    warmup_steps: int = 0  # the first steps, in which the model is frozen
    init_from: str = setting("", ON_RESUMING)

    def __post_init__(self) -> None:
        require_at_least(1, "predictor", self, "rank", "tiles")
        require_at_least(0, "predictor", self, "warmup_steps")
        require_between(1, 128, "predictor", self, "queries")
        require_positive("predictor", self, "learning_rate", "sparse_learning_rate")

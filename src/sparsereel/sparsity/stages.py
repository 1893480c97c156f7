"""Runs DSV's two stages on the host: it averages the profiles, sets the budgets, and switches to sparse attention."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.shapes import Array, Bool, Float, Int
from sparsereel.errors import no_effect
from sparsereel.sparsity.config import SparsityConfig
from sparsereel.sparsity.dispatcher import Dispatcher


class Profile(NamedTuple):
    """Holds what the profiler measured in one layer."""

    key_density: Float[Array, " H"]  # the mean share of a query's keys that are critical: 1 - DSV's sparsity
    best_mass: Float[Array, "H granules"]  # entry b is the mass in the best b + 1 granules
    predicted_mass: Float[Array, "H granules"]  # the same, for the predictor's choice


class SparsityState(NamedTuple):
    """Holds the profiles' moving averages, and the budgets and the stage that follow from them."""

    stage: int  # 1 attends densely while the predictor learns, and 2 follows it
    profiles: int  # how many the averages hold
    key_density: Float[np.ndarray, "layers H"]  # the share of single keys that holds `sparsity.mass`
    tile_density: Float[np.ndarray, "layers H"]  # the share of granules that does
    recall: Float[np.ndarray, " layers"]  # the mass that the predictor keeps, over the most that the budgets allow
    budgets: Int[np.ndarray, "layers H"]  # in granules
    sparse: Bool[np.ndarray, " layers"]
    # These two are 0 until they are measured, and None in a run whose settings have no use for them.
    calibrated: Float[np.ndarray, "layers H"] | None = None  # each head's density, in the place of the profiler's
    tile_stretch: int | None = None  # how many times as long in frames as in rows or columns a tile is

    @property
    def is_calibrated(self) -> bool:
        return self.calibrated is not None and bool(self.calibrated.any())


@dataclasses.dataclass(frozen=True)
class Stages:
    """Decides each head's budget, and which layers are sparse, for videos of so many granules."""

    config: SparsityConfig
    dispatcher: Dispatcher
    granules: int
    base_granules: int = 0  # in a bucket, those of the config's own size

    def initial_state(self, layers: int, heads: int) -> SparsityState:
        full = np.ones((layers, heads), np.float32)
        recall, sparse = np.zeros(layers, np.float32), np.zeros(layers, bool)
        return self.inherited(SparsityState(1, 0, full, full, recall, np.ones_like(full, np.int32), sparse))

    def wants_profile(self, state: SparsityState, step: int) -> bool:
        every = self.config.profile_every_dense if state.stage == 1 else self.config.profile_every_sparse
        return step % every == 0 or step in (1, self.config.switch_step - 1)

    def observe(self, state: SparsityState, layers: Sequence[Profile]) -> SparsityState:
        """Adds a profile of every layer to the moving averages, and sets the budgets from them."""
        key_density, best, predicted = (np.stack(field) for field in zip(*layers, strict=True))
        smoothing, profiles = self.config.smoothing, state.profiles + 1
        weight = (1 - smoothing) / (1 - smoothing**profiles)  # 1 at first, so the starting values leave no trace

        def average(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return (old + weight * (new - old)).astype(np.float32)

        granules_needed = np.minimum((best < self.config.mass).sum(axis=-1) + 1, self.granules)
        state = state._replace(
            key_density=average(state.key_density, key_density),
            tile_density=average(state.tile_density, granules_needed / self.granules),
        )
        budgets = self._budgets(state)
        kept, most = (np.take_along_axis(mass, budgets[..., None] - 1, -1).sum((1, 2)) for mass in (predicted, best))
        return state._replace(profiles=profiles, recall=average(state.recall, kept / most), budgets=budgets)

    def advance(self, state: SparsityState, step: int) -> SparsityState:
        """Decides the stage, and whether each layer is sparse, for the step that is about to run."""
        config, gains = self.config, self.gains(state)
        if config.switch_step:
            ready = step >= config.switch_step
        elif state.is_calibrated:
            ready = True
        else:  # Untrained attention is uniform, where any choice is as good as the best: hence the minimum.
            accurate = gains.any() and state.recall[gains].mean() >= config.switch_recall
            ready = bool(step > config.min_dense_steps and accurate and self._fits_cap(state))
        return state._replace(stage=2, sparse=gains) if ready or state.stage == 2 else state

    def resized(self, state: SparsityState) -> SparsityState:
        """Sets the budgets and the sparse layers anew, for a state from another video size or from other settings."""
        state = state._replace(budgets=self._budgets(state))
        return state._replace(sparse=self.gains(state)) if state.stage == 2 else state

    def inherited(self, state: SparsityState) -> SparsityState:
        """Returns another run's state for this one to start from.

        A run finds its own budgets, but keeps the tiles on which the predictors learned if its settings allow them.
        """
        allowed, stretch = self.config.tile_stretches, int(state.tile_stretch or 0)
        if stretch not in allowed:
            stretch = allowed[0] if len(allowed) == 1 else 0
        calibrated = np.zeros_like(state.tile_density) if self.config.asks_calibration else None
        return self.resized(state._replace(calibrated=calibrated, tile_stretch=None if allowed == (1,) else stretch))

    def for_sampling(self, state: SparsityState, given: Collection[str]) -> SparsityState:
        """Returns the state under which the keys that were `given` take effect, or raises if there is none.

        A density makes even a state of stage 1 sparse.
        """
        if "sparsity.density" in given and self.config.density:
            return self.resized(state._replace(stage=2))
        idle = {"sparsity.dropped_keys", "sampler.dense_steps"} if not state.sparse.any() else set()
        if state.stage == 1:
            idle |= {
                f"sparsity.{name}" for name in ("cap_density", "cap_keys", "budget_rule", "dispatch", "break_even")
            }
        if state.is_calibrated and (caps := {key for key in given if key.startswith("sparsity.cap_")}):
            raise no_effect(min(caps), "this checkpoint's budgets were calibrated. sparsity.density sets others")
        if refused := idle & set(given):
            raise no_effect(min(refused), "every layer of this checkpoint is dense. sparsity.density makes them sparse")
        return state

    @property
    def never_gains(self) -> bool:
        """Whether the dispatcher would refuse even one granule a head."""
        return self.config.dispatches and not self.dispatcher.gains(np.full((1, 1), 1 / self.granules)).any()

    def why_dense(self, state: SparsityState, step: int) -> str:
        """Explains what has kept every layer dense up to this step."""
        config = self.config
        if self.never_gains:
            return "sparse attention cannot pay at this length on this device. sparsity.density forces it"
        if state.stage == 1 and step < config.switch_step:
            return f"sparsity.switch_step is {config.switch_step}"
        if state.stage == 1 and not config.switch_step and step <= config.min_dense_steps:
            return f"sparsity.min_dense_steps is {config.min_dense_steps}"
        if state.is_calibrated:
            return f"no layer is within sparsity.tolerance={config.tolerance:g} at a density that would pay"
        need = f"the sparsest layer needs density {self._lowest_need(state):.2f} to hold sparsity.mass"
        gains = self.gains(state)
        if not gains.any():
            return f"{need}, which would not pay"
        if not self._fits_cap(state):
            cap = self._cap(self.granules)
            return f"{need}, and the cap is {cap:.2f}. Raise sparsity.cap_density, or set sparsity.switch_step"
        recall = state.recall[gains].mean()
        return f"the predictor's recall is {recall:.3f}, and sparsity.switch_recall {config.switch_recall}"

    def granules_read(self, state: SparsityState) -> Int[np.ndarray, "layers H"]:
        """Returns the budgets of the sparse layers, and every granule for the dense ones."""
        return np.where(state.sparse[:, None], state.budgets, self.granules)

    def layer_density(self, state: SparsityState) -> Float[np.ndarray, " layers"]:
        return self.granules_read(state).mean(axis=1) / self.granules

    def gains(self, state: SparsityState) -> Bool[np.ndarray, " layers"]:
        """Returns the layers that stage 2 makes sparse at the state's budgets."""
        if not self.config.dispatches:
            return np.ones_like(state.sparse)
        return self.dispatcher.gains(state.budgets / self.granules)

    def _cap(self, granules: int) -> float:
        return max(self.config.cap_density, self.config.cap_keys / (granules * self.config.granule))

    def _fits_cap(self, state: SparsityState) -> bool:
        """Returns whether any layer's need is within the cap. Until then, the model has not learned where to attend."""
        return bool(self.config.density) or self._lowest_need(state) <= self._cap(self.base_granules or self.granules)

    def _lowest_need(self, state: SparsityState) -> float:
        return float(self._needs(state.key_density, state.tile_density).mean(axis=1).min())

    def _needs(self, key_density: np.ndarray, tile_density: np.ndarray) -> Float[np.ndarray, "layers H"]:
        return (key_density if self.config.budget_rule == "keys" else tile_density).astype(np.float64)

    def _budgets(self, state: SparsityState) -> Int[np.ndarray, "layers H"]:
        density = np.minimum(self._needs(state.key_density, state.tile_density), self._cap(self.granules))
        if state.is_calibrated:
            density = np.asarray(state.calibrated, np.float64)
        if self.config.density:
            density = np.full_like(density, self.config.density)
        return budget_for(density, self.granules)


def budget_for(density: Float[np.ndarray, "*heads"] | float, granules: int) -> Int[np.ndarray, "*heads"]:
    """Returns the whole granules that make up a density, rounding up."""
    # The allowance keeps a rounding error, as in 0.07 x 100, from costing a whole granule.
    return np.ceil(np.asarray(density) * granules * (1 - 1e-6)).clip(1, granules).astype(np.int32)

"""Decides when a run's DSV layers are sparse, and how much they read. Nothing else compares a step with those keys.

    warm-up         dense           sparse            dense finish
    model frozen    all learn       all learn         all learn
  |---------------|---------------|-----------------|--------------|
  0       warmup_steps        the switch      last dense_finish   steps

Any part may be empty. Every decision is a function of the step and of what has been `Measured`, so none is saved.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.shapes import Bool
from sparsereel.errors import InputError
from sparsereel.sparsity.budgets import Budgets, ByMass, Calibrated, Fixed
from sparsereel.sparsity.config import PredictorConfig, SparsityConfig
from sparsereel.sparsity.dispatcher import Dispatcher
from sparsereel.sparsity.measured import Measured, Profile
from sparsereel.sparsity.pattern import Pattern, budget_for


class Phase(NamedTuple):
    """Says what one training step does."""

    name: str
    trains_model: bool
    is_sparse: bool
    predictor_rate: float


class Due(NamedTuple):
    """Says which measurements to take after a step."""

    stretch: bool
    budgets: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """Reads the `sparsity` and `predictor` keys for one run. `RunConfig.schedule` builds it."""

    config: SparsityConfig
    predictor: PredictorConfig
    steps: int
    layers: int  # of DSV
    heads: int
    starts_trained: bool = False
    can_stretch: bool = False  # whether some layer is not dense, and all can take the tokens in any order
    can_shape_heads: bool = False  # whether each DSV head can have an order of its own too

    # The timeline.

    @property
    def warmup_steps(self) -> int:
        """The number of first steps in which only the predictors learn."""
        return self.predictor.warmup_steps if self.layers else 0

    def trains_model(self, step: int) -> bool:
        return step > self.warmup_steps

    def ends_warm_up(self, step: int) -> bool:
        return 0 < step == self.warmup_steps

    def phase(self, step: int, measured: Measured) -> Phase:
        rate = self.predictor.learning_rate
        if not self.trains_model(step):
            return Phase("warm-up", False, False, rate)
        if self._is_finishing(step):
            return Phase("dense finish", True, False, rate)
        if self.has_switched(step, measured):
            return Phase("sparse", True, True, self.predictor.sparse_learning_rate)
        return Phase("dense", True, False, rate)

    def has_switched(self, step: int, measured: Measured) -> bool:
        """Returns whether the switch has come by this step. The warm-up's last step has learned all that it needs."""
        if not self.steps:  # Nothing trains, so only a density or a predictor file can say how much to read.
            return bool(self.layers and (self.config.density or measured.switch_step or measured.is_calibrated))
        is_set = self.config.switch_step or self.warmup_steps
        first = max(self.config.switch_step, self.warmup_steps + 1) if is_set else measured.switch_step
        return bool(self.layers) and 0 < first <= step + self.ends_warm_up(step)

    def _is_finishing(self, step: int) -> bool:
        length = math.ceil(round(self.config.dense_finish * max(self.steps - self.warmup_steps, 0), 6))
        return bool(self.layers and length) and step > self.steps - length

    # What the layers read.

    def pattern(self, measured: Measured, dispatcher: Dispatcher, *, is_sparse: bool = True) -> Pattern:
        """Returns the pattern for the dispatcher's video: first the budgets, and then the layers that gain by them."""
        budgets = self._granules(measured, dispatcher.granules)
        stretch = max(measured.tile_stretch, 1) if self.can_stretch else 1
        by_head = {"head_stretches": measured.head_stretches if self.can_shape_heads else None, "gains": measured.gains}
        pattern = Pattern(dispatcher.granules, budgets, np.full(self.layers, is_sparse), stretch, **by_head)  # type: ignore[arg-type]
        return pattern.keeping(dispatcher.gains(pattern.density) if self.config.dispatches else True)

    def as_trained(self, step: int, measured: Measured, dispatcher: Dispatcher) -> Pattern:
        """Returns the pattern under which the weights stand after this step, and are validated."""
        is_sparse = self.has_switched(step, measured) and not self._is_finishing(step)
        return self.pattern(measured, dispatcher, is_sparse=is_sparse)

    def as_sampled(self, step: int, measured: Measured, dispatcher: Dispatcher, attention: str) -> Pattern:
        """Returns the pattern for sampling this step's weights. With "auto" they attend as the run ends."""
        ends_sparse = self.has_switched(step, measured) and not self._is_finishing(self.steps)
        pattern = self.pattern(measured, dispatcher, is_sparse=attention == "learned" or ends_sparse)
        return pattern.all_dense() if attention == "dense" else pattern

    def _granules(self, measured: Measured, granules: int) -> np.ndarray:
        budgets: Budgets = self._by_mass
        if self.config.density:
            budgets = Fixed(self.config.density)
        elif measured.is_calibrated:
            budgets = Calibrated()
        densities = budgets.densities(measured, granules) if self.layers else np.zeros((0, self.heads))
        return budget_for(densities, granules)

    @property
    def _by_mass(self) -> ByMass:
        config = self.config
        return ByMass(config.budget_rule, config.cap_density, config.cap_keys, config.granule)

    # What is measured, and when.

    def start(self, inherited: Measured | None = None) -> Measured:
        """Returns a new run's measurements. Of another run's, it keeps all but the budgets and any forbidden tiles."""
        measured = inherited or Measured.nothing(self.layers, self.heads)
        allowed, stretch = self.config.tile_stretches, measured.tile_stretch
        if stretch not in allowed:
            stretch = allowed[0] if len(allowed) == 1 else 0
        if not (stretch and self.chooses_stretch):
            measured = measured._replace(head_stretches=None)
        return measured._replace(calibrated=0 * measured.calibrated, calibrated_granules=0, tile_stretch=stretch)

    @property
    def calibrates(self) -> bool:
        """Whether the output's error sets the budgets. A tolerance needs a model that counts as trained."""
        config = self.config
        has_limit = config.mean_density or (config.tolerance and (self.starts_trained or config.switch_step))
        return bool(has_limit and self.layers and not config.density)

    @property
    def chooses_stretch(self) -> bool:
        return self.can_stretch and len(self.config.tile_stretches) > 1

    @property
    def head_stretches(self) -> tuple[float, ...]:
        """The stretches among which a head chooses: those of the config, and one as flat as the longest is long."""
        return tuple(dict.fromkeys([*self.config.tile_stretches, 1 / max(self.config.tile_stretches)]))

    @property
    def runs_batches(self) -> bool:
        """Whether it ever measures the output's error, which takes `validation.batches` batches."""
        return bool(self.warmup_steps) or self.calibrates or self.chooses_stretch

    @property
    def _last_dense_step(self) -> int:
        """The step by which the predictors have trained and any budgets are calibrated, or 0 if none is set."""
        if self.warmup_steps or self.config.switch_step:
            return self.warmup_steps or self.config.switch_step - 1
        learns_first = self.calibrates and self.starts_trained and not self.predictor.init_from
        return self.config.min_dense_steps if learns_first else 0

    def wants_profile(self, steps: range, phase: Phase) -> bool:
        """Returns whether a profile is due at any of these steps."""
        config = self.config
        every = config.profile_every_sparse if phase.is_sparse else config.profile_every_dense
        fixed = 1, config.switch_step - 1, self.warmup_steps
        return bool(self.layers) and any(step % every == 0 or step in fixed for step in steps)

    def due(self, step: int, measured: Measured) -> Due:
        last = self._last_dense_step
        if not self.layers:  # A kind of one's own is sparse from its first step.
            is_time = self.starts_trained or step >= self.config.min_dense_steps
        elif last:  # The predictors get the second half of their dense steps to learn the new tiles.
            is_time = step >= math.ceil(last / 2)
        else:
            is_time = self.calibrates or self.phase(step, measured).is_sparse
        return Due(
            stretch=is_time and self.chooses_stretch and not measured.tile_stretch,
            budgets=step >= last and self.calibrates and not measured.is_calibrated,
        )

    def with_profiles(self, measured: Measured, layers: Sequence[Profile]) -> Measured:
        """Adds a profile of every layer to the moving averages."""
        key_density, best, predicted = (np.stack(field) for field in zip(*layers, strict=True))
        granules, smoothing = best.shape[-1], self.config.smoothing
        weight = (1 - smoothing) / (
            1 - smoothing ** (measured.profiles + 1)
        )  # 1 at first, so the start leaves no trace

        def average(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return (old + weight * (new - old)).astype(np.float32)

        needed = np.minimum((best < self.config.mass).sum(axis=-1) + 1, granules)
        measured = measured._replace(
            key_density=average(measured.key_density, key_density),
            tile_density=average(measured.tile_density, needed / granules),
            profiles=measured.profiles + 1,
        )
        last_read = self._granules(measured, granules)[..., None] - 1
        kept, most = (np.take_along_axis(mass, last_read, -1).sum((1, 2)) for mass in (predicted, best))
        return measured._replace(recall=average(measured.recall, kept / most))

    def with_switch(self, step: int, measured: Measured, dispatcher: Dispatcher) -> Measured:
        """Records the next step as the switch, if no key sets that and nothing is left to wait for."""
        if not self.layers or self.config.switch_step or self.warmup_steps or measured.switch_step:
            return measured
        is_ready = measured.is_calibrated or not self._waits_for(step + 1, measured, dispatcher)
        return measured._replace(switch_step=step + 1) if is_ready else measured

    def _waits_for(self, step: int, measured: Measured, dispatcher: Dispatcher) -> str:
        """Returns what keeps a run from switching by itself at this step, or an empty string if nothing does."""
        config, gains = self.config, self.pattern(measured, dispatcher).is_sparse
        if step <= config.min_dense_steps:  # Untrained attention is uniform, where any choice is as good as the best.
            return f"sparsity.min_dense_steps is {config.min_dense_steps}"
        if not gains.any():
            return f"{self._describe_need(measured)}, which would not pay"
        cap = self._by_mass.cap(dispatcher.granules)
        if not config.density and self._lowest_need(measured) > cap:  # The model has not learned where to attend.
            advice = "Raise sparsity.cap_density, or set sparsity.switch_step"
            return f"{self._describe_need(measured)}, and the cap is {cap:.2f}. {advice}"
        return self._describe_recall(measured, gains)

    def _lowest_need(self, measured: Measured) -> float:
        return float(self._by_mass.needs(measured).mean(axis=1).min())

    # What the user is told.

    def why_never_sparse(self, dispatcher: Dispatcher) -> str:
        """Returns why no layer can be sparse on this device, or an empty string if one can."""
        if not (self.layers and self.config.dispatches) or dispatcher.gains(np.ones((1, 1)) / dispatcher.granules):
            return ""
        return "sparse attention cannot pay at this length on this device. sparsity.density forces it"

    def why_dense(self, step: int, measured: Measured, dispatcher: Dispatcher) -> str:
        """Returns what has kept every DSV layer dense up to this step, or an empty string if one has been sparse."""
        has_switched = self.has_switched(step, measured)
        if not self.layers or (has_switched and self.pattern(measured, dispatcher).is_sparse.any()):
            return ""
        if reason := self.why_never_sparse(dispatcher):
            return reason
        if step < self.config.switch_step:
            return f"sparsity.switch_step is {self.config.switch_step}"
        if not has_switched:
            return self._waits_for(step, measured, dispatcher) or "the switch comes with the next step"
        if measured.is_calibrated:
            return f"no layer is within sparsity.tolerance={self.config.tolerance:g} at a density that would pay"
        return f"{self._describe_need(measured)}, which would not pay"

    def _describe_need(self, measured: Measured) -> str:
        return f"the sparsest layer needs density {self._lowest_need(measured):.2f} to hold sparsity.mass"

    def _describe_recall(self, measured: Measured, layers: Bool[np.ndarray, " layers"]) -> str:
        recall, wanted = measured.recall[layers].mean(), self.config.switch_recall
        return (
            "" if recall >= wanted else f"the predictor's recall is {recall:.3f}, and sparsity.switch_recall {wanted}"
        )

    def check(self, *, knows_steps: bool) -> None:
        """Raises if the run could not follow this schedule, or would train nothing under it."""
        if self.calibrates and not (self._last_dense_step or self.predictor.init_from):
            key = "sparsity.mean_density" if self.config.mean_density else "sparsity.tolerance"
            raise InputError(
                f"{key} measures a trained model with trained predictors, so it needs dense steps first, or "
                f"predictor.init_from. From random weights, set a sparsity.switch_step above 1, or {key}=0"
            )
        if knows_steps and self.steps < self.warmup_steps:
            raise InputError(
                f"steps={self.steps} would end within predictor.warmup_steps={self.warmup_steps}, where the model is "
                f"frozen, so nothing would train. `steps` counts the warm-up: use steps="
                f"{self.warmup_steps + self.steps}, a shorter warm-up, or attention.kind=dense, which has none"
            )

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        """Yields each group of the keys of `sparsity` that this schedule does not use, with the reason."""
        config, by_mass = self.config, "cap_* budget_rule"
        if config.density:
            reason = "sparsity.density fixes every budget. Set it to 0 to leave them to the profiler"
            yield f"{by_mass} dispatch break_even tolerance mean_density", reason
        if config.mean_density:
            yield "tolerance dispatch break_even", "sparsity.mean_density says how much is read. Set it to 0 first"
        if self.calibrates:
            yield f"{by_mass} mass", "sparsity.tolerance or mean_density sets the budgets, by calibration"
            yield "switch_recall", "a run goes sparse as soon as it has calibrated"
        elif config.tolerance:
            yield "tolerance", "it measures a trained model. From random weights, sparsity.switch_step says when to"
        if not config.dispatch:
            yield "break_even", "sparsity.dispatch is off"
        if config.switch_step or self.warmup_steps:
            reason = "sparsity.switch_step or predictor.warmup_steps fixes the first sparse step"
            yield "switch_recall min_dense_steps", reason
        if 0 < config.switch_step <= self.warmup_steps:
            yield "switch_step", "that step is within predictor.warmup_steps"
        if not self.can_stretch and config.tile_stretches != (1,):
            reason = "tiles are stretched only if every layer is dense or dsv, or its class sets takes_any_order"
            yield "tile_stretches", f"{reason}, and none has a convolution"

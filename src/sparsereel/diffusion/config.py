"""Defines the `flow`, `objective` and `sampler` sections of a config."""

import dataclasses
import itertools

from sparsereel.errors import InputError, require_at_least, require_between, require_one_of
from sparsereel.settings import Options, options

DEFAULT_SHIFT = 3.0  # without a pretrained model that has a scheduler
MODELS_OWN = -1.0  # as a guidance
# The solver and the noise levels that each family of distilled checkpoints was trained for.
SCHEDULES = {
    "lightx2v": ("euler", (1.0, 0.9375, 5 / 6, 0.625)),
    "fastwan": ("fresh_noise", (1.0, 0.757, 0.522)),
    "rcm": ("fresh_noise", (80 / 81, 0.9338, 0.8529, 0.609)),
}
_RCM_FIRST_LEVEL_WITH_IMAGE = 200 / 201


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowConfig:
    """Sets the timestep shift, which training and sampling share."""

    # Above 1, training and sampling spend more of their time at high noise. 0 takes the pretrained model's own.
    shift: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(0, "flow", self, "shift")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObjectiveConfig:
    """Chooses the training objective, the distribution of its noise levels and the weighting of its loss."""

    kind: str = "flow"
    options: Options = options()
    distribution: str = "logit_normal"  # Noise levels are drawn from this distribution, and then shifted.
    logit_mean: float = 0.0
    logit_std: float = 1.0
    # The shifted distribution is truncated to this range.
    min_level: float = 0.0
    max_level: float = 1.0
    weighting: str = "uniform"  # This weights each sample's squared error by its noise level.
    # Above 0, the run is sampled in so many unguided steps. Under `few_step`, 0 stands for 4.
    steps: int = 0
    intervals: int = 32  # of the grid that those steps cross
    targets: int = 1  # So many intervals are learned from each pass.
    guidance: float = MODELS_OWN  # of a teacher. -1 takes the guidance with which the starting model is sampled.
    negative_prompt: str = ""

    def __post_init__(self) -> None:
        require_one_of(("logit_normal", "uniform"), "objective", self, "distribution")
        require_one_of(("uniform", "clean", "noise", "cosmap"), "objective", self, "weighting")
        require_between(-10, 10, "objective", self, "logit_mean")
        require_between(0, 10, "objective", self, "logit_std", ends="(]")
        require_between(0, 1, "objective", self, "min_level", "max_level")
        require_at_least(0, "objective", self, "steps")
        require_at_least(1, "objective", self, "intervals", "targets")
        if self.guidance != MODELS_OWN:
            require_between(0, float("inf"), "objective", self, "guidance", ends="[)")
        if self.few_steps and self.intervals % self.few_steps:
            raise InputError(f"objective.steps={self.few_steps} must divide objective.intervals={self.intervals}")
        if self.min_level >= self.max_level:
            raise InputError(f"objective.min_level must be below objective.max_level={self.max_level}")

    @property
    def few_steps(self) -> int:
        """The number of steps that a few-step run is trained for, or 0 for any other run."""
        return {"few_step": self.steps or 4, "flow": 0, "distill": 0}.get(self.kind, self.steps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplerConfig:
    """Sets how videos are sampled."""

    steps: int = 30  # 0 takes the model's own.
    guidance: float = 2.0  # This is the scale of classifier-free guidance, which 1 turns off. -1 takes the model's own.
    low_noise_guidance: float = MODELS_OWN  # This is the same for the second of two experts.
    solver: str = "euler"
    levels: tuple[float, ...] = ()  # These noise levels, as they are, take the place of `steps` and the shift.
    schedule: str = ""  # This names a distilled checkpoint's levels and solver, with no guidance.
    negative_prompt: str = ""
    attention: str = "auto"  # "auto" attends as the run ends, "dense" reads every key, and "learned" is sparse.
    dense_steps: int = 0  # For this many first steps, sparse layers attend to every key.

    def __post_init__(self) -> None:
        require_at_least(0, "sampler", self, "steps", "dense_steps")
        require_one_of(("euler", "unipc", "fresh_noise", "auto"), "sampler", self, "solver")
        require_one_of(("auto", "dense", "learned"), "sampler", self, "attention")
        for name in ("guidance", "low_noise_guidance"):
            if getattr(self, name) != MODELS_OWN:
                require_between(0, float("inf"), "sampler", self, name, ends="[)")
        if self.schedule:
            require_one_of(tuple(SCHEDULES), "sampler", self, "schedule")
        if self.levels and not (self.levels[0] <= 1 and all(a > b for a, b in itertools.pairwise((*self.levels, 0)))):
            raise InputError(f"sampler.levels must fall, from at most 1 to above 0, and cannot be {self.levels}")
        if self.levels and self.schedule:
            raise InputError(f"sampler.schedule={self.schedule} has its own levels, so sampler.levels cannot be set")
        if self.levels and self.solver == "unipc":
            raise InputError("sampler.levels takes sampler.solver=euler or fresh_noise, and not unipc")

    @property
    def has_levels(self) -> bool:
        """Whether the noise levels are listed, or named by a schedule, and so are not made from `steps`."""
        return bool(self.levels or self.schedule)

    def in_effect(self, *, takes_image: bool = False) -> "SamplerConfig":
        """Returns these settings with any schedule written out, and with `steps` counting any levels."""
        if self.schedule:
            solver, levels = SCHEDULES[self.schedule]
            if self.schedule == "rcm" and takes_image:
                levels = (_RCM_FIRST_LEVEL_WITH_IMAGE, *levels[1:])
            unguided = dataclasses.replace(self, guidance=1.0, low_noise_guidance=1.0)
            return dataclasses.replace(unguided, schedule="", solver=solver, levels=levels, steps=len(levels))
        low = self.guidance if self.low_noise_guidance == MODELS_OWN else self.low_noise_guidance
        return dataclasses.replace(self, steps=len(self.levels) or self.steps, low_noise_guidance=low)

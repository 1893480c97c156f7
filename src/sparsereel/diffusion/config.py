"""The `flow` and `sampler` sections of a config."""

import dataclasses

from sparsereel.errors import require_at_least, require_between, require_one_of, require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowConfig:
    shift: float = 3.0  # above 1, training and sampling spend more of their time at high noise

    def __post_init__(self) -> None:
        require_positive("flow", self, "shift")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplerConfig:
    steps: int = 30
    guidance: float = 2.0
    solver: str = "euler"
    negative_prompt: str = ""
    dense_steps: int = 0

    def __post_init__(self) -> None:
        require_at_least(1, "sampler", self, "steps")
        require_at_least(0, "sampler", self, "dense_steps")
        require_one_of(("euler", "unipc"), "sampler", self, "solver")
        require_between(0, float("inf"), "sampler", self, "guidance", ends="[)")

"""The `offload` section of a config."""

import dataclasses

from sparsereel.errors import require_at_least, require_one_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffloadConfig:
    mode: str = "none"
    inputs: str = "host"
    update_on: str = "gpu"
    prefetch: int = 1

    def __post_init__(self) -> None:
        require_one_of(("none", "optimizer", "stream"), "offload", self, "mode")
        require_one_of(("host", "gpu"), "offload", self, "inputs")
        require_one_of(("gpu", "cpu"), "offload", self, "update_on")
        require_at_least(0, "offload", self, "prefetch")

    @property
    def active(self) -> bool:
        """Whether the optimizer's state and the gradients are on the host."""
        return self.mode != "none"

    @property
    def streams(self) -> bool:
        return self.mode == "stream"

    @property
    def stores_inputs(self) -> bool:
        return self.streams and self.inputs == "host"

    @property
    def updates_on_cpu(self) -> bool:
        return self.active and self.update_on == "cpu"

"""The `mesh`, `parallel` and `cluster` sections of a config."""

import dataclasses

from sparsereel.errors import require_at_least, require_one_of, require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig:
    data: int = 1
    context: int = 1

    def __post_init__(self) -> None:
        require_at_least(1, "mesh", self, "data", "context")

    @property
    def size(self) -> int:
        return self.data * self.context


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    strategy: str = "auto"
    placement: bool = True
    replan_every: int = 500

    def __post_init__(self) -> None:
        require_one_of(("auto", "heads", "sequence", "hybrid"), "parallel", self, "strategy")
        require_at_least(1, "parallel", self, "replan_every")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """What the planner assumes of the hardware. The defaults describe nodes of eight H100s."""

    devices_per_node: int = 8
    memory_gb: float = 80.0
    link_gb_per_second: float = 300.0
    network_gb_per_second: float = 40.0
    attention_tflops: float = 430.0
    matmul_tflops: float = 560.0
    host_gb_per_second: float = 44.0
    host_memory_gb: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(1, "cluster", self, "devices_per_node")
        require_at_least(0, "cluster", self, "host_memory_gb")
        require_positive("cluster", self, "memory_gb", "attention_tflops", "matmul_tflops")
        require_positive("cluster", self, "link_gb_per_second", "network_gb_per_second", "host_gb_per_second")

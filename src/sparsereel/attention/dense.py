"""In dense attention, every query reads every key."""

import dataclasses
from typing import Any

import jax

from pallas_kernels.dense import dense_attention, dense_backend
from pallas_kernels.shapes import Array, Float
from sparsereel.attention.kind import AttentionKind, LayerContext
from sparsereel.geometry.token_order import Grid
from sparsereel.parallel import ClusterConfig
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.sparsity import AttentionConfig, AttentionInputs


@dataclasses.dataclass(frozen=True)
class Dense(AttentionKind):
    """Runs on cuDNN where it can. Under a mesh, the planner shares it out by heads (Ulysses), by queries, or both."""

    shards_itself = follows_planner = takes_any_order = True

    def attend(self, inputs: AttentionInputs, module: Any, context: LayerContext) -> Float[Array, "B N H D"]:
        if context.exchange is None:
            return dense_attention(inputs.q, inputs.k, inputs.v)
        return context.exchange.dense(inputs)

    def cost(self, work: Workload, cluster: ClusterConfig, planned: Cost) -> Cost:
        return planned if self.uses_exchange else super().cost(work, cluster, planned)

    def backend(self, config: AttentionConfig, q: jax.ShapeDtypeStruct, grid: Grid) -> str:
        return dense_backend(q.shape[-1], q.dtype)

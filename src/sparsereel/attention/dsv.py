"""DSV's attention is dense at first, and then reads the keys that each layer's predictor selects."""

import dataclasses
from typing import Any

from pallas_kernels.shapes import Array, Float
from sparsereel.attention.dense import Dense
from sparsereel.attention.kind import AttentionKind, LayerContext
from sparsereel.parallel import ClusterConfig
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.sparsity import AttentionInputs
from sparsereel.sparsity.attention import listed_attention


@dataclasses.dataclass(frozen=True)
class DSV(AttentionKind):
    """The `predictor` and `sparsity` sections of the config decide which keys it reads, and from which step."""

    shards_itself = follows_planner = takes_any_order = predicts = True

    def attend(self, inputs: AttentionInputs, module: Any, context: LayerContext) -> Float[Array, "B N H D"]:
        predictor, sparse, report = context.predictor, context.sparse, context.report
        if predictor is None or sparse is None:
            return Dense().attend(inputs, None, context)
        inputs = predictor.in_tiles(inputs)
        if context.exchange is None:
            lists, report.lists = predictor.select(inputs)
            out = listed_attention(inputs.q, inputs.k, inputs.v, lists, sparse, context.gains)
        else:
            out, report.lists = context.exchange.predicted(inputs, predictor, sparse, context.gains)
        return predictor.from_tiles(out)

    def cost(self, work: Workload, cluster: ClusterConfig, planned: Cost) -> Cost:
        return planned if self.uses_exchange or work.devices == 1 else super().cost(work, cluster, planned)

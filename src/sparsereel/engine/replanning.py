"""Makes a new parallel plan from what the layers select on real inputs."""

import collections
import logging
from typing import Any

from sparsereel.engine.inspection import layer_selections
from sparsereel.engine.network import Network, Parameters
from sparsereel.model.blocks import ModelInputs
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.parallel.processes import decided_by_leader

_logger = logging.getLogger(__name__)


def replan(network: Network, parameters: Parameters, inputs: ModelInputs) -> ParallelPlan:
    """Returns a new plan for context parallelism. That costs a forward pass if any layer is sparse."""
    sparse, density = network.densities(parameters.pattern)
    recorded = layer_selections(network, parameters, inputs) if sparse.any() else {}

    def decide() -> dict[str, Any]:
        plan, costs = network.planner.plan(sparse, density, recorded, parameters.plan, parameters.pattern.stretch)
        if not network.planner.fits(costs):
            _logger.warning("by the memory model, no split fits cluster.memory_gb: `sparsereel plan` has the figures")
        return plan.to_json()

    plan = ParallelPlan.from_json(decided_by_leader(decide))
    if parameters.plan is None or _describe(plan) != _describe(parameters.plan):
        _logger.info("context parallelism, as head degree x sequence degree: %s", _describe(plan))
    return plan


def _describe(plan: ParallelPlan) -> str:
    kinds = collections.Counter((layer.sparse, *layer.split[:2]) for layer in plan.layers)
    return ", ".join(
        f"{heads} x {sequence} in {count} {'sparse' if sparse else 'dense'} layer{'s' * (count > 1)}"
        for (sparse, heads, sequence), count in sorted(kinds.items())
    )

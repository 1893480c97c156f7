"""Chooses the placement, and each layer's split, from the cost model. It reads no clock, so its choice repeats."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pallas_kernels.shapes import Bool, Float
from pallas_kernels.tiles import count_runs
from sparsereel.parallel.balance import assign_heads
from sparsereel.parallel.config import ClusterConfig, ParallelConfig
from sparsereel.parallel.costs import Cost, Workload, layer_cost
from sparsereel.parallel.placement import default_placement, place_tiles
from sparsereel.parallel.plan import LayerAssignment, ParallelPlan, Split
from sparsereel.parallel.selections import Reads, Selections, count_reads, recorded_wants, scattered_wants
from sparsereel.sparsity.attention import count_slots

_SPARE_SLOTS = 3  # beyond an even share of the heads. Each lets the work balance better, and pads the exchange
_ALREADY_COMPILED = 0.98  # a split that is in use is chosen unless another beats this share of its time


class Choice(NamedTuple):
    """Pairs one way to divide a layer's attention with its estimated cost."""

    layer: LayerAssignment
    cost: Cost


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes parallel plans for one workload on one cluster."""

    config: ParallelConfig
    cluster: ClusterConfig
    work: Workload
    spare_bytes: float  # on a device, for all the layers' attention

    @property
    def settings(self) -> str:
        return repr((self.work.devices, self.config.strategy, self.config.placement, dataclasses.astuple(self.cluster)))

    def applies(self, plan: ParallelPlan | None, sparse: Bool[np.ndarray, " layers"]) -> bool:
        """Returns whether a plan was made under these settings, for the same sparse layers."""
        if plan is None or plan.settings != self.settings:
            return False
        return [layer.sparse for layer in plan.layers] == sparse.tolist()

    def plan(
        self,
        sparse: Bool[np.ndarray, " layers"],
        density: Float[np.ndarray, "layers H"],
        recorded: Mapping[int, Selections] | None = None,
        previous: ParallelPlan | None = None,
        stretch: int = 1,
    ) -> tuple[ParallelPlan, list[Cost]]:
        """Returns the best plan and each layer's cost. A sparse layer that is not `recorded` wants every tile."""
        previous = previous if previous and previous.settings == self.settings else None
        placement = previous.placement if previous else default_placement(self.work.tokens, self.work.devices)
        plan, costs = self._plan_at(placement, sparse, density, recorded or {}, previous)
        if recorded and self.config.placement and any(layer.trades_tiles for layer in plan.layers):
            better = place_tiles(list(recorded.values()), self.work.grid, self.work.devices, placement, stretch)
            if better != placement:
                return self._plan_at(better, sparse, density, recorded, previous)
        return plan, costs

    def default_plan(self, sparse: Bool[np.ndarray, " layers"], density: Float[np.ndarray, "layers H"]) -> ParallelPlan:
        """Returns a plan that needs no recording. It treats all heads alike, so that layers share their programs."""
        mean = density[sparse].mean() if sparse.any() else 1
        plan, _ = self.plan(sparse, np.where(sparse[:, None], mean, density))
        return plan

    def fits(self, costs: Collection[Cost]) -> bool:
        """Returns whether layers with these costs fit in the spare memory."""
        return sum(cost.saved_bytes for cost in costs) + max(cost.working_bytes for cost in costs) <= self.spare_bytes

    def _plan_at(
        self,
        placement: tuple[int, ...],
        sparse: Bool[np.ndarray, " layers"],
        density: Float[np.ndarray, "layers H"],
        recorded: Mapping[int, Selections],
        previous: ParallelPlan | None,
    ) -> tuple[ParallelPlan, list[Cost]]:
        work = self.work
        known = {(layer.split, layer.sparse) for layer in previous.layers} if previous else set()
        choices: dict[int, Choice] = {}
        unrecorded: dict[tuple[bool, bytes, int], Choice] = {}

        def rank(choice: Choice) -> tuple[float, float]:
            layer, cost = choice
            excess = len(sparse) * cost.saved_bytes + cost.working_bytes - self.spare_bytes
            return max(excess, 0), cost.seconds * (_ALREADY_COMPILED if (layer.split, layer.sparse) in known else 1)

        # The densest first, since the others may then share their compiled block.
        for layer in np.argsort(-density.sum(axis=1), kind="stable").tolist():
            is_sparse = bool(sparse[layer])
            if layer in recorded:
                reads = count_reads(recorded[layer], placement, work.devices)
                choices[layer] = min(self._choices(is_sparse, density[layer], reads), key=rank)
            else:
                # Layers with the same budgets make the same choice, until another split becomes known.
                case = is_sparse, density[layer].tobytes(), len(known)
                if case not in unrecorded:
                    unrecorded[case] = min(self._choices(is_sparse, density[layer], None), key=rank)
                choices[layer] = unrecorded[case]
            known.add((choices[layer].layer.split, is_sparse))
        layers, costs = zip(*(choices[layer] for layer in range(len(sparse))), strict=True)
        return ParallelPlan(placement, layers, self.settings), list(costs)

    def _degrees(self) -> list[Split]:
        devices, heads, strategy = self.work.devices, self.work.heads, self.config.strategy
        degrees = [n for n in range(1, min(devices, heads) + 1) if devices % n == 0]
        if strategy == "hybrid":  # where there is no hybrid, as on two devices, it takes the better extreme
            degrees = [n for n in degrees if 1 < n < devices] or degrees
        degrees = {"heads": [devices], "sequence": [1]}.get(strategy, degrees)
        return [
            Split(n, devices // n, math.ceil(heads / n), adjacent)
            for n in degrees
            for adjacent in ([True, False] if 1 < n < devices else [True])
        ]

    def _choices(self, sparse: bool, density: Float[np.ndarray, " H"], reads: Reads | None) -> Iterator[Choice]:
        heads, weights = self.work.heads, np.rint(density * 2**20).astype(int).tolist()
        granules = count_runs(self.work.tokens, self.work.granule)
        list_slots = count_slots(granules, round(density.max() * granules)) if sparse else 0
        for even in self._degrees():
            if reads is None:
                wants = scattered_wants(density, self.work.padded_tiles, even)
            else:
                wants = recorded_wants(reads, even)
            most_slots = max(
                even.head_slots, min(even.head_slots + _SPARE_SLOTS * sparse, heads - even.head_degree + 1)
            )
            for slots in range(even.head_slots, most_slots + 1):
                assignment, split = assign_heads(weights, even.head_degree, slots), even._replace(head_slots=slots)
                places = {head: n * slots + slot for n, held in enumerate(assignment) for slot, head in enumerate(held)}
                cost = layer_cost(self.work, self.cluster, split, assignment, density, wants, list_slots)
                yield Choice(LayerAssignment(split, tuple(places[head] for head in range(heads)), sparse), cost)

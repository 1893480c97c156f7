"""Head balancing, placement, and the choice of splits. None of it needs a device."""

import dataclasses
import itertools
import json
import math
import tracemalloc
from unittest import mock

import numpy as np
import pytest

from sparsereel.experiments.benchmarks.parallel.heads import best_possible
from sparsereel.parallel import ClusterConfig, ParallelConfig, balance
from sparsereel.parallel import planner as planner_module
from sparsereel.parallel.balance import assign_heads
from sparsereel.parallel.costs import Workload
from sparsereel.parallel.placement import default_placement, place_tiles
from sparsereel.parallel.plan import LayerAssignment, ParallelPlan, Split
from sparsereel.parallel.planner import Planner
from sparsereel.parallel.selections import count_reads, recorded_wants, scattered_wants

GRID, TILES = (16, 64, 64), 512
SPARSE = np.ones(1, bool)


def planner(devices=8, heads=8, spare=math.inf, cluster=None, **config):
    work = Workload(grid=GRID, devices=devices, samples=1, heads=heads, head_dim=128, value_bytes=2, rank=16)
    return Planner(ParallelConfig(**config), cluster or ClusterConfig(), work, spare)


def banded(widths):
    """Each head's query tiles read the so many key tiles around them."""
    distance = (np.arange(TILES) - np.arange(TILES)[:, None] + np.array(widths)[:, None, None] // 2) % TILES
    return np.packbits(distance < np.array(widths)[:, None, None], axis=-1)[None]


def choose(planner, widths, previous=None):
    return planner.plan(SPARSE, np.array([widths]) / TILES, {0: banded(widths)}, previous)[0]


def test_the_best_possible_assignment_is_what_trying_them_all_gives():
    costs = np.random.default_rng(0).random(7)
    least = min(np.bincount(devices, costs).max() for devices in itertools.product(range(3), repeat=7))
    assert best_possible(costs, 3) == pytest.approx(least, rel=1e-3)


@pytest.mark.parametrize("devices", [2, 4, 8])
def test_heads_are_balanced_nearly_as_well_as_they_can_be(devices):
    for costs in np.random.default_rng(0).integers(1, 100, (5, 12)):
        assignment = assign_heads(costs.tolist(), devices, slots=12)
        assert sorted(itertools.chain(*assignment)) == list(range(12))
        assert max(costs[held].sum() for held in assignment) <= 1.05 * best_possible(costs, devices)


def test_trades_mend_the_greedy_rule_and_respect_the_slots():
    assert sorted(assign_heads([3, 3, 2, 2, 2], 2, slots=3)) == [[0, 1], [2, 3, 4]]
    assert sorted(map(len, assign_heads([9, 1, 1, 1], 2, slots=3))) == [1, 3]
    assert sorted(map(len, assign_heads([9, 1, 1, 1], 2, slots=2))) == [2, 2]


@pytest.mark.parametrize("devices", [3, 4])
def test_placement_finds_the_tiles_that_read_one_another(devices):
    grid, rng = (47, 8, 16), np.random.default_rng(0)  # 47 tiles, and one of padding
    cliques = rng.permutation(47) % devices
    reads = (cliques[:, None] == cliques) & (rng.random((1, 6, 47, 47)) < 0.3)
    selections, default = np.packbits(reads, axis=-1), default_placement(47 * 128, devices)

    def remote(placement):
        by_owner = count_reads(selections, placement, devices).reshape(6, devices, devices, -1).sum(axis=(0, 3))
        return by_owner.sum() - by_owner.trace()

    placed = place_tiles([selections], grid, devices, default)
    assert sorted(placed) == list(range(48)) and remote(placed) == 0 < remote(default)
    assert place_tiles([selections], grid, devices, placed) == placed


@pytest.mark.parametrize("members", [2, 3, 6, 8])
def test_a_members_peers_are_each_of_the_others(members):
    sources = np.vstack([np.arange(members), Split(1, members, 1).peers])
    assert (np.arange(members) == np.sort(sources, axis=0).T).all() and (np.sort(sources) == np.arange(members)).all()


def test_even_heads_go_head_wise_and_an_outlier_does_not():
    assert choose(planner(), [400] * 8).layers[0].split.head_degree == 8
    assert choose(planner(), [400] + [8] * 7).layers[0].split.head_degree == 1


def test_a_slow_network_keeps_the_heavier_exchange_within_nodes():
    slow = ClusterConfig(devices_per_node=4, network_gb_per_second=1)
    split = choose(planner(cluster=slow, strategy="hybrid"), [64] * 8).layers[0].split
    assert (split.ranks // 4 == split.ranks[:, :1] // 4).all()


def test_a_split_that_would_not_fit_is_passed_over():
    widths = [400] + [8] * 7
    density, recorded = np.array([widths]) / TILES, {0: banded(widths)}
    _, (fastest,) = planner().plan(SPARSE, density, recorded)
    limit = 0.95 * (fastest.saved_bytes + fastest.working_bytes)
    _, (fitting,) = planner(spare=limit).plan(SPARSE, density, recorded)
    assert fitting.saved_bytes + fitting.working_bytes <= limit and fitting.seconds > fastest.seconds


def test_the_bytes_follow_the_demand_and_the_split_does_not():
    chooser = planner(devices=4, strategy="sequence", placement=False)
    found = [chooser.plan(SPARSE, np.full((1, 8), 0.2), {0: banded([width] * 8)}) for width in (65, 129)]
    (narrow, (fewer,)), (wide, (more,)) = found
    assert narrow == wide
    assert more.sent_bytes - fewer.sent_bytes == 2 * 3 * 8 * 64 * chooser.work.tile_bytes  # k and v, on three trips


def test_a_released_plan_opens_without_its_capacities():
    split = {"head_degree": 1, "sequence_degree": 2, "head_slots": 1, "heads_adjacent": True, "capacities": [8, 8]}
    stored = {"placement": [1, 0], "layers": [{"split": split, "head_places": [0], "sparse": True}], "settings": ""}
    assert ParallelPlan.from_json(stored) == ParallelPlan((1, 0), (LayerAssignment(Split(1, 2, 1), (0,), True),), "")


def test_a_plan_survives_json_and_applies_only_where_it_was_made():
    plan = choose(planner(strategy="hybrid"), [64] * 8)
    assert ParallelPlan.from_json(json.loads(json.dumps(plan.to_json()))) == plan
    assert planner(strategy="hybrid").applies(plan, SPARSE) and not planner(strategy="hybrid").applies(plan, ~SPARSE)
    assert not planner().applies(plan, SPARSE) and not planner(4, strategy="hybrid").applies(plan, SPARSE)


def test_fine_selections_count_towards_memory():
    coarse = planner(strategy="heads")
    fine = dataclasses.replace(coarse, work=dataclasses.replace(coarse.work, granule=1))
    (_, (few,)), (_, (many,)) = (chooser.plan(SPARSE, np.full((1, 8), 0.1)) for chooser in (coarse, fine))
    assert many.saved_bytes - few.saved_bytes == 4 * TILES * (8192 - 256)


def test_layers_that_are_alike_are_not_balanced_again():
    def balancings(layers):
        with mock.patch.object(planner_module, "assign_heads", wraps=assign_heads) as counted:
            planner().plan(np.ones(layers, bool), np.full((layers, 8), 0.1))
        return counted.call_count

    assert balancings(40) == balancings(2) > 0


def test_devices_with_equal_loads_weigh_no_trade():
    with mock.patch.object(balance, "_best_trade", wraps=balance._best_trade) as counted:
        assert list(map(len, assign_heads([7] * 40, 2, slots=23))) == [20, 20]
    assert not counted.called


def test_a_plan_for_many_devices_holds_no_table_of_every_devices_reads():
    many = planner(devices=256, heads=16)
    many = dataclasses.replace(many, work=dataclasses.replace(many.work, grid=(32, 256, 256)))
    tracemalloc.start()
    try:
        many.plan(SPARSE, np.full((1, 16), 0.1))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < many.work.heads * many.work.devices * many.work.padded_tiles / 8  # a bit for each entry


@pytest.mark.parametrize("split", [Split(1, 6, 4), Split(2, 3, 2), Split(3, 2, 2, heads_adjacent=False)])
def test_the_worst_case_is_a_recording_in_which_every_tile_is_read(split):
    density = np.array([0.5, 0, 0.1, 1])
    assignment = [list(range(device, 4, split.head_degree)) for device in range(split.head_degree)]
    recorded = recorded_wants(np.broadcast_to(density[:, None, None], (1, 4, 6, 48)), split)
    scattered = scattered_wants(density, 48, split)
    assert (scattered.fetched(assignment) == recorded.fetched(assignment)).all()
    assert scattered.local_share == pytest.approx(recorded.local_share)

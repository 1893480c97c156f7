"""When layers go sparse and how much they read, as functions of the step and of the measurements."""

import json
from pathlib import Path

import numpy as np
import pytest

from pallas_kernels.tiles import count_runs
from sparsereel.sparsity import PredictorConfig, SparsityConfig
from sparsereel.sparsity.dispatcher import Dispatcher
from sparsereel.sparsity.measured import Measured, Profile
from sparsereel.sparsity.schedule import Schedule
from tests.sparsity import scripted

TILES = 100
DISPATCHER = Dispatcher(TILES, break_even=0.5)
RECORD = json.loads(Path(__file__).with_name("schedules.json").read_text())


@pytest.mark.parametrize("case", scripted.CASES)
def test_each_steps_stage_and_budgets_are_those_that_were_recorded(case):
    config = scripted.config_of(case)
    schedule, granules = config.schedule, count_runs(np.prod(config.grid), config.sparsity.granule)
    dispatcher, shape = (
        Dispatcher(granules, config.sparsity.break_even or scripted.BREAK_EVEN),
        (schedule.layers, schedule.heads),
    )

    def after(step, measured):
        due = schedule.due(step, measured)
        if due.stretch:
            measured = measured._replace(tile_stretch=scripted.STRETCH, profiles=0)
        if due.budgets:
            measured = measured._replace(calibrated=scripted.calibrated(*shape))
        return schedule.with_switch(step, measured, dispatcher)

    measured, rows = after(0, schedule.start()), []
    for step in range(1, config.steps + 1):
        phase = schedule.phase(step, measured)
        pattern = schedule.pattern(measured, dispatcher, is_sparse=phase.is_sparse)
        if profiles := schedule.wants_profile(range(step, step + 1), phase):
            measured = schedule.with_profiles(measured, scripted.profiles(step, *shape, granules))
        measured = after(step, measured)
        step_does = {"stage": 1 + phase.is_sparse, "trains": phase.trains_model, "rate": phase.predictor_rate}
        rows.append(
            scripted.described(**step_does, profiles=profiles, stretch=pattern.stretch, budgets=pattern.budgets)
        )
    assert scripted.changes(rows) == RECORD[case]


def make_schedule(warmup_steps=0, **settings):
    config = SparsityConfig(**{"cap_density": 1.0, "min_dense_steps": 10, **settings})
    return Schedule(config=config, predictor=PredictorConfig(warmup_steps=warmup_steps), steps=1000, layers=2, heads=2)


def layer(*tiles_needed, recall=1.0):
    """Heads whose best `tiles_needed` tiles hold just over 90% of the mass."""
    best = np.minimum(0.901 * np.arange(1, TILES + 1) / np.array(tiles_needed)[:, None], 1)
    return Profile(np.array(tiles_needed) / TILES / 2, best, best * recall)


def measured_after(schedule, *profiles, next_step=11):
    measured = schedule.start()
    for layers in profiles:
        measured = schedule.with_profiles(measured, layers)
    return schedule.with_switch(next_step - 1, measured, DISPATCHER)


def budgets_after(schedule, *profiles, next_step=11):
    measured = measured_after(schedule, *profiles, next_step=next_step)
    return schedule.as_trained(next_step, measured, DISPATCHER).budgets.tolist()


DENSE = [[TILES] * 2] * 2


@pytest.mark.parametrize(
    ("settings", "budgets"),
    [
        ({}, [[8, 34], [100, 100]]),
        ({"dispatch": False}, [[8, 34], [80, 60]]),
        ({"budget_rule": "keys"}, [[4, 17], [40, 30]]),
        ({"cap_density": 0.25, "cap_keys": 0}, [[8, 25], [25, 25]]),
        ({"cap_density": 0.25}, [[8, 32], [32, 32]]),
        ({"cap_density": 0.25, "granule": 64, "dispatch": False}, [[8, 34], [64, 60]]),
    ],
    ids=str,
)
def test_each_head_gets_its_budget_up_to_the_cap_and_a_diffuse_layer_stays_dense(settings, budgets):
    assert budgets_after(make_schedule(**settings), [layer(8, 34), layer(80, 60)]) == budgets


def test_the_switch_waits_for_a_layer_that_fits_the_cap_uncut():
    diffuse = [layer(90, 90), layer(30, 40)]
    assert budgets_after(make_schedule(cap_density=0.25), diffuse) == DENSE
    for settings in ({"switch_step": 11}, {"density": 0.25}, {"cap_keys": 36 * 128}):
        assert np.max(budgets_after(make_schedule(cap_density=0.25, **settings), diffuse)) <= 36


def test_profiles_are_averaged():
    measured = measured_after(make_schedule(), [layer(10, 10)] * 2, [layer(48, 48)] * 2)
    np.testing.assert_allclose(measured.tile_density, (0.9 * 0.10 + 0.48) / 1.9, rtol=1e-6)


def test_the_switch_is_never_undone_but_layers_are_dispatched_again():
    schedule = make_schedule(smoothing=0.0)
    measured = measured_after(schedule, [layer(7, 7), layer(90, 90)])
    measured = schedule.with_profiles(measured, [layer(90, 90), layer(7, 7, recall=0.5)])
    measured = schedule.with_switch(11, measured, DISPATCHER)
    assert measured.switch_step == 11 and schedule.as_trained(12, measured, DISPATCHER).is_sparse.tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize(("density", "budget"), [(0.001, 1), (0.07, 7), (0.075, 8)])
def test_a_set_step_and_density_overrule_profiler_and_dispatcher(density, budget):
    schedule, layers = make_schedule(density=density, switch_step=5, cap_density=0.25), [layer(90, 90, recall=0.1)] * 2
    assert budgets_after(schedule, layers, next_step=4) == DENSE
    assert budgets_after(schedule, layers, next_step=5) == [[budget] * 2] * 2


@pytest.mark.parametrize(
    ("settings", "layers", "step", "reason"),
    [
        ({"switch_step": 50}, layer(5, 5), 20, "switch_step is 50"),
        ({}, layer(5, 5), 10, "min_dense_steps is 10"),
        ({}, layer(60, 80), 20, "needs density 0.70 to hold sparsity.mass, which would not pay"),
        ({"warmup_steps": 2}, layer(60, 80), 4, "which would not pay"),
        ({"cap_density": 0.25}, layer(60, 80), 20, "needs density 0.70 to hold sparsity.mass, and the cap is 0.32"),
        ({}, layer(5, 5, recall=0.5), 20, "recall is 0.500"),
    ],
)
def test_a_run_that_stays_dense_can_say_why(settings, layers, step, reason):
    schedule = make_schedule(**settings)
    assert budgets_after(schedule, [layers] * 2, next_step=step) == DENSE
    assert reason in schedule.why_dense(step, measured_after(schedule, [layers] * 2, next_step=step), DISPATCHER)


@pytest.mark.parametrize(("dense_finish", "density"), [(0.0, 0.1), (0.1, 1)])
@pytest.mark.parametrize("step", [5, 500, 1000])
def test_every_save_is_sampled_as_the_run_ends_unless_another_attention_is_asked_for(step, dense_finish, density):
    schedule = make_schedule(warmup_steps=5, density=0.1, dense_finish=dense_finish)
    for attention, wanted in (("auto", density), ("learned", 0.1), ("dense", 1)):
        assert schedule.as_sampled(step, schedule.start(), DISPATCHER, attention).density.mean() == wanted


@pytest.mark.parametrize(("granules", "budget"), [(200, 20), (100, 10), (30, 10), (5, 5)])
def test_calibrated_budgets_keep_their_share_of_a_larger_video_and_their_keys_in_a_smaller(granules, budget):
    measured = Measured.nothing(2, 2)._replace(calibrated=np.full((2, 2), np.float32(0.1)), calibrated_granules=100)
    assert (make_schedule().pattern(measured, Dispatcher(granules, 1)).budgets == budget).all()


def test_the_dispatcher_knows_lengths_and_backends():
    uneven, config = np.array([[0.1, 0.9]]), SparsityConfig()
    assert Dispatcher.create("hopper", "cudnn", 32760, config).gains(uneven).all()
    assert not Dispatcher.create("hopper", "cudnn", 256, config).gains(uneven).any()
    assert not Dispatcher.create("xla", "xla", 32760, config).gains(np.array([[0.1, 0.95]])).any()
    assert not Dispatcher.create("hopper", "cudnn", 32760, SparsityConfig(break_even=0.3)).gains(uneven).any()


def test_a_device_on_which_sparse_never_pays_is_known_at_the_start():
    dispatcher = Dispatcher.create("xla", "cudnn", 4096, SparsityConfig())
    assert make_schedule().why_never_sparse(dispatcher) and not make_schedule(density=0.1).why_never_sparse(dispatcher)

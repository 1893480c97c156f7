"""Steps whose loss or gradients are not finite."""

import json
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sparsereel.analysis import plot_curves
from sparsereel.engine import programs
from sparsereel.engine.network import Network
from sparsereel.errors import DivergedError, Stopped
from sparsereel.objectives import flow
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.training import step, train
from sparsereel.training.step import train_step
from tests.faults.runs import checkpoint_names, config, results, saved_state
from tests.training.setups import random_batch, shaken_state

slow = pytest.mark.slow


def copied(state):
    """All that learns."""
    return jax.tree.map(np.array, (state.model, state.predictors, state.measured, state.gradient_norm))


def spoil_noise(monkeypatch, calls):
    """Counted from 1. The first sample's noise level becomes NaN."""
    draw, count = step.noise_at, iter(range(1, 99))

    def spoiled(*arguments):
        noise = draw(*arguments)
        return noise._replace(levels=np.float32([np.nan, *noise.levels[1:]])) if next(count) in calls else noise

    monkeypatch.setattr(step, "noise_at", spoiled)


def after_a_step(**changes):
    network = Network(config(**changes))
    return network, train_step(network, shaken_state(network), random_batch(network.config))[0]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"optimizer__clip_rule": "early"},
        pytest.param({"optimizer__clip_norm": 0}, marks=slow),
        pytest.param({"optimizer__accumulation": 2, "optimizer__clip_rule": "early"}, marks=slow),
        pytest.param({"offload__mode": "optimizer", "offload__update_on": "cpu"}, marks=slow),
        pytest.param(
            {"offload__mode": "stream", "optimizer__state": "compact", "optimizer__clip_rule": "early"}, marks=slow
        ),
        pytest.param({"mesh__context": 2, "parallel__strategy": "sequence", "sparsity__switch_step": 1}, marks=slow),
        pytest.param({"predictor__warmup_steps": 3}, marks=slow),
    ],
    ids=str,
)
def test_a_skipped_step_changes_nothing_and_the_next_one_learns(monkeypatch, changes):
    if changes.get("mesh__context", 1) > jax.device_count():
        pytest.skip("needs two devices")
    network, state = after_a_step(**changes)
    before, batch = copied(state), random_batch(network.config)
    spoil_noise(monkeypatch, [1])
    state, metrics = train_step(network, state, batch)
    jax.tree.map(np.testing.assert_array_equal, copied(state), before)
    assert (state.step, metrics["skipped_steps"], state.skipped_in_a_row) == (2, 1, 1)
    state, metrics = train_step(network, state, batch)
    assert np.isfinite(metrics["loss"]) and (state.skipped, state.skipped_in_a_row) == (1, 0)
    assert (np.array(state.predictors[0].weights["key"]) != before[1][0].weights["key"]).any()


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "updated"), [("exact", [False, False, False]), ("early", [False, False, True])])
def test_a_gradient_that_overflows_in_a_block_reaches_no_weight(monkeypatch, rule, updated):
    network, state = after_a_step(optimizer__clip_rule=rule)
    before, backward = copied(state), programs.block_backward
    monkeypatch.setattr(programs, "block_backward", lambda a, b, d_y, c: backward(a, b, d_y * jnp.inf, c))
    state, metrics = train_step(network, state, random_batch(network.config))
    after = copied(state)
    assert np.isfinite(metrics["loss"]) and state.skipped == 1
    assert [
        new.moments[0].count > old.moments[0].count for new, old in zip(after[0].flat(), before[0].flat(), strict=True)
    ] == updated
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(after))
    jax.tree.map(np.testing.assert_array_equal, after[1:], before[1:])


@pytest.mark.slow
def test_a_loss_that_overflows_by_itself_updates_no_layer_early(monkeypatch):
    network, state = after_a_step(optimizer__clip_rule="early")
    before, noisy = copied(state), noisy_inputs
    monkeypatch.setattr(flow, "noisy_inputs", lambda *a: (noisy(*a)[0], noisy(*a)[1].at[0, 0, 0].set(3e19)))
    state, metrics = train_step(network, state, random_batch(network.config))
    assert metrics["loss"] == np.inf
    jax.tree.map(np.testing.assert_array_equal, copied(state), before)


@pytest.mark.slow
def test_a_predictor_that_overflows_skips_the_step(caplog):
    network, state = after_a_step()
    (predictor,) = state.predictors  # no layer follows it yet
    state.predictors[0] = predictor._replace(weights=optax.tree.scale(np.inf, predictor.weights))
    before = copied(state)
    state, metrics = train_step(network, state, random_batch(network.config))
    assert np.isfinite(metrics["grad_norm"]) and "gave the predictor a loss" in caplog.text
    jax.tree.map(np.testing.assert_array_equal, copied(state), before)


def test_a_run_counts_its_skipped_steps_and_puts_its_save_off(tmp_path, monkeypatch, caplog):
    spoil_noise(monkeypatch, [1, 4, 5])
    train(config(steps=7, max_skipped_steps=2, checkpoint__every=4), tmp_path)
    rows = [
        json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    ]
    assert [row["skipped_steps"] for row in rows] == [1, 1, 1, 2, 3, 3, 3]
    assert [row["step"] for row in rows if row["loss"] is None] == [1, 4, 5]
    assert checkpoint_names(tmp_path) == ["6", "7"] and saved_state(tmp_path, 7).model.head.moments[0].count == 4
    assert "3 of 7 steps were skipped" in caplog.text
    plot_curves(tmp_path).savefig(tmp_path / "curves.png")


@pytest.mark.slow
def test_a_stop_waits_for_a_sound_step(tmp_path, monkeypatch):
    spoil_noise(monkeypatch, [3, 4])
    draw, count = step.noise_at, iter(range(1, 99))

    def signalled(*arguments):
        if next(count) == 3:
            signal.raise_signal(signal.SIGTERM)
        return draw(*arguments)

    monkeypatch.setattr(step, "noise_at", signalled)
    with pytest.raises(Stopped, match="step 5 of"):
        train(config(checkpoint__every=2), tmp_path)
    assert checkpoint_names(tmp_path) == ["2", "5"]


@pytest.mark.slow
def test_too_many_in_a_row_stop_the_run_and_leave_the_checkpoints(tmp_path, monkeypatch):
    spoil_noise(monkeypatch, range(3, 99))
    with pytest.raises(DivergedError, match=r"step 7 gave loss nan .* 5 in a row, and max_skipped_steps is 4"):
        train(config(checkpoint__every=1), tmp_path)
    assert checkpoint_names(tmp_path) == ["1", "2"] and len(results(tmp_path)) == 6

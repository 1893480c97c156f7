"""Pooled keys in a run: their cost in the dispatcher and the plan, and their effect on a step and a sample."""

import jax
import numpy as np
import pytest

from sparsereel.analysis import read_metrics
from sparsereel.engine.network import Network
from sparsereel.planning.resources import attention_at
from sparsereel.training import sample, train
from tests.training.setups import assert_close, shaken_state, smoke, step_gradients

slow = pytest.mark.slow


def test_the_dispatcher_and_the_plan_count_their_cost():
    pooled, ignored = (smoke(sparsity__dropped_keys=keys) for keys in ("pooled", "ignored"))
    assert Network(pooled).dispatcher.break_even == Network(ignored).dispatcher.break_even - 1 / 64
    assert Network(pooled.changed({"sparsity.break_even": 0.5})).dispatcher.break_even == 0.5
    cost, without, denser = (
        attention_at(*case)[0] for case in ((pooled, 0.5), (ignored, 0.5), (ignored, 0.5 + 1 / 64))
    )
    assert cost.seconds == pytest.approx(denser.seconds) and cost.working_bytes > without.working_bytes
    assert attention_at(pooled, 1) == attention_at(ignored, 1)
    assert attention_at(smoke(sparsity__dropped_keys="first_order"), 0.5)[0].seconds > cost.seconds


@slow
def test_a_run_warns_if_its_granule_makes_them_dearer_than_dense(tmp_path, caplog):
    brief = {"steps": 1, "model__layers": 1, "validation__every": 0, "validation__sample_every": 0}
    for keys in ("ignored", "pooled"):
        train(smoke(sparsity__granule=2, sparsity__dropped_keys=keys, **brief), tmp_path / keys)
        assert ("the pooled keys alone cost" in caplog.text) == (keys == "pooled")


@slow
def test_under_even_attention_a_step_has_the_dense_loss_with_any_remat():
    def even(path, x):
        return 0 * x if "query_norm" in jax.tree_util.keystr(path) else x

    def step(**settings):
        network = Network(smoke(sparsity__switch_step=1, **settings))
        state = shaken_state(network)
        result, gradients, _ = step_gradients(network, state._replace(model=jax.tree.map_with_path(even, state.model)))
        return float(result.loss), gradients

    (dense, _), (loss, gradients) = step(sparsity__density=1), step(sparsity__dropped_keys="pooled")
    assert loss == pytest.approx(dense, rel=1e-6) != step()[0]
    assert_close(step(sparsity__dropped_keys="pooled", model__remat="attention")[1], gradients, 1e-4)


@slow
def test_a_run_samples_with_its_pooled_keys_unless_told_otherwise(tmp_path):
    settings = {"steps": 4, "validation__sample_every": 0}
    train(config := smoke(sparsity__dropped_keys="pooled", **settings), tmp_path)
    assert read_metrics(tmp_path)[-1]["density"] == 0.5
    own = sample(tmp_path, "a cockatoo")
    np.testing.assert_array_equal(sample(tmp_path, "a cockatoo", config=config), own)
    assert (sample(tmp_path, "a cockatoo", config=smoke(**settings)) != own).any()

"""Whole offloaded runs: their checkpoints, and sampling from them."""

import asyncio
import shutil

import jax
import numpy as np
import pytest
from orbax.checkpoint._src.serialization import serialization

from sparsereel.analysis import read_metrics
from sparsereel.engine.network import Network
from sparsereel.engine.state import abstract_state
from sparsereel.offload.host import is_on_host
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.workdir import Workdir
from sparsereel.training import loop, sample, train
from tests.offload.test_steps import assert_equal
from tests.training.setups import smoke

SETTINGS = {"steps": 4, "checkpoint__every": 2, "checkpoint__keep": 9, "optimizer__ema": 0.9, "model__remat": "inputs"}
SETTINGS |= {"optimizer__clip_rule": "early", "optimizer__clip_norm": 0.1, "attention__deterministic": True}
SETTINGS |= {"model__layers": 2, "validation__sample_every": 0}


def config(mode, **changes):
    return smoke(**SETTINGS | {"offload__mode": mode} | changes)


def saved(workdir, step, **changes):
    like = abstract_state(Network(config("none", **changes)))
    return jax.device_get(Checkpoint(workdir / "checkpoints", step).restore(like))


def results(workdir):
    return [{key: value for key, value in row.items() if "second" not in key} for row in read_metrics(workdir)]


def at_step_two(run, folder):
    shutil.rmtree((copy := shutil.copytree(run, folder / "copy")) / "checkpoints" / "4")
    return copy


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {mode: tmp_path_factory.mktemp(mode) for mode in ("none", "optimizer", "stream")}
    for mode, folder in folders.items():
        train(config(mode), folder)
    return folders


@pytest.mark.parametrize(("first", "second"), [("none", "stream"), ("stream", "optimizer"), ("optimizer", "none")])
def test_a_checkpoint_resumes_in_any_mode(runs, tmp_path, first, second):
    train(config(second), copy := at_step_two(runs[first], tmp_path))
    assert results(copy) == results(runs["none"])
    assert_equal(saved(copy, 4), saved(runs["none"], 4))


@pytest.mark.parametrize("mode", ["optimizer", "stream"])
def test_sampling_gives_the_resident_frames(runs, mode):
    assert_equal(sample(runs[mode], "a cat"), sample(runs["none"], "a cat"))
    weights = read_parameters(Workdir(runs["none"]), Network(config(mode), training=False)).weights
    assert {is_on_host(leaf) for leaf in jax.tree.leaves(weights) if leaf.ndim > 1} == {mode == "stream"}


@pytest.mark.slow
def test_a_streamed_run_starts_from_another_runs_weights(runs, tmp_path):
    for mode in ("none", "stream"):
        train(config(mode, steps=1, model__init_from=runs["none"]), tmp_path / mode)
    assert_equal(saved(tmp_path / "stream", 1), saved(tmp_path / "none", 1))
    assert results(tmp_path / "stream")[0]["loss"] != results(runs["stream"])[0]["loss"]


@pytest.mark.slow
def test_a_checkpoint_moves_between_float32_and_compact(runs, tmp_path, caplog):
    compact = {"optimizer__state": "compact"}
    train(config("stream", **compact), copy := at_step_two(runs["none"], tmp_path))
    assert "rounds this checkpoint's float32 matrices" in caplog.text
    np.testing.assert_allclose(results(copy)[-1]["loss"], results(runs["none"])[-1]["loss"], rtol=1e-2)
    narrow, wide = saved(copy, 4, **compact).model, saved(copy, 4).model
    assert_equal(jax.tree.map(lambda x, y: x.astype(y.dtype), narrow, wide), wide)
    assert sum(x.nbytes for x in jax.tree.leaves(narrow)) < 0.6 * sum(x.nbytes for x in jax.tree.leaves(wide))


@pytest.mark.slow
def test_a_slow_save_holds_the_state_of_its_own_step(tmp_path, monkeypatch):
    write, step, copies, writes = serialization.async_serialize_from_host, loop.train_step, {}, []

    async def slow_write(*arguments, **options):
        await asyncio.sleep(0.5)
        await write(*arguments, **options)
        writes.append(len(copies))

    def copying_step(*arguments):
        state, metrics = step(*arguments)
        copies[state.step] = jax.tree.map(np.array, state)
        return state, metrics

    monkeypatch.setattr(serialization, "async_serialize_from_host", slow_write)
    monkeypatch.setattr(loop, "train_step", copying_step)
    train(config("stream", steps=5), tmp_path)
    assert set(writes) == {2, 4, 5}  # or the next step's state would lie beside the one being written
    for number in (2, 5):
        assert_equal(jax.tree.map(np.array, saved(tmp_path, number)), copies[number])

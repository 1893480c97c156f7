"""An offloaded step against the resident one."""

import functools
import gc
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparsereel.engine import programs
from sparsereel.engine.network import Network
from sparsereel.offload import host
from sparsereel.offload import prefetcher as prefetcher
from sparsereel.training.step import train_step
from tests.training.setups import assert_close, needs_eight_devices, random_batch, shaken_state, smoke, step_gradients

SPARSE = {"sparsity__switch_step": 1, "model__remat": "inputs", "attention__deterministic": True}
LEAN = {"optimizer__state": "compact", "optimizer__clip_rule": "early"}
SPLIT = {"data__batch_size": 4, "optimizer__accumulation": 2, "optimizer__ema": 0.9}
# Layers with 50 MB of state, whose transfers last long enough to be overtaken.
WIDE = {"model__heads": 4, "model__head_dim": 128, "model__ffn_dim": 2048, "model__dtype": "bfloat16"}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def run(steps=3, **settings):
    network = Network(smoke(**SPARSE | settings))
    state, batch, rows = shaken_state(network), random_batch(network.config), []
    for _ in range(steps):
        state, metrics = train_step(network, state, batch)
        rows.append(metrics)
    return state, rows


def outcome(steps=3, **settings):
    state, rows = run(steps, **settings)
    return jax.tree.map(np.array, (state.model, state.predictors, [(row["loss"], row["grad_norm"]) for row in rows]))


resident = functools.cache(outcome)


def assert_equal(got, want):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, want)


@pytest.mark.parametrize("mode", ["stream", "optimizer"])
@pytest.mark.parametrize(
    "settings", [{}, slow(LEAN), slow(LEAN | SPLIT), slow(SPLIT), slow({"attention__kind": "dense"})], ids=str
)
def test_offload_changes_no_bit(mode, settings):
    assert_equal(outcome(**settings, offload__mode=mode), resident(**settings))


@pytest.mark.slow
def test_inputs_may_stay_on_the_gpu():
    assert_equal(outcome(offload__mode="stream", offload__inputs="gpu"), resident())


@pytest.mark.slow
def test_recomputing_from_the_inputs_gives_the_same_gradients():
    def gradients(remat):
        network = Network(smoke(**SPARSE | {"model__remat": remat}))
        return step_gradients(network, shaken_state(network))[1]

    assert_close(gradients("inputs"), gradients("attention"), 1e-5)


@pytest.mark.slow
def test_the_working_copy_is_bfloat16_and_gives_the_resident_losses():
    state, rows = run(offload__mode="optimizer", model__dtype="bfloat16")
    assert state.working.blocks[0]["feed_forward"]["up"]["kernel"].dtype == jnp.bfloat16
    assert state.model.blocks[0].weights["feed_forward"]["up"]["kernel"].dtype == jnp.float32
    np.testing.assert_allclose(
        [(row["loss"], row["grad_norm"]) for row in rows], resident(model__dtype="bfloat16")[2], rtol=2**-8
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["stream", "optimizer"])
@pytest.mark.parametrize("settings", [{}, SPLIT | {"optimizer__clip_rule": "early"}], ids=str)
def test_the_cpu_gives_the_gpus_update(mode, settings):
    assert_close(outcome(**settings, offload__mode=mode, offload__update_on="cpu"), resident(**settings), 1e-4)


@pytest.mark.parametrize(
    ("settings", "repeats"),
    [({}, 2), slow({}, 20), *(pytest.param(WIDE | more, 20, marks=pytest.mark.gpu) for more in ({}, LEAN))],
    ids=str,
)
def test_no_buffer_is_reused_in_flight(monkeypatch, settings, repeats):
    settings, rng = settings | {"model__layers": 6}, random.Random(0)
    wanted, busy = resident(2, **settings), jnp.ones((2048, 2048) if "model__dtype" in settings else (128, 128))

    def delayed(function):
        def call(*arguments):
            time.sleep(rng.choice([0, 0, 0.003]))
            for _ in range(rng.choice([0, 0, 8])):  # this holds up the device, and not Python
                busy @ busy
            return function(*arguments)

        return call

    for module, name in ((prefetcher, "to_device"), (host, "overwrite"), (programs, "block_backward")):
        monkeypatch.setattr(module, name, delayed(getattr(module, name)))
    for repeat in range(repeats):
        prefetch = [3, 0, 1, 2][repeat % 4]
        assert_equal(outcome(2, **settings, offload__mode="stream", offload__prefetch=prefetch), wanted)


@pytest.mark.parametrize("settings", [{}, slow(LEAN | SPLIT)], ids=str)
def test_a_streamed_model_is_never_whole_on_the_device_nor_twice_on_the_host(monkeypatch, settings):
    layers, backward, seen = 12, programs.block_backward, []

    def count():
        matrices = {x.unsafe_buffer_pointer(): x for x in jax.live_arrays() if x.shape == (48, 96)}  # one in each block
        return np.bincount([host.is_on_host(x) for x in matrices.values()], minlength=2)

    def counting(*arguments):
        seen.append(count() - before)
        return backward(*arguments)

    gc.collect()
    before = count()
    monkeypatch.setattr(programs, "block_backward", counting)
    state, _ = run(2, **settings, model__layers=layers, offload__mode="stream")
    copies = 3 + bool(settings)  # weights, two moments and the average
    on_device, on_host = np.max(seen, axis=0)
    assert 0 < on_device <= 2 * (copies + 1) and copies * layers < on_host <= (copies + 1) * layers + 2
    assert all(host.is_on_host(x) == (x.ndim > 1) for x in jax.tree.leaves(state.model))


@pytest.mark.slow
def test_only_the_first_step_compiles(caplog):
    network = Network(smoke(**SPARSE | LEAN, offload__mode="stream"))
    state, _ = train_step(network, shaken_state(network), batch := random_batch(network.config))
    with jax.log_compiles():
        train_step(network, state, batch)
    assert not [message[:40] for message in caplog.messages if "Compiling" in message]


@needs_eight_devices
@pytest.mark.parametrize(
    "settings",
    [
        {"offload__mode": "stream"},
        {"offload__mode": "stream", "offload__update_on": "cpu"},
        {"offload__mode": "optimizer"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_device_of_a_mesh_offloads_its_own_share(settings):
    mesh = {"mesh__data": 2, "mesh__context": 2, "parallel__strategy": "sequence"}
    state, rows = run(2, **mesh | settings, model__layers=1)
    matrix = state.model.blocks[0].weights["feed_forward"]["up"]["kernel"]
    assert host.is_on_host(matrix) and matrix.addressable_shards[0].data.size == matrix.size // 4
    model, _, figures = resident(2, model__layers=1)
    assert_close([(row["loss"], row["grad_norm"]) for row in rows], figures, 1e-5)
    assert_close([part.moments for part in state.model.flat()], [part.moments for part in model.flat()], 1e-4)


def test_a_layers_copies_fit_cudas_queues(monkeypatch):
    network = Network(smoke(**SPARSE | LEAN, offload__mode="stream"))
    state, _ = train_step(network, shaken_state(network), batch := random_batch(network.config))
    put, backward, turns = jax.device_put, programs.block_backward, [[]]
    monkeypatch.setattr(jax, "device_put", lambda x, *to: turns[-1].append(len(jax.tree.leaves(x))) or put(x, *to))
    monkeypatch.setattr(programs, "block_backward", lambda *arguments: turns.append([]) or backward(*arguments))
    train_step(network, state, batch)
    for batches in turns[1:-1]:
        assert 0 < len(batches) < 28 / 4 and sum(batches) < 4 * 28  # one stream computes, and four copy

"""A mesh gives one device's loss, raw gradients, predictors, profiles and samples."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest

from sparsereel.attention import convolution, deformable, swin
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine import programs
from sparsereel.engine.inspection import layer_selections
from sparsereel.engine.network import Network
from sparsereel.engine.state import abstract_state
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.parallel.selections import count_reads
from sparsereel.training.step import next_parameters, train_step
from tests.training.setups import (
    assert_close,
    block_inputs,
    differentiated,
    random_batch,
    require_devices,
    sampled,
    shaken_state,
    smoke,
    step_gradients,
)

slow = pytest.mark.slow

# 21 frames of 7 x 9 patches: 1,323 tokens, in ten tiles and a part. On 8 devices, two hold nothing but padding.
UNEVEN = {"data__frames": 21, "data__height": 28, "data__width": 36}
ONE_PARTIAL_TILE = {"data__frames": 3, "data__height": 20, "data__width": 28}
NOISE = fixed_noise(2, shift=3)


def network_of(**settings):
    config = smoke(**settings)
    require_devices(config.mesh.size)
    return Network(config)


DISPATCHED = {"sparsity__density": 0, "sparsity__break_even": 1}


def set_up(**settings):
    """A dense layer and a sparse one, whose heads have different budgets."""
    # Under this seed no two granules score within rounding of each other, which would let a mesh rank them otherwise.
    network = network_of(**UNEVEN | {"model__layers": 2, "sparsity__switch_step": 1, "seed": 1} | DISPATCHED | settings)
    state, heads = shaken_state(network), network.config.model.heads
    densities = np.resize(np.float32([0.2, 0.7, 0.1, 0.3, 0.1]), (2, heads))
    densities[0] = 1
    return network, state._replace(measured=state.measured._replace(calibrated=densities[: len(state.predictors)]))


def measure(network, state):
    result, gradients, norm = step_gradients(network, state)
    figures = {"loss": result.loss, "gradients": gradients, "norm": norm}
    return jax.device_get(figures | {"predictors": result.predictors, "profiles": result.profiles}), result.plan


@functools.cache
def on_one_device(**settings):
    return measure(*set_up(**settings))[0]


def assert_same(got, want):
    np.testing.assert_allclose(got["loss"], want["loss"], rtol=1e-5)
    for name in ("gradients", "norm", "profiles"):
        assert_close(got[name], want[name], 1e-4)
    for predictor, expected in zip(got["predictors"], want["predictors"], strict=True):
        for part in zip(predictor, expected, strict=True):
            assert_close(*part, 1e-4)


def check(strategy, context, data=1, **settings):
    got, plan = measure(*set_up(parallel__strategy=strategy, mesh__context=context, mesh__data=data, **settings))
    assert_same(got, on_one_device(**settings))
    return plan


@slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ({"mesh__context": 8}, {"attention__kind": "deformable,swin,window,swin"}),
        ({"mesh__context": 2, "mesh__data": 2}, {"attention__kind": "deformable,dsv", "attention__convolution": "on"}),
        ({"mesh__context": 4}, {"attention__kind": "deformable", "attention__deformable_form": "published"}),
        ({"mesh__context": 4, "mesh__data": 2}, {"attention__kind": "matched", "attention__match_reach": 3}),
    ],
    ids=str,
)
def test_local_attention(mesh, settings):
    def results(**mesh):
        network = network_of(**UNEVEN | {"sparsity__switch_step": 1} | SMALL_WINDOWS | settings | mesh)
        state = shaken_state(network)
        return measure(network, state)[0], sampled(network, state, "a cat")

    (got, frames), (want, wanted_frames) = results(**mesh), results()
    np.testing.assert_allclose(got["loss"], want["loss"], rtol=1e-5)
    assert_close(got["gradients"], want["gradients"], 1e-4)
    assert abs(frames - wanted_frames).max() <= 1


@slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
@pytest.mark.parametrize(
    ("kind", "strategy"), [("dsv", "heads"), ("dsv", "sequence"), ("dsv", "hybrid"), ("deformable", "auto")]
)
def test_every_device_at_the_sizes_that_the_gpu_kernels_take(kind, strategy):
    settings = {"model__layers": 1, "model__heads": 4, "model__head_dim": 128, "model__dtype": "bfloat16"}
    settings |= UNEVEN | {"attention__kind": kind, "sparsity__switch_step": 1, "sparsity__dropped_keys": "pooled"}

    def results(**mesh):
        network = network_of(**settings | mesh)
        return measure(network, shaken_state(network))[0]

    got, want = results(mesh__context=jax.device_count(), parallel__strategy=strategy), results()
    np.testing.assert_allclose(got["loss"], want["loss"], rtol=2**-8)
    assert_close(*(jax.tree.map(np.float32, own["gradients"]) for own in (got, want)), 2**-5)


SMALL_WINDOWS = {"attention__deformable_window": (3, 3, 3), "attention__window_share": 0.7, "sampler__steps": 1}


@pytest.mark.parametrize(
    ("strategy", "devices", "settings"),
    [
        ("hybrid", 4, {}),  # it makes both exchanges
        pytest.param("hybrid", 4, {"sparsity__dropped_keys": "pooled"}, marks=slow),
        pytest.param("heads", 4, {}, marks=slow),
        pytest.param("sequence", 8, {}, marks=slow),
        pytest.param("hybrid", 4, {"sparsity__granule": 32, "model__remat": "inputs"}, marks=slow),
        pytest.param("sequence", 2, ONE_PARTIAL_TILE, marks=slow),
    ],
    ids=str,
)
def test_pooled_keys(strategy, devices, settings):
    check(strategy, devices, **{"sparsity__dropped_keys": "first_order"} | settings)


@slow
@pytest.mark.parametrize("devices", [2, 4, 8])
@pytest.mark.parametrize("strategy", ["heads", "sequence", "hybrid", "auto"])
def test_every_strategy(strategy, devices):
    degrees = {layer.split.head_degree for layer in check(strategy, devices).layers}
    assert (
        degrees
        <= {"heads": {devices}, "sequence": {1}, "hybrid": {1, 2} if devices == 2 else {2}, "auto": {1, 2}}[strategy]
    )


@slow
@pytest.mark.parametrize(("strategy", "devices"), [("heads", 2), ("hybrid", 4), ("sequence", 8)])
def test_a_video_shorter_than_a_tile(strategy, devices):
    check(strategy, devices, **ONE_PARTIAL_TILE)


@slow
@pytest.mark.parametrize(("strategy", "heads", "devices"), [("heads", 12, 8), ("hybrid", 12, 8), ("heads", 2, 4)])
def test_heads_that_the_devices_do_not_divide(strategy, heads, devices):
    check(strategy, devices, model__heads=heads, model__head_dim=8)


@slow
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(("data", "context"), [(2, 2), (1, 4), (4, 1)])
def test_the_same_batch_on_any_mesh(data, context, accumulation):
    check("sequence", context, data, data__batch_size=8, optimizer__accumulation=accumulation)


@slow
@pytest.mark.parametrize(
    "setting", [{"sparsity__granule": 16}, {"predictor__kind": "paper"}, {"model__remat": "products"}], ids=str
)
def test_other_settings(setting):
    check("hybrid", 4, **setting)


@slow
def test_a_sequence_group_of_three():
    network, state = set_up(parallel__strategy="sequence", mesh__context=4)
    config = dataclasses.replace(network.config, mesh=dataclasses.replace(network.config.mesh, context=3))
    network = Network(config, type(network.mesh).create(config.mesh, network.tokens, jax.devices()[:3]))
    assert_same(measure(network, shaken_state(network)._replace(measured=state.measured))[0], on_one_device())


@pytest.mark.slow
@pytest.mark.parametrize("adjacent", [True, False])
def test_any_placement_and_either_order_of_the_groups(adjacent):
    network, state = set_up(parallel__strategy="hybrid", mesh__context=4)
    plan = network.with_default_plan(next_parameters(network, state)).plan
    dense, sparse = plan.layers
    sparse = sparse._replace(split=sparse.split._replace(heads_adjacent=adjacent))
    plan = dataclasses.replace(plan, layers=(dense, sparse), placement=(7, 0, 11, 3, 9, 5, 1, 10, 4, 8, 2, 6))
    result, gradients = differentiated(
        network, next_parameters(network, state._replace(plan=plan)), random_batch(network.config), NOISE
    )

    alone, state = set_up()
    expected, wanted = differentiated(alone, next_parameters(alone, state), random_batch(alone.config), NOISE)
    assert_close((result.loss, gradients), (expected.loss, wanted), 1e-4)
    assert result.plan == plan


@pytest.mark.slow
def test_a_new_demand_for_tiles_compiles_nothing(caplog):
    network, state = set_up(parallel__strategy="sequence", mesh__context=4, parallel__replan_every=1)
    batch, wanted = random_batch(network.config), []
    inputs, _ = noisy_inputs(network.model.config, batch, NOISE)
    for step, density in enumerate((0.1, 0.1, 0.7)):
        calibrated = np.float32([[1, 1, 1], [0.7, density, density]])
        state = state._replace(measured=state.measured._replace(calibrated=calibrated))
        selections = layer_selections(network, next_parameters(network, state), inputs)[1]
        wanted.append(np.count_nonzero(count_reads(selections, range(12), 4)))
        with jax.log_compiles(step == 2):
            state, _ = train_step(network, state, batch)
    assert wanted[2] > 1.3 * wanted[1] and "Compiling" not in caplog.text


@pytest.mark.slow
def test_moving_heads_and_tiles_compiles_nothing_and_the_state_stays_sharded(caplog):
    network, state = set_up(parallel__strategy="heads", mesh__context=2, sparsity__switch_step=9)
    batch = random_batch(network.config)
    for _ in range(2):
        state, _ = train_step(network, state, batch)
    layers = tuple(layer._replace(head_places=(3, 0, 2)) for layer in state.plan.layers)
    moved = dataclasses.replace(state.plan, layers=layers, placement=state.plan.placement[::-1])
    assert layers != state.plan.layers
    with jax.log_compiles():
        state, _ = train_step(network, state._replace(plan=moved), batch)
    assert "Compiling" not in caplog.text and state.plan == moved
    large = [x for x in jax.tree.leaves(state.model) if x.size >= 2048]
    assert {x.size / x.addressable_shards[0].data.size for x in large} == {2}


@pytest.mark.parametrize(
    ("strategy", "context", "data"),
    [
        ("hybrid", 4, 2),
        *(pytest.param(*case, 1, marks=slow) for case in itertools.product(("heads", "sequence"), (2, 8))),
    ],
)
def test_samples_match(strategy, context, data):
    def frames(**mesh):
        network, state = set_up(sampler__guidance=1 if data > 1 else 2, sampler__steps=2, **mesh)
        return sampled(network, state, "a bird")

    difference = frames(parallel__strategy=strategy, mesh__context=context, mesh__data=data) - frames()
    assert np.abs(difference).max() <= 1 and np.abs(difference).mean() < 1e-3


@pytest.mark.slow
def test_recorded_selections_do_not_depend_on_the_mesh():
    def record(**mesh):
        network, state = set_up(**mesh)
        inputs, _ = noisy_inputs(network.model.config, random_batch(network.config), NOISE)
        parameters = next_parameters(network, state)
        return layer_selections(network, parameters, inputs)[1], parameters.pattern.budgets[1]

    (whole, budgets), (shared, _) = record(), record(parallel__strategy="hybrid", mesh__context=4)
    np.testing.assert_array_equal(shared, whole)
    assert whole.shape == (1, 3, 11, 2) and (np.bitwise_count(whole).sum(-1) == budgets[:, None]).all()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["heads", "sequence"])
def test_saved_activations_fall_with_the_context(strategy):
    def saved_bytes(context):
        shape = {"data__frames": 16, "model__heads": 8, "model__head_dim": 8, "sparsity__switch_step": 1}
        network = network_of(**shape, parallel__strategy=strategy, mesh__context=context)
        state = abstract_state(network)
        parameters = network.with_default_plan(next_parameters(network, state))
        forward = programs.block_forward.lower(*block_inputs(network, parameters, random_batch(network.config)))
        return forward.compile().memory_analysis().output_size_in_bytes

    assert saved_bytes(8) == pytest.approx(saved_bytes(2) / 4, rel=0.15)


@pytest.mark.parametrize(("kind", "operator"), [("swin", "attend_alike"), ("deformable", "tiled_deformable_attention")])
def test_a_local_layer_works_on_its_own_share_of_the_heads_and_channels(kind, operator, monkeypatch):
    sizes, module = [], {"swin": swin, "deformable": deformable}[kind]
    for owner, name, axis in ((module, operator, -2), (convolution, "depthwise_convolution", -1)):
        plain = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda x, *rest, f=plain, axis=axis, **more: sizes.append(x.shape[axis]) or f(x, *rest, **more)
        )
    network = network_of(
        attention__kind=kind, attention__convolution="on", model__heads=7, model__head_dim=8, mesh__context=4
    )
    parameters = network.with_default_plan(next_parameters(network, abstract_state(network)))
    programs.block.eval_shape(*block_inputs(network, parameters, random_batch(network.config)))
    assert set(sizes) == {2, 14}

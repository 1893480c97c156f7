"""Tiles that are longer in time, and the choice among their shapes."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from sparsereel.analysis import profile
from sparsereel.analysis.selections import Recording, record_selections
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.geometry.token_order import from_tokens, stretched_order, to_tokens, token_positions
from sparsereel.model import DiT
from sparsereel.model.blocks import ModelInputs
from sparsereel.runs.exports.predictor_file import read_predictors
from sparsereel.runs.exports.weights_file import write_weights
from sparsereel.runs.workdir import Workdir
from sparsereel.training import export, sample, train
from tests.faults.runs import results
from tests.training.setups import (
    assert_close,
    differentiated,
    flags,
    needs_eight_devices,
    random_batch,
    shaken_parameters,
    smoke,
)

slow = pytest.mark.slow
# Of a head's 16 channels, RoPE turns these fastest with the frame, and with the row and the column.
BY_FRAME, BY_PLACE = [0], [8, 12]
CHOOSING = {"sparsity__tile_stretches": (1, 16), "validation__sample_every": 0, "predictor__kind": "oracle"}


def write_model(path, *heads):
    """Writes a model in which a query attends to the keys that share its position in each head's channels."""
    config, heads = smoke(), (heads * 3)[:3]
    weights = jax.tree.map(np.array, shaken_parameters(Network(config)).weights)
    for block in weights.blocks:
        for name in ("query", "key"):
            block["self_attention"][name]["kernel"][:] = 0
            block["self_attention"][name]["bias"][:] = np.ravel([np.isin(np.arange(16), own) for own in heads])
            block["self_attention"][f"{name}_norm"]["scale"][:] = 3
    write_weights(path, config, weights.flat(), "")
    return path


def stretch_of(run):
    return Workdir(run).saved_weights().predictors()[1].tile_stretch


@pytest.fixture(scope="module")
def by_place(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "by_place.safetensors", BY_PLACE)


@pytest.fixture(scope="module")
def run(by_place):
    train(smoke(**CHOOSING, model__init_from=by_place), by_place.parent / "run")
    return by_place.parent / "run"


@pytest.mark.parametrize("grid", [(32, 24, 44), (21, 30, 52), (1, 9, 7)])
def test_the_stretched_order_has_every_token_and_longer_tiles(grid):
    lengths = []
    for stretch in (1, 4, 16):
        order, positions = stretched_order(grid, stretch), token_positions(grid, stretch)
        np.testing.assert_array_equal(np.sort(order), np.arange(np.prod(grid)))
        np.testing.assert_array_equal(token_positions(grid)[order], positions)
        lengths.append(np.mean([np.ptp(positions[n : n + 128, 0]) for n in range(0, len(order), 128)]))
    assert lengths[0] < lengths[1] < lengths[2] or grid[0] == 1


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param({"offload__mode": "stream"}, marks=slow),
        pytest.param({"mesh__context": 2, "mesh__data": 2}, marks=[slow, needs_eight_devices]),
    ],
    ids=str,
)
def test_a_stretch_changes_which_keys_are_read_and_nothing_else(changes):
    def outcome(stretch, density, **changes):
        settings = {"sparsity__switch_step": 1, "sparsity__tile_stretches": (stretch,), "sparsity__density": density}
        network = Network(smoke(**settings, **changes))
        batch, parameters = random_batch(network.config), shaken_parameters(network)
        result, gradients = differentiated(network, parameters, batch, fixed_noise(2, 3))
        return jax.device_get((result.loss, gradients))

    assert_close(outcome(16, 1.0, **changes), outcome(1, 1.0), 1e-4)
    assert_close(outcome(16, 0.5, **changes), outcome(16, 0.5), 1e-4)
    with pytest.raises(AssertionError):
        assert_close(outcome(16, 0.5), outcome(1, 0.5), 1e-2)


@slow
def test_the_tiles_are_stretched_for_attention_along_time_and_not_for_attention_within_frames(run, tmp_path):
    by_frame = write_model(tmp_path / "by_frame.safetensors", BY_FRAME)
    train(smoke(**CHOOSING, model__init_from=by_frame), tmp_path / "run")
    assert (stretch_of(run), stretch_of(tmp_path / "run")) == (16, 1)


@slow
@pytest.mark.parametrize(
    "changes",
    [
        {"sparsity__switch_step": 5},
        {"sparsity__switch_step": 0, "sparsity__min_dense_steps": 2},
        {"sparsity__switch_step": 0, "predictor__warmup_steps": 4},
        pytest.param({"mesh__context": 2, "parallel__strategy": "sequence"}, marks=needs_eight_devices),
    ],
    ids=str,
)
def test_a_run_that_stops_at_every_step_makes_the_same_choice(by_place, tmp_path, changes):
    settings = CHOOSING | {"model__init_from": by_place, "validation__every": 1} | changes
    train(smoke(**settings), tmp_path / "whole")
    for steps in range(changes.get("predictor__warmup_steps", 1), 7):
        train(smoke(**settings, steps=steps), tmp_path / "resumed")
    assert stretch_of(tmp_path / "resumed") == 16 and results(tmp_path / "whole") == results(tmp_path / "resumed")


@slow
def test_the_stretch_goes_with_exported_predictors(by_place, tmp_path):
    settings = {"sparsity__tile_stretches": (16,), "validation__sample_every": 0, "model__init_from": by_place}
    train(smoke(**settings), run := tmp_path / "run")
    export(run, weights := tmp_path / "a.safetensors", format="weights")
    taken = {"model__init_from": weights, "predictor__init_from": tmp_path / "a.predictor.safetensors"}
    np.testing.assert_array_equal(sample(None, "a kite", config=smoke(**taken)), sample(run, "a kite"))
    for allowed, wanted in (((1, 16), 16), ((4,), 4), ((1,), 1)):
        train(smoke(**settings | taken | {"sparsity__tile_stretches": allowed}, steps=1), tmp_path / str(wanted))
        assert stretch_of(tmp_path / str(wanted)) == wanted


@slow
def test_a_profile_and_a_recording_know_where_the_tokens_lie(run, tmp_path):
    trace = profile(run, steps=[6], noise_levels=[0.5], clips=1, query=(2, 3, 4))
    attention, selected = trace.example.attention[0], trace.example.selected[0]
    assert [np.unravel_index(frame.argmax(), frame.shape) for frame in attention] == [(3, 4)] * len(attention)
    assert (selected == selected[0]).all() and selected[0, 3, 4] and not selected.all()
    record_selections(run, samples=2).save(tmp_path / "selections.npz")
    assert Recording.load(tmp_path / "selections.npz").stretch == 16


def test_layers_that_read_the_grid_keep_their_cubes(tmp_path):
    settings = {"attention__kind": "dsv,swin", "sparsity__tile_stretches": (16,)}
    network = Network(smoke(**settings))
    assert shaken_parameters(network).pattern.stretch == 1
    with pytest.raises(SystemExit, match="tiles are stretched only if every layer is dense or dsv"):
        cli.main(["train", "--config=smoke", f"--workdir={tmp_path}", *flags(**settings)])


@pytest.mark.parametrize("stretches", [(), (1, 0)])
def test_a_stretch_below_one_is_refused(stretches):
    with pytest.raises(InputError, match="tile_stretches must be one or more numbers from 1 up"):
        smoke().changed({"sparsity.tile_stretches": stretches})


MIXED = np.float32([[1 / 16, 16, 1], [4, 4, 1 / 16]] * 2)
GAINS = np.float32([[0, 1, 0.5], [-0.5, 1.5, 1]] * 2)
SPARSE = {"sparsity__switch_step": 1, "sparsity__tile_stretches": (1, 4, 16), "sparsity__dropped_keys": "first_order"}


def outcome_under(pattern, **changes):
    network = Network(smoke(**SPARSE | changes))
    parameters = shaken_parameters(network)
    parameters = parameters._replace(pattern=parameters.pattern._replace(**pattern))
    result, gradients = differentiated(network, parameters, random_batch(network.config), fixed_noise(2, 3))
    return jax.device_get((result.loss, gradients, [layer.predictor.gradients for layer in result.layers]))


@pytest.mark.parametrize(("held", "own"), [(1, 16), pytest.param(16, 4, marks=slow)])
def test_heads_that_all_take_one_stretch_give_what_the_layers_give_when_they_hold_it(held, own):
    by_head = outcome_under({"stretch": held, "head_stretches": np.full((4, 3), own)})
    assert_close(by_head, outcome_under({"stretch": own}), 1e-4)
    with pytest.raises(AssertionError):
        assert_close(by_head, outcome_under({"stretch": held}), 1e-2)


@slow
def test_gains_of_zero_leave_pooled_keys_alone():
    pooled = outcome_under({}, sparsity__dropped_keys="pooled")
    assert_close(outcome_under({"gains": 0 * GAINS}), pooled, 1e-4)
    with pytest.raises(AssertionError):
        assert_close(outcome_under({}), pooled, 1e-3)


@slow
@needs_eight_devices
@pytest.mark.parametrize(
    "changes",
    [
        {"mesh__context": 2, "mesh__data": 2, "parallel__strategy": "heads"},
        {"mesh__context": 4, "parallel__strategy": "sequence"},
        {"offload__mode": "stream"},
    ],
    ids=str,
)
def test_each_heads_own_shape_and_gain_give_one_devices_results_everywhere(changes):
    pattern = {"stretch": 4, "head_stretches": MIXED, "gains": GAINS}
    assert_close(outcome_under(pattern, **changes), outcome_under(pattern), 1e-4)


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    model = write_model(folder / "mixed.safetensors", BY_PLACE, BY_FRAME, BY_PLACE)
    settings = CHOOSING | {
        "predictor__kind": "rotary",
        "sparsity__dropped_keys": "first_order",
        "sparsity__density": 0.25,
    }
    train(smoke(**settings, model__init_from=model), folder / "run")
    return folder / "run"


@slow
def test_heads_that_differ_take_their_own_shapes_and_gains(mixed_run, run):
    measured = Workdir(mixed_run).saved_weights().predictors()[1]
    assert (measured.head_stretches[:, [0, 2]] == 16).all() and (measured.head_stretches[:, 1] <= 1).all()
    assert np.ptp(measured.gains) > 0.1 and results(mixed_run)[-1]["tile_shapes"] > 1
    assert Workdir(run).saved_weights().predictors()[1].head_stretches is None  # Its heads are alike.
    with pytest.raises(InputError, match="gave each head its own shape"):
        record_selections(mixed_run, samples=2)


@slow
@needs_eight_devices
def test_a_run_that_splits_the_sequence_keeps_one_shape_and_says_so(mixed_run, tmp_path, caplog):
    caplog.set_level("INFO")
    train(Workdir(mixed_run).read_config().changed({"mesh.context": 2, "steps": 2}), tmp_path)
    assert Workdir(tmp_path).saved_weights().predictors()[1].head_stretches is None
    assert "all heads share it" in caplog.text


@slow
@needs_eight_devices
def test_a_run_that_splits_only_the_heads_takes_one_devices_shapes(mixed_run, tmp_path):
    train(Workdir(mixed_run).read_config().changed({"mesh.context": 2, "parallel.strategy": "heads"}), tmp_path)
    shared, alone = (Workdir(own).saved_weights().predictors()[1] for own in (tmp_path, mixed_run))
    np.testing.assert_array_equal(shared.head_stretches, alone.head_stretches)
    assert results(tmp_path)[-1]["loss"] == pytest.approx(results(mixed_run)[-1]["loss"], rel=1e-3)


@slow
def test_a_profile_follows_each_heads_own_tiles(mixed_run, tmp_path):
    train(Workdir(mixed_run).read_config().changed({"predictor.kind": "oracle"}), tmp_path)
    trace = profile(tmp_path, steps=[6], noise_levels=[0.5], clips=1, query=(2, 3, 4))
    kept = trace.curves[trace.curves.density == trace.curves.density.min()]
    assert (kept.best > 0.6).all() and np.allclose(kept.nearest, kept.best, atol=0.01)
    for attention, selected in zip(trace.example.attention, trace.example.selected, strict=True):
        assert attention[selected].sum() > 0.5 * attention.sum() and not selected.all()


@slow
def test_the_whole_model_attends_as_the_run_of_its_predictor_file_did(mixed_run, tmp_path):
    export(mixed_run, file := tmp_path / "run.safetensors", format="predictor")
    network = Network(config := Workdir(mixed_run).read_config())
    predictors, measured = read_predictors(config, file)
    pattern = config.schedule.pattern(measured, network.dispatcher)
    parameters = shaken_parameters(network)._replace(predictors=predictors, pattern=pattern)
    batch, timesteps = random_batch(config), np.float32([300, 700])
    inputs = ModelInputs(to_tokens(batch.video, config.model.patch), timesteps, batch.conditions)
    want = from_tokens(network.predict(parameters, inputs)[0], config.grid, config.model.patch)

    model = DiT(config.model, rngs=nnx.Rngs(0))
    weights = parameters.weights
    for part, tree in zip(
        [model.stem, *model.blocks, model.head], [weights.stem, *weights.blocks, weights.head], strict=True
    ):
        nnx.update(part, tree)
    run = nnx.jit(lambda model: model(batch.video, timesteps, batch.conditions.per_sample["text"]))
    dense = run(model)
    model.sparsify(pattern=file)
    assert np.abs(run(model) - want).max() < np.abs(dense - want).max() / 50
    with pytest.raises(InputError, match="is for another model: it has 4 layers, and this one has 1"):
        DiT(dataclasses.replace(config.model, layers=1), rngs=nnx.Rngs(0)).sparsify(pattern=file)
    with pytest.raises(InputError, match="either a density and rngs, or a predictor file"):
        model.sparsify(0.5, pattern=file)

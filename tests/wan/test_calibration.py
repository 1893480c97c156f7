"""Budgets that are set by the output's error."""

import json
from unittest import mock

import numpy as np
import pytest

from sparsereel.analysis import read_metrics
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine import programs
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.runs.datasets import load_batch, open_dataset
from sparsereel.runs.restore import read_trained
from sparsereel.runs.workdir import Workdir
from sparsereel.sparsity.budgets import Calibrated
from sparsereel.sparsity.calibration import DENSITIES, frontier
from sparsereel.training import export, sample, train
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.measuring import calibration, error_report
from sparsereel.training.measuring.error_report import (
    CALIBRATION_BATCHES,
    output_error,
    predicted_output,
    typical_inputs,
)
from tests.training.setups import flags, needs_eight_devices, random_batch, shaken_parameters, smoke
from tests.wan import variants
from tests.wan.setups import results
from tests.wan.test_everyday import SPARSE, apart, text_model

root = pytest.fixture(scope="module")(variants.family)
slow = pytest.mark.slow
TOLERANCE = 0.08


def calibrating(root, tolerance=TOLERANCE, **changes):
    settings = {"sparsity__density": 0, "sparsity__tolerance": tolerance, "sparsity__dropped_keys": "pooled"}
    settings |= {"sparsity__granule": 32, "sparsity__break_even": 1, "validation__batches": 2, "steps": 1}
    return text_model(root, **SPARSE | settings | changes)


def calibration_of(run):
    return Workdir(run).saved_weights().predictors()[1].calibrated


def errors_of(run, **changes):
    """The relative errors of the pattern that a run calibrated at its first step, on calibration's batches."""
    config = Workdir(run).read_config().changed({"sampler.attention": "learned"} | changes)
    networks = BucketNetworks(config, dataset := open_dataset(config))
    parameters = read_trained(Workdir(run), networks.base).parameters(networks.base)
    for network, inputs in typical_inputs(networks, 1, dataset, min(config.validation.batches, CALIBRATION_BATCHES)):
        dense = predicted_output(network, parameters.all_dense(), inputs)
        yield from np.sqrt(np.divide(*output_error(network, parameters, inputs, dense).T))


@pytest.fixture(scope="module")
def run(root):
    train(calibrating(root), root / "calibrated")
    return root / "calibrated"


def test_keys_go_to_the_heads_whose_errors_reach_the_output():
    harm = (1 / DENSITIES - 1)[:, None, None] * np.array([[1, 100], [0, 1]])
    candidates = np.array(frontier(harm))
    assert (
        (np.diff(candidates, axis=0) >= 0).all()
        and (candidates[0] == DENSITIES[0]).all()
        and (candidates[-1] == 1).all()
    )
    assert (candidates[:-1, 1, 0] == DENSITIES[0]).all() and (candidates[:, 0, 0] == candidates[:, 1, 1]).all()
    assert (candidates[:, 0, 1] / candidates[:, 0, 0]).max() > 6


@slow
def test_the_error_is_within_the_tolerance_at_each_noise_level_and_a_looser_one_reads_less(root, run, tmp_path):
    reports = [json.loads((run / "warmup.json").read_text())]
    for tolerance in (1e-9, 0.9):
        train(calibrating(root, tolerance), tmp_path / str(tolerance))
        reports.append(json.loads((tmp_path / str(tolerance) / "warmup.json").read_text()))
    usual, strict, loose = reports
    assert TOLERANCE / 2 < max(errors_of(run)) <= TOLERANCE
    # The report's batches had no say in the budgets, so it only comes near the tolerance.
    assert max(error for _, error in usual["output_error_by_noise_level"]) == pytest.approx(TOLERANCE, rel=0.2)
    assert loose["density"] < 0.1 < usual["density"] < strict["density"] == 1
    assert (strict["output_error"], strict["modelled_speed_up"]) == (0, 1)


@slow
def test_the_budgets_last_through_profiles_resuming_and_an_exported_predictor(root, run, tmp_path):
    train(calibrating(root, steps=3, sparsity__profile_every_sparse=1), whole := tmp_path / "whole")
    for steps in (1, 3):
        train(calibrating(root, steps=steps, sparsity__profile_every_sparse=1), tmp_path / "resumed")
    assert results(whole) == results(tmp_path / "resumed")
    density = json.loads((run / "warmup.json").read_text())["density"]
    assert [row["density"] for row in read_metrics(whole)[1:]] == pytest.approx([density] * 2)
    export(run, file := tmp_path / "a.safetensors", format="predictor")
    taken = {"predictor__init_from": file, "predictor__warmup_steps": 0}
    assert apart(sample(None, "a kite", config=calibrating(root, 0, **taken)), sample(run, "a kite")) <= 1
    for tolerance in (0.9, 0):  # a run that takes the predictors finds budgets by its own settings
        train(calibrating(root, tolerance, **taken), tmp_path / str(tolerance))
    assert 0 < calibration_of(tmp_path / "0.9").mean() < calibration_of(run).mean()
    assert not calibration_of(tmp_path / "0").any()


@slow
@needs_eight_devices
@pytest.mark.parametrize("changes", [{"mesh__context": 2}, {"offload__mode": "stream"}], ids=str)
def test_a_mesh_and_streaming_find_the_same_budgets(root, run, tmp_path, changes):
    train(calibrating(root, **changes), tmp_path)
    np.testing.assert_array_equal(calibration_of(tmp_path), calibration_of(run))


@slow
@pytest.mark.parametrize("changes", [{}, {"predictor__warmup_steps": 0, "sparsity__switch_step": 2}], ids=str)
def test_a_mean_density_is_shared_out_unevenly_after_a_warm_up_or_at_a_switch(root, tmp_path, changes):
    train(calibrating(root, 0, sparsity__mean_density=0.25, steps=2, **changes), tmp_path)
    assert 0.2 < read_metrics(tmp_path)[-1]["density"] <= 0.25 and np.ptp(calibration_of(tmp_path))


@pytest.mark.parametrize("key", ["tolerance", "mean_density"])
def test_it_needs_trained_predictors(root, tmp_path, key):
    setting = {f"sparsity__{key}": 0.1}
    with pytest.raises(InputError, match=f"sparsity.{key} measures a trained model with trained predictors"):
        train(calibrating(root, predictor__warmup_steps=0, sparsity__switch_step=1, **setting), tmp_path)
    from_random_weights = flags(sparsity__density=0, sparsity__switch_step=0, **setting)
    with pytest.raises(SystemExit, match=f"sparsity.{key} .*measures a trained model"):
        cli.main(["train", "--config=smoke", f"--workdir={tmp_path}", *from_random_weights])


@slow
def test_with_no_warm_up_every_weight_trains_densely_until_the_budgets_are_calibrated(root, tmp_path):
    settings = {"predictor__warmup_steps": 0, "lora__rank": 0, "sparsity__min_dense_steps": 2, "steps": 5}
    settings["sparsity__dense_finish"] = 0.1
    train(calibrating(root, **settings), tmp_path)
    assert [row["density"] < 1 for row in read_metrics(tmp_path)] == [False, False, True, True, False]
    assert calibration_of(tmp_path).all()


@slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("image", {}),
        ("5b", {"data__given_frames": "first", "data__height": 256, "data__width": 448}),
        ("experts", {"model__expert": "high"}),
    ],
)
def test_wan_loras_own_settings_calibrate_each_kind_of_model(root, tmp_path, name, changes):
    settings = SPARSE | {"sparsity__density": 0, "sparsity__granule": 32, "sparsity__break_even": 1, "steps": 1}
    config = variants.variant_config(root, name, **settings | changes)
    assert (config.sparsity.tolerance, config.sparsity.dropped_keys) == (0.03, "first_order")
    train(config, tmp_path)
    assert max(errors_of(tmp_path)) <= 0.03
    assert (calibration_of(tmp_path) > 0).all()


@slow
@pytest.mark.parametrize("name", ["image", "5b"])
def test_given_frames_follow_their_tokens_into_stretched_tiles(root, tmp_path, name):
    settings = SPARSE | {
        "data__given_frames": "first",
        "sparsity__density": 1.0,
        "data__height": 256,
        "data__width": 448,
    }
    for stretch in (1, 16):
        config = variants.variant_config(root, name, **settings, sparsity__tile_stretches=(stretch,), steps=3)
        train(config, tmp_path / str(stretch))
    cubes, long = ([(row["loss"], row["grad_norm"]) for row in read_metrics(tmp_path / n)] for n in ("1", "16"))
    np.testing.assert_allclose(long, cubes, rtol=1e-3)


@slow
def test_a_run_whose_density_overruled_its_tolerance_samples_at_the_profilers_budgets(root, tmp_path):
    train(config := calibrating(root, sparsity__density=0.1), tmp_path)
    assert not calibration_of(tmp_path).any()
    assert apart(sample(tmp_path, "a kite", config=config.changed({"sparsity.density": 0})), sample(tmp_path, "a kite"))


@slow
def test_the_tolerance_holds_on_a_video_with_a_third_of_the_tokens(root, tmp_path, monkeypatch):
    train(calibrating(root, 0.15), tmp_path)
    assert 0 < (error := max(errors_of(tmp_path, **{"data.frames": 1}))) <= 0.15
    monkeypatch.setattr(Calibrated, "densities", lambda self, measured, granules: measured.calibrated)
    assert max(errors_of(tmp_path, **{"data.frames": 1})) > 1.2 * error  # at the same densities


def test_the_report_is_measured_on_other_clips_and_noise_than_calibration(root, monkeypatch):
    config, steps = calibrating(root), []
    networks = BucketNetworks(config, dataset := open_dataset(config))
    monkeypatch.setattr(error_report, "load_batch", lambda *own: steps.append(own[2]) or load_batch(*own[:2], 1))
    (_, used), (_, fresh) = (next(typical_inputs(networks, 0, dataset, 4, fresh=own)) for own in (False, True))
    assert steps == [1, 5] and used.timesteps == fresh.timesteps and (used.tokens != fresh.tokens).all()


def test_a_dense_prefix_gives_the_errors_of_whole_passes_from_fewer_blocks(monkeypatch):
    network = Network(smoke(model__layers=4))
    dense = shaken_parameters(network).all_dense()
    inputs, _ = noisy_inputs(network.model.config, random_batch(network.config), fixed_noise(2, 3))
    probe, output = calibration._Sample(network, dense, inputs).probe(), predicted_output(network, dense, inputs)
    trials = {layer: dense._replace(pattern=probe.keeping(np.arange(4) == layer)) for layer in (1, 2, 3)}
    wanted = [output_error(network, trial, inputs, output) for trial in trials.values()]
    monkeypatch.setattr(programs, "block", counted := mock.Mock(wraps=programs.block))
    prefix = error_report.DensePrefix(network, inputs, output)
    np.testing.assert_array_equal([prefix.error(trial, layer) for layer, trial in trials.items()], wanted)
    assert np.all(wanted) and counted.call_count == 4 + 3 + 2


@slow
def test_rounding_is_not_taken_for_sparsity():
    network = Network(smoke(model__layers=30, model__dtype="bfloat16", sparsity__dropped_keys="pooled"))
    parameters = shaken_parameters(network)
    # Attention hardly reaches the output, except in one late layer.
    for layer, block in enumerate(parameters.weights.blocks):
        block["self_attention"]["out"]["kernel"] *= 1 if layer == 25 else 0.01
    inputs, _ = noisy_inputs(network.model.config, random_batch(network.config), fixed_noise(2, 3))
    sample = calibration._Sample(network, parameters.all_dense(), inputs)
    first_alone = sample.probe().keeping(np.arange(30) == 0)
    dense = predicted_output(network, parameters.all_dense(), inputs)
    raw = np.divide(*output_error(network, parameters._replace(pattern=first_alone), inputs, dense).T).max()
    errors = sample.layer_errors(gains=None)
    assert raw > 0.005**2 and errors[0] < raw / 4 and errors.argmax() == 25

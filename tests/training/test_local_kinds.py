"""Deformable, window and Swin layers in whole runs."""

import re
import shutil

import jax
import numpy as np
import pytest

from sparsereel.analysis import plot_offsets, read_metrics
from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.workdir import Workdir
from sparsereel.sparsity.pattern import NO_PATTERN
from sparsereel.training import export, sample, train
from sparsereel.training.step import train_step
from tests.offload.test_steps import LEAN, assert_equal, outcome
from tests.training.setups import assert_close, random_batch, shaken_state, smoke, started_state, step_gradients

slow = pytest.mark.slow
SETTINGS = {"attention__kind": "deformable,dsv", "attention__deformable_window": (3, 3, 3), "model__layers": 2}
SETTINGS |= {"steps": 4, "checkpoint__every": 2, "validation__sample_every": 0, "sampler__steps": 1}


def config(**changes):
    return smoke(**SETTINGS | changes)


def weights_of(workdir):
    run = Workdir(workdir)
    return jax.device_get(read_parameters(run, Network(run.read_config())).weights)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(config(), folder := tmp_path_factory.mktemp("deformable"))
    return folder


def test_each_layer_has_its_own_kind(finished):
    last, (local, predicted) = read_metrics(finished)[-1], weights_of(finished).blocks
    assert last["layer_density"] == [round(27 / 512, 4), 0.5] and len(last["layer_mass_kept"]) == 1
    assert local["local"]["offsets"]["pointwise"]["kernel"].any() and local["local"]["convolution"]["kernel"].any()
    assert "local" not in predicted


@slow
def test_a_resumed_run_equals_an_unbroken_one(finished, tmp_path):
    shutil.rmtree((copy := shutil.copytree(finished, tmp_path / "copy")) / "checkpoints" / "4")
    train(config(), copy)
    assert_equal(weights_of(copy), weights_of(finished))


def test_sampling_may_change_the_kind_but_not_drop_weights(finished):
    assert sample(finished, "a cat").shape == (8, 32, 32, 3)
    with pytest.raises(InputError, match="would add or drop offsets"):
        sample(finished, "a cat", config=config(attention__kind="dense"))
    with pytest.raises(InputError, match="no predictors"):
        sample(finished, "a cat", config=config(attention__kind="dsv"))


def test_the_plot_shows_the_offsets(finished):
    arrows = plot_offsets(finished, head=1).axes[0].collections
    assert len(arrows) == 2 and arrows[0].U.any() and (arrows[0].X, arrows[0].Y) == (4, 4)
    with pytest.raises(InputError, match="head below 3"):
        plot_offsets(finished, head=3)


@slow
@pytest.mark.parametrize("mode", ["none", "stream"])
def test_a_checkpoint_is_adapted_to_other_kinds(finished, tmp_path, caplog, mode):
    def started(source, kind):
        network = Network(config(model__init_from=source, attention__kind=kind, offload__mode=mode))
        return jax.device_get(
            started_state(Workdir(tmp_path / "new"), network, "").parameters(NO_PATTERN).weights.blocks
        )

    trained, (kept, adapted) = weights_of(finished).blocks, started(finished, "deformable")
    added = adapted.pop("local")
    assert_equal([kept, adapted], trained)
    assert added["offsets"]["depthwise"]["kernel"].any() and not added["offsets"]["pointwise"]["kernel"].any()
    assert not added["convolution"]["kernel"].any() and "no use for" not in caplog.text
    averaged = jax.device_get(read_parameters(Workdir(finished), Network(config())).weights)
    export(finished, file := tmp_path / "warm.safetensors", format="weights")
    assert jax.tree.structure(started(file, "deformable")) == jax.tree.structure(started(finished, "deformable"))
    assert_equal(started(file, "deformable")[0], averaged.blocks[0])
    assert "local" not in started(finished, "swin")[0] and "no use for ['convolution', 'offsets']" in caplog.text


@slow
@pytest.mark.parametrize("settings", [{}, LEAN], ids=str)
def test_frozen_offsets_keep_their_weights(settings):
    network = Network(config(attention__kind="deformable", attention__freeze_offsets=True, **settings))
    state = shaken_state(network)
    before = jax.tree.map(np.array, state.model.blocks[0].weights["local"])
    after = train_step(network, state, random_batch(network.config))[0].model.blocks[0].weights["local"]
    assert_equal(jax.device_get(after["offsets"]), before["offsets"])
    assert (after["convolution"]["kernel"] != before["convolution"]["kernel"]).any()


@slow
def test_a_matched_run_learns_its_features_and_plots_its_offsets(finished, tmp_path, caplog):
    settings = config(attention__kind="matched", model__init_from=finished, attention__match_reach=2)
    start = started_state(Workdir(tmp_path), Network(settings), "").model.blocks[0].weights["local"]["matcher"]
    train(settings, tmp_path)
    end = weights_of(tmp_path).blocks[0]["local"]["matcher"]
    assert (end["features"] != start["features"]).any() and "no use for ['offsets']" in caplog.text
    assert 0 < abs(plot_offsets(tmp_path).axes[0].collections[1].U).max() <= 2


@slow
def test_the_forms_agree_at_zero_offsets():
    def gradients(form):
        network = Network(config(attention__deformable_form=form, data__width=44, model__layers=2))
        tiled = shaken_state(Network(config(data__width=44)))
        local = (state := shaken_state(network)).model.blocks[0].weights["local"]
        offsets = jax.tree.map(np.zeros_like, local["offsets"])
        tiled.model.blocks[0].weights["local"]["offsets"] = offsets
        found = step_gradients(network, state._replace(model=tiled.model))[1]
        assert found.blocks[0]["local"].pop("offsets")["pointwise"]["bias"].any()
        return found

    assert_close(gradients("tiled"), gradients("published"), 1e-4)


@slow
@pytest.mark.parametrize(("kind", "key", "value"), [("window", "window_share", 1), ("swin", "swin_window", (9, 9, 9))])
def test_a_window_over_the_whole_grid_is_dense_attention(kind, key, value):
    def gradients(**settings):
        return step_gradients(network := Network(config(**settings)), shaken_state(network))[1]

    whole = {"attention__kind": kind, f"attention__{key}": value}
    assert_close(gradients(**whole), gradients(attention__kind="dense"), 1e-5)


@pytest.mark.gpu
def test_the_kernels_match_xla():
    def gradients(backend):
        shape = {"model__head_dim": 128, "model__dtype": "bfloat16", "data__height": 52, "data__width": 76}
        shape |= {"data__frames": 2, "data__batch_size": 1, "model__heads": 1}  # XLA's deterministic scatter is slow
        kinds = {"attention__kind": "deformable,swin,swin,window", "model__layers": 4, "attention__backend": backend}
        found = step_gradients(network := Network(config(**shape, **kinds)), shaken_state(network))[1]
        return np.concatenate([np.asarray(leaf, np.float32).ravel() for leaf in jax.tree.leaves(found)])

    assert_close(gradients("hopper"), gradients("xla"), 2**-5)


@slow
@pytest.mark.parametrize("mode", ["stream", "optimizer"])
def test_offload_changes_no_bit(mode):
    settings = {"attention__kind": "deformable,swin,window,matched", "model__layers": 4}
    assert_equal(outcome(2, **settings, offload__mode=mode), outcome(2, **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention__kind": "swin,dens"}, "not 'dens'"),
        ({"attention__kind": "swin,swin,dense"}, "lists 3 layers, and model.layers is 2"),
        ({"attention__deformable_window": (3, 4, 3)}, "must be odd: not (3, 4, 3)"),
        ({"attention__swin_window": (8, 8)}, "attention.swin_window must be three"),
        ({"attention__kind": "matched", "attention__deformable_form": "published"}, "needs attention.kind=deformable"),
        ({"attention__kind": "matched", "attention__deformable_window": (1, 3, 3)}, "needs 3 frames or more"),
        ({"attention__kind": "matched", "attention__match_reach": 0}, "attention.match_reach"),
        ({"attention__window_share": 0}, "attention.window_share"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        config(**settings)

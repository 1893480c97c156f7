"""LoRA and buckets give the same under every mesh and offload mode, and LoRA's gradients are the whole model's."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

from sparsereel.analysis import read_metrics
from sparsereel.conditions import Conditions
from sparsereel.data.batches import Batch
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine import programs
from sparsereel.engine.network import Network
from sparsereel.engine.state import abstract_state, initial_state
from sparsereel.model import lora
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.offload.host import is_on_host
from sparsereel.planning.resources import _storage
from sparsereel.runs.datasets import open_dataset
from sparsereel.runs.workdir import Workdir
from sparsereel.training import sample, train
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.measuring.calibration import measure
from sparsereel.training.step import next_parameters
from tests.training.setups import (
    assert_close,
    block_inputs,
    differentiated,
    needs_eight_devices,
    started_state,
)
from tests.wan.setups import random_adapters, results, wan_config, weights_of, write_mixed_clips

pytestmark = pytest.mark.slow
ONE_SHAPE = {"sparsity__tile_stretches": (4,)}
MIXED = {"data__aspect_ratios": (2 / 3,), "data__frame_buckets": (5,), "data__validation_share": 0, "steps": 10}


@pytest.fixture(scope="module")
def plain(root):
    train(wan_config(root, data__batch_size=2), root / "plain")
    return root / "plain"


@pytest.fixture(scope="module")
def one_shape(root):
    train(wan_config(root, data__batch_size=2, **ONE_SHAPE), root / "one_shape")
    return root / "one_shape"


@pytest.fixture(scope="module")
def mixed(root):
    return MIXED | {"data__videos": write_mixed_clips(root / "mixed")}


def test_an_adapters_gradients_follow_from_those_of_the_merged_matrix(root):
    config, rng = wan_config(root, attention__kind="dense"), np.random.default_rng(0)
    parts = WanCheckpoint(config.model.pretrained, 32).read_parts()
    parts = list(map(lora.joined, parts, random_adapters(config.model, config.lora)))
    batch = Batch(
        rng.standard_normal((1, *config.latent_size, 16), "f"),
        Conditions.of_text(rng.standard_normal((1, 12, 24), "f")),
    )

    def gradients(config, parts):
        network = Network(config)
        parameters = next_parameters(network, initial_state(network, iter(parts)))
        return differentiated(network, parameters, batch, fixed_noise(1, 3))[1]

    found = gradients(config, parts)
    whole = gradients(config.changed({"lora.rank": 0}), [lora.merged(part, config.lora) for part in parts])
    assert found.stem == found.head == {}
    for block, own, full in zip(parts[1:-1], found.blocks, whole.blocks, strict=True):
        for module, name in [(outer, inner) for outer in own for inner in own[outer]]:
            layer, d_matrix = block[module][name], 4 * full[module][name]["kernel"]
            wanted = {lora.DOWN: d_matrix @ layer[lora.UP].T, lora.UP: layer[lora.DOWN].T @ d_matrix}
            assert_close(own[module][name], wanted, 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"offload__mode": "optimizer"},
        {"offload__mode": "stream"},
        {"offload__mode": "stream", "offload__update_on": "cpu", "optimizer__accumulation": 2},
        pytest.param({"mesh__data": 2, "mesh__context": 2, "parallel__strategy": "heads"}, marks=needs_eight_devices),
        pytest.param(
            {"mesh__context": 2, "parallel__strategy": "sequence", "offload__mode": "stream"}, marks=needs_eight_devices
        ),
    ],
    ids=str,
)
def test_a_lora_run_is_the_same_on_any_mesh_and_offload(root, tmp_path, settings, request):
    # Devices that share a video choose one shape of tile for all heads, where one device chooses for each.
    is_shared = "mesh__context" in settings
    plain = request.getfixturevalue("one_shape" if is_shared else "plain")
    common = {"data__batch_size": 2} | (ONE_SHAPE if is_shared else {})
    for steps in (3, 4):
        train(config := wan_config(root, steps=steps, **common | settings), tmp_path)
    config = config.changed({"sampler.dense_steps": 1})
    for name in ("loss", "grad_norm"):
        found, wanted = ([row[name] for row in read_metrics(run)] for run in (tmp_path, plain))
        assert found == pytest.approx(wanted, rel=1e-4)
    found, wanted = (json.loads((run / "warmup.json").read_text()) for run in (tmp_path, plain))
    del found["modelled_speed_up"], wanted["modelled_speed_up"]  # which is that of this mesh and offload
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(wanted), rtol=1e-3)
    alone = wan_config(root, sampler__dense_steps=1, **common)
    assert abs(sample(plain, "a kite", config=config).astype(int) - sample(plain, "a kite", config=alone)).max() <= 1

    network = Network(config)
    for state in (started_state(Workdir(tmp_path / "new"), network, ""), abstract_state(network)):
        matrix = state.base.weights.blocks[0]["feed_forward"]["up"]["kernel"]
        assert (matrix.sharding.memory_kind == "pinned_host") == config.offload.streams
        assert np.prod(matrix.sharding.shard_shape(matrix.shape)) * config.mesh.size == matrix.size
    assert not is_on_host(state.base.weights.blocks[0]["feed_forward"]["up"]["bias"])


def test_early_clipping_measures_its_first_norm_after_the_warm_up(root, plain, tmp_path):
    settings = {"data__batch_size": 2, "steps": 3, "optimizer__clip_norm": 1e-7}  # so small that Adam shows it
    for rule in ("early", "exact"):
        train(wan_config(root, optimizer__clip_rule=rule, **settings), tmp_path / rule)
    assert_close(weights_of(tmp_path / "early"), weights_of(tmp_path / "exact"), 1e-6)


def test_a_full_budget_is_reported_to_have_no_error(root, plain, tmp_path):
    train(wan_config(root, data__batch_size=2, steps=2, sparsity__density=1), tmp_path)
    full, sparse = (json.loads((run / "warmup.json").read_text()) for run in (tmp_path, plain))
    assert max(full["output_error"], *(row["error"] for row in full["layers"])) < 1e-5 < sparse["output_error"]


def test_a_frozen_matrixs_gradient_is_never_computed(root):
    def products(rank):
        network = Network(config := wan_config(root, attention__kind="dense", lora__rank=rank))
        parameters = next_parameters(network, abstract_state(network))
        batch = Batch(np.zeros((1, *config.latent_size, 16), "f"), Conditions.of_text(np.zeros((1, 12, 24), "f")))
        spec, inputs, routing = block_inputs(network, parameters, batch)
        _, activations, _ = programs.block_forward.eval_shape(spec, inputs, routing)
        text = programs.block_backward.lower(inputs, activations, inputs.x, inputs.embeddings).as_text()
        return len(re.findall(r"dot_general.*-> tensor<(64x64|64x96|96x64)xf32>", text))

    assert (products(rank=0), products(rank=4)) == (10, 0)


def test_the_plan_counts_a_loras_state_and_its_base(root):
    config = wan_config(root, model__dtype="bfloat16").changed({"model.head_dim": 512, "model.ffn_dim": 4096})
    state, storage = abstract_state(Network(config)), _storage(config)
    trained, frozen = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(t)) for t in (state.model, state.base))
    assert (storage.weights * storage.state_bytes, storage.frozen) == pytest.approx((trained, frozen), rel=0.01)


def test_each_bucket_compiles_once_and_sets_its_own_budgets(root, mixed, tmp_path):
    config = wan_config(
        root, **mixed, predictor__warmup_steps=0, sparsity__switch_step=1, sparsity__profile_every_sparse=1
    )
    jax.clear_caches()
    train(config, tmp_path)
    # Of the four buckets, the wide and the tall one have as many tokens, and so share their programs.
    # The first step has one of its own, since it comes before the heads have chosen their shapes.
    assert programs.block_forward._cache_size() == programs.block_backward._cache_size() == 3 + 1
    dataset = open_dataset(config)
    for row in read_metrics(tmp_path):
        frames = dataset.training_size(config.seed, row["step"]).frames
        assert row["density"] == pytest.approx({9: 2 / 3, 5: 1, 1: 1}[frames])
        assert ("layer_recall" in row) == (frames > 1)  # a still's attention sets no budget


@pytest.mark.parametrize(("need", "switch_step"), [(0.6, 0), (0.3, 1)])
def test_a_short_bucket_switches_only_when_the_configs_own_size_would(root, mixed, need, switch_step):
    capped = {"sparsity__cap_density": 0.25, "sparsity__cap_keys": 128, "sparsity__dispatch": False}
    by_mass = {"sparsity__density": 0, "sparsity__tolerance": 0, "predictor__warmup_steps": 0}
    config = wan_config(root, **mixed, **capped, **by_mass, sparsity__min_dense_steps=0)
    networks = BucketNetworks(config, dataset := open_dataset(config))
    state = abstract_state(networks.base)
    measured = state.measured._replace(tile_density=need * state.measured.tile_density, recall=np.ones(2))
    assert measure(networks, state._replace(measured=measured), dataset).switch_step == switch_step


@pytest.mark.parametrize("context", [1, pytest.param(2, marks=needs_eight_devices)])
def test_a_run_over_buckets_resumes_exactly(root, mixed, tmp_path, context):
    mesh = {"mesh__context": context, "parallel__strategy": "sequence", "parallel__replan_every": 7}
    config = wan_config(root, **mixed | {"data__validation_share": 0.2}, **mesh, sparsity__profile_every_sparse=3)
    train(config, tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    for later in range(6, 11):
        shutil.rmtree(tmp_path / "broken" / "checkpoints" / str(later))
    train(config, tmp_path / "broken")
    assert results(tmp_path / "broken") == results(tmp_path / "whole")
    np.testing.assert_equal(weights_of(tmp_path / "broken"), weights_of(tmp_path / "whole"))

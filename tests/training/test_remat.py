"""`model.remat=auto` keeps what there is room for, and no policy changes what a step computes."""

import pytest

from sparsereel.engine.network import Network
from sparsereel.errors import InputError
from sparsereel.experiments.command_line import load_config
from sparsereel.model.config import REMAT_POLICIES
from sparsereel.planning import remat
from sparsereel.planning.remat import with_remat
from sparsereel.planning.resources import attention_at, device_memory
from tests.training.setups import shaken_parameters, smoke

WAN = load_config("wan_1_3b", [])


def peak(config):
    return device_memory(config, attention_at(config, 0.999)).peak


def test_more_memory_never_keeps_less_and_what_is_chosen_fits():
    chosen = {gb: with_remat(WAN, gb * 1e9) for gb in range(26, 80, 3)}
    ranks = [[list(REMAT_POLICIES).index(policy) for policy in config.remat] for config in chosen.values()]
    assert list(map(sum, ranks)) == sorted(map(sum, ranks))
    assert {rank for own in ranks for rank in own} == {0, 1, 2, 3}
    assert all(peak(config) <= gb * 1e9 for gb, config in chosen.items())
    assert {len(set(own)) for own in ranks} == {1, 2}  # so at most two blocks compile


def test_a_model_too_large_for_any_policy_takes_the_leanest():
    assert set(with_remat(WAN, 1e9).remat) == {"inputs"}


@pytest.mark.parametrize(
    ("changes", "is_shared"), [({}, True), ({"predictor.kind": "oracle"}, False)], ids=["shared", "guessed"]
)
def test_it_keeps_only_attentions_results_where_the_estimate_cannot_be_relied_on(changes, is_shared):
    assert set(with_remat(WAN.changed(changes), 1e12, is_shared=is_shared).remat) == {"attention"}


@pytest.mark.parametrize("kind", ["deformable", "matched"])
def test_a_kind_with_weights_and_a_known_cost_keeps_its_products_too(kind):
    assert set(with_remat(WAN.changed({"attention.kind": kind}), 1e12).remat) == {"products"}


def test_a_named_policy_stands_and_streaming_keeps_only_inputs():
    assert set(with_remat(WAN.changed({"model.remat": "products"}), 1e9).remat) == {"products"}
    assert set(with_remat(WAN.changed({"offload.mode": "stream"}), 1e12).remat) == {"inputs"}


def test_each_layer_runs_under_its_own_policy():
    network = Network(smoke(model__remat="inputs, products"))
    parameters = shaken_parameters(network)
    assert [network.layer(parameters, layer)[0].remat for layer in range(4)] == ["inputs", "products"] * 2


@pytest.mark.parametrize(("host_bytes", "policy"), [(1e12, "products"), (1e6, "inputs")])
def test_a_run_resolves_it_for_its_own_machine(monkeypatch, host_bytes, policy):
    network = Network(smoke())
    if network.mesh.devices.devices.flat[0].platform != "cpu":
        pytest.skip("a GPU's own memory decides")
    monkeypatch.setattr(remat, "host_memory", lambda shared: host_bytes)
    assert set(remat.with_remat_here(smoke()).remat) == {policy}


@pytest.mark.parametrize(
    ("value", "message"),
    [("all", "must be auto, or"), ("auto,inputs", "must be auto, or"), ("inputs," * 4 + "inputs", "lists 5 layers")],
)
def test_a_bad_value_is_named(value, message):
    with pytest.raises(InputError, match=message):
        smoke(model__remat=value)

"""The settings that XLA is given before it starts."""

import os
import subprocess

import pytest

from sparsereel.experiments.command_line import load_config
from sparsereel.launch.environment import configure_xla, gpu_bytes, size_memory
from sparsereel.planning.resources import needs
from tests.gpu_compiler import needs_linux, run_python

HIDE_LATENCY = "--xla_gpu_enable_latency_hiding_scheduler"


@pytest.mark.parametrize(("given", "expected"), [("", "true"), (f"{HIDE_LATENCY}=false", "false")])
def test_latency_is_hidden_on_every_gpu_unless_the_user_says_otherwise(monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": given})
    configure_xla()
    assert [flag for flag in os.environ["XLA_FLAGS"].split() if HIDE_LATENCY in flag] == [f"{HIDE_LATENCY}={expected}"]


# Compiles a tile exchange and a sort for four GPUs of an A100's compute capability, and prints their order.
OVERLAP_ON_AMPERE = r"""
import functools, pathlib, re
from sparsereel.launch.environment import configure_xla
configure_xla()
import jax, numpy as np
from jax.experimental import topologies
from sparsereel.experiments import benchmarks
from sparsereel.parallel import ragged
from sparsereel.parallel.groups import CONTEXT
from sparsereel.parallel.plan import Split
from sparsereel.parallel.tile_exchange import TileExchange
from sparsereel.parallel.two_part_attention import _overlapped
hopper = pathlib.Path(benchmarks.__file__).with_name("h100.txtpb").read_text()
ampere = re.sub(r"major: 9\s+feature_extension: \w+", "major: 8", hopper)
assert ampere != hopper
devices = topologies.get_topology_desc("a100", "cuda", target_config=ampere, topology="1x1x4").devices
mesh, spec = jax.sharding.Mesh(np.array(devices), (CONTEXT,)), jax.P(CONTEXT)

@functools.partial(jax.jit, compiler_options=ragged.COMPILER_OPTIONS)
@jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
def step(x, tiles, sizes):
    exchange = TileExchange(Split(1, 4, 1), None, None, sizes, sizes)
    return _overlapped(jax.named_scope("own_keys")(jax.numpy.sort), lambda got, _: 2 * got, x, None, exchange, tiles)

array = jax.ShapeDtypeStruct((3072, 1024), "bfloat16", sharding=jax.NamedSharding(mesh, spec))
sizes = jax.ShapeDtypeStruct((16,), "int32", sharding=array.sharding)
program = step.lower(array, array, sizes).compile().as_text()
for line in program[program.index("\nENTRY") :].splitlines():
    if edge := re.search(r" [a-z-]+-(start|done)\(", line):
        print(edge[1])
    elif "/own_keys/" in line and re.search(r" (sort|custom-call|fusion)\(", line):
        print("work")
"""


@needs_linux
def test_work_overlaps_the_exchange_on_an_a100():
    assert run_python("-c", OVERLAP_ON_AMPERE).split() == ["start", "work", "done"]


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({}, 81559),
        ({"CUDA_VISIBLE_DEVICES": "1"}, 24564),
        ({"CUDA_VISIBLE_DEVICES": "1,2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, 81559),
        ({"CUDA_VISIBLE_DEVICES": "GPU-ab12"}, 24564),
    ],
)
def test_a_display_card_does_not_set_the_gpus_size(monkeypatch, variables, mebibytes):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(
        subprocess, "check_output", lambda query, **_: "24564" if "--id=GPU-ab12" in query else "4096\n81559\n24564\n"
    )
    assert gpu_bytes() == mebibytes * 2**20


@pytest.mark.parametrize(("side", "allocator"), [(2048, "cuda_async"), (512, None)])
def test_a_block_that_takes_most_of_the_gpu_gets_an_allocator_that_does_not_fragment(monkeypatch, side, allocator):
    config = load_config("dsv_2_7b", []).changed({"data.frames": 125, "data.height": side, "data.width": side})
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "81559")
    size_memory(needs(config))
    assert os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") == allocator

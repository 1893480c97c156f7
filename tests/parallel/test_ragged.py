"""What the ragged collective is told on a GPU, and the options that its programs are compiled with."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparsereel.compiler_options import JitWithOptions
from sparsereel.parallel import ragged
from sparsereel.parallel.groups import CONTEXT, Group
from tests.training.setups import needs_eight_devices

ROOM = 3


def swap_program(ranks, swap):
    mesh, rows = jax.sharding.Mesh(np.array(jax.devices()[: ranks.size]), (CONTEXT,)), jax.P(CONTEXT)

    def on_device(*own):
        return jax.tree.map(lambda x: x[None], swap(Group(ranks), *(x[0] for x in own)))

    return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False))


@needs_eight_devices
@pytest.mark.parametrize("ranks", [np.arange(2)[None], np.arange(3)[None], np.arange(8).reshape(4, 2).T], ids=str)
def test_a_gpus_offsets_and_sizes_move_the_rows_that_a_cpu_does(ranks, monkeypatch):
    rng, members = np.random.default_rng(1), ranks.shape[1]
    buffers = rng.random((ranks.size, (members - 1) * ROOM), np.float32) + 1
    sent, received = np.zeros((2, ranks.size, members), np.int32)
    for group in ranks:
        sent[group] = rng.integers(ROOM + 1, size=(members, members)) * ~np.eye(members, dtype=bool)
        received[group] = sent[group].T
    on_a_cpu = swap_program(ranks, ragged.ragged_swap)(buffers, sent, received)

    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, cuda, default: cuda(x))
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", lambda operand, output, *layout, **_: layout)
    starts, sizes, destinations, expected = jax.device_get(
        swap_program(ranks, ragged.ragged_swap)(buffers, sent, received)
    )
    moved = np.zeros_like(buffers)
    for group in ranks:
        for a, b in np.ndindex(members, members):
            start, size, destination = (x[group[a], b] for x in (starts, sizes, destinations))
            assert size == expected[group[b], a]
            moved[group[b], destination : destination + size] = buffers[group[a], start : start + size]
    np.testing.assert_array_equal(moved, on_a_cpu)
    assert np.count_nonzero(moved) == sent.sum() > 0


@needs_eight_devices
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_only_a_gpu_gets_the_ragged_collective(platform):
    sizes = np.zeros((2, 2), np.int32)
    traced = swap_program(np.arange(2)[None], ragged.ragged_swap).trace(np.zeros((2, ROOM), np.float32), sizes, sizes)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("@ragged_all_to_all" in text) == ("stablehlo.all_to_all" not in text) == (platform == "cuda")


def test_options_reach_the_outermost_program_alone():
    unknown = JitWithOptions(jnp.sin, {"no_such_option": True})
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        unknown(np.float32(1))
    assert jax.jit(lambda x: unknown(x))(np.float32(0)) == 0

"""A sequence group's lists are one device's, however it divides the heads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from pallas_kernels import TILE
from pallas_kernels.lowrank_topk.api import lowrank_topk
from sparsereel.parallel.groups import CONTEXT, Group
from sparsereel.parallel.shared_top_k import select_in_group, selecting_degree
from tests.training.setups import needs_eight_devices

TILES, TOKENS = 16, 14 * TILE + 5


@needs_eight_devices
@pytest.mark.parametrize(("groups", "heads", "degree"), [(1, 7, 8), (1, 3, 4), (2, 2, 2), (2, 1, 1)])
def test_the_lists_are_one_devices_even_among_ties(groups, heads, degree):
    rng, ranks = np.random.default_rng(0), np.arange(8).reshape(-1, groups).T
    assert selecting_degree(heads, ranks.shape[1]) == degree
    q = rng.normal(size=(2, TILES, heads, 4)).astype(np.float32)
    k = rng.normal(size=(2, 4, 1, heads, 4)).astype(np.float32)[:, rng.integers(4, size=TILES)].repeat(TILE, axis=2)
    tiles, budgets = rng.permutation(TILES).reshape(ranks.shape[1], -1), rng.integers(1, 7, heads)
    select = functools.partial(lowrank_topk, slots=6, backend="xla")

    def on_device(own):
        keys = jnp.asarray(k)[:, own].reshape(2, -1, heads, 4)
        return select_in_group(select, jnp.asarray(q)[:, own], keys, jnp.asarray(budgets), Group(ranks), tiles, TOKENS)

    held, mesh = tiles.repeat(groups, axis=0).ravel(), Mesh(np.array(jax.devices("cpu")[:8]), (CONTEXT,))
    specs = {"in_specs": PartitionSpec(CONTEXT), "out_specs": PartitionSpec(None, None, CONTEXT)}
    found = jax.jit(jax.shard_map(on_device, mesh=mesh, check_vma=False, **specs))(held)
    for own, whole in zip(found, select(q, k.reshape(2, -1, heads, 4)[:, :TOKENS], budgets), strict=True):
        np.testing.assert_array_equal(own, whole[:, :, held])

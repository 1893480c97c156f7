"""The kernels inside `shard_map`, with the exchange and the merge, on however few devices there are."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_batching import sequential_vmap
from jax.sharding import Mesh, PartitionSpec

from pallas_kernels.sparse_attention import api
from sparsereel.parallel import ragged
from sparsereel.parallel.attention import ParallelAttention
from sparsereel.parallel.groups import CONTEXT, DATA
from sparsereel.parallel.mesh_shards import TileShard
from sparsereel.parallel.plan import Split
from sparsereel.parallel.two_part_attention import merge
from sparsereel.sparsity import rules
from sparsereel.sparsity.attention import SparseOptions, listed_attention
from sparsereel.sparsity.learned import RotaryRule
from sparsereel.sparsity.predictor import Predictor
from sparsereel.sparsity.rules import AttentionInputs, SelectionContext
from sparsereel.sparsity.shard import WHOLE

TOKENS, HEADS, MEMBERS = 1300, 3, 4
PLACEMENT = np.array([7, 0, 11, 3, 9, 5, 1, 10, 4, 8, 2, 6], np.int32).reshape(MEMBERS, -1)


@pytest.fixture
def members_take_turns(monkeypatch):
    """The members of the context axis are lanes of a `vmap`, and each calls a kernel as a device of its own would."""
    forward, backward, select = api._forward, api._backward, rules.lowrank_topk
    monkeypatch.setattr(api, "_attention", lambda *a: sequential_vmap(lambda *x: forward(*x, a[-1]))(*a[:-1]))
    monkeypatch.setattr(api, "_backward", lambda options, *a: sequential_vmap(functools.partial(backward, options))(*a))
    monkeypatch.setattr(rules, "lowrank_topk", lambda *a, **k: sequential_vmap(functools.partial(select, **k))(*a))

    def between_lanes(buffer, cuda, default):
        """A ragged collective cannot run there. As on a GPU, the rows that are not sent hold anything."""
        return jnp.where(default(jnp.ones_like(buffer)), default(buffer), jnp.nan)

    monkeypatch.setattr(ragged, "lax", types.SimpleNamespace(**vars(jax.lax) | {"platform_dependent": between_lanes}))
    return monkeypatch


def both_ways(backend, dim, granule):
    """The output and gradients from four members, and from one, as programs; and their inputs."""
    rng, granules = np.random.default_rng(0), -(-TOKENS // granule)
    q, k, v, d_out = rng.standard_normal((4, 2, TOKENS, HEADS, dim), np.float32).astype(jnp.bfloat16)
    projection = np.broadcast_to(np.eye(dim, 16, dtype=np.float32), (HEADS, dim, 16))  # exact, so no near-tie flips

    def predictor(shard):
        budgets = jnp.array([1, granules // 3, granules])
        context = SelectionContext(budgets=budgets, slots=granules, granule=granule, backend=backend, shard=shard)
        return Predictor(RotaryRule(16), {"query": projection, "key": projection}, context)

    plan, split = SparseOptions(backend, granule, granules), Split(1, MEMBERS, HEADS)

    def differentiate(attend, q, k, v, d_out):
        out, pullback = jax.vjp(lambda q, k, v: attend(AttentionInputs(q, k, v, v)), q, k, v)
        return out, *pullback(d_out)

    def on_device(*tensors):
        def member(_):
            shard = TileShard(TOKENS, jnp.asarray(PLACEMENT))
            parallel = ParallelAttention.create(shard, split, jnp.arange(HEADS))
            results = differentiate(
                lambda x: parallel.predicted(x, predictor(shard), plan)[0], *map(shard.part, tensors)
            )
            return list(map(shard.whole, results))

        return [x[0] for x in jax.vmap(member, axis_name=CONTEXT)(jnp.arange(MEMBERS))]

    mesh, whole = Mesh(np.array(jax.devices()[:1]), (DATA,)), PartitionSpec()
    shared = jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    alone = functools.partial(differentiate, lambda x: listed_attention(*x[:3], predictor(WHOLE).select(x)[0], plan))
    return jax.jit(shared), jax.jit(alone), (q, k, v, d_out)


ON_A_GPU = [("hopper", 128, 128), ("hopper", 64, 16), ("triton", 128, 128)]


@pytest.mark.parametrize(
    "case", [("xla", 16, 128), *(pytest.param(case, marks=pytest.mark.gpu) for case in ON_A_GPU)], ids=str
)
def test_local_and_remote_parts_add_up_to_the_whole(members_take_turns, case):
    shared, alone, inputs = both_ways(*case)
    got = shared(*inputs)
    members_take_turns.undo()
    for a, b in zip(*(np.asarray(x, np.float32) for x in (got, alone(*inputs))), strict=True):
        assert np.linalg.norm(a - b) < 2**-7 * np.linalg.norm(b)


def test_the_hopper_kernels_lower_inside_shard_map(members_take_turns):
    shared, _, inputs = both_ways("hopper", 128, 128)
    text = shared.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 5  # selection, and each part forward and backward


def test_merging_empty_parts():
    out, none = np.full((1, 1, 1, 2), 3, np.float32), (np.zeros((1, 1, 1, 2), np.float32), np.full((1, 1, 1), -np.inf))
    some = out, np.full((1, 1, 1), -120.0)
    for first, second, expected in ((some, none, some), (none, some, some), (none, none, none)):
        jax.tree.map(np.testing.assert_array_equal, merge(first, second), expected)

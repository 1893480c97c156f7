"""What must hold at any size, on seeded random cases."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import TILE
from pallas_kernels.sparse_attention.readers import find_readers
from pallas_kernels.sparse_attention.selection import Selection
from sparsereel.geometry.token_order import from_tokens, to_tokens, token_positions
from sparsereel.parallel.balance import assign_heads
from sparsereel.parallel.groups import CONTEXT, Group
from sparsereel.parallel.head_exchange import HeadExchange
from sparsereel.parallel.plan import Split
from sparsereel.parallel.tile_exchange import TileExchange
from tests.kernels.test_lowrank_topk import assert_best, select
from tests.training.setups import needs_eight_devices

# Each compiles, so most wait for the full suite.
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]


def generators(count):
    return map(np.random.default_rng, range(count))


def on_members(function, members, *arrays):
    """Row m of each array goes to device m."""
    mesh, rows = jax.sharding.Mesh(np.array(jax.devices()[:members]), (CONTEXT,)), jax.P(CONTEXT)

    def member(*own):
        return jax.tree.map(lambda x: x[None], function(*(x[0] for x in own)))

    return jax.device_get(
        jax.jit(jax.shard_map(member, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False))(*arrays)
    )


def test_the_token_order_is_a_permutation_that_keeps_each_patch_whole():
    for rng in generators(60):
        grid, patch = (tuple(rng.integers(1, most, 3).tolist()) for most in (20, 4))
        video = rng.integers(1000, size=(1, *np.multiply(grid, patch), 2))
        positions, tokens = token_positions(grid), to_tokens(video, patch)
        assert sorted(map(tuple, positions)) == list(np.ndindex(grid))
        corner = positions[token := rng.integers(len(positions))] * patch
        np.testing.assert_array_equal(tokens[0, token], video[0][*map(slice, corner, corner + patch)].ravel())
        np.testing.assert_array_equal(from_tokens(tokens, grid, patch), video)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_readers_are_the_transposed_selection(seed):
    rng = np.random.default_rng(seed)
    granule, keys, tiles = int(rng.choice([16, 32, 64, 128])), int(rng.integers(1, 900)), int(rng.integers(1, 9))
    granules, pieces = -(-keys // granule), TILE // granule
    shape = (2, 8, tiles)
    indices = rng.random((*shape, granules)).argsort(-1)[..., : rng.integers(1, granules + 1)].astype(np.int32)
    counts = rng.integers(indices.shape[-1] + 1, size=shape, dtype=np.int32)
    readers = jax.device_get(
        jax.jit(find_readers, static_argnums=(1, 2))(Selection(indices, counts, None), keys, granule)
    )
    listed = [(*row, index) for row in np.ndindex(shape) for index in indices[row][: counts[row]]]
    found = [
        (item, head, readers.tiles[item, head, key_tile, slot], key_tile * pieces + piece)
        for item, head, key_tile in np.ndindex(readers.counts.shape)
        for slot, piece in np.ndindex(readers.counts[item, head, key_tile], pieces)
        if pieces == 1 or readers.granule_bits[item, head, key_tile, slot] >> piece & 1
    ]
    assert sorted(found) == sorted(listed)


@pytest.mark.parametrize("seed", SEEDS)
def test_top_k_keeps_the_best_at_any_size(seed):
    rng = np.random.default_rng(seed)
    granule, tokens, rank = int(rng.choice([1, 16, 64, 128])), int(rng.integers(1, 900)), int(rng.integers(1, 33))
    slots = int(rng.integers(1, -(-tokens // granule) + 1))
    # Few values, so that there are ties.
    q_low, k_low = (rng.integers(-2, 3, (2, rows, 5, rank)).astype(np.float32) for rows in (-(-tokens // TILE), tokens))
    budgets = rng.integers(1, slots + 1, 5)
    assert_best(select(q_low, k_low, budgets, "xla", slots, granule), q_low, k_low, budgets, granule)


def test_each_head_gets_one_device_and_no_move_or_swap_would_help():
    for rng in generators(200):
        costs, devices = rng.integers(0, rng.choice([3, 100]), rng.integers(1, 17)), int(rng.integers(1, 9))
        slots = -(-len(costs) // devices) + int(rng.integers(3))
        hands = assign_heads(costs.tolist(), devices, slots)
        assert sorted(itertools.chain(*hands)) == list(range(len(costs))) and max(map(len, hands)) <= slots
        for busy, idle in itertools.permutations(hands, 2):
            gap, returns = costs[busy].sum() - costs[idle].sum(), [*costs[idle], *[0] * (len(idle) < slots)]
            assert not any(0 < given - taken < gap for given in costs[busy] for taken in returns)


@needs_eight_devices
@pytest.mark.parametrize("seed", SEEDS)
def test_the_head_exchange_gives_each_member_all_of_its_heads_and_takes_them_back(seed):
    rng = np.random.default_rng(seed)
    members, heads = int(rng.integers(2, 9)), int(rng.integers(1, 13))
    slots = -(-heads // members) + int(rng.integers(2))
    places = rng.permutation(members * slots)[:heads]
    x = rng.standard_normal((members, 2, 3, heads, 2), np.float32)
    exchange = HeadExchange(Group(np.arange(members)[None]), slots, jnp.asarray(places))
    held, back = on_members(lambda x: (spread := exchange.spread(x), exchange.collect(spread)), members, x)
    for head, (member, slot) in enumerate(zip(*divmod(places, slots), strict=True)):
        np.testing.assert_array_equal(held[member, :, :, slot], np.concatenate(x[..., head, :], axis=1))
    np.testing.assert_array_equal(back, x)


@needs_eight_devices
@pytest.mark.parametrize("seed", SEEDS)
def test_the_tile_exchange_sends_and_delivers_just_what_was_asked_for(seed):
    rng = np.random.default_rng(seed)
    members, batch, heads, own = (int(rng.integers(low, high)) for low, high in ((2, 9), (1, 3), (1, 4), (1, 4)))
    keys = rng.standard_normal((members, batch, own * TILE, heads, 2), np.float32)
    wanted = rng.random((members, batch, heads, members * own)) < rng.uniform(0.2, 1)
    wanted &= np.arange(members * own) // own != np.arange(members)[:, None, None, None]

    def member(wanted, k):
        exchange = TileExchange.request(wanted, Split(1, members, heads))
        return *exchange.unpack(exchange.send(exchange.pack(k, -k)), k), exchange.sent

    k, v, sent = on_members(member, members, wanted, keys)
    np.testing.assert_array_equal(v, -k)
    np.testing.assert_array_equal(sent.T, wanted.reshape(members, -1, members, own).sum(axis=(1, 3)))
    for member in range(members):
        fetched = np.concatenate(keys, axis=1) * wanted[member].repeat(TILE, -1).swapaxes(1, 2)[..., None]
        np.testing.assert_array_equal(k[member], np.delete(fetched, own * TILE * member + np.arange(own * TILE), 1))

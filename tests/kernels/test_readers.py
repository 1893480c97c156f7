"""The order in which key tiles are worked on."""

import heapq

import numpy as np
import pytest

from pallas_kernels.sparse_attention.readers import make_schedule


def finishing_time(lengths, lanes=132):
    idle_at = [0] * lanes
    for length in lengths:
        heapq.heapreplace(idle_at, idle_at[0] + length)
    return max(idle_at)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 5), (8, 40, 4096)])
@pytest.mark.parametrize("longest", [0, 1000])
def test_every_key_tile_gets_one_program_that_starts_inside_its_list(shape, longest):
    counts = np.random.default_rng(0).integers(longest + 1, size=shape, dtype=np.int32)
    order, first_slots = make_schedule(counts)
    np.testing.assert_array_equal(np.sort(order), np.arange(counts.size))
    assert (first_slots >= 0).all() and (first_slots <= counts).all()


def test_uneven_lists_go_by_length_from_their_first_slot_and_even_ones_join_the_running_programs():
    rng = np.random.default_rng(0)
    counts = np.stack([rng.integers(90, 110, 1024), rng.integers(0, 100, 1024)]).astype(np.int32)[None]
    order, first_slots = map(np.asarray, make_schedule(counts))
    even, uneven = order[order < 1024], order[order >= 1024]
    np.testing.assert_array_equal(even, np.arange(1024))
    np.testing.assert_allclose(first_slots[0, 0] / counts[0, 0], even / 132 % 1, atol=0.02)
    assert (np.diff(counts.ravel()[uneven]) <= 0).all() and not first_slots[0, 1].any()


def test_long_lists_do_not_finish_last_and_the_others_keep_their_order():
    counts = np.full((1, 12, 256), 20, np.int32)
    counts[..., 41::42] = 256
    lengths, order = counts.ravel(), np.asarray(make_schedule(counts).order)
    ideal = lengths.sum() / 132
    assert finishing_time(lengths) > 1.3 * ideal and finishing_time(lengths[order]) < 1.05 * ideal
    assert (np.diff(order[lengths[order] == 20]) > 0).all()

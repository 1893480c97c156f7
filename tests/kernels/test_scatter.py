import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from pallas_kernels.scatter import scatter
from pallas_kernels.sparse_attention.readers import find_readers
from pallas_kernels.sparse_attention.selection import Selection


def in_range(function):
    error, result = checkify.checkify(function, checkify.index_checks)()
    error.throw()
    return result


def test_places_past_the_end_are_left_out():
    got = in_range(lambda: scatter(jnp.array([[1, 2, 3], [4, 5, 6]]), jnp.array([[1, 2, 9], [2, 0, 2]]), 2, fill=-1))
    np.testing.assert_array_equal(got, [[-1, 1], [5, -1]])


def test_unused_slots_make_no_readers():
    selection = Selection(jnp.array([[[[1, 77]], [[0, -5]]]]), jnp.array([[[1], [1]]]), None)
    np.testing.assert_array_equal(in_range(lambda: find_readers(selection, 256, 128)).counts, [[[0, 1], [1, 0]]])

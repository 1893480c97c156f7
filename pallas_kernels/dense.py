"""Computes dense attention, with cuDNN wherever it can run, and with XLA in linear memory elsewhere."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import TILE, block_sparse_attention
from pallas_kernels.backends import compute_capability, count_multiprocessors
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tiles import count_runs, pad_to_multiple

_MOST_PIECES = 16
_START_COST = 4  # of a program and its copy of the keys, in query tiles that it could have read meanwhile
_logger = logging.getLogger(__name__)


def dense_backend(head_dim: int, dtype: jnp.dtype) -> str:
    """Returns "cudnn" or "xla", whichever runs dense attention here, and logs the choice once."""
    return _choose_backend(head_dim, dtype, compute_capability())


@functools.cache
def _choose_backend(head_dim: int, dtype: jnp.dtype, capability: float) -> str:
    fits = head_dim % 8 == 0 and head_dim <= (256 if capability == 9 else 128)
    backend = "cudnn" if capability >= 8 and fits and dtype in (jnp.bfloat16, jnp.float16) else "xla"
    _logger.info("dense attention uses %s (%s, head size %d)", backend, dtype, head_dim)
    return backend


def dense_attention(
    q: Float[Array, "B N H D"], k: Float[Array, "B M H D"], v: Float[Array, "B M H D"]
) -> Float[Array, "B N H D"]:
    if dense_backend(q.shape[-1], q.dtype) == "cudnn":
        return _cudnn_attention(q, k, v)
    rows, key_tiles = (q.shape[0], q.shape[2], count_runs(q.shape[1])), count_runs(k.shape[1])
    every_tile = jnp.broadcast_to(jnp.arange(key_tiles), (*rows, key_tiles))
    return block_sparse_attention(q, k, v, every_tile, jnp.full(rows, key_tiles), backend="xla")


def text_attention(
    q: Float[Array, "B N H D"], k: Float[Array, "B L H D"], v: Float[Array, "B L H D"]
) -> Float[Array, "B N H D"]:
    """Computes dense attention to few keys, without padding a short caption to a whole tile."""
    if dense_backend(q.shape[-1], q.dtype) == "cudnn":
        # cuDNN's backward pass has a program for each tile of keys, so a few keys would leave most of the GPU idle.
        pieces = _count_pieces(len(q) * q.shape[2] * count_runs(k.shape[1]), q.shape[1])
        by_piece = q.reshape(len(q) * pieces, -1, *q.shape[2:])
        return _cudnn_attention(by_piece, k.repeat(pieces, axis=0), v.repeat(pieces, axis=0)).reshape(q.shape)
    if k.shape[1] >= TILE:
        return dense_attention(q, k, v)
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(q, k, v, implementation="xla")


def saves_cudnn_forward(primitive: Any, *_: Any, **__: Any) -> bool:
    """Tells `jax.checkpoint`, as a policy, to save all that cuDNN's forward kernel returns.

    Saving its output by name is not enough, since the softmax statistics would make it run again.
    """
    return primitive.name.startswith("dot_product_attention_fwd")


def _count_pieces(programs: int, queries: int) -> int:
    """Returns the number of equal pieces of the queries with which cuDNN's backward programs end soonest."""

    def duration(pieces: int) -> int:
        return count_runs(programs * pieces, count_multiprocessors()) * (count_runs(queries // pieces) + _START_COST)

    return min([1, *(pieces for pieces in range(2, _MOST_PIECES + 1) if queries % (2 * pieces) == 0)], key=duration)


def _cudnn_attention(q: Array, k: Array, v: Array) -> Array:
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    if queries % 2 == keys % 2 == 0:
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")
    # cuDNN's backward pass refuses odd lengths.
    q, k, v = (pad_to_multiple(x, 2, axis=1) for x in (q, k, v))
    key_lengths = jnp.full((batch,), keys, jnp.int32)
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=key_lengths, implementation="cudnn")[:, :queries]

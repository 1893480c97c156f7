"""Runs the Hopper backward pass, as one fused kernel where it can, and otherwise as two that sum in a fixed order."""

import jax
import jax.numpy as jnp

from pallas_kernels import hopper_ops
from pallas_kernels.sparse_attention.backward_inputs import BackwardInputs, Gradients
from pallas_kernels.sparse_attention.hopper.dkv import key_gradients
from pallas_kernels.sparse_attention.hopper.dq import query_gradients
from pallas_kernels.sparse_attention.hopper.fused_dq import FUSED_HEAD_SIZE
from pallas_kernels.sparse_attention.hopper.pipeline import align_tokens
from pallas_kernels.sparse_attention.pooled_keys import PooledCopies, PooledKeys
from pallas_kernels.sparse_attention.readers import find_readers
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import TILE, count_runs, run_lengths
from pallas_kernels.varying import varying_axes


def backward(
    inputs: BackwardInputs,
    selection: Selection,
    pooled: PooledKeys | None,
    granule: int,
    temperature: float,
    deterministic: bool,
    pools_own_tiles: bool,
) -> Gradients:
    """Returns the gradients. With `pools_own_tiles`, the pooled keys' are already passed back into dK and dV."""
    queries, keys = inputs.q.shape[1], inputs.k.shape[1]
    q, k, v, d_out = (align_tokens(x) for x in (inputs.q, inputs.k, inputs.v, inputs.d_out))
    inputs = inputs.for_gpu()._replace(q=q, k=k, v=v, d_out=d_out)
    # Under finer granules the key-major kernel also visits keys that a reader skips, so dQ is cheaper apart.
    fused = not deterministic and granule == TILE and inputs.q.shape[-1] == FUSED_HEAD_SIZE
    if varying_axes(inputs.q) and jax.__version_info__ < (0, 12, 1):
        fused = False  # older versions refuse that kernel's `warp_map` under `shard_map`'s `check_vma`
    readers = find_readers(selection, keys, granule)
    padded = None if pooled is None else pooled.for_gpu(temperature)
    copies = None if padded is None else PooledCopies.of(padded)
    key_tiles = count_runs(keys)
    writers = key_tiles if copies is None else key_tiles + count_runs(copies.k.shape[1])
    dq_sum = hopper_ops.SharedSum(q.shape, writers) if fused else None

    d_pooled = added = None
    if pooled is not None and padded is not None and copies is not None:
        copied = inputs._replace(k=copies.k, v=copies.v)
        by_copy = key_gradients(copied, copies.readers, temperature, dq_sum, padded.bias, first_writer=key_tiles)
        d_pooled = tuple(copies.summed(x, pooled.k.shape[1]) for x in by_copy)
        if pools_own_tiles:
            added, d_pooled = tuple(x.astype(jnp.float32) / run_lengths(keys)[:, None, None] for x in d_pooled), None
    dk, dv = key_gradients(inputs, readers, temperature, dq_sum, added=added)
    if dq_sum is None:
        dq = query_gradients(inputs, selection, padded, granule, temperature)
    else:
        dq = (dq_sum.result() / temperature).astype(q.dtype)
    return Gradients(dq[:, :queries], dk[:, :keys], dv[:, :keys], d_pooled)

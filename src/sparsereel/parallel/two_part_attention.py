"""Attends to a device's own keys while the remote ones travel, and then to those.

Only the merged output is kept for the backward pass, which fetches the remote keys again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata

from pallas_kernels import ATTENTION_RESIDUALS
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.sparse_attention.api import attention_of_part, gradients_of_part
from pallas_kernels.sparse_attention.pooled_keys import PooledKeys
from sparsereel.parallel.tile_exchange import TileExchange
from sparsereel.sparsity.attention import SparseOptions
from sparsereel.sparsity.rules import Lists

type _Heads = Float[Array, "B N H D"]
type _Result = tuple[_Heads, Float[Array, "B N H"]]  # an output, and its log-sum-exp


class Part(NamedTuple):
    """Holds the lists into one set of keys, and the number of real keys in each granule (key block) of that set."""

    lists: Lists
    key_counts: Int[Array, " granules"]
    pooled: PooledKeys | None = None  # of the whole video, in at most one part


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def two_part_attention(
    options: SparseOptions, q: _Heads, k: _Heads, v: _Heads, local: Part, remote: Part, exchange: TileExchange
) -> _Result:
    """Returns the output and log-sum-exp of attention over the local keys and those that `exchange` fetches."""
    return _forward(options, q, k, v, local, remote, exchange)[0]


def attend_to_part(options: SparseOptions, q: _Heads, k: _Heads, v: _Heads, part: Part) -> _Result:
    return attention_of_part(
        q, k, v, *part.lists, key_counts=part.key_counts, pooled=part.pooled, **options.kernel_options
    )


def merge(first: _Result, second: _Result) -> _Result:
    """Returns attention over two sets of keys, from attention over each. Either or both may be empty."""
    (first_out, first_lse), (second_out, second_lse) = first, second
    lse = jnp.logaddexp(first_lse, second_lse)
    a, b = (jnp.exp(part - jnp.where(jnp.isneginf(lse), 0, lse))[..., None] for part in (first_lse, second_lse))
    return (a * first_out + b * second_out).astype(first_out.dtype), lse


def _forward(
    options: SparseOptions, q: _Heads, k: _Heads, v: _Heads, local: Part, remote: Part, exchange: TileExchange
) -> tuple[_Result, tuple[Any, ...]]:
    attend = functools.partial(attend_to_part, options, q)
    received, near = _send_during(functools.partial(attend, k, v), local, exchange, exchange.pack(k, v))
    far = attend(*exchange.unpack(received, k), remote)
    out, lse = (checkpoint_name(x, ATTENTION_RESIDUALS) for x in merge(near, far))
    return (out, lse), (q, k, v, local, remote, exchange, out, lse)


def _backward(options: SparseOptions, residuals: tuple[Any, ...], d_result: _Result) -> tuple[Any, ...]:
    q, k, v, local, remote, exchange, out, lse = residuals

    def differentiate(k: Array, v: Array, part: Part) -> tuple[Array, Array, Array, PooledKeys | None]:
        indices, counts = part.lists
        settings: dict[str, Any] = {"key_counts": part.key_counts, "pooled": part.pooled, **options.kernel_options}
        return gradients_of_part(q, k, v, indices, counts, (out, lse), d_result, **settings)

    buffer, to_own_keys = jax.vjp(exchange.pack, k, v)
    # The cotangent comes last, so the transfer must wait for it too, or it would be over before the kernel starts.
    buffer, d_result = lax.optimization_barrier((buffer, d_result))
    received, (*near, _) = _send_during(functools.partial(differentiate, k, v), local, exchange, buffer)
    (far_k, far_v), to_buffer = jax.vjp(lambda received: exchange.unpack(received, k), received)
    dq, *d_far_keys, d_pooled = differentiate(far_k, far_v, remote)
    far = dq, *to_own_keys(exchange.send(*to_buffer(tuple(d_far_keys)), back=True))
    d_remote = Part((None, None), None, d_pooled)  # type: ignore[arg-type]
    return *map(jnp.add, near, far), None, d_remote, None


def _send_during[T](work: Callable[[Part], T], part: Part, exchange: TileExchange, buffer: Array) -> tuple[Array, T]:
    """Runs `work(part)` while the buffer travels, and returns the received buffer and its result."""
    # XLA cannot tell how long a kernel takes. The barriers and the hint start this one right after the transfer.
    buffer, exchange, part = lax.optimization_barrier((buffer, exchange, part))
    with set_xla_metadata(scheduler_hint="force_delay"):
        done = work(part)
    return lax.optimization_barrier((exchange.send(buffer), done))


two_part_attention.defvjp(_forward, _backward)

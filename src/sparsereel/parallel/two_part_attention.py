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

    def remotely(received: Array, part: Part) -> _Result:
        return attend(*exchange.unpack(received, k), part)

    locally = functools.partial(attend, k, v)
    near, far = _overlapped(locally, remotely, local, remote, exchange, exchange.pack(k, v))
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

    def remotely(received: Array, part: Part) -> tuple[Array, Array, PooledKeys | None]:
        (far_k, far_v), to_buffer = jax.vjp(lambda received: exchange.unpack(received, k), received)
        dq, *d_far_keys, d_pooled = differentiate(far_k, far_v, part)
        return dq, to_buffer(tuple(d_far_keys))[0], d_pooled

    locally = functools.partial(differentiate, k, v)
    (*near, _), (dq, d_received, d_pooled) = _overlapped(locally, remotely, local, remote, exchange, buffer)
    far = dq, *to_own_keys(exchange.send(d_received, back=True))
    d_remote = Part((None, None), None, d_pooled)  # type: ignore[arg-type]
    return *map(jnp.add, near, far), None, d_remote, None


def _overlapped[Near, Far](
    on_own_keys: Callable[[Part], Near],
    on_received: Callable[[Array, Part], Far],
    local: Part,
    remote: Part,
    exchange: TileExchange,
    buffer: Array,
) -> tuple[Near, Far]:
    """Works on the local part while the buffer travels, and then on the remote part."""
    # XLA cannot tell how long a kernel takes, and keeps one collective in flight. The barriers tie the first kernel to
    # the transfer. XLA schedules from the end backwards, so what it delays comes first: the transfer's start comes
    # before that kernel, and the second kernel before any other collective, which would take the transfer's place.
    buffer, exchange, local, remote = lax.optimization_barrier((buffer, exchange, local, remote))
    with set_xla_metadata(scheduler_hint="force_delay_async", scheduler_delay_priority=1):
        received = exchange.send(buffer)
    received, near = lax.optimization_barrier((received, on_own_keys(local)))
    with set_xla_metadata(scheduler_hint="force_delay"):
        return near, on_received(received, remote)


two_part_attention.defvjp(_forward, _backward)

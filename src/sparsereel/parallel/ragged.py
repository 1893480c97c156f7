"""Implements an all-to-all in which only the filled rows of each buffer travel, so that spare room costs no bytes."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import xla_metadata_call

from pallas_kernels.shapes import Array, Int
from sparsereel.parallel.groups import CONTEXT, Group
from sparsereel.parallel.moves import move_rows

# Every program that calls `ragged_swap` needs these. XLA's own kernel then serves GPUs that share a process and can
# write to one another, and NCCL's sends serve all others, which XLA would otherwise refuse.
COMPILER_OPTIONS = {
    "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,
    "xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl": False,  # which needs NCCL's symmetric memory
}
# XLA schedules from the end of a program backwards, so what it delays comes first. It takes that hint only from a call
# on a stream. A group of collectives would not do: NCCL would hold back the offsets that XLA waits to read.
_START_FIRST: dict[str, Any] = {
    "_xla_stream_annotation": "collective",
    "inlineable": False,
    "scheduler_hint": "force_delay_async",
    "scheduler_delay_priority": 1,
}

type _ByMember = Int[Array, " members"]


def ragged_swap(group: Group, buffer: Array, sent: _ByMember, received: _ByMember) -> Array:
    """Sends member m the first `sent[m]` rows of its segment, and returns a buffer with `received[m]` rows from it.

    A buffer has an equal segment for each of `group.others`. The rest of each returned segment holds anything.
    """
    members, room = jnp.arange(group.size), len(buffer) // (group.size - 1)
    here = room * group.place_among_others(members, group.member)  # where each member's segment starts
    there = room * group.place_among_others(group.member, members)  # where this one's starts, in each member's buffer

    def on_gpus(buffer: Array) -> Array:
        layout, output = (here, sent, there, received), lax.empty(buffer.shape, buffer.dtype)
        send = functools.partial(lax.ragged_all_to_all, axis_name=CONTEXT, axis_index_groups=group.groups)
        return xla_metadata_call(send, **_START_FIRST)(buffer, output, *layout)

    def padded(buffer: Array) -> Array:
        """Gives the same rows on a CPU, which has no ragged collective, by sending whole segments."""
        rows, nowhere = jnp.arange(room), len(buffer)
        places = group.swap(jnp.where(rows < sent[:, None], there[:, None] + rows, nowhere))
        places = jnp.where(rows < received[:, None], places, nowhere)
        return move_rows(lax.collapse(group.swap(buffer[here[:, None] + rows]), 0, 2), places.ravel(), nowhere, 0)

    return lax.platform_dependent(buffer, cuda=on_gpus, default=padded)

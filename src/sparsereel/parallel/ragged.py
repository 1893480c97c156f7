"""Implements an all-to-all in which only the filled rows of each buffer travel, so that spare room costs no bytes."""

import jax.numpy as jnp
from jax import lax

from pallas_kernels.shapes import Array, Int
from sparsereel.parallel.groups import CONTEXT, Group
from sparsereel.parallel.moves import move_rows

# Every program that calls `ragged_swap` needs these, which make XLA use NCCL's sends. Its own kernels need GPUs that
# can write to one another's memory, and it would refuse any others. So every machine takes the same path.
COMPILER_OPTIONS = {
    "xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback": True,
    "xla_gpu_unsupported_use_ragged_all_to_all_one_shot_kernel": False,
    "xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl": False,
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
        # Never put this in a group of collectives. NCCL would hold back the offsets that XLA waits to read.
        layout, output = (here, sent, there, received), lax.empty(buffer.shape, buffer.dtype)
        return lax.ragged_all_to_all(buffer, output, *layout, axis_name=CONTEXT, axis_index_groups=group.groups)

    def padded(buffer: Array) -> Array:
        """Gives the same rows on a CPU, which has no ragged collective, by sending whole segments."""
        rows, nowhere = jnp.arange(room), len(buffer)
        places = group.swap(jnp.where(rows < sent[:, None], there[:, None] + rows, nowhere))
        places = jnp.where(rows < received[:, None], places, nowhere)
        return move_rows(lax.collapse(group.swap(buffer[here[:, None] + rows]), 0, 2), places.ravel(), nowhere, 0)

    return lax.platform_dependent(buffer, cuda=on_gpus, default=padded)

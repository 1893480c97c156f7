"""Attends to the keys that a predictor has chosen, and says what that costs and on which backend it runs."""

import math
from typing import Any, NamedTuple

import jax

from pallas_kernels import ATTENTION_RESIDUALS, block_sparse_attention
from pallas_kernels.backends import choose_backend
from pallas_kernels.dense import saves_cudnn_forward
from pallas_kernels.lowrank_topk import hopper as hopper_selection
from pallas_kernels.shapes import Array, Float
from pallas_kernels.sparse_attention.limits import unsupported_reasons
from pallas_kernels.sparse_attention.pooled_keys import PooledKeys, granule_means
from pallas_kernels.sparse_attention.selection import Selection
from pallas_kernels.tiles import TILE, count_runs, run_lengths, run_means
from sparsereel.sparsity import first_order
from sparsereel.sparsity.predictor import SELECTION
from sparsereel.sparsity.rules import Lists, selection_backend

type _Heads = Float[Array, "B N H D"]

_FEWEST_SLOTS, _MOST_HALVINGS = 256, 4
_KEYS_WORTH = 2  # the listed keys that the kernels read in the time of one pooled key, from docs/benchmarks.md
_FIRST_ORDER_KEYS = 900  # the same, for the first-order term's passes over memory, at any length
_PREDICTOR_KEYS = 2100  # the same, for selecting keys and training the predictor

# Remat policies. Each keeps the selection.
saves_selection = jax.checkpoint_policies.save_only_these_names(SELECTION)
saves_attention = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(ATTENTION_RESIDUALS, SELECTION), saves_cudnn_forward
)


class SparseOptions(NamedTuple):
    """Holds the static options of a layer's sparse attention."""

    backend: str
    granule: int
    slots: int
    deterministic: bool = False
    dropped_keys: str = "ignored"  # as in `sparsity.dropped_keys`

    @property
    def kernel_options(self) -> dict[str, Any]:
        return {"granule": self.granule, "backend": self.backend, "deterministic": self.deterministic}


def count_slots(granules: int, largest_budget: int) -> int:
    """Returns the lists' length. Short ones have a slot for every granule, and long ones take one of five sizes."""
    slots = granules
    for _ in range(_MOST_HALVINGS):
        half = count_runs(slots, 2)
        if half >= max(largest_budget, _FEWEST_SLOTS):
            slots = half
    return slots


def listed_attention(
    q: _Heads, k: _Heads, v: _Heads, lists: Lists, options: SparseOptions, gains: Float[Array, " H"] | float = 1
) -> _Heads:
    """Attends to a whole video's listed granules, and treats the others as `options.dropped_keys` says."""
    in_kernel = "ignored" if options.dropped_keys == "ignored" else "pooled"
    out, lse = block_sparse_attention(
        q, k, v, *lists, return_lse=True, dropped_keys=in_kernel, **options.kernel_options
    )
    if options.dropped_keys != "first_order":
        return out
    shares = gains * pooled_shares(q, k, lse, lists, options.granule)
    return first_order.corrected(out, q, k, v, shares, options.granule)


def pooled_shares(
    q: _Heads, k: _Heads, lse: Float[Array, "B N H"], lists: Lists, granule: int
) -> Float[Array, "B tiles H"]:
    """Returns the share of each query tile's attention that falls on the pooled keys of a whole video."""
    means = granule_means(k, granule, None)
    pooled = PooledKeys.of(means, means, run_lengths(k.shape[1], granule), Selection(*lists, key_counts=None))
    return first_order.pooled_shares(run_means(q, TILE), run_means(lse[..., None], TILE), pooled)


def pooled_keys_cost(granule: int) -> float:
    """Returns the density whose attention would take as long as the pooled keys do."""
    return _KEYS_WORTH / granule


def passes_cost(tokens: int, dropped_keys: str) -> float:
    """Returns the density whose attention would take a GPU as long as a sparse layer's passes over memory."""
    return (_PREDICTOR_KEYS + _FIRST_ORDER_KEYS * (dropped_keys == "first_order")) / tokens


def sparse_backend(requested: str, q: jax.ShapeDtypeStruct, rank: int, granule: int, most_density: float = 1) -> str:
    """Returns the backend that sparse attention will run on. It raises if a named one cannot select and attend."""
    tokens, granules = q.shape[1], count_runs(q.shape[1], granule)
    slots = count_slots(granules, math.ceil(most_density * granules))
    reasons = hopper_selection.unsupported_reasons((*q.shape[:3], rank), count_runs(tokens), slots, q.dtype, granule)
    choose_backend("lowrank_topk", selection_backend(requested), reasons)
    reasons = unsupported_reasons(q.shape, tokens, slots, q.dtype, granule)
    return choose_backend("block_sparse_attention", requested, reasons)

"""Attends to the keys that a predictor chooses."""

import math
from typing import Any, NamedTuple

import jax

from pallas_kernels import ATTENTION_RESIDUALS, block_sparse_attention
from pallas_kernels.backends import choose_backend
from pallas_kernels.dense import saves_cudnn_forward
from pallas_kernels.lowrank_topk import hopper as hopper_selection
from pallas_kernels.shapes import Array, Float
from pallas_kernels.sparse_attention.limits import unsupported_reasons
from pallas_kernels.tiles import count_runs
from sparsereel.sparsity import first_order
from sparsereel.sparsity.lists import ListCheck
from sparsereel.sparsity.predictor import SELECTION, Predictor
from sparsereel.sparsity.rules import AttentionInputs, selection_backend

_FEWEST_SLOTS, _MOST_HALVINGS = 256, 4
_KEYS_WORTH = 2  # the listed keys that the kernels read in the time of one pooled key, from docs/benchmarks.md
_FIRST_ORDER_KEYS = 900  # the same, for the first-order term's passes over memory, at any length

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


def predicted_attention(
    inputs: AttentionInputs, predictor: Predictor, options: SparseOptions
) -> tuple[Float[Array, "B N H D"], ListCheck | None]:
    """Selects each query tile's keys, and attends to those and to any pooled keys. It needs the whole video."""
    q, k, v, _ = inputs
    lists, check = predictor.select(inputs)
    settings = {"dropped_keys": in_kernel(options.dropped_keys), **options.kernel_options}
    out, lse = block_sparse_attention(q, k, v, *lists, return_lse=True, **settings)
    if options.dropped_keys == "first_order":
        out = first_order.corrected(out, lse, q, k, v, lists, options.granule)
    return out, check


def in_kernel(dropped_keys: str) -> str:
    """Returns what the attention kernel itself does with dropped keys. The first-order term is added after it."""
    return "ignored" if dropped_keys == "ignored" else "pooled"


def pooled_keys_cost(granule: int) -> float:
    """Returns the density whose attention would take as long as the pooled keys do."""
    return _KEYS_WORTH / granule


def first_order_cost(tokens: int) -> float:
    """Returns the density whose attention would take the GPU kernels as long as the first-order term takes."""
    return _FIRST_ORDER_KEYS / tokens


def sparse_backend(requested: str, q: jax.ShapeDtypeStruct, rank: int, granule: int, most_density: float = 1) -> str:
    """Returns the backend that sparse attention will run on. It raises if a named one cannot select and attend."""
    tokens, granules = q.shape[1], count_runs(q.shape[1], granule)
    slots = count_slots(granules, math.ceil(most_density * granules))
    reasons = hopper_selection.unsupported_reasons((*q.shape[:3], rank), count_runs(tokens), slots, q.dtype, granule)
    choose_backend("lowrank_topk", selection_backend(requested), reasons)
    reasons = unsupported_reasons(q.shape, tokens, slots, q.dtype, granule)
    return choose_backend("block_sparse_attention", requested, reasons)

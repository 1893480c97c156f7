"""Attention over the key tiles that a predictor chooses."""

from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels import ATTENTION_RESIDUALS, TILE, block_sparse_attention, lowrank_topk
from pallas_kernels.backends import choose_backend
from pallas_kernels.lowrank_topk import hopper as hopper_selection
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.sparse_attention import hopper_pipeline
from sparsereel.sparsity.dense import saves_cudnn_forward
from sparsereel.sparsity.inputs import AttentionInputs
from sparsereel.sparsity.predictor import Predictor

_SELECTION = "selection"

# A remat policy under which the backward pass repeats neither attention nor selection.
saves_attention = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(ATTENTION_RESIDUALS, _SELECTION), saves_cudnn_forward
)


class Selector(NamedTuple):
    """The data from which a layer chooses its key tiles."""

    predictor: Predictor
    budgets: Int[Array, " H"]


def predicted_attention(inputs: AttentionInputs, selector: Selector, backend: str) -> Float[Array, "B N H D"]:
    q_low, k_low = selector.predictor.project(jax.lax.stop_gradient(inputs))
    # A slot for every tile, so that no budget ever changes a shape.
    selection = lowrank_topk(q_low, k_low, selector.budgets, slots=q_low.shape[1], backend=backend)
    indices, counts = (checkpoint_name(x, _SELECTION) for x in selection)
    return block_sparse_attention(inputs.q, inputs.k, inputs.v, indices, counts, backend=backend)


def sparse_backend(requested: str, q: jax.ShapeDtypeStruct, rank: int) -> str:
    """The backend that `predicted_attention` will attend on. Raises now if a named one cannot serve both operators."""
    choose_backend("lowrank_topk", requested, hopper_selection.input_obstacle((*q.shape[:3], rank), q.dtype, TILE))
    return choose_backend("block_sparse_attention", requested, hopper_pipeline.input_obstacle(q.shape, q.dtype, TILE))

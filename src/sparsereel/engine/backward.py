"""Runs the backward pass, a layer at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from pallas_kernels.shapes import Array, Float
from sparsereel.engine import programs
from sparsereel.engine.layout import Layout
from sparsereel.engine.programs import BlockInputs, ShardedModel
from sparsereel.model.blocks import Embeddings, ModelInputs, Positions
from sparsereel.model.parts import Parts, Tree
from sparsereel.offload import OffloadConfig
from sparsereel.offload.prefetcher import LayerPrefetcher


class GradientConsumer(Protocol):
    """Takes each part's gradients as the backward pass finds them. Parts are numbered as in `Parts.flat`."""

    def needs(self, part: int) -> Tree:
        """Returns what `consume` will need on the device, so that it can be uploaded early."""

    def consume(self, part: int, gradients: Tree, needed: Tree) -> Tree:
        """Returns arrays that are ready when it is done."""


class ForwardPass(NamedTuple):
    """Holds what a forward pass leaves for the output layer and for the backward pass."""

    weights: Parts[Tree]
    inputs: ModelInputs
    embeddings: Embeddings
    positions: Positions
    layout: Layout
    # Each block's input and activations, and last the output layer's input.
    kept: list[tuple[Float[Array, "B N W"], Any]]


def backward_pass(
    model: ShardedModel,
    offload: OffloadConfig,
    forward: ForwardPass,
    d_prediction: Float[Array, "B N P"],
    into: GradientConsumer,
) -> None:
    """Runs the output layer, the blocks and the stem backward, and empties `forward.kept`."""
    parts, embeddings, positions = forward.weights.flat(), forward.embeddings, forward.positions
    prefetcher, last = LayerPrefetcher(offload), len(parts) - 1
    placement, d_prediction = forward.layout.placement, forward.layout.returning(d_prediction)

    def needs() -> Iterator[tuple[Tree, Tree, Tree]]:
        for part in range(last, -1, -1):
            # Popping frees each layer's activations as soon as they are used.
            yield parts[part], forward.kept.pop() if part else None, into.needs(part)

    arriving = prefetcher.prefetch(needs())
    weights, (x, _), needed = next(arriving)
    inputs = BlockInputs(weights, x, embeddings, positions)
    gradients, d_x, d_embeddings = programs.head_backward(model, inputs, placement, d_prediction)
    prefetcher.track(into.consume(last, gradients, needed))
    for part in range(last - 1, 0, -1):
        weights, (x, activations), needed = next(arriving)
        inputs = BlockInputs(weights, x, embeddings, positions)
        del gradients  # they would outlast the next layer's peak
        gradients, d_x, d_embeddings = programs.block_backward(inputs, activations, d_x, d_embeddings)
        prefetcher.track(into.consume(part, gradients, needed))
    weights, _, needed = next(arriving)
    gradients = programs.stem_backward(model, weights, forward.inputs, placement, (d_x, d_embeddings))
    prefetcher.track(into.consume(0, gradients, needed))

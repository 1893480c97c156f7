"""Implements LoRA: a low-rank update beside each of a block's linear layers, trained while the base stays frozen."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from sparsereel.errors import require_at_least

type Tree = Any

DOWN, UP = "lora_down", "lora_up"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """Sets the rank and the scale of the LoRA adapters."""

    rank: int = 0  # A rank of 0 turns LoRA off, and trains every weight.
    alpha: float = 0.0  # The update is scaled by alpha / rank. An alpha of 0 takes the rank.

    def __post_init__(self) -> None:
        require_at_least(0, "lora", self, "rank", "alpha")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 1.0


NO_LORA = LoraConfig()


def is_adapted(block: Tree) -> bool:
    """Returns whether a block's weights include LoRA adapters."""
    return DOWN in block["feed_forward"]["up"]


def is_trained(path: tuple[str, ...]) -> bool:
    """Returns whether LoRA trains the weight at this path of a block.

    An attention kind's own weights, under "local", are new to a base model, so they train in full.
    """
    return path[-1] in (DOWN, UP) or path[0] == "local"


def split_frozen(part: Tree) -> tuple[Tree, Tree]:
    """Splits a part's weights into those that LoRA trains and those that it freezes."""
    flat = traverse_util.flatten_dict(part)
    trained = {path: leaf for path, leaf in flat.items() if is_trained(path)}
    frozen = {path: leaf for path, leaf in flat.items() if path not in trained}
    return traverse_util.unflatten_dict(trained), traverse_util.unflatten_dict(frozen)


def with_frozen_base(block: Tree) -> Tree:
    """Returns a block's weights, of which those that LoRA freezes pass no gradient."""
    trained, frozen = split_frozen(block)
    return joined(jax.lax.stop_gradient(frozen), trained)


def joined(first: Tree, second: Tree) -> Tree:
    """Returns the union of two trees of weights. Where both have a weight, the second's is taken."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return second
    return first | {name: joined(first.get(name), inner) for name, inner in second.items()}


def merged(part: Tree, lora: LoraConfig) -> Tree:
    """Returns a part's NumPy weights with each LoRA update added to its matrix, in float32."""
    if not isinstance(part, dict):
        return part
    if DOWN not in part:
        return {name: merged(inner, lora) for name, inner in part.items()}
    return {"kernel": part["kernel"].astype(np.float32) + lora.scale * (part[DOWN] @ part[UP]), "bias": part["bias"]}

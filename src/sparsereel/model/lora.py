"""Implements LoRA: a low-rank update beside each of a block's linear layers, trained while the base stays frozen."""

import dataclasses
import zlib
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from pallas_kernels.shapes import Float
from sparsereel.errors import require_at_least

type Tree = Any
type Matrix = Float[np.ndarray, "inputs outputs"]

DOWN, UP = "lora_down", "lora_up"
_DROPPED_BITS = {"bfloat16": 16, "fp8": 20}  # of a float32. FP8's scales are powers of two, so they change no mantissa
_NOISE_PERIOD = 65_521  # A prime fits no matrix's rows, and a draw for every weight would take longer than the merge.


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


def merged(part: Tree, lora: LoraConfig, precision: str = "float32", path: str = "") -> Tree:
    """Returns a part's NumPy weights with each LoRA update added to its matrix, ready to be held in this precision."""
    if not isinstance(part, dict):
        return part
    if DOWN not in part:
        return {name: merged(inner, lora, precision, f"{path}.{name}") for name, inner in part.items()}
    base = part["kernel"].astype(np.float32)
    kernel = rounded_at_random(base + lora.scale * (part[DOWN] @ part[UP]), base, precision, f"{path}.kernel")
    return {"kernel": kernel, "bias": part["bias"]}


def rounded_at_random(matrix: Matrix, base: Matrix, precision: str, path: str) -> Matrix:
    """Rounds a matrix that has an update merged into it, so that the update survives being held in `precision`.

    Rounding to the nearest would take a small update back to the base's own values. Rounding at random keeps it on
    average. The result is still float32, and is the same whenever the weight's dotted `path` is.
    """
    if precision == "float32":
        return matrix
    # A base that was stored in 16 bits lies between FP8's values, where the nearest loses nothing on average.
    is_coarse = precision == "fp8" and path.startswith("blocks.") and len(np.unique(base[:, 0])) <= 2**8
    last_bit = np.uint32(1 << _DROPPED_BITS["fp8" if is_coarse else "bfloat16"])
    noise = np.random.default_rng(zlib.crc32(path.encode())).integers(last_bit, size=_NOISE_PERIOD, dtype=np.uint32)
    bits = np.resize(noise, matrix.T.shape)  # Wan's files hold the transpose, which is therefore quicker to walk
    bits += matrix.T.view(np.uint32)
    bits &= ~(last_bit - 1)
    return bits.view(np.float32).T

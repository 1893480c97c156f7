"""Computes what a LoRA, or one of its relatives, makes of one weight. Weights are laid out as Wan stores them."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from pallas_kernels.shapes import Float
from sparsereel.stored_tensors import StoredTensor

type Tensors = Mapping[str, StoredTensor]  # by their roles
type Matrix = Float[np.ndarray, "outputs inputs"]

# Each matrix is stored whole under its own role, or as the product of these two.
_FACTORS = {
    "lora": ("up", "down"),
    **{name: (f"{name}_a", f"{name}_b") for name in ("hada_w1", "hada_w2", "lokr_w1", "lokr_w2")},
}
ROLES = ("lokr_w1", "lokr_w2", *(role for pair in _FACTORS.values() for role in pair))


class _Method(NamedTuple):
    matrices: tuple[str, ...]
    combine: Callable[..., Matrix]


_LORA = _Method(("lora",), np.asarray)
_LOHA = _Method(("hada_w1", "hada_w2"), np.multiply)
_LOKR = _Method(("lokr_w1", "lokr_w2"), np.kron)


class MisfitError(ValueError):
    """Says, beginning with a tensor's name, why the tensors cannot be applied to a weight."""


class Update:
    """Holds a file's tensors for one weight. Making one checks their shapes, and reads no values."""

    def __init__(self, tensors: Tensors, shape: tuple[int, ...]) -> None:
        self.tensors, self._shape = tensors, shape
        self._method = next((method for method in (_LOKR, _LOHA, _LORA) if self._roles_of(method)), None)
        self._check()

    @property
    def is_plain(self) -> bool:
        """Whether it is two factors and nothing more, as our own adapters are."""
        return self._method is _LORA and self.tensors.keys() <= {"up", "down", "alpha", "rank"}

    @property
    def rank(self) -> int:
        """The inner size of its last pair of factors, or 0 if it has none."""
        ranks = [self.tensors[right].shape[0] for _, right in _FACTORS.values() if right in self.tensors]
        return ranks[-1] if ranks else 0

    def applied(self, weight: np.ndarray, scale: float, strength: float) -> np.ndarray:
        """Returns the weight with this update, in float32. `scale` is alpha / rank, which a full difference ignores."""
        tensors, change = self.tensors, np.zeros((), np.float32)
        if self._method:
            change = scale * self._method.combine(*map(self._read, self._method.matrices)).reshape(self._shape)
        if "bias" in tensors:
            change = scale * tensors["bias"].read()
        if "diff" in tensors:
            change = change + tensors["diff"].read().reshape(self._shape)
        if "magnitude" in tensors:  # As in ComfyUI, a strength blends DoRA's result with the weight.
            change = self._with_magnitudes(weight + change) - weight
        return weight + strength * change

    def _with_magnitudes(self, weight: np.ndarray) -> np.ndarray:
        matrix, magnitudes = weight.reshape(len(weight), -1), self.tensors["magnitude"].read()
        axis = 0 if _is_by_column(magnitudes.shape) else 1
        lengths = np.maximum(np.linalg.norm(matrix, axis=axis, keepdims=True), np.finfo(np.float32).tiny)
        return (matrix / lengths * magnitudes.reshape(lengths.shape)).reshape(weight.shape)

    def _read(self, matrix: str) -> Matrix:
        if matrix in self.tensors:
            return _as_matrix(self.tensors[matrix].read())
        left, right = (_as_matrix(self.tensors[role].read()) for role in _FACTORS[matrix])
        return left @ right

    def _roles_of(self, method: _Method) -> set[str]:
        return {role for matrix in method.matrices for role in (matrix, *_FACTORS[matrix])} & self.tensors.keys()

    def _check(self) -> None:
        tensors, shape = self.tensors, self._shape
        wanted = shape[0], math.prod(shape[1:])
        for role in ("diff", "bias"):
            if role in tensors and _long_sides(tensors[role].shape) != _long_sides(shape):
                raise self._misfit(tensors[role])
        if self._method is None:
            if lone := tensors.keys() - {"diff", "bias"}:
                raise MisfitError(f"{tensors[min(lone)].name} lacks one of its layer's two factors")
            return
        own = [tensors[role] for role in sorted(self._roles_of(self._method))]
        if others := (tensors.keys() & ROLES) - self._roles_of(self._method):
            raise MisfitError(f"{tensors[min(others)].name} is of another method than {own[0].name}")
        shapes = [self._shape_of(matrix, own[0]) for matrix in self._method.matrices]
        if self._method is _LOKR:
            shapes = [tuple(np.multiply(*shapes))]
        if set(shapes) != {wanted}:
            raise self._misfit(*own)
        magnitude = tensors.get("magnitude")
        if magnitude and math.prod(magnitude.shape) != wanted[_is_by_column(magnitude.shape)]:
            raise self._misfit(magnitude)
        for role in ("alpha", "rank"):
            if role in tensors and math.prod(tensors[role].shape) != 1:
                raise MisfitError(f"{tensors[role].name} is {tensors[role].shape}, and not one number")

    def _shape_of(self, matrix: str, named: StoredTensor) -> tuple[int, ...]:
        """Returns the shape of one of the method's matrices, or zeros if its factors do not multiply."""
        roles = [matrix] if matrix in self.tensors else _FACTORS[matrix]
        if not self.tensors.keys() >= set(roles):
            raise MisfitError(f"{named.name} lacks one of its layer's two factors")
        left, right = self.tensors[roles[0]].shape, self.tensors[roles[-1]].shape
        multiplies = min(len(left), len(right)) >= 2 and (len(roles) == 1 or math.prod(left[1:]) == right[0] > 0)
        return (left[0], math.prod(right[1:])) if multiplies else (0, 0)

    def _misfit(self, *tensors: StoredTensor) -> MisfitError:
        shapes = " with ".join(str(tensor.shape) for tensor in tensors)
        return MisfitError(f"{tensors[0].name} is {shapes}, and this model's weight is {self._shape}")


def _as_matrix(tensor: np.ndarray) -> Matrix:
    return tensor.reshape(len(tensor), -1)


def _long_sides(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side > 1]


def _is_by_column(shape: tuple[int, ...]) -> bool:
    """Returns whether DoRA's magnitudes are those of the inputs, as older versions of LyCORIS store them."""
    return len(shape) > 1 and shape[0] == 1

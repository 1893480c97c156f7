"""Hands an encoder's stored tensors to the modules that are built from them."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.shapes import Array
from sparsereel.errors import InputError
from sparsereel.stored_tensors import StoredTensor, list_tensors, with_scales


class Tensors:
    """Stands for the tensors whose names begin alike. Indexing it goes one level down, as in `tensors["conv1"]`."""

    def __init__(self, stored: Mapping[str, StoredTensor], source: str, dtype: DTypeLike, prefix: str = "") -> None:
        self._stored, self._source, self._prefix = stored, source, prefix
        self.dtype = jnp.dtype(dtype)

    @classmethod
    def of(cls, files: list[Path], renaming: Mapping[str, str], source: str, dtype: DTypeLike) -> "Tensors":
        """Lists the files' tensors. The regular expressions of `renaming` are replaced in their names, in turn."""

        def renamed(name: str) -> str:
            return functools.reduce(lambda name, rule: re.sub(rule[0], rule[1], name), renaming.items(), name)

        listed = list_tensors([file for file in files if file.suffix != ".json"])
        return cls(with_scales({renamed(tensor.name): tensor for tensor in listed}), source, dtype)

    def __getitem__(self, name: str | int) -> "Tensors":
        return Tensors(self._stored, self._source, self.dtype, f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return any(f"{stored}.".startswith(f"{self._prefix}{name}.") for stored in self._stored)

    @property
    def children(self) -> list[str]:
        """The names one level down, with numbers in their order."""
        below = (name.removeprefix(self._prefix) for name in self._stored if name.startswith(self._prefix))
        return sorted({name.partition(".")[0] for name in below}, key=lambda name: (len(name), name))

    def stored(self, name: str) -> StoredTensor:
        if self._prefix + name not in self._stored:
            raise InputError(f"{self._source} lacks {self._prefix}{name}, so it is damaged or of another architecture")
        return self._stored[self._prefix + name]

    def array(self, name: str, dtype: DTypeLike | None = None) -> Array:
        """Returns a tensor on the device. It travels in the type in which it is stored, and is converted there."""
        stored = self._reals(name)
        scale = None if stored.scale is None else stored.scale.read().reshape(-1, *[1] * (len(stored.shape) - 1))
        return _converted(stored.mapped(), scale, jnp.dtype(dtype or self.dtype))

    def on_host(self, name: str) -> np.ndarray:
        """Returns a tensor in float32. This suits small ones of many shapes, for each of which `array` compiles."""
        return self._reals(name).read()

    def _reals(self, name: str) -> StoredTensor:
        if not (stored := self.stored(name)).holds_reals:
            raise InputError(f"{self._source} is quantised in a form that is not supported: {name} is {stored.type}")
        return stored


@functools.partial(jax.jit, static_argnums=2)
def _converted(values: Array, scale: Array | None, dtype: jnp.dtype) -> Array:
    return (values if scale is None else values.astype(jnp.float32) * scale).astype(dtype)

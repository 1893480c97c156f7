"""Defines the pattern that calibration finds for one attention layer of any model, and the file that stores it."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.errors import InputError
from sparsereel.files import read_json, write_json
from sparsereel.sparsity.pattern import budget_for, kept_on_smaller

STRETCHES = (1.0, 1 / 16, 4.0, 16.0)  # a cube, a tile that lies flat in one frame, and two that are long in time
FORMAT_VERSION = 1
_FORMAT = "sparsereel-pattern"


@dataclasses.dataclass(frozen=True)
class LayerPattern:
    """Gives each head its own tile shape, density, and gain on the first-order term. It serves any size of video."""

    stretches: tuple[float, ...]  # how many times as long in frames as in rows or columns each head's tiles are
    densities: tuple[float, ...]
    gains: tuple[float, ...]
    tiles: int = 0  # in the video on which a tolerance was met, or else 0

    def __post_init__(self) -> None:
        for name in ("stretches", "densities", "gains"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if not 0 < len(self.stretches) == len(self.densities) == len(self.gains):
            raise InputError("a pattern needs a stretch, a density and a gain for each head")
        if not all(0 < stretch < math.inf for stretch in self.stretches):
            raise InputError(f"a pattern's stretches must be positive, not {self.stretches}")
        if not all(0 < density <= 1 for density in self.densities) or not all(map(math.isfinite, self.gains)):
            raise InputError("a pattern's densities must lie in (0, 1], and its gains must be finite")

    @classmethod
    def even(cls, heads: int, density: float) -> "LayerPattern":
        """Returns the pattern in which every head has cubes, this density, and the whole first-order term."""
        return cls((1,) * heads, (density,) * heads, (1,) * heads)

    @property
    def density(self) -> float:
        """The mean over the heads."""
        return statistics.fmean(self.densities)

    def budgets(self, tiles: int) -> Int[np.ndarray, " H"]:
        """Returns the key tiles that each head reads, in a video of so many."""
        return budget_for(kept_on_smaller(np.array(self.densities), self.tiles, tiles), tiles)

    def save(self, path: str | Path) -> None:
        save_patterns(path, {"": self})

    @classmethod
    def load(cls, path: str | Path) -> "LayerPattern":
        first, *others = load_patterns(path).values()
        if others:
            raise InputError(f"{path} holds the patterns of {1 + len(others)} layers, and not of one")
        return first


def save_patterns(path: str | Path, patterns: Mapping[str, LayerPattern]) -> None:
    """Writes layers' patterns by name, as JSON. It replaces no file but one of patterns."""
    if (path := Path(path)).exists():
        load_patterns(path)
    layers = {name: dataclasses.asdict(pattern) for name, pattern in patterns.items()}
    write_json(path, {"format": _FORMAT, "format_version": FORMAT_VERSION, "layers": layers})


def load_patterns(path: str | Path) -> dict[str, LayerPattern]:
    stored = read_json(Path(path))
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise InputError(f"{path} is not a file of patterns")
    try:
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"its version, {stored['format_version']}, needs a newer sparsereel")
        return {name: LayerPattern(**fields) for name, fields in stored["layers"].items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} cannot be read as a file of patterns: {error}") from error

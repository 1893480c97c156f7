"""Measures the errors of `bench real`. Unlike the command, it imports torch."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from pallas_kernels.shapes import Float, Int
from sparsereel.errors import InputError
from sparsereel.sparsity.calibration import best_pattern
from sparsereel.torch import layout, sparse_attention, sparsify
from sparsereel.torch.models import Catching
from sparsereel.torch.operator import run_trials

type _Clip = Int[np.ndarray, "T Y X 3"]

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colours, as V-JEPA 2 takes them


def load_encoder(source: str) -> Any:
    try:
        model = transformers.VJEPA2Model.from_pretrained(source, attn_implementation="sdpa")
    except (OSError, ValueError) as error:
        raise InputError(f"--model: {source} cannot be loaded as V-JEPA 2: {error}") from error
    return model.encoder.to("cuda" if torch.cuda.is_available() else "cpu").eval()


@torch.no_grad()
def errors(encoder: Any, calibrating: _Clip, measuring: _Clip, *, densities: list[float]) -> Iterator[dict[str, Any]]:
    """Yields a row for each density and kind of pattern, with the error of each layer and of the features."""
    first, second = (_pixels(clip).to(next(encoder.parameters())) for clip in (calibrating, measuring))
    grid, names = layout.grid_of(encoder, (first,)), [f"layer.{n}.attention" for n in range(len(encoder.layer))]
    trials, _ = _at_each_layer(encoder, first, lambda _, q, k, v, __: run_trials(q, k, v, None, grid=grid))
    arms: dict[tuple[float, str], list[dict[str, Any]]] = {}
    for density in densities:
        arms[density, "mean pooling"] = [{"density": density}] * len(names)
        arms[density, "calibrated"] = [{"pattern": best_pattern(own, density, None)} for own in trials]

    def layer_errors(layer: int, q: Tensor, k: Tensor, v: Tensor, dense: Tensor) -> list[float]:
        return [_relative(sparse_attention(q, k, v, grid=grid, **reads[layer]), dense) for reads in arms.values()]

    by_layer, features = _at_each_layer(encoder, second, layer_errors)
    for ((density, kind), reads), layers in zip(arms.items(), zip(*by_layer, strict=True), strict=True):
        patterns = {name: own["pattern"] for name, own in zip(names, reads, strict=True) if "pattern" in own}
        handle = sparsify(encoder, pattern=patterns) if patterns else sparsify(encoder, density=density)
        error = _relative(encoder(second)[0], features)
        handle.remove()
        yield {"density": density, "pattern": kind, "layers": list(layers), "features": error}


def _at_each_layer[T](encoder: Any, pixels: Tensor, look: Callable[..., T]) -> tuple[list[T], Tensor]:
    """Runs the dense encoder, and returns `look(layer, q, k, v, output)` for each attention, and the features."""
    found: list[T] = []

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
        found.append(look(len(found), *(x.transpose(1, 2) for x in (q, k, v, out))))
        return out

    with Catching(attend):
        return found, encoder(pixels)[0]


def _pixels(clip: _Clip) -> Float[Tensor, "1 T 3 Y X"]:
    return torch.tensor((clip / 255 - _MEAN) / _DEVIATION).movedim(-1, 1)[None]


def _relative(x: Tensor, dense: Tensor) -> float:
    return math.sqrt((x - dense).double().square().sum() / dense.double().square().sum())

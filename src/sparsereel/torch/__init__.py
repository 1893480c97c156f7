"""Offers sparse attention to PyTorch models, over the same kernels. Nothing else in sparsereel imports it."""

from pathlib import Path
from typing import Any

from sparsereel.torch.models import Handle, sparsify
from sparsereel.torch.operator import calibrate, sparse_attention

__all__ = ["Handle", "calibrate", "load_pipeline", "sparse_attention", "sparsify"]


def load_pipeline(folder: str | Path, **options: Any) -> Any:
    """Returns a run's diffusers export, with the run's attention and steps. The options are `from_pretrained`'s."""
    from sparsereel.torch import pipeline  # which alone needs diffusers

    return pipeline.load_pipeline(folder, **options)

"""Train and sample video diffusion transformers with dynamic sparse attention."""

import importlib
from types import ModuleType

_PUBLIC_PACKAGES = (
    "analysis",
    "attention",
    "data",
    "errors",
    "evaluation",
    "model",
    "parallel",
    "sparsity",
    "torch",
    "training",
)


def __getattr__(name: str) -> ModuleType:
    # On demand, so that the launcher can set XLA's options before anything imports JAX.
    if name in _PUBLIC_PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

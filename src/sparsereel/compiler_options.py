"""Gives single programs options for XLA, so that they need no flags in the user's environment."""

from collections.abc import Callable, Mapping
from typing import Any

import jax


class JitWithOptions:
    """Stands for `jax.jit(function, compiler_options=options)`, and may also be called inside another `jit`.

    JAX takes options from the outermost program alone, so there the function runs under the caller's.
    """

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any], **settings: Any) -> None:
        self._outermost = jax.jit(function, compiler_options=dict(options), **settings)
        self._nested = jax.jit(function, **settings)

    def __call__(self, *arguments: Any) -> Any:
        is_nested = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))
        return (self._nested if is_nested else self._outermost)(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outermost, name)

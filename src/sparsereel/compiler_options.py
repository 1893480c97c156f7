"""Gives single programs options for XLA, so that they need no flags in the user's environment."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state


class JitWithOptions:
    """Stands for `jax.jit(function, compiler_options=options)`, and may also be called inside another `jit`.

    JAX takes options from the outermost program alone, so there the function runs under the caller's.
    """

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any], **settings: Any) -> None:
        self._outermost = jax.jit(function, compiler_options=dict(options), **settings)
        self._nested = jax.jit(function, **settings)
        with jax.ensure_compile_time_eval():
            self._untraced = get_opaque_trace_state()

    @property
    def __call__(self) -> Callable[..., Any]:
        """The program to call. As a property, it adds no frame to the traceback of a user's attention."""
        return self._outermost if get_opaque_trace_state() == self._untraced else self._nested

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outermost, name)

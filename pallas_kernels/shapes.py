"""Shape annotations. They are jaxtyping's for readers and type checkers, and cost no dependency at run time."""

from typing import TYPE_CHECKING, Annotated

from jax import Array

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int
else:
    Bool = Float = Int = Annotated

__all__ = ["Array", "Bool", "Float", "Int"]

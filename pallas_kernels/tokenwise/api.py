"""Defines `tokenwise`, which picks a backend for a function of one token, and derives its backward pass."""

import collections
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import DTypeLike

from pallas_kernels.backends import choose_backend
from pallas_kernels.fp8 import FP8, Scaled, quantise
from pallas_kernels.permutation import Permutation, permuted
from pallas_kernels.shapes import Array
from pallas_kernels.tokenwise import hopper, reference
from pallas_kernels.tokenwise.operands import Body, Channels, Projection, Rotary, Tree, count_tokens
from pallas_kernels.varying import vary_alike, vary_like


class _Call(NamedTuple):
    """Holds all that is static about one call."""

    function: Callable[..., tuple[Channels, ...]]
    name: str
    dtype: DTypeLike
    in_fp8: Collection[int]
    passes_on: bool
    backend: str


def tokenwise(
    function: Callable[..., tuple[Channels, ...]],
    *arguments: Array | Projection | Rotary | None,
    name: str,
    dtype: DTypeLike,
    in_fp8: Collection[int] = (),
    passes_on: bool = False,
    order: Permutation | None = None,
    backend: str = "auto",
) -> tuple[Any, ...]:
    """Applies a function to each token's channels, in one pass over memory forward and one backward.

    Args:
      function: It takes one token's share of each argument in float32, and returns a tuple of vectors as wide. It may
        use arithmetic, and sums over the channels. A vector that it returns twice is stored once.
      arguments: An array is [B, N, W], or [B, 1, W], [1, 1, W] or [W] if tokens share it. A `Projection` arrives with
        its scales and bias applied, and a `Rotary` as a function that rotates a vector. Its tables get no gradient.
      name: The kernel's name in a profile.
      dtype: The dtype of the results, which are [B, N, W].
      in_fp8: The places of the results that are to be quantised for `fp8.product`, each as a `Scaled`.
      passes_on: Returns the first argument too, last and at no cost. The backward pass then adds the gradient of its
        other uses, which saves a pass for a residual connection.
      order: Writes each head of the results in this order of the tokens. None of them may be quantised or passed on.
      backend: "hopper", "xla", or "auto" for the fastest that can run.
    """
    batch = max(len(x) for x in jax.tree.leaves(arguments) if x.ndim == 3)

    def for_each_sample(x: Array) -> Array:
        return jnp.broadcast_to(x, (batch, 1, x.shape[-1])) if x.ndim != 2 and x.size == x.shape[-1] else x

    arguments = jax.tree.map(for_each_sample, arguments)
    reasons = hopper.unsupported_reasons(_without_carriers(arguments), dtype, order)
    backend = choose_backend("tokenwise", backend, reasons)
    call = _Call(function, name, dtype, tuple(in_fp8), passes_on, backend)
    uses_fp8 = in_fp8 or any(isinstance(x, Scaled) for x in jax.tree.leaves(arguments, _is_operand))
    if backend != "hopper" and not uses_fp8:
        return _forward(call, arguments, order)  # JAX differentiates this by itself
    return _tokenwise(call, *vary_alike((arguments, order)))


class _Stored(NamedTuple):
    """Holds the part of a `Scaled`, or of its gradient, that is in memory."""

    values: Array
    scales: Array


def _forward(call: _Call, arguments: Tree, order: Permutation | None) -> tuple[Any, ...]:
    def body(own: Tree) -> tuple[Tree, list[Channels]]:
        results = enumerate(_apply(call.function, _widened(own)))
        return _narrowed({place: (x, FP8 if place in call.in_fp8 else call.dtype) for place, x in results}), []

    stored, _ = _map_tokens(call.backend, body, _without_carriers(arguments), call.name, order)
    results = (x for _, x in sorted(_by_place(stored).items()))
    passed_on = arguments[:1] if call.passes_on else ()
    return *(Scaled.of(x.values, x.scales, call.dtype) if isinstance(x, _Stored) else x for x in results), *passed_on


def _forward_with_residuals(call: _Call, marked: Tree, order: Tree) -> tuple[tuple[Any, ...], Tree]:
    arguments, order = custom_vjp_primal_tree_values((marked, order))
    operands = enumerate(jax.tree.leaves(marked, _is_operand))
    # The keys of a dict stay static among the residuals. Frozen weights are left out, which saves summing for them.
    wanted = {place: None for place, x in operands if isinstance(x, Scaled) or getattr(x, "perturbed", False)}
    return _forward(call, arguments, order), (_without_carriers(arguments), wanted, order)


def _backward(call: _Call, residuals: Tree, cotangents: tuple[Any, ...]) -> tuple[Tree, None]:
    """Computes each token's results again, and passes their gradients back through `jax.vjp` of the same function."""
    inputs, wanted, order = residuals
    operands, structure = jax.tree.flatten(inputs, _is_operand)
    tokens = count_tokens(inputs)
    shared = [place for place in wanted if not _is_operand(operands[place]) and operands[place].shape[1] < tokens]
    dtypes = {place: FP8 if _is_operand(operands[place]) else operands[place].dtype for place in wanted}
    d_results = {
        place: _Stored(x.carrier, x.scales) if isinstance(x, Scaled) else x
        for place, x in enumerate(cotangents)
        if not isinstance(x.carrier if isinstance(x, Scaled) else x, SymbolicZero)
    }
    if order is not None:  # XLA fuses this gather into the pass that sums the gradient's terms.
        d_results = jax.tree.map(lambda x: permuted(x, order.inverse()), d_results)

    def body(own: Tree) -> tuple[Tree, list[Channels]]:
        given, d_own = _widened(own)
        values = {place: _differentiable(x) if callable(x) else x for place, x in enumerate(jax.tree.leaves(given))}

        def run(varied: dict[int, Channels]) -> dict[int, Channels]:
            arguments = jax.tree.unflatten(structure, (values | varied).values())
            results = *_apply(call.function, arguments), arguments[0]
            return {place: results[place] for place in d_own}

        (found,) = jax.vjp(run, {place: values[place] for place in wanted})[1](d_own)
        per_token = {place: (found[place], dtypes[place]) for place in wanted if place not in shared}
        return _narrowed(per_token), [found[place] for place in shared]

    stored, sums = _map_tokens(call.backend, body, (inputs, d_results), f"{call.name}_backward")
    gradients = _by_place(stored) | {place: x.astype(dtypes[place]) for place, x in zip(shared, sums, strict=True)}
    in_order: list[Any] = [gradients.get(place) for place in range(len(operands))]
    in_order = [Scaled(None, x.scales, x.values) if isinstance(x, _Stored) else x for x in in_order]  # type: ignore[arg-type]
    return jax.tree.unflatten(structure, in_order), None


_tokenwise = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_tokenwise.defvjp(_forward_with_residuals, _backward, symbolic_zeros=True)


def _map_tokens(
    backend: str, body: Body, inputs: Tree, name: str, order: Permutation | None = None
) -> tuple[Tree, list[Array]]:
    if backend == "hopper":
        return vary_like(hopper.map_tokens(body, inputs, name, order), inputs)
    return reference.map_tokens(body, inputs, order)


def _apply(function: Callable[..., tuple[Channels, ...]], arguments: Tree) -> tuple[Channels, ...]:
    def finish(projection: Projection) -> Channels:
        product, bias, scales = projection
        scaled: Any = product if scales is None else product * scales
        return scaled if bias is None else scaled + bias

    return function(*(finish(x) if isinstance(x, Projection) else x for x in arguments))


def _differentiable(rotate: Callable[..., Channels]) -> Callable[[Channels], Channels]:
    """Gives a rotation its gradient, which JAX cannot derive from a kernel's inline code."""
    function = jax.custom_vjp(lambda x: rotate(x))
    function.defvjp(lambda x: (rotate(x), None), lambda _, gradient: (rotate(gradient, back=True),))
    return function


def _is_operand(node: Tree) -> bool:
    """Returns whether these arrays reach the function together, as one value."""
    return isinstance(node, Scaled | _Stored | Rotary)


def _without_carriers(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda x: _Stored(x.values, x.scales) if isinstance(x, Scaled) else x, tree, is_leaf=_is_operand
    )


def _widened(own: Tree) -> Tree:
    """Returns one token's inputs in float32, with their scales applied."""

    def widen(x: Tree) -> Tree:
        if isinstance(x, _Stored):
            return x.values.astype(jnp.float32) * x.scales
        return x if callable(x) else x.astype(jnp.float32)

    return jax.tree.map(widen, own, is_leaf=_is_operand)


def _narrowed(results: dict[int, tuple[Channels, DTypeLike]]) -> dict[tuple[int, ...], Tree]:
    """Rounds or quantises one token's results. Each distinct one comes once, under all the places that have it."""
    places = collections.defaultdict(list)
    for place, (x, dtype) in results.items():
        places[id(x), jnp.dtype(dtype)].append(place)
    distinct = {tuple(same): results[same[0]] for same in places.values()}
    return {same: _Stored(*quantise(x)) if dtype == FP8 else x.astype(dtype) for same, (x, dtype) in distinct.items()}


def _by_place(distinct: dict[tuple[int, ...], Tree]) -> dict[int, Tree]:
    return {place: x for same, x in distinct.items() for place in same}

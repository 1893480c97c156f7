"""Runs a token-wise function as one Hopper kernel, in which a warpgroup holds one token's channels in its registers.

A program takes a run of tokens in turn. It is small, so that many share a multiprocessor and hide each other's loads.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core.primitives import add_jaxvals_p
from jax.typing import DTypeLike

from pallas_kernels import hopper_ops, mosaic
from pallas_kernels.backends import UnsupportedReasons
from pallas_kernels.fp8 import FP8, TOKEN_UNIT
from pallas_kernels.mosaic import Ref
from pallas_kernels.permutation import Permutation
from pallas_kernels.shapes import Array, Float, Int
from pallas_kernels.tiles import count_runs
from pallas_kernels.tokenwise.operands import Body, Channels, Rotary, Tree, count_tokens, is_rotary

_WIDTH_UNIT = 256  # a pair of channels for each thread, since RoPE and the conversion to FP8 work on pairs
# The limits keep a token in the registers, and its sums in shared memory.
_MOST_CHANNELS, _MOST_CHANNELS_OF_ALL_INPUTS = 14336, 43008
_TOKENS_A_PROGRAM = 2
_TOKENS_A_SUMMING_PROGRAM = 64  # more, since each program writes out its own sums


def unsupported_reasons(inputs: Tree, dtype: DTypeLike, order: Permutation | None) -> UnsupportedReasons:
    """Returns the reason why the kernel cannot take these inputs, or None if it can, under its backend's name."""
    leaves = jax.tree.leaves(inputs, is_leaf=is_rotary)
    shapes = [x.shape for x in leaves if not is_rotary(x) and x.ndim == 3]
    shape = max(shapes)
    width = shape[-1]
    if width % _WIDTH_UNIT or width > _MOST_CHANNELS or width * len(shapes) > _MOST_CHANNELS_OF_ALL_INPUTS:
        most = min(_MOST_CHANNELS, _MOST_CHANNELS_OF_ALL_INPUTS // len(shapes))
        return {"hopper": f"it takes widths that are multiples of {_WIDTH_UNIT}, up to {most} here, not {width}"}
    if any(x.cos.shape[-1] not in (64, 128, 256) for x in leaves if is_rotary(x)):
        return {"hopper": "it rotates heads of size 64, 128 or 256"}
    if order is not None and (head_dim := width // order.places.shape[1]) % 4:
        return {"hopper": f"it permutes heads whose size is a multiple of 4, not {head_dim}"}
    return {"hopper": mosaic.unsupported_size_reason(shape) or mosaic.unsupported_dtype_reason(jnp.dtype(dtype))}


def map_tokens(
    body: Body, inputs: Tree, name: str, order: Permutation | None
) -> tuple[Tree, list[Float[Array, "B 1 W"]]]:
    """Does what `reference.map_tokens` does."""
    batch, _, width = max(x.shape for x in jax.tree.leaves(inputs) if x.ndim == 3)
    tokens = count_tokens(inputs)
    results, sums = jax.eval_shape(lambda: body(jax.tree.map(_like_one_token, inputs, is_leaf=is_rotary)))
    run = _TOKENS_A_SUMMING_PROGRAM if sums else _TOKENS_A_PROGRAM
    runs = count_runs(tokens, run)

    def for_all_tokens(x: Array) -> jax.ShapeDtypeStruct:
        rows = count_runs(tokens, TOKEN_UNIT) * TOKEN_UNIT if x.dtype == FP8 else tokens
        return jax.ShapeDtypeStruct((batch, rows, *x.shape), x.dtype)

    results, partial_sums = mosaic.launch(
        functools.partial(_kernel, body, run, tokens, width),
        name=name,
        programs=batch * runs,
        warpgroups=None,
        outputs=(
            jax.tree.map(for_all_tokens, results),
            jax.ShapeDtypeStruct((batch, runs, len(sums), width), jnp.float32) if sums else None,
        ),
        scratch={"totals": [plgpu.SMEM((width,), jnp.float32) for _ in sums]},
        unsafe_no_auto_barriers=True,  # each thread touches only its own channels of the totals
    )(inputs, None if order is None else order.places)
    return results, list(jnp.unstack(partial_sums.sum(axis=1, keepdims=True), axis=2)) if sums else []


def _like_one_token(x: Array | Rotary) -> Tree:
    return (lambda x, back=False: -x) if isinstance(x, Rotary) else jnp.zeros(x.shape[2:], x.dtype)


def _kernel(
    body: Body,
    run: int,
    tokens: int,
    width: int,
    inputs: Tree,
    places: Ref | None,
    results: Tree,
    partial_sums: Ref | None,
    *,
    totals: list[Ref],
) -> None:
    item, number = mosaic.divide(lax.axis_index("program"), count_runs(tokens, run))
    layout = mosaic.channel_layout(width)
    load = functools.partial(plgpu.load, layout=layout, optimized=False)
    for total in totals:
        total[...] = mosaic.filled((width,), 0, layout)

    @pl.loop(number * run, jnp.minimum(number * run + run, tokens))
    def _(token: Int[Array, ""]) -> None:
        def read(source: Ref | Rotary) -> Tree:
            if isinstance(source, Rotary):
                return functools.partial(_rotate, *(hopper_ops.load_repeated(x.at[token], width) for x in source))
            if len(source.shape) == 2:
                return source[item, token]
            return load(source.at[item, 0 if source.shape[1] == 1 else token])

        own = jax.tree.map(read, inputs, is_leaf=is_rotary)
        rows = None if places is None else hopper_ops.load_by_head(places.at[token], width)
        values, terms = _with_plain_additions(lambda: body(own))
        for result, value in zip(jax.tree.leaves(results), jax.tree.leaves(values), strict=True):
            if rows is None:
                result[item, token] = value
            else:
                hopper_ops.store_in_rows(result.at[item], rows, value)
        for total, term in zip(totals, terms, strict=True):
            total[...] = load(total) + term

    for result in jax.tree.leaves(results):
        if result.shape[1] > tokens:
            pl.when(number == 0)(functools.partial(_clear_padding, result.at[item], tokens))
    for place, total in enumerate(totals):
        partial_sums[item, number, place] = load(total)  # type: ignore[index]


def _clear_padding(result: Ref, tokens: int) -> None:
    rows, width = result.shape

    @pl.loop(tokens, rows)
    def _(row: Int[Array, ""]) -> None:
        result[row] = mosaic.filled((width,), 0, mosaic.channel_layout(width)).astype(result.dtype)


def _with_plain_additions(function: Callable[[], Tree]) -> Tree:
    """Calls `function`, with `add` in the place of `add_any`. JAX sums gradients with that, and Mosaic GPU lacks it."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    equations = [x.replace(primitive=lax.add_p) if x.primitive is add_jaxvals_p else x for x in traced.jaxpr.eqns]
    results = jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=equations), traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rotate(cos: Channels, signed_sin: Channels, x: Channels, *, back: bool = False) -> Channels:
    turn = hopper_ops.swap_pairs(x) * signed_sin
    return x * cos - turn if back else x * cos + turn

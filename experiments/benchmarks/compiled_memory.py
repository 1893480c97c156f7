"""Compiles each program that a traced function calls, and adds up the memory that they need on one device."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.sharding import Sharding

from sparsereel.parallel import ragged


class CompiledRun(NamedTuple):
    """Holds what the compiler reports about a sequence of programs."""

    peak_bytes: int  # on one device
    programs: dict[str, jax.stages.Compiled]  # the last program of each name


def compile_in_order(traced: ClosedJaxpr, arguments: list[jax.ShapeDtypeStruct], replicated: Sharding) -> CompiledRun:
    """Compiles each top-level operation of a trace as a program of its own, as JAX would run it outside `jit`.

    An argument is counted until it is donated, and any other array until its last use. Constants are `replicated`.
    """
    jaxpr = traced.jaxpr
    alive = dict(zip(jaxpr.invars, arguments, strict=True))
    kept = {*jaxpr.invars, *_variables(jaxpr.outvars)}
    last_reader = {variable: call for call in jaxpr.eqns for variable in _variables(call.invars)}
    compile_once = functools.cache(functools.partial(_compile, replicated))

    def describe(value: Any) -> jax.ShapeDtypeStruct:
        if isinstance(value, Var) and value in alive:
            return alive[value]
        return _array(value, replicated)

    peak, programs = 0, {}
    for call in jaxpr.eqns:
        program = compile_once(call.primitive, tuple(call.params.items()), tuple(map(describe, call.invars)))
        programs[call.params.get("name", call.primitive.name)] = program
        memory = program.memory_analysis()
        added = memory.output_size_in_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes
        peak = max(peak, sum(map(_bytes_on_a_device, alive.values())) + added)
        for result, sharding in zip(call.outvars, jax.tree.leaves(program.output_shardings), strict=True):
            alive[result] = _array(result, sharding)
        for variable in _variables([*call.invars, *call.outvars]):
            if variable not in kept and last_reader.get(variable, call) is call:
                alive.pop(variable, None)
        for variable in _donated(call):
            alive.pop(variable, None)
    return CompiledRun(peak, programs)


def _compile(
    replicated: Sharding, primitive: Any, settings: tuple[tuple[str, Any], ...], inputs: tuple[Any, ...]
) -> Any:
    params = dict(settings)
    donated = [number for number, is_donated in enumerate(params.get("donated_invars", ())) if is_donated]
    # With no inputs, only the sharding of its results can tell a program which devices it is for.
    placement: dict[str, Any] = {} if inputs else {"out_shardings": replicated}
    settings_of_jit = {"donate_argnums": donated, "compiler_options": ragged.COMPILER_OPTIONS, **placement}
    run = jax.jit(lambda *arrays: primitive.bind(*arrays, **params), **settings_of_jit)
    return run.lower(*inputs).compile()


def _array(value: Any, sharding: Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype, sharding=sharding, weak_type=value.aval.weak_type)


def _variables(values: Iterable[Var | Literal]) -> list[Var]:
    return [value for value in values if isinstance(value, Var)]


def _donated(call: JaxprEqn) -> list[Var]:
    flags = call.params.get("donated_invars", ())
    return _variables(value for value, is_donated in zip(call.invars, flags, strict=False) if is_donated)


@functools.cache
def _bytes_on_a_device(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize

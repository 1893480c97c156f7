"""sparsereel bench break_even [--tokens=1024,4096,32768]

Finds the density at which selection plus sparse attention costs what dense attention does, forward and backward.
The dispatcher's table holds these figures. On other hardware, give one to `sparsity.break_even`.
"""

import functools
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

from pallas_kernels.tiles import count_runs
from sparsereel.errors import InputError
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import report
from sparsereel.sparsity.attention import Selector, predicted_attention, sparse_backend
from sparsereel.sparsity.dense import dense_attention, dense_backend
from sparsereel.sparsity.inputs import AttentionInputs
from sparsereel.sparsity.predictor import init_predictor
from sparsereel.training import RunConfig

_DENSITIES = (0.02, 0.1, 0.25, 0.5, 0.75, 1.0)
_SECONDS_PER_TIMING = 0.05


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options, default="wan_1_3b")
    flags.DEFINE_list("tokens", "1024,4096,32768", "The lengths to measure.", flag_values=options)
    flags.DEFINE_integer("batch_tokens", 32768, "Shorter lengths are batched up to this many.", flag_values=options)
    report.define_out(options)
    overrides = command_line.parse(options, arguments, __doc__)
    if not all(tokens.isdecimal() and int(tokens) for tokens in options.tokens):
        raise InputError(f"--tokens must be positive whole numbers, not {options.tokens}")
    config = command_line.load_config(options.config, overrides)
    rows = [_measure(config, tokens, max(1, options.batch_tokens // tokens)) for tokens in map(int, options.tokens)]
    for row in rows:
        sparse = ", ".join(
            f"{density:.2f}: {ms:.2f}" for density, ms in zip(row["densities"], row["sparse_ms"], strict=True)
        )
        print(
            f"{row['batch']} x {row['tokens']} tokens: break-even {row['break_even']:.2f}; "
            f"{row['dense_backend']} dense {row['dense_ms']:.2f} ms; {row['sparse_backend']} ms by density {sparse}"
        )
    report.finish(options, {"lengths": rows})


def _measure(config: RunConfig, tokens: int, batch: int) -> dict[str, Any]:
    model, tiles = config.model, count_runs(tokens)
    q = jax.ShapeDtypeStruct((batch, tokens, model.heads, model.head_dim), model.dtype)
    backend = sparse_backend(config.attention.backend, q, config.predictor.rank)
    inputs = [jax.random.normal(key, q.shape, q.dtype) for key in jax.random.split(jax.random.key(0), 4)]
    predictor = init_predictor(jax.random.key(1), model.heads, model.head_dim, config.predictor)
    budgets = np.unique(np.ceil(np.array(_DENSITIES) * tiles)).astype(int)

    def sparse(q: jax.Array, k: jax.Array, v: jax.Array, selector: Selector) -> jax.Array:
        source = v.reshape(batch, tokens, -1)  # any array of the layer input's shape costs the same
        return predicted_attention(AttentionInputs(q, k, v, source), selector, config.attention.backend)

    dense_ms = _milliseconds(dense_attention, inputs)
    sparse_ms = [_milliseconds(sparse, inputs, Selector(predictor, jnp.full(model.heads, n))) for n in budgets]
    return {
        "tokens": tokens,
        "batch": batch,
        "dense_backend": dense_backend(model.head_dim, q.dtype),
        "sparse_backend": backend,
        "dense_ms": dense_ms,
        "densities": (budgets / tiles).tolist(),
        "sparse_ms": sparse_ms,
        "break_even": float(np.interp(dense_ms, np.maximum.accumulate(sparse_ms), budgets / tiles, left=0)),
    }


@functools.partial(jax.jit, static_argnums=0)
def _both_directions(attend: Callable[..., jax.Array], inputs: list[jax.Array], *selector: Selector) -> Any:
    out, pullback = jax.vjp(lambda *qkv: attend(*qkv, *selector), *inputs[:3])
    return out, pullback(inputs[3])


def _milliseconds(attend: Callable[..., jax.Array], inputs: list[jax.Array], *selector: Selector) -> float:
    def run(calls: int) -> None:
        for _ in range(calls):
            result = _both_directions(attend, inputs, *selector)
        jax.block_until_ready(result)

    run(1)
    calls = max(1, round(_SECONDS_PER_TIMING / timeit.timeit(lambda: run(1), number=1)))
    return 1e3 * statistics.median(timeit.repeat(lambda: run(calls), number=1, repeat=3)) / calls

"""sparsereel bench break_even [--tokens=512,1024,4096,32768]

Finds the density at which selection plus sparse attention costs what dense attention does, forward and backward.
The dispatcher's table holds these figures. On other hardware, give one to `sparsity.break_even`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

from pallas_kernels.dense import dense_attention, dense_backend
from pallas_kernels.tiles import count_runs
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import report
from sparsereel.experiments.benchmarks.timing import Call, milliseconds
from sparsereel.sparsity.attention import SparseOptions, count_slots, listed_attention, sparse_backend
from sparsereel.sparsity.predictor import Predictor, init_predictor
from sparsereel.sparsity.rules import AttentionInputs, SelectionContext, SelectionRule, Weights
from sparsereel.training import RunConfig

_DENSITIES = (0.02, 0.1, 0.25, 0.5, 0.75, 1.0)


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options, default="wan_1_3b")
    flags.DEFINE_list("tokens", "512,1024,4096,32768", "Measures at these numbers of tokens.", flag_values=options)
    flags.DEFINE_integer("batch_tokens", 32768, "Shorter lengths are batched up to this many.", flag_values=options)
    report.define_out(options)
    overrides = command_line.parse(options, arguments, __doc__)
    lengths = report.numbers(options, "tokens", int, lambda n: n > 0, "positive whole numbers")
    # The break-even is not known yet, and a config with a finer granule must name one.
    config = command_line.load_config(options.config, [*overrides, "--config.sparsity.break_even=1"])
    rows = [_measure(config, tokens, max(1, options.batch_tokens // tokens)) for tokens in lengths]
    for row in rows:
        sparse = ", ".join(
            f"{density:.2f}: {ms:.2f}" for density, ms in zip(row["densities"], row["sparse_ms"], strict=True)
        )
        print(
            f"{row['batch']} x {row['tokens']} tokens: break-even {row['break_even']:.2f}; "
            f"{row['dense_backend']} dense {row['dense_ms']:.2f} ms; {row['sparse_backend']} ms by density {sparse}"
        )
    report.finish(options, {"lengths": rows, "settings": dataclasses.asdict(config)})


def _measure(config: RunConfig, tokens: int, batch: int) -> dict[str, Any]:
    model, attention, granule = config.model, config.attention, config.sparsity.granule
    granules = count_runs(tokens, granule)
    q = jax.ShapeDtypeStruct((batch, tokens, model.heads, model.head_dim), model.dtype)
    backend = sparse_backend(attention.backend, q, config.selection_rank, granule)
    inputs = [jax.random.normal(key, q.shape, q.dtype) for key in jax.random.split(jax.random.key(0), 4)]
    predictor = init_predictor(config.selection_rule, jax.random.key(1), model.heads, model.head_dim)
    budgets = np.unique(np.ceil(np.array(_DENSITIES) * granules)).astype(int)

    calls = {0: Call(functools.partial(_both_directions, None, config.selection_rule, inputs, {}, None))}
    for budget in budgets.tolist():
        sparse = config.sparse_options(count_slots(granules, budget))
        each_head = jnp.full(model.heads, budget)
        calls[budget] = Call(
            functools.partial(_both_directions, sparse, config.selection_rule, inputs, predictor, each_head)
        )
    for call in calls.values():
        call.seconds(1)  # compiles it
    dense_ms, *sparse_ms = milliseconds(calls).values()
    return {
        "tokens": tokens,
        "batch": batch,
        "dense_backend": dense_backend(model.head_dim, q.dtype),
        "sparse_backend": backend,
        "dense_ms": dense_ms,
        "densities": (budgets / granules).tolist(),
        "sparse_ms": sparse_ms,
        "break_even": float(np.interp(dense_ms, np.maximum.accumulate(sparse_ms), budgets / granules, left=0)),
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def _both_directions(
    sparse: SparseOptions | None, rule: SelectionRule, inputs: list[jax.Array], weights: Weights, budgets: Any
) -> Any:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        if sparse is None:
            return dense_attention(q, k, v)
        source = v.reshape(*v.shape[:2], -1)  # any array of the layer input's shape costs the same
        grid = 1, 1, q.shape[1]
        context = SelectionContext(
            budgets=budgets, slots=sparse.slots, granule=sparse.granule, grid=grid, backend=sparse.backend
        )
        lists, _ = Predictor(rule, weights, context).select(AttentionInputs(q, k, v, source))
        return listed_attention(q, k, v, lists, sparse)

    q, k, v, d_out = inputs
    out, pullback = jax.vjp(attend, q, k, v)
    return out, pullback(d_out)

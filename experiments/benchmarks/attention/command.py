"""sparsereel bench attention [--tokens=32768] [--densities=0.1] [--out=attention.json]

Times attention, forward and backward, with all its glue. Each arm's results are checked before it is timed.

  dense, torch_dense      cuDNN, through JAX and through PyTorch. Speed-ups are over the faster
  hopper, triton, xla     our backends; `deterministic` is Hopper's repeatable backward pass
  flex, flex_tuned, vsa   PyTorch's FlexAttention, the same autotuned, and FastVideo's CUDA kernel

Without --arms it runs all that this machine can, but for `xla` on a GPU and `flex_tuned`. --out gets a plot beside it.
"""

import functools
import importlib
import importlib.util
import itertools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from absl import flags

from pallas_kernels import TILE, BackendError
from pallas_kernels.backends import choose_backend, compute_capability
from pallas_kernels.sparse_attention.limits import input_obstacles
from pallas_kernels.tiles import GRANULES
from sparsereel.errors import InputError, require_at_least
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import report, timing
from sparsereel.experiments.benchmarks.attention import lists
from sparsereel.experiments.benchmarks.attention.arms import Entry, in_jax
from sparsereel.experiments.benchmarks.attention.plot import plot_speedups
from sparsereel.experiments.benchmarks.attention.problem import TOLERANCE, Check, Problem, random_tensors

type Row = dict[str, Any]
type Heat = tuple[Row, Problem, list[str]]  # a setting, its inputs, and the arms to run on them

_DENSE = ("dense", "torch_dense")
_OURS = {"hopper": "hopper", "deterministic": "hopper", "triton": "triton", "xla": "xla"}  # and their backends
_PEERS = {"torch_dense": "torch", "flex": "torch", "flex_tuned": "torch", "vsa": "fastvideo_kernel"}  # and packages
_ARMS = ("dense", *_OURS, *_PEERS)


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    lengths = report.numbers(options, "tokens", int, lambda n: n > 0 and n % TILE == 0, f"multiples of {TILE}")
    densities = report.numbers(options, "densities", float, lambda share: 0 < share <= 1, "shares in (0, 1]")
    granules = report.numbers(options, "granules", int, GRANULES.__contains__, f"granules among {GRANULES}")
    kinds = report.names(options, "lists", lists.KINDS)
    if "trained" in kinds and not options.workdir:
        raise InputError("--lists=trained needs --workdir, a run trained with attention.kind=dsv")
    arms = _choose_arms(options, max(lengths), min(granules))
    recorded = {n: lists.record_scores(options.workdir, options.heads, n) for n in granules if "trained" in kinds}

    rows: list[Row] = []
    figures = {"heads": options.heads, "head_dim": options.head_dim, "rows": rows}
    print("  tokens density   lists granule           arm  forward ms   both ms speed-up")
    for tokens in lengths:
        tensors = random_tensors(tokens, options.heads, options.head_dim)
        dense = _measure([({"tokens": tokens}, Problem(tensors, None), [arm for arm in arms if arm in _DENSE])])
        rows += map(_show, dense)
        dense_ms = min((row["both_ms"] for row in dense if "both_ms" in row), default=None)
        for density in densities:
            heats: list[Heat] = []
            for granule, kind in itertools.product(granules, kinds):
                budget = math.ceil(density * (tokens // granule))
                setting = {"tokens": tokens, "density": density, "lists": kind, "granule": granule, "budget": budget}
                chosen = lists.make_lists(kind, tokens, options.heads, granule, budget, recorded.get(granule))
                entrants = [arm for arm in arms if arm not in _DENSE and (granule == TILE or arm in _OURS)]
                heats.append((setting, Problem(tensors, chosen, granule), entrants))
            for row in _measure(heats):
                speedup = {"speedup": dense_ms / row["both_ms"]} if dense_ms and "both_ms" in row else {}
                rows.append(_show(row | speedup))
            report.save(options, figures)
    report.finish(options, figures)
    if options.out and any("speedup" in row for row in rows):
        title = "Forward and backward, {heads} heads of {head_dim}, {device}".format_map(report.save(options, figures))
        plot_speedups(rows, title).savefig(Path(options.out).expanduser().with_suffix(".png"), dpi=110)
    if failed := sorted({row["arm"] for row in rows if "failure" in row}):
        raise SystemExit(f"sparsereel: {' and '.join(failed)} failed, and those rows have no time")


def _parse(arguments: list[str]) -> flags.FlagValues:
    options = flags.FlagValues()
    flags.DEFINE_list("tokens", "8192,32768,131072,524288", "The lengths.", flag_values=options)
    flags.DEFINE_list("densities", "0.02,0.1,0.5", "The shares of keys that a query tile reads.", flag_values=options)
    flags.DEFINE_list("lists", "even,skewed", "Among even, skewed and trained.", flag_values=options)
    flags.DEFINE_list("granules", "128", "Keys per list entry. The peers take 128 only.", flag_values=options)
    flags.DEFINE_list("arms", None, "The arms to run.", flag_values=options)
    flags.DEFINE_integer("heads", 12, "Attention heads.", flag_values=options)
    flags.DEFINE_integer("head_dim", 128, "The head size.", flag_values=options)
    flags.DEFINE_string("workdir", "", "The run whose predictors give the trained lists.", options)
    report.define_out(options)
    if command_line.parse(options, arguments, __doc__, optional=["arms"]):
        raise InputError("this benchmark takes no config: its flags give the shapes")
    require_at_least(1, "", options, "heads", "head_dim")
    return options


def _choose_arms(options: flags.FlagValues, tokens: int, granule: int) -> list[str]:
    """Arms that were named must be able to run. The others are left out, with the reason."""
    named = None if options.arms is None else report.names(options, "arms", _ARMS)
    if importlib.util.find_spec("torch") and _PEERS.keys() & set(named or _PEERS):
        os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.5"  # the rest is PyTorch's
    shape, on_gpu = (1, tokens, options.heads, options.head_dim), compute_capability() >= 8

    def obstacle(arm: str) -> str | None:
        if package := _PEERS.get(arm):
            if not importlib.util.find_spec(package):
                return f"{package} is not installed"
            return None if on_gpu else "it needs an NVIDIA GPU of compute capability 8.0 or more"
        try:
            obstacles = input_obstacles(shape, tokens, 1, jnp.dtype(jnp.bfloat16), granule)
            choose_backend("attention", _OURS.get(arm, "xla"), obstacles)
        except BackendError as error:
            return str(error)
        return None

    arms = []
    for arm in named or [arm for arm in _ARMS if arm != "flex_tuned" and not (arm == "xla" and on_gpu)]:
        if not (reason := obstacle(arm)):
            arms.append(arm)
        elif named:
            raise InputError(f"--arms: {arm} cannot run here: {reason}")
        else:
            print(f"{arm} is left out: {reason}")
    return arms


def _entrant(arm: str) -> Callable[[Problem], Entry]:
    if arm not in _PEERS:
        return functools.partial(in_jax, backend=_OURS.get(arm, "auto"), deterministic=arm == "deterministic")
    peers = importlib.import_module(f"{__package__}.peers")  # only now, since it needs PyTorch
    return (
        functools.partial(peers.flex, mode="max-autotune-no-cudagraphs") if arm == "flex_tuned" else getattr(peers, arm)
    )


def _measure(heats: list[Heat]) -> list[Row]:
    """All are timed in turns, so that a change of clock falls on them alike."""
    rows: list[Row] = []
    calls: dict[tuple[int, str], timing.Call] = {}
    for setting, problem, arms in (heat for heat in heats if heat[2]):
        check = Check(problem)
        for arm in arms:
            verdict, entry = _qualify(arm, problem, check)
            if entry:
                calls |= {(len(rows), "forward_ms"): entry.forward, (len(rows), "both_ms"): entry.both}
            rows.append(setting | {"arm": arm} | verdict)
    for (number, key), value in timing.milliseconds(calls).items():
        rows[number][key] = value
    return rows


def _qualify(arm: str, problem: Problem, check: Check) -> tuple[Row, Entry | None]:
    """The arm, compiled, if its results are right."""
    try:
        entry = _entrant(arm)(check.problem)
        error = check.error(list(map(entry.to_jax, entry.both.start())))
        entry = _entrant(arm)(problem)
        entry.forward.seconds(1)
    except Exception as fault:
        if arm not in _PEERS:
            raise
        # Another project's fault must not cost the other rows.
        return {"failure": f"{type(fault).__name__}: {fault}".splitlines()[0]}, None
    if error > TOLERANCE:
        return {"failure": f"its results are {error:.1%} from the reference"}, None
    return {"error": error}, entry


def _show(row: Row) -> Row:
    setting = "".join(f"{row.get(key, ''):>8}" for key in ("tokens", "density", "lists", "granule"))
    result = f"  {row['failure']}" if "failure" in row else f"{row['forward_ms']:12.2f}{row['both_ms']:10.2f}"
    print(f"{setting}{row['arm']:>14}{result}" + (f"{row['speedup']:9.2f}" if "speedup" in row else ""), flush=True)
    return row

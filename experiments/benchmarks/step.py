"""sparsereel bench step [--config=wan_1_3b] [--density=0.1]

Times whole training steps on random weights and data, through the code that `train` runs: first under DSV, with
selection and predictor tuning, and then with dense attention and no predictor. Both include the optimizer.
"""

import dataclasses
import statistics
import time
from typing import Any

import jax
import numpy as np
from absl import flags

from sparsereel.data.batches import Batch
from sparsereel.errors import require_at_least, require_between
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import report
from sparsereel.planning.flops import training_flops
from sparsereel.training import RunConfig
from sparsereel.training.network import Network
from sparsereel.training.state import initial_state
from sparsereel.training.step import train_step


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options, default="wan_1_3b")
    flags.DEFINE_float("density", 0.1, "The share of key tiles that every layer keeps.", flag_values=options)
    flags.DEFINE_integer("repeats", 8, "Timed steps in each arm.", flag_values=options)
    report.define_out(options)
    overrides = command_line.parse(options, arguments, __doc__)
    require_between(0, 1, "", options, "density", ends="(]")
    require_at_least(1, "", options, "repeats")
    config = command_line.load_config(options.config, overrides)
    jax.config.update("jax_enable_compilation_cache", False)  # the first step's time is that of a first run

    arms = {
        kind: _measure(_arm(config, kind, options.density, options.repeats), options.repeats)
        for kind in ("dsv", "dense")
    }
    print(
        f"{'':6}{'backend':>8}{'density':>9}{'step s':>9}{'spread':>8}{'TFLOP/s':>9}{'first step s':>14}{'peak GB':>9}"
    )
    for kind, arm in arms.items():
        print(
            f"{kind:6}{arm['backend']:>8}{arm['density']:9.3f}{arm['step_seconds']:9.3f}{arm['spread']:8.1%}"
            f"{arm['model_tflops']:9.1f}{arm['first_step_seconds']:14.1f}{arm['peak_gb'] or float('nan'):9.1f}"
        )
    speedup = arms["dense"]["step_seconds"] / arms["dsv"]["step_seconds"]
    every, profile = (
        config.sparsity.profile_every_sparse,
        arms["dsv"]["last_step_seconds"] - arms["dsv"]["step_seconds"],
    )
    with_profiler = arms["dense"]["step_seconds"] / (arms["dsv"]["step_seconds"] + max(profile, 0) / every)
    print(
        f"DSV is {speedup:.2f} times as fast at {arms['dsv']['tokens']:,} tokens, "
        f"{with_profiler:.2f} with a profile every {every} steps"
    )
    report.finish(options, {**arms, "speedup": speedup, "speedup_with_profiler": with_profiler})


def _arm(config: RunConfig, kind: str, density: float, repeats: int) -> RunConfig:
    """Every layer is sparse from step 1, and only the first and last steps run the profiler."""
    sparsity = dataclasses.replace(config.sparsity, density=density, switch_step=1, profile_every_sparse=repeats + 3)
    return dataclasses.replace(config, attention=dataclasses.replace(config.attention, kind=kind), sparsity=sparsity)


def _measure(config: RunConfig, repeats: int) -> dict[str, Any]:
    network, batch = Network(config), jax.device_put(_random_batch(config))
    state, seconds = jax.block_until_ready(initial_state(network)), []
    for _ in range(repeats + 3):
        started = time.perf_counter()
        state, metrics = train_step(network, state, batch)
        seconds.append(time.perf_counter() - started)
    first, _, *timed, last = seconds
    median, density = statistics.median(timed), metrics["density"]
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")  # of the process so far
    return {
        "backend": network.dense_backend if config.attention.kind == "dense" else network.sparse_backend,
        "tokens": network.tokens,
        "density": density,
        "step_seconds": median,
        "spread": (max(timed) - min(timed)) / median,
        "first_step_seconds": first,
        "last_step_seconds": last,
        "model_tflops": config.data.batch_size * training_flops(config.model, network.tokens, density) / median / 1e12,
        "peak_gb": peak and peak / 1e9,
    }


def _random_batch(config: RunConfig) -> Batch:
    rng, model, samples = np.random.default_rng(config.seed), config.model, config.data.batch_size
    video = rng.standard_normal((samples, *config.latent_size, model.channels), np.float32)
    if model.vocabulary:
        return Batch(video, rng.integers(model.vocabulary, size=(samples, model.text_length), dtype=np.int32))
    return Batch(video, rng.standard_normal((samples, model.text_length, model.text_dim), np.float32))

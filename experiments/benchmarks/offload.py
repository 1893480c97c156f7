"""sparsereel bench offload [--config=wan_14b] [--config.model.layers=N] [--sizes=21x480x832,81x480x832] [--arms=...]

Times whole training steps on random weights and one repeated random batch, with the state in each place:

  serial      streamed, with the transfers taking turns with the computation
  stream      streamed, with overlap
  optimizer   the optimizer's state on the host
  resident    everything on the GPU

The arms differ in `offload` alone. It gives each one's time and GPU peak beside those that `plan` models, the loss at
fixed noise before and after, and the share of the weights that a gradient reached. A peak is the process's, so it is
left out where an earlier arm's was higher. It also measures the link, for `cluster.host_gb_per_second`.
"""

import dataclasses
import math
import resource
import statistics
import time
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import flags

from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine.network import Network
from sparsereel.engine.state import TrainState
from sparsereel.errors import InputError, require_at_least
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import report, workload
from sparsereel.launch.environment import size_memory
from sparsereel.model.parts import Tree
from sparsereel.offload.host import to_device, to_host
from sparsereel.offload.prefetcher import LayerPrefetcher
from sparsereel.planning import resources
from sparsereel.planning.exhaustion import explaining_exhaustion
from sparsereel.planning.fit import claim_memory
from sparsereel.planning.host import current_limit
from sparsereel.planning.remat import with_remat_here
from sparsereel.training import RunConfig
from sparsereel.training.measuring.validation import held_out_loss
from sparsereel.training.step import next_parameters, train_step

type Figures = dict[str, Any]

_ARMS: dict[str, dict[str, Any]] = {  # by rising peak
    "serial": {"offload.mode": "stream", "offload.prefetch": 0},
    "stream": {"offload.mode": "stream"},
    "optimizer": {"offload.mode": "optimizer"},
    "resident": {"offload.mode": "none"},
}


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options, default="wan_14b")
    command_line.define_density(options)
    workload.define_sizes(options)
    flags.DEFINE_list("arms", ",".join(_ARMS), "Times these ways of keeping the state.", flag_values=options)
    flags.DEFINE_integer("repeats", 4, "Times so many steps in each arm, after one that compiles.", flag_values=options)
    report.define_out(options)
    overrides = command_line.parse(options, arguments, __doc__)
    require_at_least(1, "", options, "repeats")
    if any("config.offload.mode" in override for override in overrides):
        raise InputError("this benchmark sets offload.mode itself: use --arms")
    chosen = report.names(options, "arms", _ARMS)
    base = command_line.load_at_density(options, overrides).changed({"checkpoint.every": 0})
    sizes = workload.at_each_size(options, workload.sparse_from_the_start(base, options.repeats, overrides))
    runs = [(arm, config.changed(changes)) for arm, changes in _ARMS.items() if arm in chosen for config in sizes]

    largest_first = sorted((config for _, config in runs), key=lambda config: -resources.needs(config).pool)
    size_memory(*map(resources.needs, largest_first))
    for config in largest_first:  # so that one pool serves them all, and none is refused after others were timed
        claim_memory(config, Network(config).mesh)
    figures: Figures = {"rows": [], "settings": dataclasses.asdict(base), "host_gb_per_second": _link_speed(base)}
    print("an upload moves {host_gb_per_second:.1f} GB/s".format_map(figures), flush=True)
    for arm, config in runs:
        with explaining_exhaustion(config, Network(config).mesh):
            row = _measure(config, options.repeats)
        figures["rows"].append(_show({"arm": arm, "tokens": math.prod(config.grid)} | row))
        report.save(options, figures)
    figures["host_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    figures["planned_host_gb"] = max(resources.needs(config).host(current_limit()) for _, config in runs) / 1e9
    print("host peak {host_gb:.1f} GB, planned {planned_host_gb:.1f} on a machine with GPUs".format_map(figures))
    _compare(figures["rows"])
    report.finish(options, figures)


def _measure(config: RunConfig, repeats: int) -> Figures:
    network, peak_before = Network(with_remat_here(config)), _gpu_peak()
    batch, state = workload.random_batch(network), workload.starting_state(network)

    def fixed_loss(state: TrainState) -> float:
        noise = fixed_noise(len(batch.video), config.flow.shift)
        return float(held_out_loss(network, next_parameters(network, state), batch, noise))

    before, seconds, losses = fixed_loss(state), [], []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        state, metrics = train_step(network, state, batch)
        seconds.append(time.perf_counter() - started)
        losses.append(metrics["loss"])
    timed = seconds[1:]
    median = statistics.median(timed)
    config = network.config
    attention = resources.attention_at(
        config, min((metrics["layer_density"][n] for n in config.predicted_layers), default=1)
    )
    return {
        "step_seconds": median,
        "planned_seconds": resources.step_time(config, attention).seconds,
        "spread": (max(timed) - min(timed)) / median,
        "gpu_gb": _gpu_peak() / 1e9 if _gpu_peak() > peak_before else None,
        "planned_gpu_gb": resources.needs(config, attention).device / 1e9,
        "loss_before": before,
        "loss_after": fixed_loss(state),
        "training_losses": losses,
        "trained_share": _count_trained(config, state) / resources.count_all_weights(config),
    }


def _link_speed(config: RunConfig) -> float:
    """Measures an upload's speed in GB/s. Machines with the same GPU differ widely in it."""
    stored = jax.block_until_ready(to_host(jnp.ones((config.model.width, config.model.ffn_dim))))
    seconds = timeit.repeat(lambda: jax.block_until_ready(to_device(stored)), number=1, repeat=9)
    return stored.nbytes / statistics.median(seconds) / 1e9


def _count_trained(config: RunConfig, state: TrainState) -> int:
    """Counts the weights that a gradient has reached, or returns 0 under an optimizer other than Adam.

    It reads Adam's second moment, since weight decay alone would also move a weight.
    """
    if not isinstance(state.model.stem.moments[0], optax.ScaleByAdamState):
        return 0
    prefetcher, moments = LayerPrefetcher(config.offload), (part.moments[0].nu for part in state.model.flat())
    counts = [prefetcher.track(_count_nonzero(squares)) for squares in prefetcher.prefetch(moments)]
    return sum(map(int, jax.tree.leaves(counts)))


@jax.jit
def _count_nonzero(tree: Tree) -> Tree:
    return jax.tree.map(jnp.count_nonzero, tree)


def _gpu_peak() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def _show(row: Figures) -> Figures:
    peak = "" if row["gpu_gb"] is None else "GPU peak {gpu_gb:.1f} GB (planned {planned_gpu_gb:.1f}), "
    text = "{tokens:,} tokens, {arm}: {step_seconds:.3f} s a step (planned {planned_seconds:.3f}), "
    learning = "loss {loss_before:.4f} to {loss_after:.4f}, {trained_share:.4%} of the weights trained"
    print((text + peak + learning).format_map(row), flush=True)
    return row


def _compare(rows: list[Figures]) -> None:
    resident = {row["tokens"]: row["step_seconds"] for row in rows if row["arm"] == "resident"}
    for row in rows:
        if resident and row["arm"] != "resident":
            row["of_resident"] = resident[row["tokens"]] / row["step_seconds"]
            print("{tokens:,} tokens, {arm}: {of_resident:.1%} of resident throughput".format_map(row))

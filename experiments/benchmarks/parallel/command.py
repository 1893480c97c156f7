"""sparsereel bench parallel [--workdir=RUN [--save=FILE.npz] | --selections=FILE.npz] [--devices=4,8]

Compares the schemes of context parallelism on recorded selections, by default those that come with sparsereel.
It counts the bytes that each scheme sends, and the balance of the heads. It times nothing.
The tiles are placed from one sample, as in training, and the bytes are counted on the others. The sparse schemes
also send low-rank and pooled keys, which are counted at the default rank and granule.
"""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

from sparsereel.analysis.selections import Recording, record_selections
from sparsereel.errors import InputError, require_at_least
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import report
from sparsereel.experiments.benchmarks.parallel import heads
from sparsereel.experiments.benchmarks.parallel.traffic import Traffic
from sparsereel.ownership import refuse_to_replace
from sparsereel.parallel import ClusterConfig, ParallelConfig
from sparsereel.parallel.costs import Workload
from sparsereel.parallel.placement import default_placement, frame_placement, place_tiles
from sparsereel.parallel.planner import Planner
from sparsereel.sparsity import PredictorConfig, SparsityConfig
from sparsereel.sparsity.attention import count_slots

BUNDLED_SELECTIONS = Path(__file__).with_name("selections.npz")
_BASELINE, _OURS = "sparse ring, over frames", "routed and placed"


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    flags.DEFINE_list("devices", "4,8", "Shares a video among each of these numbers of devices.", flag_values=options)
    flags.DEFINE_string("workdir", "", "Records the selections from this run.", options)
    flags.DEFINE_integer("samples", 6, "Records so many clips, each at its own noise level.", flag_values=options)
    flags.DEFINE_string("save", "", "Saves the recording in this file.", options)
    flags.DEFINE_string("selections", "", "Reads a recording that was saved earlier.", options)
    report.define_out(options)
    if command_line.parse(options, arguments, __doc__):
        raise InputError("this benchmark takes no config: the recording gives the shapes")
    sizes = report.numbers(options, "devices", int, lambda n: n > 1, "whole numbers above 1")
    require_at_least(2, "", options, "samples")
    if (options.workdir and options.selections) or (options.save and not options.workdir):
        raise InputError("give either --selections, or --workdir with or without --save")
    if options.save and not options.overwrite:
        refuse_to_replace([Path(options.save).expanduser()], Recording.is_in)
    _make_cpu_devices(max(sizes))

    if options.workdir:
        recording = record_selections(options.workdir, options.samples)
        if options.save:
            recording.save(Path(options.save).expanduser())
    else:
        recording = Recording.load(Path(options.selections or BUNDLED_SELECTIONS).expanduser())
    layers, samples, head_count = recording.selections.shape[:3]
    if samples < 2:
        raise InputError("the recording needs two samples or more: one to place the tiles, and others to count on")
    print(
        f"{layers} layers of {head_count} heads of {recording.head_dim}, {math.prod(recording.grid):,} tokens, "
        f"{samples} samples, mean density {recording.density.mean():.2f}"
    )
    rows = [_show({"devices": n} | _count_bytes(recording, n) | _balance_heads(recording, n)) for n in sizes]
    report.save(options, {"rows": rows})


def _make_cpu_devices(count: int) -> None:
    if jax.config.jax_num_cpu_devices < count:  # type: ignore[attr-defined]
        jax.config.update("jax_num_cpu_devices", count)


def _count_bytes(recording: Recording, devices: int) -> dict[str, Any]:
    layers, samples, head_count = recording.selections.shape[:3]
    grid, stretch = recording.grid, recording.stretch
    default, frames = default_placement(math.prod(grid), devices), frame_placement(grid, devices, stretch)
    placed = place_tiles(list(recording.selections[:, [samples // 2]]), grid, devices, default, stretch)
    others = np.delete(recording.selections, samples // 2, axis=1)
    traffic = Traffic(devices, head_count, len(default) // devices, recording.head_dim)
    tiles = recording.selections.shape[3]
    slots = [count_slots(tiles, round(tiles * layer.max())) for layer in recording.density]
    low_rank = sum(slots.count(n) * traffic.selection(PredictorConfig().rank, n) for n in set(slots))
    pooled = layers * traffic.pooled_keys(SparsityConfig().granule)
    sparse = {
        _BASELINE: (traffic.sparse_ring, frames),
        "routed, over frames": (traffic.routed, frames),
        "routed, in the model's order": (traffic.routed, default),
        _OURS: (traffic.routed, placed),
    }
    sent = {"dense ring": layers * traffic.dense_ring(), "Ulysses": layers * traffic.ulysses()}
    for name, (count, order) in sparse.items():
        sent[name] = low_rank + pooled + sum(count(layer, order) for layer in others)
    saving = 1 - sent[_OURS] / sent[_BASELINE]
    return {"bytes": sent, "low_rank_bytes": low_rank, "pooled_bytes": pooled, "saving": saving}


def _balance_heads(recording: Recording, devices: int) -> dict[str, Any]:
    density = recording.density
    shapes = {"heads": density.shape[1], "head_dim": recording.head_dim, "rank": PredictorConfig().rank}
    work = Workload(grid=recording.grid, devices=devices, samples=1, value_bytes=2, **shapes)
    planner = Planner(ParallelConfig(strategy="heads"), ClusterConfig(), work, spare_bytes=math.inf)
    plan, _ = planner.plan(np.ones(len(density), bool), density)
    best = np.array([heads.best_possible(layer, devices) for layer in density])
    busiest = {
        "in order": [heads.in_order(layer, devices) for layer in density],
        "as planned": list(map(heads.as_planned, density, plan.layers)),
    }
    return {"busiest_over_best": {name: (loads / best).tolist() for name, loads in busiest.items()}}


def _show(row: dict[str, Any]) -> dict[str, Any]:
    print(f"\n{row['devices']} devices. MB that one sends in a forward pass, on average, in bfloat16:")
    for name, sent in row["bytes"].items():
        print(f"  {name:30}{sent / 1e6:9.1f}{sent / row['bytes'][_BASELINE] - 1:+8.1%}")
    low_rank, pooled = row["low_rank_bytes"] / 1e6, row["pooled_bytes"] / 1e6
    print(f"  The last four include {low_rank:.1f} MB for selection, and {pooled:.1f} MB of pooled keys.")
    print("The busiest device's attention, over the best possible assignment of heads:")
    for name, ratios in row["busiest_over_best"].items():
        print(f"  {name:30}mean {np.mean(ratios):.3f}, worst layer {max(ratios):.3f}", flush=True)
    return row

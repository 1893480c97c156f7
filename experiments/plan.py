"""sparsereel plan --config=C [--config.mesh.context=N] [--config.cluster.KEY=VALUE]

Prints how a config would train on a cluster, without that cluster: each layer's split and load balance, the bytes
sent, the memory on a device and on its host, and a step's time. It also gives a sampling step's time and memory.
Every figure comes from a model, and none is measured.
"""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
from absl import flags

from sparsereel.analysis.selections import Recording
from sparsereel.attention.layer import LayerKind
from sparsereel.errors import InputError, no_effect, require_between
from sparsereel.experiments import command_line
from sparsereel.parallel.costs import Cost
from sparsereel.parallel.plan import LayerAssignment, ParallelPlan, Split
from sparsereel.parallel.planner import Planner
from sparsereel.planning.fit import Machine, refusal
from sparsereel.planning.host import host_memory
from sparsereel.planning.remat import describe_remat, with_remat
from sparsereel.planning.resources import (
    count_all_weights,
    device_memory,
    layer_costs,
    make_planner,
    needs,
    sampling_step,
    step_time,
    unknown_costs,
    usable_bytes,
    validation_decoder_bytes,
)
from sparsereel.sampling.branches import with_branches_apart
from sparsereel.training import RunConfig

type _Stage = Callable[[Planner], tuple[ParallelPlan, list[Cost]]]  # plans a stage of training, for any mesh

# Nothing here was measured. H100 PCIe cards have about three quarters of the SXM's speed, and share their switches.
_CLUSTERS = {
    "pcie": {
        "cluster.link_gb_per_second": 20.0,
        "cluster.network_gb_per_second": 12.0,
        "cluster.host_gb_per_second": 25.0,
        "cluster.attention_tflops": 320.0,
        "cluster.matmul_tflops": 420.0,
    },
}
_HEADING = f"{'layers':>8}  attention  heads x sequence  head slots  imbalance  sent MB  time ms"


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options)
    flags.DEFINE_float(
        "density", 0.1, "Sets the density of the sparse stage, in place of the config's.", flag_values=options
    )
    flags.DEFINE_string(
        "selections", "", "Plans for the keys recorded in a file from `bench parallel --save`.", options
    )
    flags.DEFINE_enum("cluster", None, list(_CLUSTERS), "Sets the speeds in `cluster` for a kind of server.", options)
    overrides = command_line.parse(options, arguments, __doc__)
    config = command_line.load_for("plan", options.config, overrides)
    if options.cluster:
        given = command_line.overridden_keys(overrides)
        preset = {key: value for key, value in _CLUSTERS[options.cluster].items() if key not in given}
        config = config.changed(preset)
        print(f"--cluster={options.cluster} assumes", *(f"--config.{key}={value}" for key, value in preset.items()))
    _check_density_flag(options, config, overrides)
    require_between(0, 1, "", options, "density", ends="(]")
    recording = _read_recording(Path(options.selections).expanduser(), config) if options.selections else None

    is_auto, config = config.model.remat == "auto", with_remat(config, usable_bytes(config))
    planner, model, mesh = make_planner(config), config.model, config.mesh
    print(
        f"{count_all_weights(config) / 1e6:,.1f}M weights, {planner.work.tokens:,} tokens, "
        f"on {mesh.data} x {mesh.context} devices (data x context). All figures are modelled, for one device."
    )
    if is_auto:
        print(f"model.remat=auto takes {describe_remat(config)}.")
    sparse, density = np.zeros(model.layers, bool), np.ones((model.layers, model.heads))
    predicted = np.isin(np.arange(model.layers), config.predicted_layers)
    print("\nStage 1: dense attention" if predicted.any() else f"\n{config.attention.kind.capitalize()} attention")
    _show(config, lambda planner: planner.plan(sparse, density))
    if recording:
        print(f"\nStage 2: every layer sparse, as recorded, at a mean density of {recording.density.mean():.2f}")
        recorded = dict(enumerate(recording.selections))
        _show(config, lambda planner: planner.plan(~sparse, recording.density, recorded, None, recording.stretch))
    elif predicted.any():
        share = options.density if options["density"].present else config.sparsity.fixed_density or options.density
        print(f"\nStage 2: every head at density {share}, and at worst, with each device reading every key tile")
        _show(config, lambda planner: planner.plan(predicted, np.where(predicted[:, None], share, density)))
    if unknown := unknown_costs(config):
        print(f"\nThe time and memory of {' and '.join(unknown)} are not known, and are guessed from the density.")
    if decoder := validation_decoder_bytes(config):
        print(
            f"\nValidation videos are decoded on the first GPU, in {decoder / 1e9:.3g} GB beside the weights and state."
        )
    _show_verdict(config)


def _check_density_flag(options: flags.FlagValues, config: RunConfig, overrides: list[str]) -> None:
    """Raises if a density was given that the plan would ignore."""
    is_overridden = "sparsity.density" in command_line.overridden_keys(overrides)
    if options["density"].present and not config.predicts:
        raise no_effect("--density", "attention.kind has no dsv layer")
    if options["density"].present and is_overridden:
        raise no_effect("sparsity.density", "--density takes its place")
    if options.selections and (options["density"].present or is_overridden):
        raise no_effect("a density", "--selections has its own")


def _read_recording(path: Path, config: RunConfig) -> Recording:
    if len(config.predicted_layers) < config.model.layers:
        raise InputError(f"--selections is for attention.kind=dsv, not {config.attention.kind}")
    recording = Recording.load(path)
    found, wanted = (recording.grid, *recording.density.shape), (config.grid, config.model.layers, config.model.heads)
    if found != wanted:
        raise InputError(f"{path} was recorded at (token grid, layers, heads) = {found}, and this config has {wanted}")
    return recording


def _show(config: RunConfig, stage: _Stage) -> None:
    """Prints one stage's table of layers, and its totals of traffic, memory and time."""
    print(_HEADING)
    plan, costs = stage(make_planner(config))
    first, costs = 0, layer_costs(config, costs)
    for text, alike in itertools.groupby(map(_describe, plan.layers, config.layers, costs)):
        last = first + len(list(alike)) - 1
        print(f"{f'{first}-{last}' if last > first else first:>8}{text}")
        first = last + 1
    pieces, devices, memory = config.optimizer.accumulation, config.mesh.size, device_memory(config, costs)
    # Each pass gathers the weights twice, in the computation's type, and scatters their float32 gradients once.
    weights = count_all_weights(config) * (2 * make_planner(config).work.value_bytes + 4) * (devices - 1) / devices
    sent, seconds = sum(cost.sent_bytes for cost in costs), sum(cost.seconds for cost in costs)
    print(
        f"A step sends {pieces * sent / 1e9:.3g} GB for attention and {pieces * weights / 1e9:.3g} GB for weights. "
        f"Its attention takes {pieces * seconds:.3g} s."
    )
    parts = ", ".join(f"{name} {size / 1e9:.3g}" for name, size in memory._asdict().items() if size)
    print(f"Memory peaks at {memory.peak / 1e9:.3g} GB ({parts}).")
    wanted, step = needs(config, costs), step_time(config, costs)
    print(
        f"Host memory peaks at {wanted.host() / 1e9:,.1f} GB, with {wanted.devices * wanted.pool / 1e9:,.1f} pinned "
        f"and {wanted.buffers / 1e9:,.1f} for checkpoints and CPU updates."
    )
    moved = f", and moves {step.uploaded / 1e9:,.1f} GB from the host and {step.downloaded / 1e9:,.1f} GB to it"
    print(f"A step takes {step.seconds:.3g} s{moved if config.offload.active else ''}.")
    _show_sampling(config, stage)


def _show_sampling(config: RunConfig, stage: _Stage) -> None:
    """Prints a sampling step's time and memory, and how several devices would share it."""

    @functools.cache
    def fastest(config: RunConfig) -> tuple[ParallelPlan, list[Cost]]:
        return stage(dataclasses.replace(make_planner(config), spare_bytes=math.inf))

    def step(config: RunConfig, branches: int) -> tuple[float, float, str]:
        plan, costs = fastest(config)
        usual = statistics.mode(_degrees(layer.split) for layer in plan.layers)
        return *sampling_step(config, layer_costs(config, costs), branches), usual

    apart = with_branches_apart(config)
    guided, unguided = step(apart, 2), step(config, 1)
    print(
        f"Sampling takes {guided[0]:.3g} s a step and {guided[1] / 1e9:.3g} GB, "
        f"or {unguided[0]:.3g} s and {unguided[1] / 1e9:.3g} GB with no guidance."
    )
    if apart.mesh != config.mesh:
        together = step(config, 2)
        print(
            f"It gives each branch of guidance half of the devices, split {guided[2]} (heads x sequence). "
            f"Both branches on all of them, split {together[2]}, would take {together[0]:.3g} s."
        )


def _show_verdict(config: RunConfig) -> None:
    """Prints whether the run fits the cluster's memory."""
    usable, host_bytes = usable_bytes(config), 1e9 * config.cluster.host_memory_gb or host_memory()
    machine = Machine(usable, host_bytes)
    host = "cluster.host_memory_gb" if config.cluster.host_memory_gb else "this machine's host memory"
    reason = refusal(config, machine)
    print(f"\nAgainst cluster.memory_gb and {host}, it {f'does not fit: {reason}' if reason else 'fits'}.")


def _describe(layer: LayerAssignment, attention: LayerKind, cost: Cost) -> str:
    """Returns one layer's row of the table."""
    split, figures = layer.split, f"{cost.sent_bytes / 1e6:9,.1f}{1e3 * cost.seconds:9.1f}"
    if not attention.kind.uses_exchange:
        return f"{type(attention.kind).__name__.lower():>11}{'gathered':>18}{'':23}{figures}"
    stage = "sparse" if layer.sparse else "dense"
    return f"{stage:>11}{_degrees(split):>18}{split.head_slots:12}{cost.imbalance:11.2f}{figures}"


def _degrees(split: Split) -> str:
    return f"{split.head_degree} x {split.sequence_degree}{'' if split.heads_adjacent else ' (strided)'}"

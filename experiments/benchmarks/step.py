"""sparsereel bench step [--config=wan_1_3b] [--density=0.1] [--sizes=81x480x832,81x720x1280] [--arms=dsv,dense]

Times whole training steps and sampling steps on random weights and data, through the code that `train` and `sample`
run. Training includes the optimizer, and sampling both branches of guidance. The arms:

  config      the config's own attention, whatever its kind, which runs only if it is named
  dsv         at --density, with selection and predictor tuning
  wa_m, wa_l  DSV's window baselines, over 1/3 and 2/3 of each axis
  swin        shifted windows
  deformable  with its offset network and convolution
  matched     deformable, with block matching in place of the offset network
  dense       with no predictor
  dsv_fp8     dsv with model.fp8, which runs only if it is named

Where torch, diffusers and peft are installed, it also times diffusers on the same shape, with PEFT under a LoRA. Those
arms are diffusers, diffusers_checkpointed, diffusers_compiled and diffusers_checkpointed_compiled. With
_sparse after its name, each runs through `sparsereel.torch` at --density.

On a GPU each arm runs in a process of its own, so that its peak memory is its own too.
"""

import dataclasses
import math
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

from sparsereel.data.batches import Batch
from sparsereel.diffusion.sampler import denoise
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import TrainState
from sparsereel.errors import InputError, require_at_least
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import diffusers_arms, report, workload
from sparsereel.experiments.benchmarks.timing import Call
from sparsereel.files import read_json
from sparsereel.launch.environment import gpu_bytes, size_memory, take_memory_on_demand
from sparsereel.launch.joining import own_program
from sparsereel.model.blocks import in_patches
from sparsereel.planning.exhaustion import explaining_exhaustion
from sparsereel.planning.fit import claim_memory
from sparsereel.planning.remat import describe_remat, with_remat_here
from sparsereel.planning.resources import needs
from sparsereel.planning.timing import training_flops
from sparsereel.sampling.denoising import planned_for_sampling, velocity_of
from sparsereel.training import RunConfig
from sparsereel.training.step import next_parameters, train_step

type Figures = dict[str, Any]

_ARMS: dict[str, dict[str, Any]] = {
    "config": {},
    "dsv": {"attention.kind": "dsv"},
    "wa_m": {"attention.kind": "window", "attention.window_share": 1 / 3},
    "wa_l": {"attention.kind": "window", "attention.window_share": 2 / 3},
    "swin": {"attention.kind": "swin"},
    "deformable": {"attention.kind": "deformable"},
    "matched": {"attention.kind": "matched"},
    "dense": {"attention.kind": "dense"},
    "dsv_fp8": {"attention.kind": "dsv", "model.fp8": True},
}
_SOLVER_STEPS = 3  # by which UniPC has used each of its small programs
_BASELINES = ("dense", *diffusers_arms.ARMS)


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options, default="wan_1_3b")
    command_line.define_density(options)
    workload.define_sizes(options)
    flags.DEFINE_list("arms", None, "Times these arms. By default, all that can run.", flag_values=options)
    flags.DEFINE_list("work", "training,sampling", "Times these kinds of step.", flag_values=options)
    flags.DEFINE_integer("repeats", 5, "Times so many steps in each arm.", flag_values=options)
    flags.DEFINE_bool("cold", True, "Ignores the compilation cache, as a first run must.", flag_values=options)
    report.define_out(options)
    overrides = command_line.parse(options, arguments, __doc__)
    require_at_least(1, "", options, "repeats")
    sets_kind = command_line.overridden_keys(overrides) & {"attention.kind", "attention.window_share"}
    if sets_kind and "config" not in (options.arms or ()):
        raise InputError("each arm sets its kind of attention. To time the config's own, give --arms=config,dense")
    work = report.names(options, "work", ("training", "sampling"))
    config = command_line.load_at_density(options, overrides)
    chosen, interval = _chosen_arms(options, config), config.sparsity.profile_every_sparse
    configs = workload.at_each_size(options, workload.sparse_from_the_start(config, options.repeats, overrides))
    environment, is_apart = dict(os.environ), len(chosen) * len(configs) > 1 and gpu_bytes() > 0
    if is_apart:
        take_memory_on_demand()
    else:
        size_memory(*(needs(_of_arm(arm, config)) for config in configs for arm in chosen))
    if options.cold:
        jax.config.update("jax_enable_compilation_cache", False)

    def measure(arm: str, config: RunConfig) -> Figures:
        if is_apart and arm in _ARMS:
            figures = _measure_apart(arm, config, arguments, environment)
        elif arm in _ARMS:
            figures = _measure(arm, _of_arm(arm, config), work, options.repeats)
        else:
            figures = diffusers_arms.measure(arm, config, work, options.repeats)
        shown = (f"{key} {x if isinstance(x, str) else f'{x:.4g}'}" for key, x in figures.items() if key != "backend")
        print(f"{math.prod(config.grid):,} tokens, {arm} on {figures['backend']}: {', '.join(shown)}", flush=True)
        return figures

    sizes: list[Figures] = []
    for config in configs:
        arms = {arm: measure(arm, config) for arm in chosen}
        _compare(arms, interval)
        sizes.append({"tokens": math.prod(config.grid), **arms, "settings": dataclasses.asdict(config)})
        report.save(options, {"sizes": sizes})
    report.finish(options, {"sizes": sizes})


def _of_arm(arm: str, config: RunConfig) -> RunConfig:
    if "attention.kind" in (changes := _ARMS.get(arm, {})):  # The options are those of the config's own kind.
        config = dataclasses.replace(config, attention=dataclasses.replace(config.attention, options={}))
    return config.changed(changes)


def _chosen_arms(options: flags.FlagValues, config: RunConfig) -> list[str]:
    if options.arms is None:
        ours = [arm for arm in _ARMS if arm not in ("config", "dsv_fp8")]
        return ours if diffusers_arms.unavailable_reason(config) else [*ours, *diffusers_arms.ARMS]
    chosen = report.names(options, "arms", [*_ARMS, *diffusers_arms.ARMS, *diffusers_arms.SPARSE_ARMS])
    if set(chosen) - set(_ARMS) and (reason := diffusers_arms.unavailable_reason(config)):
        raise InputError(f"--arms: diffusers cannot be timed here: {reason}")
    return chosen


def _measure_apart(arm: str, config: RunConfig, arguments: list[str], environment: dict[str, str]) -> Figures:
    """Runs this same command for one arm and one size, in a new process."""
    size = f"{config.data.frames}x{config.data.height}x{config.data.width}"
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "figures.json"
        command = own_program("bench", "step", *arguments, f"--arms={arm}", f"--sizes={size}", f"--out={out}")
        if status := subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=False).returncode:
            raise InputError(f"the {arm} arm ended with status {status}")
        return read_json(out)["sizes"][0][arm]


def _measure(arm: str, config: RunConfig, work: list[str], repeats: int) -> Figures:
    figures: Figures = {}
    with explaining_exhaustion(config, Network(config, training=False).mesh, training="training" in work):
        if "training" in work:
            figures |= _measure_training(config, repeats)
        if "sampling" in work:
            figures = _measure_sampling(config, repeats) | figures
    if peak := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        figures["peak_gb"] = peak / 1e9
    return figures


def _measure_training(config: RunConfig, repeats: int) -> Figures:
    network = Network(with_remat_here(config))
    claim_memory(config, network.mesh)
    batch = workload.random_batch(network)
    state = jax.block_until_ready(workload.starting_state(network))
    figures: Figures = _attention_of(network, next_parameters(network, state)) | {
        "remat": describe_remat(network.config)
    }
    figures |= _time_training(network, state, batch, repeats)
    flops = training_flops(config.model, network.tokens, figures["density"], frozen=bool(config.lora.rank))
    return figures | {"model_tflops": config.data.batch_size * flops / figures["step_seconds"] / 1e12}


def _measure_sampling(config: RunConfig, repeats: int) -> Figures:
    """Times a step on weights that are held as `sample` holds a pretrained model's, with any LoRA merged."""
    state = "compact" if config.model.dtype == "bfloat16" else "float32"  # for the memory check alone
    network = Network(config.changed({"lora.rank": 0, "optimizer.state": state}), training=False)
    claim_memory(network.config, network.mesh, training=False)
    parameters = workload.sampling_parameters(network)
    seconds = _time_sampling(network, parameters, workload.random_batch(network), repeats)
    return _attention_of(network, parameters) | {"sampling_seconds": seconds}


def _attention_of(network: Network, parameters: Parameters) -> Figures:
    backend = network.backends.of_kinds[network.config.attention_kinds[0]]
    return {"backend": backend, "density": float(network.layer_density(parameters.pattern).mean())}


def _time_training(network: Network, state: TrainState, batch: Batch, repeats: int) -> Figures:
    seconds = []
    for _ in range(1 + repeats + bool(state.predictors)):
        started = time.perf_counter()
        state, metrics = train_step(network, state, batch)
        seconds.append(time.perf_counter() - started)
    timed = seconds[1 : 1 + repeats]
    median = statistics.median(timed)
    figures = {"step_seconds": median, "spread": (max(timed) - min(timed)) / median, "first_step_seconds": seconds[0]}
    figures["density"] = metrics["density"]  # which a kind may have logged
    return figures | ({"profile_seconds": max(seconds[-1] - median, 0)} if state.predictors else {})


def _time_sampling(network: Network, parameters: Parameters, batch: Batch, repeats: int) -> float:
    config = network.config
    text = in_patches(jax.tree.map(lambda x: np.asarray(x[:1]), batch.conditions), config.model.patch)
    noise = jax.random.normal(jax.random.key(0), (1, network.tokens, config.model.patch_values))
    velocity = velocity_of(network, planned_for_sampling(network, parameters, noise, text))

    def seconds_a_step(steps: int) -> float:
        sampler = dataclasses.replace(config.sampler_in_effect, steps=steps, levels=())
        return Call(lambda: denoise(velocity, noise, text, text, sampler, config.flow.shift)).seconds(1) / steps

    seconds_a_step(min(repeats, _SOLVER_STEPS))  # compiles it
    return seconds_a_step(repeats)


def _compare(arms: dict[str, Figures], profile_interval: int) -> None:
    """Adds to each of our arms its speed over each baseline, and to `dsv_fp8` its speed over `dsv`."""
    for arm in (arm for arm in arms if arm not in diffusers_arms.ARMS):
        others = [*_BASELINES, *["dsv"] * (arm == "dsv_fp8")] if arm in _ARMS else [arm.removesuffix("_sparse")]
        for other in (other for other in others if other in arms and other != arm):
            ratios = _ratios(arms[arm], arms[other], profile_interval)
            arms[arm] |= ratios if other == "dense" else {f"{key}_over_{other}": x for key, x in ratios.items()}
            shown = (f"{key.replace('_', ' ')} {ratio:.2f}" for key, ratio in ratios.items())
            print(f"{arm} over {other}: {', '.join(shown) or 'nothing to compare'}", flush=True)


def _ratios(own: Figures, other: Figures, profile_interval: int) -> Figures:
    ratios = {}
    if "step_seconds" in own and "step_seconds" in other:
        ratios["training_speedup"] = other["step_seconds"] / own["step_seconds"]
        if "profile_seconds" in own and "profile_seconds" not in other:
            profiler = own["profile_seconds"] / profile_interval
            ratios["training_speedup_with_profiler"] = other["step_seconds"] / (own["step_seconds"] + profiler)
    if "sampling_seconds" in own and "sampling_seconds" in other:
        ratios["sampling_speedup"] = other["sampling_seconds"] / own["sampling_seconds"]
    return ratios

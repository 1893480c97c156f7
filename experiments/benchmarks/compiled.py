"""sparsereel bench compiled --config=dsv_2_7b --config.mesh.context=32 [--density=0.1]

Traces a training step and compiles each of its programs for H100s, in each of DSV's stages. It prints the memory that
the compiler reports for one device, and whether attention overlaps the exchange of keys.
Nothing is run, so it needs no GPU, but it does need jax[cuda13]==0.11.2.
"""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags
from jax.experimental import topologies

from pallas_kernels import TILE
from pallas_kernels.backends import assuming_hopper
from pallas_kernels.tokenwise.operands import Rotary
from sparsereel.data.batches import Batch
from sparsereel.engine.gradients import OptimizerStep
from sparsereel.engine.layout import Layout
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.programs import LayerReport
from sparsereel.engine.state import TrainState, abstract_state
from sparsereel.errors import InputError
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import collectives, report
from sparsereel.experiments.benchmarks.compiled_memory import CompiledRun, compile_in_order
from sparsereel.parallel.mesh import BY_SAMPLE, BY_TOKEN, DeviceMesh, Tree
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.planning.remat import with_remat
from sparsereel.planning.resources import device_memory, layer_costs, usable_bytes
from sparsereel.training import RunConfig
from sparsereel.training.step import learn, next_parameters

_JAX = "jax[cuda13]==0.11.2"


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options)
    command_line.define_density(options)
    report.define_out(options)
    config = command_line.load_at_density(options, command_line.parse(options, arguments, __doc__))
    if config.offload.active or config.optimizer.updates_early:
        raise InputError("this benchmark follows a resident step that clips by its own norm; `plan` models the others")
    mesh = DeviceMesh.create(config.mesh, math.prod(config.grid), _absent_h100s(config))
    stages = {}
    with assuming_hopper():
        for name, network in _networks(config, mesh).items():
            stages[name] = row = _measure(network, abstract_state(network)._replace(step=1))
            split = f", {row['head_degree']} x {row['sequence_degree']}" if "head_degree" in row else ""
            print(f"{name}{split}: {row['compiled_gb']:.1f} GB a device compiled, {row['planned_gb']:.1f} GB planned")
            for direction, events in row["schedule"].items():
                if "send" in events:
                    print(f"  a block's {direction} pass: {', '.join(events)}")
    report.save(options, {"device": "H100, compiled only", "stages": stages, "settings": dataclasses.asdict(config)})


def _absent_h100s(config: RunConfig) -> list[jax.Device]:
    """Returns as many H100s as the mesh needs. Programs can be compiled for them, but not run."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # its entries load only onto a real device
    per_node = math.gcd(config.mesh.size, config.cluster.devices_per_node)
    target, shape = Path(__file__).with_name("h100.txtpb").read_text(), f"1x{config.mesh.size // per_node}x{per_node}"
    try:
        return topologies.get_topology_desc("h100", "cuda", target_config=target, topology=shape).devices
    except (NotImplementedError, RuntimeError) as error:
        raise InputError(f'compiling for H100s needs JAX\'s CUDA plugin: pip install "{_JAX}" ({error})') from error


class _AbstractNetwork(Network):
    """Runs on traced arrays alone: it puts nothing on a device, and reads nothing back."""

    rotary: Rotary  # the RoPE tables, which are an argument of the trace

    def __init__(self, config: RunConfig, mesh: DeviceMesh) -> None:
        # A new parallel plan is made from real selections, so none may fall due on the step that is traced.
        super().__init__(config.changed({"parallel.replan_every": 2}), mesh)

    def layout(self, parameters: Parameters) -> Layout:
        plan = parameters.plan
        return Layout(None if plan is None else np.array(plan.placement, np.int32), self.rotary)  # type: ignore[arg-type]

    def _check_lists(self, reports: list[LayerReport]) -> None:
        pass  # They are only traced.


def _networks(config: RunConfig, mesh: DeviceMesh) -> dict[str, _AbstractNetwork]:
    """Returns a network for each kind of step that training takes, by its name."""
    config = with_remat(config, usable_bytes(config))
    if not config.predicts:
        return {config.attention.kind: _AbstractNetwork(config, mesh)}
    config = config.changed({"predictor.warmup_steps": 0, "sparsity.dense_finish": 0.0})
    switches = {"dense": 3, "sparse": 1}  # The second step is traced.
    return {name: _AbstractNetwork(config.changed({"sparsity.switch_step": n}), mesh) for name, n in switches.items()}


def _measure(network: _AbstractNetwork, state: TrainState) -> dict[str, Any]:
    """Returns one stage's compiled and estimated memory, the order of its exchanges and kernels, and its split."""
    config, parameters = network.config, next_parameters(network, state)
    plan = network.with_default_plan(parameters).plan
    run = _compile_step(network, state._replace(plan=plan))
    _, costs = network.planner.plan(*network.densities(parameters.pattern))
    row: dict[str, Any] = {
        "compiled_gb": run.peak_bytes / 1e9,
        "planned_gb": device_memory(config, layer_costs(config, costs)).peak / 1e9,
        "block_gb": max(_working_bytes(run.programs[f"block_{way}"]) for way in ("forward", "backward")) / 1e9,
        "schedule": {
            direction: collectives.attention_schedule(run.programs[f"block_{direction}"].as_text() or "")
            for direction in ("forward", "backward")
        },
    }
    if plan is not None and config.layers[-1].kind.uses_exchange:
        row |= plan.layers[-1].split._asdict()
    return row


def _working_bytes(program: Any) -> int:
    """Returns what a compiled program takes on one device, besides its arguments."""
    memory = program.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


def _compile_step(network: _AbstractNetwork, state: TrainState) -> CompiledRun:
    """Traces `learn` on a step that profiles, and compiles the programs that it calls."""

    def step(arrays: dict[str, Tree], batch: Batch, rotary: Rotary) -> Tree:
        network.rotary, traced_state = rotary, state._replace(**arrays)
        update = OptimizerStep(network.config, traced_state, early_norm=None)
        results = learn(network, traced_state, batch, update, profile=network.config.predicts)
        return results, update.updated_state().model

    arrays = {"model": state.model, "base": state.base, "predictors": state.predictors}
    arguments = arrays, _abstract_batch(network), _abstract_rotary(network, state.plan)
    try:
        return compile_in_order(jax.make_jaxpr(step)(*arguments), jax.tree.leaves(arguments), network.mesh.sharding())
    except jax.errors.JaxRuntimeError as error:
        if "deviceless cuDNN" not in str(error):
            raise
        raise InputError(f"jax {jax.__version__} cannot compile cuDNN's attention with no GPU: use {_JAX}") from error


def _abstract_batch(network: Network) -> Batch:
    config, model = network.config, network.config.model
    array = functools.partial(jax.ShapeDtypeStruct, sharding=network.mesh.sharding(BY_SAMPLE))
    video = array((config.data.batch_size, *config.latent_size, model.channels), np.float32)
    conditions = jax.tree.map(lambda x: array(x.shape, x.dtype), config.condition_shapes(config.data.batch_size))
    return Batch(video, conditions)  # type: ignore[arg-type]


def _abstract_rotary(network: Network, plan: ParallelPlan | None) -> Rotary:
    tokens = network.tokens if plan is None else TILE * len(plan.placement)
    shape = tokens, network.model.config.head_dim
    table = jax.ShapeDtypeStruct(shape, np.float32, sharding=network.mesh.sharding(BY_TOKEN))
    return Rotary(table, table)  # type: ignore[arg-type]

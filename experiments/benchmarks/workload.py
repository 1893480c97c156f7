"""Makes what the benchmarks of whole steps run: a config at several video sizes, with random weights and data."""

import jax
import numpy as np
from absl import flags

from sparsereel.data.batches import Batch
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import TrainState, frozen_weights, initial_state, new_predictors
from sparsereel.errors import InputError
from sparsereel.experiments import command_line
from sparsereel.experiments.benchmarks import report
from sparsereel.model.parts import Parts, Tree, draw_weights
from sparsereel.parallel.mesh import BY_SAMPLE
from sparsereel.sparsity.measured import Measured
from sparsereel.training import RunConfig


def define_sizes(options: flags.FlagValues) -> None:
    flags.DEFINE_list(
        "sizes",
        None,
        "Measures at these video sizes, each given as FRAMESxHEIGHTxWIDTH, and by default at the config's own.",
        flag_values=options,
    )


def at_each_size(options: flags.FlagValues, config: RunConfig) -> list[RunConfig]:
    if options.sizes is None:
        return [config]
    sizes = report.triples(options, "sizes", "81x480x832")
    return [config.changed({"data.frames": t, "data.height": y, "data.width": x}) for t, y, x in sizes]


def sparse_from_the_start(config: RunConfig, timed_steps: int, overrides: list[str]) -> RunConfig:
    """Returns the config whose every step trains the model sparsely, with no warm-up of the predictors before it.

    The profiler runs only before and after the timed steps, which follow the first.
    """
    fixed = {"sparsity.switch_step": 1, "predictor.warmup_steps": 0, "sparsity.dense_finish": 0.0}
    settings = config.settings
    for key in sorted(command_line.overridden_keys(overrides) & fixed.keys()):
        if settings[key] != fixed[key]:
            raise InputError(f"this benchmark times sparse training steps from the start, so it sets {key} itself")
    return config.changed(fixed | {"sparsity.profile_every_sparse": timed_steps + 2})


def starting_state(network: Network) -> TrainState:
    """Returns random weights, through which gradients flow as they do in a real run."""
    model, given = network.config.model, None
    if network.config.lora.rank:
        # A new model's output layer is zero. Frozen under a LoRA, it would make every gradient zero too.
        rng = np.random.default_rng(network.config.seed)
        kernel = rng.normal(0, model.width**-0.5, (model.width, model.patch_values)).astype(np.float32)
        given = Parts[Tree]({}, [{}] * model.layers, {"out": {"kernel": kernel}})
    return initial_state(network, given)._replace(measured=_costliest_tiles(network.config))


def sampling_parameters(network: Network) -> Parameters:
    """Returns random weights with a sparse pattern, placed as those of a pretrained model are."""
    config, key = network.config, jax.random.key(network.config.seed)
    weights = frozen_weights(network, draw_weights(config.model, key, config.layers, config.lora))
    predictors = network.mesh.replicate(new_predictors(config, key))
    return Parameters(weights, predictors, config.schedule.pattern(_costliest_tiles(config), network.dispatcher))


def _costliest_tiles(config: RunConfig) -> Measured:
    """Gives each head its own shape of tile, if a run of this config could choose that."""
    schedule = config.schedule
    measured = schedule.start()
    if config.may_split_by_sequence or not (schedule.can_shape_heads and schedule.chooses_stretch):
        return measured
    return measured._replace(head_stretches=np.resize(schedule.head_stretches, (schedule.layers, schedule.heads)))


def random_batch(network: Network) -> Batch:
    config, model, mesh = network.config, network.config.model, network.mesh
    rng, samples = np.random.default_rng(config.seed), config.data.batch_size
    video = rng.standard_normal((samples, *config.latent_size, model.channels), np.float32)

    def draw(like: jax.ShapeDtypeStruct) -> np.ndarray:
        if like.dtype == np.int32:
            return rng.integers(model.vocabulary, size=like.shape, dtype=np.int32)
        return rng.standard_normal(like.shape, np.float32)

    batch, own = Batch(video, jax.tree.map(draw, config.condition_shapes(samples))), mesh.local_rows(samples, BY_SAMPLE)
    return mesh.from_local_rows(jax.tree.map(lambda x: x[own], batch), samples, BY_SAMPLE)

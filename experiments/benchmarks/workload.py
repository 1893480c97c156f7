"""What the benchmarks of whole steps run: a config at several video sizes, on random data."""

import numpy as np
from absl import flags

from sparsereel.data.batches import Batch
from sparsereel.experiments.benchmarks import report
from sparsereel.parallel.mesh import BY_SAMPLE
from sparsereel.training import RunConfig
from sparsereel.training.network import Network


def define_sizes(options: flags.FlagValues) -> None:
    flags.DEFINE_list("sizes", None, "Videos, each as FRAMESxHEIGHTxWIDTH; or the config's own.", flag_values=options)


def at_each_size(options: flags.FlagValues, config: RunConfig) -> list[RunConfig]:
    if options.sizes is None:
        return [config]
    sizes = report.triples(options, "sizes", "81x480x832")
    return [config.changed({"data.frames": t, "data.height": y, "data.width": x}) for t, y, x in sizes]


def sparse_from_the_start(config: RunConfig, timed_steps: int) -> RunConfig:
    """The profiler runs only before and after the timed steps, which follow the first."""
    return config.changed({"sparsity.switch_step": 1, "sparsity.profile_every_sparse": timed_steps + 2})


def random_batch(network: Network) -> Batch:
    config, model, mesh = network.config, network.config.model, network.mesh
    rng, samples = np.random.default_rng(config.seed), config.data.batch_size
    video = rng.standard_normal((samples, *config.latent_size, model.channels), np.float32)
    if model.vocabulary:
        text = rng.integers(model.vocabulary, size=(samples, model.text_length), dtype=np.int32)
    else:
        text = rng.standard_normal((samples, model.text_length, model.text_dim), np.float32)  # type: ignore[assignment]
    own = mesh.local_rows(samples, BY_SAMPLE)
    return mesh.from_local_rows(Batch(video[own], text[own]), samples, BY_SAMPLE)

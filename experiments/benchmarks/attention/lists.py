"""Makes the index lists that the sparse arms are given. Every query tile keeps equally many granules (key blocks)."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import TILE
from pallas_kernels.shapes import Array, Float, Int
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine.inspection import layer_scores
from sparsereel.engine.network import Network
from sparsereel.experiments.benchmarks.attention.problem import Lists
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.runs.datasets import open_commonest_size
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.workdir import Workdir
from sparsereel.sparsity.attention import count_slots

KINDS = ("even", "skewed", "trained")
_SHARED = 0.25  # of a skewed list: the granules that every query tile of its head reads


def record_scores(workdir: str, heads: int, granule: int) -> Float[np.ndarray, "H tiles granules"]:
    """Returns a run's predicted scores on one clip, at the median noise level, for heads from across its layers."""
    run = Workdir(workdir)
    config, dataset = open_commonest_size(run.read_config_for_inference())
    network = Network(config)
    clip = jax.tree.map(lambda x: x[:1], dataset.training_batch(config.seed, step=1))
    inputs, _ = noisy_inputs(network.model.config, clip, fixed_noise(1, config.flow.shift))
    layers = layer_scores(network, read_parameters(run, network), inputs, granule)
    every_head = list(itertools.chain.from_iterable(np.asarray(scores)[0] for scores in layers))
    return np.stack([every_head[n] for n in np.linspace(0, len(every_head) - 1, heads).round().astype(int)])


def make_lists(kind: str, tokens: int, heads: int, granule: int, budget: int, recorded: np.ndarray | None) -> Lists:
    """Returns lists with as many slots as in training. Only "trained" needs `recorded` scores, stretched to fit."""
    shape = heads, tokens // TILE, tokens // granule
    shared = math.ceil(_SHARED * budget) if kind == "skewed" else 0
    scores = recorded if kind == "trained" else np.zeros((heads, 1, 1), np.float32)
    best = _best_first(shape, scores, budget, shared)[..., : count_slots(shape[-1], budget)]
    return Lists(best[None], jnp.full((1, *shape[:2]), budget, jnp.int32))


@functools.partial(jax.jit, static_argnums=0)
def _best_first(
    shape: tuple[int, int, int], scores: Float[Array, "H rows columns"], budget: int, shared: int
) -> Int[Array, "H tiles granules"]:
    """Returns each row's `budget` best granules in rising order, as selection gives them, and then the rest."""
    _, tiles, granules = shape

    def order(head: tuple[Array, Array]) -> Array:
        scores, key = head
        rows, columns = (np.arange(n) * have // n for n, have in zip((tiles, granules), scores.shape, strict=True))
        favoured = jax.random.permutation(key, granules) < shared
        stretched = jnp.where(favoured, jnp.inf, scores[rows][:, columns])
        ranks = jnp.lexsort((jax.random.bits(key, stretched.shape), -stretched)).argsort()  # chance breaks ties
        return jnp.argsort(ranks >= budget, stable=True)

    return jax.lax.map(order, (scores, jax.random.split(jax.random.key(0), len(scores))))

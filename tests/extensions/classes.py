"""Classes as users write them, rightly and wrongly."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from pallas_kernels import block_sparse_attention
from sparsereel.attention import AttentionKind, ListedAttention
from sparsereel.sparsity import LowRankRule, SelectionRule, run_centres
from sparsereel.training import FlowMatching, MetricWriter, Optimizer


@dataclasses.dataclass(frozen=True)
class Nearest(ListedAttention):
    tiles: int = 2

    def lists(self, grid):
        centres = run_centres(grid)
        distances = np.linalg.norm(centres[:, None] - centres, axis=-1)
        return np.argsort(distances, kind="stable")[:, : self.tiles], np.full(len(centres), self.tiles)


class ListsATileTwice(ListedAttention):
    def lists(self, grid):
        tiles = len(run_centres(grid))
        return np.zeros((tiles, 2), int), np.full(tiles, 2)


class DropsTheHeads(AttentionKind):
    def attend(self, inputs, module, context):
        return inputs.v[:, :, 0]


class Unfinished(AttentionKind):
    pass


class NotADataclass(SelectionRule):
    p: float = 0.5


@dataclasses.dataclass(frozen=True)
class Causal(SelectionRule):
    """Each tile reads itself and the tiles before it. It has no scores, and no weights."""

    fault: str = ""

    def select(self, weights, inputs, context):
        batch, _, heads, _ = inputs.q.shape
        tiles = context.count_tiles(inputs)
        indices = jnp.broadcast_to(jnp.arange(tiles), (batch, heads, tiles, tiles))
        counts = jnp.broadcast_to(jnp.arange(1, tiles + 1), (batch, heads, tiles))
        return {
            "": (indices, counts),
            "alone": indices,
            "shape": (indices[0], counts[0]),
            "floats": (indices / 1, counts),
            "range": (indices + 1, counts),
            "repeats": (indices // 2, counts),
            "counts": (indices, counts + 1),
        }[self.fault]


class InfiniteScores(SelectionRule):
    def scores(self, weights, inputs, tiles, context):
        products = jnp.einsum(
            "bthd,bghd->bhtg", context.tile_means(inputs.q)[:, tiles], context.granule_means(inputs.k)
        )
        return products.at[..., 0].set(jnp.inf)


class FirstChannels(LowRankRule):
    def project(self, weights, inputs, context):
        return context.tile_means(inputs.q[..., :8]).astype(inputs.q.dtype), inputs.k[..., :8]


class Distillation(FlowMatching):
    def inputs(self, batch, noise, model):
        inputs, _ = super().inputs(batch, noise, model)
        return inputs, model.predict(inputs, dense=True)


class Lion(Optimizer):
    def transformation(self, learning_rate):
        return optax.lion(learning_rate)


class NeedsTheLoss(Optimizer):
    def transformation(self, learning_rate):
        return optax.polyak_sgd()


@dataclasses.dataclass
class Recorder(MetricWriter):
    name: str = "calls.json"

    def open(self, workdir, run_id, config, first_step):
        self.file, self.calls = workdir / self.name, [[run_id, config["steps"], first_step]]

    def write(self, step, metrics):
        self.calls.append([step, metrics["loss"], metrics["layer_density/00"]])

    def close(self):
        self.file.write_text(json.dumps(self.calls))


class BrokenWriter(MetricWriter):
    def write(self, step, metrics):
        raise ConnectionError("the server is away")


@dataclasses.dataclass(frozen=True)
class Gated(AttentionKind):
    """Each tile reads itself alone. A gate on the output has a loss of its own, which pulls it towards `target`."""

    takes_any_order = True
    target: float = 0.0
    says: str = ""

    def module(self, model, rngs):
        return nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, bias_init=nnx.initializers.ones, rngs=rngs)

    def attend(self, inputs, module, context):
        rows = len(inputs.q), inputs.q.shape[2], -(-inputs.q.shape[1] // 128)
        indices = jnp.broadcast_to(jnp.arange(rows[2])[:, None], (*rows, 1))
        out = block_sparse_attention(*inputs[:3], indices, jnp.ones(rows, int), **context.kernel_options)
        gate = module.bias[0]
        if self.says != "nothing":
            context.log(density=1 / rows[2], gate=gate, layer=context.layer, step=context.step)
            context.log(timestep=context.timesteps if self.says == "a vector" else context.timesteps.mean())
        if self.target:
            context.add_loss(((gate - self.target) ** 2 * (1 + context.timesteps / 1000)).mean())
        return gate * out


class SelfDistillation(FlowMatching):
    def inputs(self, batch, noise, model):
        inputs, _ = super().inputs(batch, noise, model)
        return inputs, model.predict(inputs, dense=True)


@dataclasses.dataclass(frozen=True)
class Faulty(FlowMatching):
    fault: str = ""

    def inputs(self, batch, noise, model):
        inputs, target = super().inputs(batch, noise, model)
        faults = {
            "alone": inputs,
            "video": (inputs._replace(tokens=batch.video), target),
            "target": (inputs, target[0]),
        }
        return faults.get(self.fault, (inputs, target))

    def weights(self, levels):
        return levels[:, None] if self.fault == "weights" else levels

    def loss(self, prediction, target, noise):
        return prediction.mean((1, 2)) if self.fault == "loss" else super().loss(prediction, target, noise)

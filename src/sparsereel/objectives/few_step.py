"""Distils a guided model into a few unguided steps, by Parallel Decoding Distillation (arXiv 2607.26004).

From one point of a trajectory, one pass predicts the velocity in each of the next intervals of a fine grid. The
student follows its own predictions to an interval, and learns the guided teacher's velocity in the middle of it. Then
it moves on, and the next training step starts from there. It needs no critic and no videos.

The paper gives each interval a copy of the output projection. Here each has a linear head that is added to the model's
own output, less the heads' mean over one step. So the model's own output is that step's mean velocity, and the model
needs no heads to be sampled in its own number of steps. Also, the student's own velocity leads to the interval's
middle, where the paper spends two more passes of the teacher. And the paper starts from every short step's edge, and
looks as far ahead as the longest step. Here each pass is one that sampling makes, most often in the model's own steps.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pallas_kernels.shapes import Array, Float, Int
from sparsereel.conditions import Conditions
from sparsereel.data.batches import Batch
from sparsereel.diffusion.flow import TIMESTEPS, Noise
from sparsereel.diffusion.intervals import Intervals
from sparsereel.model import ModelConfig
from sparsereel.model.blocks import ModelInputs
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.objectives.objective import Objective, Prediction, Review, TrainedModel, Tree

type _Output = Float[Array, "B N P_and_W"]  # the model's velocity, and then its features

_HEADS_RATE = 0.02  # over the width, since every feature's step adds to the velocity's
_OWN_STEP_ODDS = 8.0  # With more, twice as many steps would sample no better than the model's own number.


class Trajectory(NamedTuple):
    """Holds where each sample stands on its way from noise to a video."""

    tokens: Float[Array, "B N P"]
    conditions: Conditions
    interval: Int[Array, " B"]  # the next to be crossed
    stop: Int[Array, " B"]  # the interval at which it ends, and another starts


class Targets(NamedTuple):
    """Holds some intervals that lie ahead of each sample, with the teacher's velocity in each."""

    start: Int[Array, " B"]
    intervals: Int[Array, "targets B"]
    velocities: list[Prediction]


@dataclasses.dataclass(frozen=True)
class FewStep(Objective):
    """Trains a model to be sampled in `objective.steps` unguided steps, or in half or twice as many."""

    grid: Intervals
    guidance: float
    targets: int

    reads_features = True

    @property
    def teacher_passes(self) -> int:  # type: ignore[override]
        return self.targets * (1 if self.guidance == 1 else 2)

    @property
    def reads_videos(self) -> bool:  # type: ignore[override]
        return self.grid.level_range[1] < 1  # A low-noise expert starts from noised videos.

    def levels(self, draws: Float[np.ndarray, " B"], shift: float) -> Float[np.ndarray, " B"]:
        return np.full_like(draws, self.grid.levels[0])

    def init(self, key: Array, model: ModelConfig) -> Tree:
        shape = self.grid.count, model.width, model.patch_values
        return {"kernel": jnp.zeros(shape), "bias": jnp.zeros(shape[::2])}

    def optimizer(self, model: ModelConfig) -> optax.GradientTransformation:
        return optax.adam(_HEADS_RATE / model.width)

    def start(self, tokens: Float[Array, "B N P"], conditions: Conditions) -> Trajectory:
        # The first trajectories stop at different points, so that a batch always holds several noise levels.
        stop = self.grid.count - self.grid.count // self.grid.steps * (jnp.arange(len(tokens)) % self.grid.steps)
        return Trajectory(tokens, conditions, jnp.zeros_like(stop), stop)

    def inputs(self, batch: Batch, noise: Noise, model: TrainedModel) -> tuple[ModelInputs, Tree]:
        return self._continued(model.carried, noisy_inputs(model.config, batch, noise)[0]), None

    def review(
        self, prediction: _Output, inputs: ModelInputs, target: Tree, noise: Noise, model: TrainedModel
    ) -> Review:
        intervals, middles, carried = self._look_ahead(model.weights, model.carried, prediction, inputs, noise)
        if model.is_frozen:
            return Review(Targets(model.carried.interval, intervals, []), carried)
        velocities = [model.predict_as_teacher(middle, guidance=self.guidance) for middle in middles]
        return Review(Targets(model.carried.interval, intervals, velocities), carried)

    def loss(self, prediction: _Output, target: Targets, noise: Noise, heads: Tree) -> Float[Array, ""]:  # type: ignore[override]
        total = jnp.zeros(())
        for interval, wanted in zip(target.intervals, target.velocities, strict=False):
            velocity = self.combined(heads, prediction, target.start, jax.nn.one_hot(interval, self.grid.count))
            total += jnp.square(velocity - wanted).mean() / self.targets
        return total

    def combined(
        self, heads: Tree, output: _Output, start: Int[Array, " B"], weights: Float[Array, "B intervals"]
    ) -> Prediction:
        """Returns the weighted sum of the intervals' velocities, as a pass at the edge `start` predicts them."""
        velocity, features = jnp.split(output, [heads["bias"].shape[1]], axis=-1)
        total = weights.sum(axis=1, keepdims=True)
        head = _mixed(heads, weights - total * jnp.asarray(self.grid.shares(self.grid.steps))[start])
        return total[..., None] * velocity + features @ head["kernel"] + head["bias"][:, None]

    def _step_length(self, key: Array, start: Int[Array, ""]) -> Int[Array, ""]:
        """Draws how many intervals to cross, from among the sampling steps that begin at this edge."""
        counts = np.array(self.grid.step_counts)
        lengths = self.grid.count // counts
        odds = np.where(counts == self.grid.steps, _OWN_STEP_ODDS, 1.0) * (start % lengths == 0)
        return jax.random.choice(key, lengths, p=odds / odds.sum())

    @functools.partial(jax.jit, static_argnums=0)
    def _continued(self, carried: Trajectory, fresh: ModelInputs) -> ModelInputs:
        """Returns each sample's inputs: where its trajectory stands, or the fresh ones if it has not begun."""

        def choose(new: Array, old: Array) -> Array:
            return jnp.where((carried.interval == 0).reshape(-1, *[1] * (old.ndim - 1)), new, old)

        tokens, conditions = jax.tree.map(choose, (fresh.tokens, fresh.conditions), carried[:2])
        return ModelInputs(tokens, TIMESTEPS * jnp.asarray(self.grid.levels)[carried.interval], conditions)

    @functools.partial(jax.jit, static_argnums=0)
    def _look_ahead(
        self, heads: Tree, carried: Trajectory, output: _Output, inputs: ModelInputs, noise: Noise
    ) -> tuple[Int[Array, "targets B"], list[ModelInputs], Trajectory]:
        """Draws the intervals to learn. Returns them, the inputs in their middles, and where to go on from."""
        count, levels, start = self.grid.count, jnp.asarray(self.grid.levels), carried.interval

        def moved_to(place: Float[Array, " B"]) -> Prediction:
            crossed = jnp.clip(place[:, None] - jnp.arange(count), 0, 1) * (jnp.arange(count) >= start[:, None])
            return inputs.tokens + self.combined(heads, output, start, crossed * jnp.diff(levels))

        def draw(seed: Array, start: Int[Array, ""]) -> tuple[Int[Array, ""], Float[Array, ""]]:
            keys = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), 1))
            return self._step_length(keys[0], start), jax.random.uniform(keys[1])

        length, offset = jax.vmap(draw)(jnp.asarray(noise.seeds), start)
        shares = (jnp.arange(self.targets)[:, None] + offset) / self.targets
        intervals = start + jnp.minimum(shares * length, length - 1).astype(int)
        middles = [
            ModelInputs(moved_to(own + 0.5), TIMESTEPS * (levels[own] + levels[own + 1]) / 2, inputs.conditions)
            for own in intervals
        ]
        end = start + length
        interval, stop = jnp.where(end < carried.stop, end, 0), jnp.where(end < carried.stop, carried.stop, count)
        return intervals, middles, Trajectory(moved_to(end), inputs.conditions, interval, stop)


def projection_for_step(projection: Tree, heads: Tree, grid: Intervals, steps: int, timestep: float) -> Tree:
    """Returns the output projection that gives the mean velocity of one of so many steps, with the heads folded in."""
    start = np.abs(TIMESTEPS * grid.levels - timestep).argmin()
    return _folded(projection, heads, grid.shares(steps)[start] - grid.shares(grid.steps)[start])


@jax.jit
def _folded(projection: Tree, heads: Tree, weights: Float[Array, " intervals"]) -> Tree:
    return jax.tree.map(jnp.add, projection, _mixed(heads, weights))


def _mixed(heads: Tree, weights: Float[Array, "*batch intervals"]) -> Any:
    return jax.tree.map(lambda x: jnp.tensordot(weights, x, axes=1, precision="highest"), heads)

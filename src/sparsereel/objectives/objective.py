"""Defines the base class of training objectives, and what an objective is shown of the model."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optax

from pallas_kernels.shapes import Array, Float
from sparsereel.conditions import Conditions
from sparsereel.data.batches import Batch
from sparsereel.diffusion.flow import Noise, logit_normal_levels
from sparsereel.extensions import overrides
from sparsereel.model import ModelConfig
from sparsereel.model.blocks import ModelInputs

type Prediction = Float[Array, "B N P"]
type Tree = Any


class TrainedModel(abc.ABC):
    """Gives an objective the model as it stands at this step, to look at or to run. No gradient flows through it."""

    config: ModelConfig
    is_frozen: bool  # whether this is a step of the predictors' warm-up, whose loss teaches nothing
    weights: Tree  # the objective's own, from `Objective.init`
    carried: Tree  # this micro-batch's rows of what the last step carried on

    @abc.abstractmethod
    def predict(self, inputs: ModelInputs, *, dense: bool = False) -> Prediction:
        """Runs a forward pass. With `dense`, every layer reads every key."""

    @abc.abstractmethod
    def predict_as_teacher(self, inputs: ModelInputs, *, guidance: float = 1) -> Prediction:
        """Runs the weights that the run started from, with dense attention and without the LoRA that it trains.

        Any other `guidance` than 1 takes a second pass, on `objective.negative_prompt`.
        """

    @abc.abstractmethod
    def predict_as_critic(self, inputs: ModelInputs) -> Prediction:
        """Runs the teacher with the critic's LoRA."""


class Review(NamedTuple):
    """Holds what an objective makes of the model's prediction."""

    target: Tree  # for `Objective.loss`
    carried: Tree = None  # for these samples' next step, in the form that `Objective.start` gave
    metrics: Mapping[str, Float[Array, ""] | float] = {}  # Each is logged as `objective_NAME`.
    for_critic: Sequence[tuple[ModelInputs, Prediction]] = ()  # It takes a step on each pair's squared error.


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """Says what the model is given and what it should predict. Subclass it, or `FlowMatching`, as a frozen dataclass.

    Whatever the objective, sampling and the held-out loss take the model's output to be the velocity. All that it
    owns is saved with the run, and resumes exactly.
    """

    # A subclass may set the next four, or make them fields or properties.
    # The passes of a teacher in each micro-batch. Above 0, a run keeps its starting weights even without a LoRA.
    teacher_passes = 0
    # Above 0, the run has a critic: a second LoRA on the same frozen base, which AdamW trains at this rate.
    critic_learning_rate = 0.0
    # If set, each token's prediction is followed by the features from which the output layer projected it.
    reads_features = False
    # If not set, `data.prompts` samples only the few videos on which sparse attention is calibrated.
    reads_videos = True

    def levels(self, draws: Float[np.ndarray, " B"], shift: float) -> Float[np.ndarray, " B"]:
        """Turns a standard normal draw for each sample into its noise level, from 0, clean, to 1, pure noise."""
        return logit_normal_levels(draws, shift)

    @abc.abstractmethod
    def inputs(self, batch: Batch, noise: Noise, model: TrainedModel) -> tuple[ModelInputs, Tree]:
        """Returns the model's inputs and its target. It runs outside `jit`, so it may call `model.predict`."""

    def review(
        self, prediction: Prediction, inputs: ModelInputs, target: Tree, noise: Noise, model: TrainedModel
    ) -> Review:
        """Sees the prediction before the loss does, outside `jit`. By default the target stays what `inputs` gave."""
        return Review(target)

    @abc.abstractmethod
    def loss(self, prediction: Prediction, target: Tree, noise: Noise, *weights: Tree) -> Float[Array, ""]:
        """Returns the mean loss of a micro-batch. It is jitted, and differentiated with respect to `prediction`.

        An objective with weights of its own is given them too, and is differentiated with respect to them as well.
        """

    def init(self, key: Array, model: ModelConfig) -> Tree:
        """Returns the objective's own weights, as a dict of arrays. By default there are none."""
        return None

    def optimizer(self, model: ModelConfig) -> optax.GradientTransformation:
        """Returns what trains those weights."""
        return optax.adam(1e-4)

    def start(self, tokens: Float[Array, "B N P"], conditions: Conditions) -> Tree:
        """Returns what the first step finds in `model.carried`: arrays with a row for each sample, or else None.

        It is given zeros in the shape of a whole batch's inputs.
        """
        return None

    @property
    def carries(self) -> bool:
        return overrides(self, "start", of=Objective)

"""Defines the base class of training objectives, rectified flow and velocity distillation."""

import abc
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from pallas_kernels.shapes import Array, Float, Int
from sparsereel import extensions
from sparsereel.conditions import Conditions
from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Batch
from sparsereel.diffusion.flow import TIMESTEPS, Noise, add_noise, logit_normal_levels, shifted
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import Base
from sparsereel.errors import InputError, wrong_result
from sparsereel.geometry.token_order import to_tokens
from sparsereel.model import ModelConfig
from sparsereel.model.blocks import ModelInputs, in_patches

type Prediction = Float[Array, "B N P"]
type Tokens = Int[np.ndarray, " M"] | None  # some tokens' places, in rising order, or None for all


class TrainedModel(NamedTuple):
    """Gives an objective the model that is being trained, as it stands at this step, to look at or to run."""

    network: Network
    parameters: Parameters
    frozen: Base | None = None

    @property
    def config(self) -> ModelConfig:
        return self.network.model.config

    def predict(self, inputs: ModelInputs, *, dense: bool = False) -> Prediction:
        """Runs a forward pass, through which no gradient flows. With `dense`, every layer reads every key."""
        return self.network.predict(self.parameters.all_dense() if dense else self.parameters, inputs)[0]

    def predict_as_teacher(self, inputs: ModelInputs) -> Prediction:
        """Runs the weights that the run started from, with dense attention and without the LoRA that it trains."""
        if self.frozen is None:
            raise InputError("a run keeps its starting weights only under a lora.rank, or objective.kind=distill")
        return self.network.teacher.predict(Parameters(self.frozen.weights), inputs)[0]


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """Says what the model is given and what it should predict. Subclass it, or `FlowMatching`, as a frozen dataclass.

    Whatever the objective, sampling and the held-out loss take the model's output to be the velocity.
    """

    def levels(self, draws: Float[np.ndarray, " B"], shift: float) -> Float[np.ndarray, " B"]:
        """Turns a standard normal draw for each sample into its noise level, from 0, clean, to 1, pure noise."""
        return logit_normal_levels(draws, shift)

    @abc.abstractmethod
    def inputs(self, batch: Batch, noise: Noise, model: TrainedModel) -> tuple[ModelInputs, Array]:
        """Returns the model's inputs and its target. It runs outside `jit`, so it may call `model.predict`."""

    @abc.abstractmethod
    def loss(self, prediction: Prediction, target: Array, noise: Noise) -> Float[Array, ""]:
        """Returns the mean loss of a micro-batch. It is jitted, and differentiated with respect to `prediction`."""


@dataclasses.dataclass(frozen=True)
class FlowMatching(Objective):
    """Trains by rectified flow: given (1 - level) * clean + level * noise, the model predicts noise - clean."""

    distribution: str
    logit_mean: float
    logit_std: float
    min_level: float
    max_level: float
    weighting: str

    def levels(self, draws: Float[np.ndarray, " B"], shift: float) -> Float[np.ndarray, " B"]:
        if (self.min_level, self.max_level) != (0, 1):
            # The range cuts the shifted distribution, so each draw moves to the same quantile of what is left.
            low, high = map(self._share_below, shifted(np.array([self.min_level, self.max_level]), 1 / shift))
            draws = special.ndtri(low + (high - low) * special.ndtr(draws))
        if self.distribution == "uniform":
            levels = shifted(special.ndtr(draws), shift)
        else:
            levels = logit_normal_levels(self.logit_mean + self.logit_std * draws, shift)
        return levels.clip(self.min_level, self.max_level)

    def inputs(self, batch: Batch, noise: Noise, model: TrainedModel) -> tuple[ModelInputs, Array]:
        return noisy_inputs(model.config, batch, noise)

    def loss(self, prediction: Prediction, target: Array, noise: Noise) -> Float[Array, ""]:
        if np.shape(target) != prediction.shape:
            raise wrong_result(self, "inputs", f"a target like the prediction, {prediction.shape}", target)
        weights = self.weights(jnp.asarray(noise.levels))
        if weights is None or np.shape(weights) not in ((), (len(prediction),)):
            raise wrong_result(self, "weights", f"a factor for each of {len(prediction)} samples", weights)
        return (weights * jnp.square(prediction - target).mean(axis=(1, 2))).mean()

    def weights(self, levels: Float[Array, " B"]) -> Float[Array, " B"]:
        """Returns the factor on each sample's squared error of the velocity."""
        match self.weighting:
            case "clean":  # the squared error of the clean video that the velocity implies
                return levels**2
            case "noise":  # the same for the noise
                return (1 - levels) ** 2
            case "cosmap":
                return 2 / (math.pi * (levels**2 + (1 - levels) ** 2))
        return jnp.ones_like(levels)

    def _share_below(self, level: float) -> float:
        """Returns the share of the unshifted distribution that lies below this level."""
        if self.distribution == "uniform":
            return level
        return special.ndtr((special.logit(np.float64(level)) - self.logit_mean) / self.logit_std)


@dataclasses.dataclass(frozen=True)
class Distillation(FlowMatching):
    """Trains by velocity distillation: the target is what the frozen starting model predicts with dense attention."""

    def inputs(self, batch: Batch, noise: Noise, model: TrainedModel) -> tuple[ModelInputs, Array]:
        inputs, _ = super().inputs(batch, noise, model)
        return inputs, model.predict_as_teacher(inputs)


OBJECTIVES: dict[str, type] = {"flow": FlowMatching, "distill": Distillation}


def objective_of(config: RunConfig) -> Objective:
    section = dataclasses.replace(config.objective, min_level=config.level_range[0], max_level=config.level_range[1])
    (objective,) = extensions.build("objective.kind", [section.kind], Objective, OBJECTIVES, section)  # type: ignore[type-abstract]
    return objective


def checked_inputs(objective: Objective, batch: Batch, noise: Noise, model: TrainedModel) -> tuple[ModelInputs, Array]:
    """Calls the objective's `inputs`, and raises an error that names it if the model cannot take the result."""
    result: Any = objective.inputs(batch, noise, model)
    if not (type(result) in (tuple, list) and len(result) == 2 and isinstance(result[0], ModelInputs)):
        raise wrong_result(objective, "inputs", "a ModelInputs and a target", result)
    inputs, samples = result[0], len(batch.video)
    if np.shape(inputs.tokens) != (wanted := (samples, model.network.tokens, model.config.patch_values)):
        raise wrong_result(objective, "inputs", f"tokens of shape {wanted}", inputs.tokens)
    if np.shape(inputs.timesteps)[:1] != (samples,):
        raise wrong_result(objective, "inputs", f"a timestep for each of {samples} samples", inputs.timesteps)
    if not isinstance(inputs.conditions, Conditions):
        raise wrong_result(objective, "inputs", "the batch's Conditions", inputs.conditions)
    return inputs, result[1]


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("add_noise")
def noisy_inputs(model: ModelConfig, batch: Batch, noise: Noise) -> tuple[ModelInputs, Prediction]:
    """Cuts a batch into patches and adds the noise. Returns the model's inputs, and the velocity."""
    clean = to_tokens(jnp.asarray(batch.video), model.patch).astype(jnp.float32)
    tokens, velocity = add_noise(clean / 127.5 - 1 if batch.video.dtype == jnp.uint8 else clean, noise)
    conditions = in_patches(batch.conditions, model.patch)
    return ModelInputs(tokens, TIMESTEPS * jnp.asarray(noise.levels), conditions), velocity


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("loss")
def loss_and_gradient(
    objective: Objective, prediction: Prediction, target: Array, noise: Noise, tokens: Tokens = None
) -> tuple[Float[Array, ""], Prediction]:
    """Differentiates the loss of these `tokens`, or of all.

    If the loss is not finite then neither is its gradient, so that no layer is updated early.
    """

    def loss_of(prediction: Prediction) -> Float[Array, ""]:
        loss = objective.loss(at_tokens(prediction, tokens), at_tokens(target, tokens), noise)
        if not (jnp.isscalar(loss) and jnp.issubdtype(jnp.result_type(loss), jnp.floating)):
            raise wrong_result(objective, "loss", "one float, the mean over the samples", loss)
        return loss

    loss, d_prediction = jax.value_and_grad(loss_of)(prediction)
    return loss, jnp.where(jnp.isfinite(loss), d_prediction, jnp.nan)


def at_tokens(x: Float[Array, "B N P"], tokens: Tokens) -> Float[Array, "B M P"]:
    return x if tokens is None else x.at[:, tokens].get(unique_indices=True, indices_are_sorted=True)

"""Defines the objectives that regress on a velocity: rectified flow, and velocity distillation."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which loads `special` only once it is used

from pallas_kernels.shapes import Array, Float
from sparsereel.data.batches import Batch
from sparsereel.diffusion.flow import TIMESTEPS, Noise, add_noise, logit_normal_levels, shifted
from sparsereel.errors import wrong_result
from sparsereel.geometry.token_order import to_tokens
from sparsereel.model import ModelConfig
from sparsereel.model.blocks import ModelInputs, in_patches
from sparsereel.objectives.objective import Objective, Prediction, TrainedModel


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
            draws = scipy.special.ndtri(low + (high - low) * scipy.special.ndtr(draws))
        if self.distribution == "uniform":
            levels = shifted(scipy.special.ndtr(draws), shift)
        else:
            levels = logit_normal_levels(self.logit_mean + self.logit_std * draws, shift)
        return levels.clip(self.min_level, self.max_level)

    def inputs(self, batch: Batch, noise: Noise, model: TrainedModel) -> tuple[ModelInputs, Array]:
        return noisy_inputs(model.config, batch, noise)

    def loss(self, prediction: Prediction, target: Array, noise: Noise) -> Float[Array, ""]:  # type: ignore[override]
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
        return scipy.special.ndtr((scipy.special.logit(np.float64(level)) - self.logit_mean) / self.logit_std)


@dataclasses.dataclass(frozen=True)
class Distillation(FlowMatching):
    """Trains by velocity distillation: the target is what the frozen starting model predicts with dense attention."""

    teacher_passes = 1

    def inputs(self, batch: Batch, noise: Noise, model: TrainedModel) -> tuple[ModelInputs, Array]:
        inputs, _ = super().inputs(batch, noise, model)
        return inputs, model.predict_as_teacher(inputs)


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("add_noise")
def noisy_inputs(model: ModelConfig, batch: Batch, noise: Noise) -> tuple[ModelInputs, Prediction]:
    """Cuts a batch into patches and adds the noise. Returns the model's inputs, and the velocity."""
    clean = to_tokens(jnp.asarray(batch.video), model.patch).astype(jnp.float32)
    tokens, velocity = add_noise(clean / 127.5 - 1 if batch.video.dtype == jnp.uint8 else clean, noise)
    conditions = in_patches(batch.conditions, model.patch)
    return ModelInputs(tokens, TIMESTEPS * jnp.asarray(noise.levels), conditions), velocity

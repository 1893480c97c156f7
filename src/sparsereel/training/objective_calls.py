"""Calls a run's objective, shows it the model, and checks what it gives back."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float, Int
from sparsereel.conditions import Conditions
from sparsereel.data.batches import Batch
from sparsereel.diffusion.flow import Noise
from sparsereel.engine.network import Network, Parameters
from sparsereel.engine.state import TrainState
from sparsereel.errors import InputError, wrong_result
from sparsereel.model.blocks import ModelInputs
from sparsereel.model.parts import Tree
from sparsereel.objectives.objective import Objective, Prediction, Review, TrainedModel
from sparsereel.sparsity.pattern import NO_PATTERN

type Tokens = Int[np.ndarray, " M"] | None  # some tokens' places, in rising order, or None for all


@dataclasses.dataclass
class StepModel(TrainedModel):
    """Shows an objective the model of one micro-batch."""

    network: Network
    parameters: Parameters
    state: TrainState
    carried: Tree = None

    def __post_init__(self) -> None:
        own = self.state.owned.weights
        self.config, self.weights = self.network.model.config, None if own is None else own.weights
        self.is_frozen = not self.network.config.schedule.trains_model(self.state.step + 1)

    def predict(self, inputs: ModelInputs, *, dense: bool = False) -> Prediction:
        return self.network.predict(self.parameters.all_dense() if dense else self.parameters, inputs)[0]

    def predict_as_teacher(self, inputs: ModelInputs, *, guidance: float = 1) -> Prediction:
        if self.state.base is None:
            raise InputError(
                "a run keeps its starting weights only under a lora.rank, or an objective's teacher_passes"
            )
        predict = functools.partial(self.network.teacher.predict, Parameters(self.state.base.weights))
        if guidance == 1:
            return predict(inputs)[0]
        if self.state.owned.negative_text is None:
            raise InputError("guiding the teacher takes two passes, so the objective needs teacher_passes = 2 or more")
        per_sample, per_token = inputs.conditions.per_sample, inputs.conditions.per_token
        text = jnp.broadcast_to(self.state.owned.negative_text, per_sample["text"].shape)
        unguided = predict(inputs._replace(conditions=Conditions({**per_sample, "text": text}, per_token)))[0]
        return unguided + guidance * (predict(inputs)[0] - unguided)

    def predict_as_critic(self, inputs: ModelInputs) -> Prediction:
        return self.network.critic.predict(critic_state(self.state).parameters(NO_PATTERN), inputs)[0]


def critic_state(state: TrainState) -> TrainState:
    """Returns the state of a run in which the critic is the model."""
    if state.owned.critic is None:
        raise InputError("the run has no critic, since its objective sets no critic_learning_rate")
    return TrainState(state.step, state.owned.critic, [], state.measured, base=state.base)


def checked_inputs(objective: Objective, batch: Batch, noise: Noise, model: StepModel) -> tuple[ModelInputs, Tree]:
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


def checked_review(
    objective: Objective, prediction: Prediction, inputs: ModelInputs, target: Tree, noise: Noise, model: StepModel
) -> Review:
    """Calls the objective's `review`, and raises an error that names it if the step cannot take the result."""
    review = objective.review(prediction, inputs, target, noise, model)
    if not isinstance(review, Review):
        raise wrong_result(objective, "review", "a Review", review)
    found, wanted = (
        jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", own) for own in (review.carried, model.carried)
    )
    if found != wanted:
        raise InputError(
            f"{type(objective).__name__}.review must carry on what `start` gave, {wanted}, and not {found}"
        )
    for name, value in review.metrics.items():
        if not jnp.isscalar(value):
            raise wrong_result(objective, "review", f"a scalar for the metric {name}", value)
    return review


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("loss")
def loss_and_gradients(
    objective: Objective, prediction: Prediction, target: Tree, noise: Noise, tokens: Tokens = None, own: Tree = None
) -> tuple[Float[Array, ""], Prediction, Tree]:
    """Returns the loss of these `tokens`, or of all, and its gradients by the prediction and the objective's weights.

    If the loss is not finite then neither is the prediction's gradient, so that no layer is updated early.
    """

    def loss_of(prediction: Prediction, own: Tree) -> Float[Array, ""]:
        def counted(x: Any) -> Any:
            return at_tokens(x, tokens) if jnp.shape(x)[:2] == prediction.shape[:2] else x

        loss = objective.loss(
            counted(prediction), jax.tree.map(counted, target), noise, *([] if own is None else [own])
        )
        if not (jnp.isscalar(loss) and jnp.issubdtype(jnp.result_type(loss), jnp.floating)):
            raise wrong_result(objective, "loss", "one float, the mean over the samples", loss)
        return loss

    loss, (d_prediction, d_own) = jax.value_and_grad(loss_of, argnums=(0, 1))(prediction, own)
    return loss, jnp.where(jnp.isfinite(loss), d_prediction, jnp.nan), d_own


def at_tokens(x: Float[Array, "B N P"], tokens: Tokens) -> Float[Array, "B M P"]:
    return x if tokens is None else x.at[:, tokens].get(unique_indices=True, indices_are_sorted=True)

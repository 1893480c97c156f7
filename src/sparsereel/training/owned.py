"""Updates what an objective owns, after a step: its weights, what it carries on, and its critic."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pallas_kernels.shapes import Array, Float
from sparsereel.diffusion.flow import flow_loss
from sparsereel.engine.gradients import OptimizerStep
from sparsereel.engine.network import Network
from sparsereel.engine.optimizer import WeightsAndMoments
from sparsereel.engine.state import TrainState
from sparsereel.model import ModelConfig
from sparsereel.model.blocks import ModelInputs
from sparsereel.model.parts import Tree
from sparsereel.objectives.objective import Objective, Prediction, Review
from sparsereel.parallel.mesh import BY_SAMPLE
from sparsereel.sparsity.pattern import NO_PATTERN
from sparsereel.training.objective_calls import Tokens, at_tokens, critic_state


def with_owned_updated(
    network: Network, state: TrainState, gradients: Tree, reviews: Sequence[Review], *, trains: bool
) -> tuple[TrainState, dict[str, float]]:
    """Returns the state after a finite step, with the critic's loss. Unless it `trains`, it only carries on."""
    owned, metrics = state.owned, {}
    if owned.carried is not None:
        carried = _interleaved([review.carried for review in reviews])
        owned = owned._replace(carried=network.mesh.place(carried, BY_SAMPLE))
    if trains and owned.weights is not None:
        weights = _updated(network.config.built_objective, network.model.config, owned.weights, gradients)
        owned = owned._replace(weights=network.mesh.place(weights))
    if trains and (examples := [example for review in reviews for example in review.for_critic]):
        critic, losses = critic_state(state), []
        for inputs, target in examples:
            critic, loss = _critic_step(network.critic, critic, inputs, target)
            losses.append(loss)
        owned, metrics = owned._replace(critic=critic.model), {"critic_loss": float(np.mean(jax.device_get(losses)))}
    return state._replace(owned=owned), metrics


def _critic_step(
    network: Network, state: TrainState, inputs: ModelInputs, target: Prediction
) -> tuple[TrainState, Array]:
    update = OptimizerStep(network.config, state, early_norm=None)
    prediction, backward, _ = network.vjp(state.parameters(NO_PATTERN), inputs)
    loss, d_prediction = _squared_error(prediction, target, network.predicted_tokens(inputs))
    backward(d_prediction, into=update.next_micro_batch())
    update.finish(loss)
    return update.updated_state(), loss


@jax.jit
@jax.value_and_grad
def _squared_error(prediction: Prediction, target: Prediction, tokens: Tokens) -> Float[Array, ""]:
    return flow_loss(at_tokens(prediction, tokens), at_tokens(target, tokens))


@jax.jit
def _interleaved(pieces: list[Tree]) -> Tree:
    """Joins the micro-batches, which took every so many samples of the batch."""
    return jax.tree.map(lambda *rows: jax.lax.collapse(jnp.stack(rows, axis=1), 0, 2), *pieces)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _updated(objective: Objective, model: ModelConfig, own: WeightsAndMoments, gradients: Tree) -> WeightsAndMoments:
    updates, moments = objective.optimizer(model).update(gradients, own.moments, own.weights)
    return WeightsAndMoments(optax.apply_updates(own.weights, updates), moments, None)

"""Takes one training step: it adds noise, predicts, takes the loss, differentiates and updates."""

import functools
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Float
from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Batch
from sparsereel.diffusion.flow import Noise, noise_at
from sparsereel.engine import optimizer
from sparsereel.engine.gradients import Accumulator, Discard, OptimizerStep
from sparsereel.engine.network import Network, Parameters, Reports
from sparsereel.engine.replanning import replan
from sparsereel.engine.state import TrainState
from sparsereel.errors import DivergedError, InputError, diverged
from sparsereel.model.blocks import ModelInputs
from sparsereel.model.parts import Tree
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.randomness import Stream, generator
from sparsereel.sparsity.predictor import PredictorGradients
from sparsereel.sparsity.stages import Profile, SparsityState
from sparsereel.training.objectives import Objective, TrainedModel, loss_and_gradient, objective_of
from sparsereel.training.step_metrics import (
    Metrics,
    density_metrics,
    predictor_figures,
    profile_metrics,
    sparsity_metrics,
)

_logger = logging.getLogger(__name__)


class StepResults(NamedTuple):
    """Holds the means over a step's micro-batches."""

    loss: Float[Array, ""]
    predictors: list[PredictorGradients]  # one for each DSV layer
    densities: dict[int, Float[Array, ""]]  # by layer, where a rule's lists need not fill their budgets
    profiles: list[Profile]  # of the first micro-batch, if they were asked for
    plan: ParallelPlan | None  # with any room that the step had to add

    @property
    def must_be_finite(self) -> Tree:
        return self.loss, [(own.loss, own.gradients) for own in self.predictors]


def learn(
    network: Network, state: TrainState, batch: Batch, gradients: Accumulator, *, profile: bool = False
) -> tuple[StepResults, Float[Array, ""], Float[Array, ""]]:
    """Differentiates the objective on the next step's batch, and hands the gradients on.

    Returns the results, the gradients' norm, and that norm if all the results are finite, or else NaN.
    """
    objective, parameters, phase = objective_of(network.config), state.parameters(), _phase(network.config, state)
    results: Any = None
    for count, (micro_batch, noise) in enumerate(_micro_batches(network.config, objective, state, batch), start=1):
        inputs, target = objective.inputs(micro_batch, noise, TrainedModel(network, parameters, state.base))
        parameters = _planned(network, state, parameters, inputs, results)
        prediction, backward, reports = network.vjp(parameters, inputs, phase=phase, profile=profile and count == 1)
        loss, d_prediction = loss_and_gradient(objective, prediction, target, noise, network.predicted_tokens(inputs))
        backward(d_prediction, into=gradients.next_micro_batch())
        results = _running_mean(results, loss, reports, count)
    return results, *gradients.finish(results.must_be_finite)  # an `OptimizerStep` updates the weights


def warm_up(network: Network, state: TrainState, batch: Batch, *, profile: bool = False) -> StepResults:
    """Runs a frozen model forward alone, for its predictors' gradients."""
    objective, parameters, phase = objective_of(network.config), state.parameters(), _phase(network.config, state)
    results: Any = None
    for count, (micro_batch, noise) in enumerate(_micro_batches(network.config, objective, state, batch), start=1):
        inputs, target = objective.inputs(micro_batch, noise, TrainedModel(network, parameters, state.base))
        parameters = _planned(network, state, parameters, inputs, results)
        prediction, reports = network.predict(parameters, inputs, phase=phase, profile=profile and count == 1)
        loss, _ = loss_and_gradient(objective, prediction, target, noise, network.predicted_tokens(inputs))
        results = _running_mean(results, loss, reports, count)
    return results


def train_step(
    network: Network, state: TrainState, batch: Batch, profiled_steps: range | None = None
) -> tuple[TrainState, Metrics]:
    """Takes one step, and returns when the device has finished. The arrays of `state` are overwritten or deleted.

    It profiles if a profile is due at any of `profiled_steps`, which by default is this step alone.
    A step whose loss or gradients are not finite is counted in `state.skipped`, and teaches nothing.
    """
    config, step = network.config, state.step + 1
    is_warming_up = step <= config.warmup_steps
    if state.sparsity is not None and not is_warming_up:
        state = state._replace(sparsity=_sparsity_at(network, state.sparsity, step))
    profile = _wants_profile(network, state, range(step, step + 1) if profiled_steps is None else profiled_steps)
    if is_warming_up:
        results = warm_up(network, state, batch, profile=profile)
        norm = norm_if_finite = optimizer.norm_if_finite(np.float32(0), results.must_be_finite)
    else:
        update = OptimizerStep(config, state, _early_norm(network, state, batch))
        results, norm, norm_if_finite = learn(network, state, batch, update, profile=profile)
        state = update.updated_state()
    if state.predictors is not None and state.sparsity is not None:
        rate = config.predictor.learning_rate if state.sparsity.stage == 1 else config.predictor.sparse_learning_rate
        gradients = [own.gradients for own in results.predictors]
        state = state._replace(
            predictors=optimizer.update_predictors(state.predictors, gradients, rate, norm_if_finite)
        )
    return _record(network, jax.block_until_ready(state), results, norm, norm_if_finite)


def _sparsity_at(network: Network, sparsity: SparsityState, step: int) -> SparsityState:
    """Returns the stage and the sparse layers of a step after the warm-up. A dense finish goes back to stage 1."""
    config = network.config
    if config.sparsity.dense_finish and step >= config.first_dense_step:
        return sparsity._replace(stage=1, sparse=np.zeros_like(sparsity.sparse))
    if config.sparsity.dense_finish and config.warmup_steps and step >= config.sparsity.switch_step:
        sparsity = sparsity._replace(stage=2)  # as it was before any finish, if `steps` has been raised since
    return network.stages.advance(sparsity, step)


def _micro_batches(
    config: RunConfig, objective: Objective, state: TrainState, batch: Batch
) -> Iterator[tuple[Batch, Noise]]:
    """Draws the next step's noise, and splits it with the batch, taking every so-many-th sample so that none moves."""
    rng, samples = generator(config.seed, Stream.NOISE, state.step + 1), config.data.batch_size
    levels = np.asarray(objective.levels(rng.standard_normal(samples), config.flow.shift), np.float32)
    low, high = map(np.float32, config.model.level_range)
    if levels.shape != (samples,) or not ((levels >= low) & (levels <= high)).all():
        name = type(objective).__name__
        raise InputError(f"{name}.levels must give a level in [{low:g}, {high:g}] for each draw, not {levels}")
    whole, pieces = (batch, noise_at(levels, rng)), config.optimizer.accumulation
    if pieces == 1:
        yield whole
        return
    for piece in range(pieces):
        yield jax.tree.map(lambda x, piece=piece: x.reshape(-1, pieces, *x.shape[1:])[:, piece], whole)


def _phase(config: RunConfig, state: TrainState) -> Float[Array, ""]:
    """Returns the number that picks the queries which the predictors learn from and the profiler measures."""
    return jnp.asarray(np.float32(generator(config.seed, Stream.QUERIES, state.step + 1).random()))


def _planned(
    network: Network, state: TrainState, parameters: Parameters, inputs: ModelInputs, so_far: StepResults | None
) -> Parameters:
    """Returns the parameters with their parallel plan, which a step's first micro-batch makes anew if that is due."""
    if so_far is not None:
        return parameters._replace(plan=so_far.plan)
    is_due = network.config.mesh.context > 1 and state.step % network.config.parallel.replan_every == 0
    if is_due or network.needs_plan(parameters):
        return parameters._replace(plan=replan(network, parameters, inputs))
    return parameters


def _running_mean(mean: StepResults | None, loss: Float[Array, ""], reports: Reports, count: int) -> StepResults:
    layers = reports.layers
    predictors = [report.predictor for report in layers if report.predictor is not None]
    densities = {layer: report.lists.density for layer, report in enumerate(layers) if report.lists is not None}
    if mean is None:
        profiles = [report.profile for report in layers if report.profile is not None]
        return StepResults(loss, predictors, densities, profiles, reports.plan)
    blend = functools.partial(_blend, weight=1 / count)
    predictors = list(map(blend, mean.predictors, predictors))
    return StepResults(
        blend(mean.loss, loss), predictors, blend(mean.densities, densities), mean.profiles, reports.plan
    )


@functools.partial(jax.jit, donate_argnums=0)
def _blend(old: Tree, new: Tree, weight: float) -> Tree:
    return jax.tree.map(lambda a, b: a + weight * (b - a), old, new)


def _wants_profile(network: Network, state: TrainState, steps: range) -> bool:
    if state.sparsity is None:
        return False
    return any(network.stages.wants_profile(state.sparsity, n) or n == network.config.warmup_steps for n in steps)


def _early_norm(network: Network, state: TrainState, batch: Batch) -> float | None:
    """Returns the norm by which the early rule clips, which is the last step's, or None under the exact rule."""
    config = network.config
    if not config.optimizer.updates_early:
        return None
    is_first_update = state.step - state.skipped_in_a_row <= config.warmup_steps
    if config.optimizer.clip_norm and is_first_update:  # there is no last step, so a pass of its own measures the norm
        _, norm, _ = learn(network, state, batch, Accumulator(config, state.step + 1, Discard()))
        return float(norm)
    return state.gradient_norm


def _record(
    network: Network, state: TrainState, results: StepResults, norm: Array, norm_if_finite: Array
) -> tuple[TrainState, Metrics]:
    """Counts the step, adds any profile to the averages that set the budgets, and returns its metrics."""
    config, stages, step, sparsity = network.config, network.stages, state.step + 1, state.sparsity
    figures = (results.loss, norm, norm_if_finite), predictor_figures(results.predictors), results.densities
    (scalars, by_predictor, densities), profiles = jax.device_get((figures, results.profiles))
    loss, grad_norm, checked_norm = map(float, scalars)
    if math.isfinite(checked_norm):
        state = state._replace(gradient_norm=grad_norm, skipped_in_a_row=0)
    else:
        state, profiles = _skipped(config, state, loss, grad_norm), []
    metrics: Metrics = {"step": step, "loss": loss, "grad_norm": grad_norm, "skipped_steps": state.skipped}
    metrics |= density_metrics(network.layer_density(sparsity), densities)
    if sparsity is not None:
        metrics |= sparsity_metrics(sparsity, by_predictor)
        if profiles:
            sparsity = stages.observe(sparsity, profiles)
            metrics |= profile_metrics(sparsity)
        # Stage 2 starts now, and not with the next step, so that this step's checkpoint samples sparsely.
        if step == config.warmup_steps and config.sparsity.switch_step <= step + 1:
            sparsity = stages.resized(sparsity._replace(stage=2))
    return state._replace(step=step, sparsity=sparsity, plan=results.plan), metrics


def _skipped(config: RunConfig, state: TrainState, loss: float, norm: float) -> TrainState:
    """Counts a step that was not finite, and raises if there have been too many in a row."""
    step, in_a_row, most = state.step + 1, state.skipped_in_a_row + 1, config.max_skipped_steps
    found, model_is_finite = f"loss {loss:.4g} and gradient norm {norm:.4g}", math.isfinite(loss + norm)
    if model_is_finite:
        found = "the predictor a loss or gradient that is not finite"
    if in_a_row > most:
        what = f"step {step} gave {found}. That makes {in_a_row} in a row, and max_skipped_steps is {most}"
        if model_is_finite:
            raise DivergedError(
                f"{what}. Lower predictor.learning_rate or, in a rule of your own, check that "
                f"{type(config.selection_rule).__name__}.scores are finite. To force or forbid a granule, use select"
            )
        raise diverged(what)
    _logger.warning("step %d gave %s, and is skipped", step, found)
    return state._replace(skipped=state.skipped + 1, skipped_in_a_row=in_a_row)

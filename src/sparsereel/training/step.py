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
from sparsereel.engine.programs import LayerReport
from sparsereel.engine.replanning import replan
from sparsereel.engine.state import TrainState
from sparsereel.errors import DivergedError, InputError, diverged
from sparsereel.model.blocks import ModelInputs
from sparsereel.model.parts import Tree
from sparsereel.objectives.objective import Objective, Review
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.randomness import Stream, generator
from sparsereel.sparsity.measured import Profile
from sparsereel.sparsity.predictor import PredictorGradients
from sparsereel.sparsity.schedule import Phase
from sparsereel.training.objective_calls import StepModel, checked_inputs, checked_review, loss_and_gradients
from sparsereel.training.owned import with_owned_updated
from sparsereel.training.step_metrics import (
    Metrics,
    layer_metrics,
    predictor_figures,
    profile_metrics,
    sparsity_metrics,
)

_logger = logging.getLogger(__name__)


class StepResults(NamedTuple):
    """Holds the means over a step's micro-batches."""

    loss: Float[Array, ""]
    predictors: list[PredictorGradients]  # one for each DSV layer
    own_gradients: Tree  # of the objective's weights
    scalars: list[dict[str, Float[Array, ""]]]  # what each layer has logged, with any loss of its own
    profiles: list[Profile]  # of the first micro-batch, if they were asked for
    plan: ParallelPlan | None  # that the step ran under
    reviews: list[Review]  # of each micro-batch, without its target

    @property
    def must_be_finite(self) -> Tree:
        added = [scalars.get("loss") for scalars in self.scalars]
        return (
            self.loss,
            added,
            self.own_gradients,
            [(predictor.loss, predictor.gradients) for predictor in self.predictors],
        )


def learn(
    network: Network, state: TrainState, batch: Batch, gradients: Accumulator | None, *, profile: bool = False
) -> tuple[StepResults, Float[Array, ""], Float[Array, ""]]:
    """Differentiates the objective on the next step's batch, and hands the gradients on.

    With no `gradients` the model is frozen, and runs forward alone for its predictors' sake. It returns the results,
    the gradients' norm, and that norm if all the results are finite, or else NaN.
    """
    objective = network.config.built_objective
    parameters = next_parameters(network, state)
    offset = _query_offset(network.config, state)
    results: Any = None
    for count, (micro_batch, noise, carried) in enumerate(_micro_batches(network.config, objective, state, batch), 1):
        model = StepModel(network, parameters, state, carried)
        inputs, target = checked_inputs(objective, micro_batch, noise, model)
        parameters = _planned(network, state, parameters, inputs, results)
        options = {
            "profile": profile and count == 1,
            "is_frozen": gradients is None,
            "features": objective.reads_features,
        }
        prediction, backward, reports = network.vjp(parameters, inputs, offset=offset, **options)
        review = checked_review(objective, prediction, inputs, target, noise, model)
        tokens = network.predicted_tokens(inputs)
        loss, d_prediction, d_own = loss_and_gradients(
            objective, prediction, review.target, noise, tokens, model.weights
        )
        if gradients:
            backward(d_prediction, into=gradients.next_micro_batch())
        results = _running_mean(results, loss, d_own, reports, review._replace(target=None))
    if gradients is None:
        norm = optimizer.norm_if_finite(np.float32(0), results.must_be_finite)
        return results, norm, norm
    return results, *gradients.finish(results.must_be_finite)  # an `OptimizerStep` updates the weights


def train_step(
    network: Network, state: TrainState, batch: Batch, profiled_steps: range | None = None
) -> tuple[TrainState, Metrics]:
    """Takes one step, and returns when the device has finished. The arrays of `state` are overwritten or deleted.

    It profiles if a profile is due at any of `profiled_steps`, which by default is this step alone.
    A step whose loss or gradients are not finite is counted in `state.skipped`, and teaches nothing.
    """
    config, step = network.config, state.step + 1
    phase = config.schedule.phase(step, state.measured)
    profile = config.schedule.wants_profile(range(step, step + 1) if profiled_steps is None else profiled_steps, phase)
    update = OptimizerStep(config, state, _early_norm(network, state, batch)) if phase.trains_model else None
    results, norm, norm_if_finite = learn(network, state, batch, update, profile=profile)
    if update:
        state = update.updated_state()
    if state.predictors:
        gradients = [predictor.gradients for predictor in results.predictors]
        predictors = optimizer.update_predictors(state.predictors, gradients, phase.predictor_rate, norm_if_finite)
        state = state._replace(predictors=predictors)
    return _record(network, jax.block_until_ready(state), phase, results, norm, norm_if_finite)


def next_parameters(network: Network, state: TrainState) -> Parameters:
    """Returns the parameters with which the next step runs."""
    schedule, step = network.config.schedule, state.step + 1
    is_sparse = schedule.phase(step, state.measured).is_sparse
    pattern = schedule.pattern(state.measured, network.dispatcher, is_sparse=is_sparse)
    return state.parameters(pattern)._replace(step=step)


def _micro_batches(
    config: RunConfig, objective: Objective, state: TrainState, batch: Batch
) -> Iterator[tuple[Batch, Noise, Tree]]:
    """Draws the next step's noise, and splits it, the batch and what is carried by striding, so no sample moves."""
    rng, samples = generator(config.seed, Stream.NOISE, state.step + 1), config.data.batch_size
    levels = np.asarray(objective.levels(rng.standard_normal(samples), config.flow.shift), np.float32)
    low, high = map(np.float32, config.model.level_range)
    if levels.shape != (samples,) or not ((levels >= low) & (levels <= high)).all():
        name = type(objective).__name__
        raise InputError(f"{name}.levels must give a level in [{low:g}, {high:g}] for each draw, not {levels}")
    whole, pieces = (batch, noise_at(levels, rng), state.owned.carried), config.optimizer.accumulation
    if pieces == 1:
        yield whole
        return
    for piece in range(pieces):
        yield jax.tree.map(lambda x, piece=piece: x.reshape(-1, pieces, *x.shape[1:])[:, piece], whole)


def _query_offset(config: RunConfig, state: TrainState) -> Float[Array, ""]:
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


def _running_mean(
    mean: StepResults | None, loss: Float[Array, ""], d_own: Tree, reports: Reports, review: Review
) -> StepResults:
    layers = reports.layers
    predictors = [report.predictor for report in layers if report.predictor is not None]
    scalars = list(map(_scalars_of, layers))
    if mean is None:
        profiles = [report.profile for report in layers if report.profile is not None]
        return StepResults(loss, predictors, d_own, scalars, profiles, reports.plan, [review])
    blend = functools.partial(_blend, weight=1 / (len(mean.reviews) + 1))
    predictors = list(map(blend, mean.predictors, predictors))
    loss, d_own, scalars = blend((mean.loss, mean.own_gradients, mean.scalars), (loss, d_own, scalars))
    return StepResults(loss, predictors, d_own, scalars, mean.profiles, reports.plan, [*mean.reviews, review])


def _scalars_of(report: LayerReport) -> dict[str, Float[Array, ""]]:
    counted = {} if report.lists is None else {"density": report.lists.density}
    return counted | (report.scalars or {}) | ({} if report.loss is None else {"loss": report.loss})


@functools.partial(jax.jit, donate_argnums=0)
def _blend(old: Tree, new: Tree, weight: float) -> Tree:
    return jax.tree.map(lambda a, b: a + weight * (b - a), old, new)


def _early_norm(network: Network, state: TrainState, batch: Batch) -> float | None:
    """Returns the norm by which the early rule clips, which is the last step's, or None under the exact rule."""
    config = network.config
    if not config.optimizer.updates_early:
        return None
    is_first_update = not config.schedule.trains_model(state.step - state.skipped_in_a_row)
    if config.optimizer.clip_norm and is_first_update:  # there is no last step, so a pass of its own measures the norm
        _, norm, _ = learn(network, state, batch, Accumulator(config, state.step + 1, Discard()))
        return float(norm)
    return state.gradient_norm


def _record(
    network: Network, state: TrainState, phase: Phase, results: StepResults, norm: Array, norm_if_finite: Array
) -> tuple[TrainState, Metrics]:
    """Counts the step, adds any profile to the averages that set the budgets, and returns its metrics."""
    config, step, measured = network.config, state.step + 1, state.measured
    figures = (results.loss, norm, norm_if_finite), predictor_figures(results.predictors), results.scalars
    (overall, by_predictor, by_layer), profiles = jax.device_get((figures, results.profiles))
    loss, grad_norm, checked_norm = map(float, overall)
    reported = jax.device_get([dict(review.metrics) for review in results.reviews])
    of_objective = {f"objective_{name}": float(np.mean([own[name] for own in reported])) for name in reported[0]}
    if math.isfinite(checked_norm):
        state, learned = with_owned_updated(
            network, state, results.own_gradients, results.reviews, trains=phase.trains_model
        )
        of_objective |= learned
        state = state._replace(gradient_norm=grad_norm, skipped_in_a_row=0)
    else:
        added = sum(scalars.get("loss", 0) for scalars in by_layer)
        state, profiles = _skipped(config, state, loss + added, grad_norm), []
    pattern = config.schedule.pattern(measured, network.dispatcher, is_sparse=phase.is_sparse)
    metrics: Metrics = {"step": step, "loss": loss, "grad_norm": grad_norm, "skipped_steps": state.skipped}
    metrics |= of_objective | layer_metrics(network.layer_density(pattern), by_layer)
    if pattern.stretch > 1:
        metrics["tile_stretch"] = pattern.stretch
    if pattern.head_stretches is not None:
        metrics["tile_shapes"] = len(np.unique(pattern.head_stretches))
    if state.predictors:
        metrics |= sparsity_metrics(phase, pattern, by_predictor)
    if profiles:
        measured = config.schedule.with_profiles(measured, profiles)
        metrics |= profile_metrics(measured)
    return state._replace(step=step, measured=measured, plan=results.plan), metrics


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

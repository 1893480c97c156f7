"""Tells the user about a run as it trains: its size, its speed, and whether it has gone sparse."""

import logging
import math

import jax
from tqdm.auto import tqdm

from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Dataset
from sparsereel.engine.network import Network
from sparsereel.engine.state import TrainState
from sparsereel.planning.timing import training_flops
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.step_metrics import Metrics

_logger = logging.getLogger(__name__)
_LINES_IN_A_LOG = 50  # of progress, in the place of the bar, when the output is not a terminal


def speed(network: Network, metrics: Metrics, seconds: float) -> Metrics:
    config, samples = network.config, network.config.data.batch_size
    if config.schedule.trains_model(metrics["step"]):
        flops = training_flops(config.model, network.tokens, metrics["density"], frozen=bool(config.lora.rank))
    else:
        flops = training_flops(config.model, network.tokens, metrics["density"]) / 3  # the forward pass alone
    return {
        "step_seconds": seconds,
        "tokens_per_second": samples * network.tokens / seconds,
        "model_flops_per_second": samples * flops / seconds,
    }


def report_start(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> None:
    network, config, sizes = networks.largest, networks.config, len(dataset.buckets)
    _logger.info(
        "training %.1fM weights at %s tokens a clip, on %d clips with %d held out",
        sum(leaf.size for leaf in jax.tree.leaves([part.weights for part in state.model.flat()])) / 1e6,
        network.tokens if sizes == 1 else f"{sizes} sizes of up to {network.tokens}",
        len(dataset.training_clips),
        len(dataset.held_out_clips),
    )
    _report_users_classes(config)
    if reason := config.schedule.why_never_sparse(network.dispatcher):
        _logger.warning("every layer will stay dense: %s", reason)
    elif config.predicts and config.pooled_keys_cost >= 1:
        _logger.warning(
            "at sparsity.granule=%d the pooled keys alone cost as much as dense attention, or more: "
            "set sparsity.dropped_keys=ignored",
            config.sparsity.granule,
        )


def _report_users_classes(config: RunConfig) -> None:
    """Shows each of the user's classes with the options that it got, so that they can see that it is in use."""
    used: list[object] = [*config.attention_kinds, config.built_objective, config.update_rule.optimizer]
    if config.predicts:
        used.append(config.selection_rule)
    for instance in used:
        if not type(instance).__module__.startswith("sparsereel."):
            _logger.info("using %s:%r", type(instance).__module__, instance)


def report_phase(network: Network, state: TrainState) -> None:
    """Says so if the next step is the first that is sparse, or the first of a dense finish."""
    schedule, step = network.config.schedule, state.step + 1
    before, phase = (schedule.phase(number, state.measured) for number in (step - 1, step))
    if phase.is_sparse and not before.is_sparse:
        pattern = schedule.pattern(state.measured, network.dispatcher)
        counts = pattern.is_sparse.sum(), len(pattern.is_sparse), pattern.density.mean()
        _logger.info("from step %d, %d of %d layers are sparse, at a mean density of %.3f", step, *counts)
    elif before.is_sparse and not phase.is_sparse:
        _logger.info("from step %d the run finishes with dense attention", step)


def report_step(bar: tqdm, metrics: Metrics) -> None:
    if "validation_loss" in metrics:
        loss, dense = metrics["validation_loss"], metrics.get("dense_validation_loss")
        beside = "" if dense in (None, loss) else f", and {dense:.4f} with dense attention"
        _logger.info("step %d: validation loss %.4f%s", metrics["step"], loss, beside)
    figures = (
        f"loss {metrics['loss']:.4f}, density {metrics['density']:.2f}, "
        f"{tqdm.format_sizeof(metrics['tokens_per_second'])} tokens/s, "
        f"{tqdm.format_sizeof(metrics['model_flops_per_second'])}FLOP/s"
    )
    bar.set_postfix_str(figures, refresh=False)
    bar.update()
    if bar.disable and metrics["step"] % math.ceil(bar.total / _LINES_IN_A_LOG) == 0:
        _logger.info("step %d of %d: %s", metrics["step"], bar.total, figures)


def report_end(network: Network, state: TrainState) -> None:
    schedule = network.config.schedule
    if state.skipped:
        _logger.warning("%d of %d steps were skipped", state.skipped, state.step)
    if state.step and not schedule.trains_model(state.step):
        _logger.warning(
            "the run ends with its warm-up, so only the predictors have trained. More `steps` train the model"
        )
    if reason := schedule.why_dense(state.step, state.measured, network.dispatcher):
        _logger.warning("no layer is sparse after %d steps: %s", state.step, reason)

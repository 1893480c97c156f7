"""Tells the user about a run as it trains: its size, its speed, and whether it has gone sparse."""

import logging

import jax
from tqdm.auto import tqdm

from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Dataset
from sparsereel.engine.network import Network
from sparsereel.engine.state import TrainState
from sparsereel.planning.schedule import training_flops
from sparsereel.sparsity.stages import SparsityState
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.objectives import objective_of
from sparsereel.training.step_metrics import Metrics

_logger = logging.getLogger(__name__)


def speed(network: Network, metrics: Metrics, seconds: float) -> Metrics:
    config, samples = network.config, network.config.data.batch_size
    if metrics["step"] <= config.warmup_steps:
        flops = training_flops(config.model, network.tokens, metrics["density"]) / 3  # the forward pass alone
    else:
        flops = training_flops(config.model, network.tokens, metrics["density"], frozen=bool(config.lora.rank))
    return {
        "step_seconds": seconds,
        "tokens_per_second": samples * network.tokens / seconds,
        "model_flops_per_second": samples * flops / seconds,
    }


def report_start(networks: BucketNetworks, state: TrainState, dataset: Dataset) -> None:
    network, sizes = networks.largest, len(dataset.buckets)
    _logger.info(
        "training %.1fM weights at %s tokens a clip, on %d clips with %d held out",
        sum(leaf.size for leaf in jax.tree.leaves([part.weights for part in state.model.flat()])) / 1e6,
        network.tokens if sizes == 1 else f"{sizes} sizes of up to {network.tokens}",
        len(dataset.training_clips),
        len(dataset.held_out_clips),
    )
    _report_users_classes(network.config)
    if state.sparsity is not None and network.stages.never_gains:
        _logger.warning("every layer will stay dense: %s", network.stages.why_dense(state.sparsity, state.step))
    elif state.sparsity is not None and network.config.pooled_keys_cost >= 1:
        _logger.warning(
            "at sparsity.granule=%d the pooled keys alone cost as much as dense attention, or more: "
            "set sparsity.dropped_keys=ignored",
            network.config.sparsity.granule,
        )


def _report_users_classes(config: RunConfig) -> None:
    """Shows each of the user's classes with the options that it got, so that they can see that it is in use."""
    used: list[object] = [*config.attention_kinds, objective_of(config), config.update_rule.optimizer]
    if config.predicts:
        used.append(config.selection_rule)
    for instance in used:
        if not type(instance).__module__.startswith("sparsereel."):
            _logger.info("using %s:%r", type(instance).__module__, instance)


def report_step(bar: tqdm, before: SparsityState | None, after: SparsityState | None, metrics: Metrics) -> None:
    if "validation_loss" in metrics:
        loss, dense = metrics["validation_loss"], metrics.get("dense_validation_loss")
        beside = "" if dense in (None, loss) else f", and {dense:.4f} with dense attention"
        _logger.info("step %d: validation loss %.4f%s", metrics["step"], loss, beside)
    if before and after and before.stage > after.stage:
        _logger.info("from step %d the run finishes with dense attention", metrics["step"])
    if before and after and before.stage < after.stage:
        sparse = after.sparse
        _logger.info(
            "stage 2 started at step %d, with %d of %d layers sparse", metrics["step"], sparse.sum(), sparse.size
        )
    speed = (
        f"{tqdm.format_sizeof(metrics['tokens_per_second'])} tokens/s, "
        f"{tqdm.format_sizeof(metrics['model_flops_per_second'])}FLOP/s"
    )
    bar.set_postfix_str(f"loss {metrics['loss']:.4f}, density {metrics['density']:.2f}, {speed}", refresh=False)
    bar.update()


def report_end(network: Network, state: TrainState) -> None:
    if state.skipped:
        _logger.warning("%d of %d steps were skipped", state.skipped, state.step)
    if state.step == network.config.warmup_steps:
        _logger.warning(
            "the run ends with its warm-up, so only the predictors have trained. More `steps` train the model"
        )
    if state.sparsity is not None and not state.sparsity.sparse.any() and not network.config.sparsity.dense_finish:
        why = network.stages.why_dense(state.sparsity, state.step)
        _logger.warning("no layer is sparse after %d steps: %s", state.step, why)

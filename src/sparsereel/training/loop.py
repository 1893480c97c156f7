"""The training loop."""

import contextlib
import functools
import logging
import time
from pathlib import Path

import jax
from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sparsereel.data.batches import Dataset
from sparsereel.data.prefetch import prefetch
from sparsereel.errors import InputError, require_finite
from sparsereel.files import write_json
from sparsereel.parallel.processes import is_leader, leader_first
from sparsereel.planning.flops import training_flops
from sparsereel.sparsity.stages import SparsityState
from sparsereel.training.buckets import Networks
from sparsereel.training.config import RunConfig
from sparsereel.training.datasets import load_batch, open_dataset
from sparsereel.training.error_report import error_report, log_report
from sparsereel.training.fit import claim_memory
from sparsereel.training.metrics import MetricsLog
from sparsereel.training.network import Network
from sparsereel.training.optimizer import largest_magnitude
from sparsereel.training.pretrained import open_pretrained, with_pretrained
from sparsereel.training.state import TrainState
from sparsereel.training.step import Metrics
from sparsereel.training.validation import Samples, validation_loss
from sparsereel.training.workdir import Workdir

_logger = logging.getLogger(__name__)


def train(config: RunConfig, workdir: str | Path) -> None:
    """Trains up to `config.steps`, from the newest checkpoint in `workdir` if there is one."""
    run, config = Workdir(workdir), with_pretrained(config)
    _check_start(config)
    run.check_can_train(config)
    network = Network(config)
    # Before JAX allocates anything, so that torch has the GPU to itself. The leader fills a shared cache.
    with leader_first():
        dataset = open_dataset(config)
        samples = Samples(config, dataset, run.samples)
    networks = Networks(network, dataset)
    claim_memory(networks.largest)
    fingerprint = dataset.fingerprint()
    state = run.starting_state(network, fingerprint)
    if state.step >= config.steps:
        _logger.info("%s is at step %d already; raise `steps` to train on", run.path, state.step)
        return
    if is_leader():
        run.write_config(config)
        run.samples.mkdir(exist_ok=True)
    _describe(networks, state, dataset)

    steps = range(state.step + 1, config.steps + 1)
    with (
        samples,
        run.open_checkpoints(config, writing=True) as checkpoints,
        MetricsLog(run.metrics_file, run.tensorboard, state.step) if is_leader() else contextlib.nullcontext() as log,
        contextlib.closing(prefetch(functools.partial(load_batch, network, dataset), steps)) as batches,
        logging_redirect_tqdm(),
        tqdm(
            total=config.steps,
            initial=state.step,
            unit="step",
            dynamic_ncols=True,
            mininterval=1,
            disable=not is_leader(),
        ) as bar,
    ):
        for step in steps:
            started = time.perf_counter()
            batch = next(batches)
            waited = time.perf_counter() - started
            sparsity_before = state.sparsity
            state, metrics = networks.step(state, batch)
            metrics |= _speed(networks.of_step(step), metrics, time.perf_counter() - started) | {"data_seconds": waited}

            if step == config.warmup_steps:
                report = error_report(networks, state, dataset)
                log_report(report)
                if is_leader():
                    write_json(run.warmup_report, report)

            if dataset.held_out_clips and _is_due(config, config.validation.every, step, at_start=True):
                metrics["validation_loss"] = validation_loss(networks, state, dataset)
                require_finite(step, validation_loss=metrics["validation_loss"])
            if log and ("validation_loss" in metrics or _is_due(config, config.log_every, step, at_start=True)):
                log.write(metrics)  # before the checkpoint, so that a resumed log has no gap
            if _is_due(config, config.checkpoint.every, step):
                # The step's loss was taken before its update, so it does not vouch for these weights.
                parts = [*state.model.flat(), *(state.predictors or [])]
                require_finite(step, largest_weight=largest_magnitude(parts, config.offload))
                checkpoints.save(state, fingerprint)
            if _is_due(config, config.validation.sample_every, step):
                samples.write(network, state.parameters(averaged=True), step)
            _report(bar, sparsity_before, state.sparsity, metrics)
    if state.sparsity is not None and not state.sparsity.sparse.any():
        why = network.stages.why_dense(state.sparsity, state.step)
        if state.step < config.warmup_steps:
            why = f"predictor.warmup_steps is {config.warmup_steps}"
        _logger.warning("no layer is sparse after %d steps: %s", state.step, why)


def _check_start(config: RunConfig) -> None:
    if config.model.pretrained and not config.model.init_from:
        open_pretrained(config).check()
    elif not config.model.init_from and (config.lora.rank or config.warmup_steps):
        key = "lora.rank" if config.lora.rank else "predictor.warmup_steps"
        raise InputError(f"{key} freezes the model, so it needs a trained one: set model.pretrained or model.init_from")


def _is_due(config: RunConfig, every: int, step: int, *, at_start: bool = False) -> bool:
    """An interval of 0 is never due, and any other is due at the last step too."""
    return every > 0 and (step % every == 0 or step == config.steps or (at_start and step == 1))


def _speed(network: Network, metrics: Metrics, seconds: float) -> Metrics:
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


def _describe(networks: Networks, state: TrainState, dataset: Dataset) -> None:
    network, sizes = networks.largest, len(dataset.buckets)
    _logger.info(
        "training %.1fM weights at %s tokens a clip, on %d clips with %d held out",
        sum(leaf.size for leaf in jax.tree.leaves([part.weights for part in state.model.flat()])) / 1e6,
        network.tokens if sizes == 1 else f"{sizes} sizes of up to {network.tokens}",
        len(dataset.training_clips),
        len(dataset.held_out_clips),
    )
    if state.sparsity is not None and network.stages.never_gains:
        _logger.warning("every layer will stay dense: %s", network.stages.why_dense(state.sparsity, state.step))


def _report(bar: tqdm, before: SparsityState | None, after: SparsityState | None, metrics: Metrics) -> None:
    if "validation_loss" in metrics:
        _logger.info("step %d: validation loss %.4f", metrics["step"], metrics["validation_loss"])
    if before and after and before.stage != after.stage:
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

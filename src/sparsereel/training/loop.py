"""The training loop."""

import contextlib
import functools
import logging
import time
from pathlib import Path

import jax
from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sparsereel.data.batches import Batch, Dataset
from sparsereel.data.prefetch import prefetch
from sparsereel.data.preparation import load_clips
from sparsereel.errors import InputError, require_finite
from sparsereel.parallel.mesh import BY_SAMPLE
from sparsereel.parallel.processes import is_leader, leader_first
from sparsereel.planning.flops import training_flops
from sparsereel.sparsity.stages import SparsityState
from sparsereel.training.config import RunConfig
from sparsereel.training.fit import claim_memory
from sparsereel.training.metrics import MetricsLog
from sparsereel.training.network import Network
from sparsereel.training.optimizer import largest_magnitude
from sparsereel.training.state import TrainState
from sparsereel.training.step import Metrics, train_step
from sparsereel.training.validation import validation_loss, write_samples
from sparsereel.training.workdir import Workdir

_logger = logging.getLogger(__name__)


def train(config: RunConfig, workdir: str | Path) -> None:
    """Trains up to `config.steps`, from the newest checkpoint in `workdir` if there is one."""
    run = Workdir(workdir)
    _check_takes_pixels(config)
    run.check_can_train(config)
    network = Network(config)
    claim_memory(network)
    with leader_first():  # so that a shared cache is filled once
        clips = load_clips(config.data)
    dataset = Dataset(clips, config.data, config.model.text_length, config.model.vocabulary)
    fingerprint = dataset.fingerprint()
    state = run.starting_state(network, fingerprint)
    if state.step >= config.steps:
        _logger.info("%s is at step %d already; raise `steps` to train on", run.path, state.step)
        return
    if is_leader():
        run.write_config(config)
        run.samples.mkdir(exist_ok=True)
    _describe(network, state, dataset)

    steps = range(state.step + 1, config.steps + 1)
    with (
        run.open_checkpoints(config, writing=True) as checkpoints,
        MetricsLog(run.metrics_file, run.tensorboard, state.step) if is_leader() else contextlib.nullcontext() as log,
        contextlib.closing(prefetch(functools.partial(_load_batch, network, dataset), steps)) as batches,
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
            state, metrics = train_step(network, state, batch)
            metrics |= _speed(network, metrics["density"], time.perf_counter() - started) | {"data_seconds": waited}

            if dataset.held_out_clips and _is_due(config, config.validation.every, step, at_start=True):
                metrics["validation_loss"] = validation_loss(network, state.parameters(averaged=True), dataset)
                require_finite(step, validation_loss=metrics["validation_loss"])
            if log and ("validation_loss" in metrics or _is_due(config, config.log_every, step, at_start=True)):
                log.write(metrics)  # before the checkpoint, so that a resumed log has no gap
            if _is_due(config, config.checkpoint.every, step):
                # The step's loss was taken before its update, so it does not vouch for these weights.
                parts = [*state.model.flat(), *(state.predictors or [])]
                require_finite(step, largest_weight=largest_magnitude(parts, config.offload))
                checkpoints.save(state, fingerprint)
            if _is_due(config, config.validation.sample_every, step):
                write_samples(network, state.parameters(averaged=True), dataset, run.samples, step)
            _report(bar, sparsity_before, state.sparsity, metrics)
    if state.sparsity is not None and not state.sparsity.sparse.any():
        _logger.warning(
            "no layer is sparse after %d steps: %s", state.step, network.stages.why_dense(state.sparsity, state.step)
        )


def _check_takes_pixels(config: RunConfig) -> None:
    model = config.model
    if model.channels != 3 or model.latent_stride != (1, 1, 1) or not model.vocabulary:
        raise InputError(
            "this model takes an autoencoder's latents or a text encoder's output, and clips are prepared as pixels "
            "and words: training needs model.channels=3, model.latent_stride=(1, 1, 1) and a model.vocabulary"
        )


def _load_batch(network: Network, dataset: Dataset, step: int) -> Batch:
    """Reads only the samples that this process's devices hold."""
    mesh, samples = network.mesh, network.config.data.batch_size
    own = dataset.training_batch(network.config.seed, step, mesh.local_rows(samples, BY_SAMPLE))
    return mesh.from_local_rows(own, samples, BY_SAMPLE)


def _is_due(config: RunConfig, every: int, step: int, *, at_start: bool = False) -> bool:
    """An interval of 0 is never due, and any other is due at the last step too."""
    return every > 0 and (step % every == 0 or step == config.steps or (at_start and step == 1))


def _speed(network: Network, density: float, seconds: float) -> Metrics:
    samples = network.config.data.batch_size
    return {
        "step_seconds": seconds,
        "tokens_per_second": samples * network.tokens / seconds,
        "model_flops_per_second": samples * training_flops(network.config.model, network.tokens, density) / seconds,
    }


def _describe(network: Network, state: TrainState, dataset: Dataset) -> None:
    _logger.info(
        "training %.1fM weights at %d tokens a clip, on %d clips with %d held out",
        sum(leaf.size for leaf in jax.tree.leaves(state.parameters().weights)) / 1e6,
        network.tokens,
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

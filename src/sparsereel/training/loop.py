"""Runs the training loop: steps, validation, logging, checkpoints and sample videos."""

import contextlib
import functools
import gc
import logging
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm.contrib.logging import logging_redirect_tqdm

from sparsereel.config.pretrained import with_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.data.batches import Batch, Dataset
from sparsereel.data.buckets import Size
from sparsereel.engine.optimizer import largest_magnitude
from sparsereel.engine.state import TrainState
from sparsereel.errors import InputError, Stopped, require_finite
from sparsereel.files import write_json
from sparsereel.parallel.processes import barrier, decided_by_leader, is_leader, leader_first
from sparsereel.planning.exhaustion import explaining_exhaustion
from sparsereel.planning.fit import claim_memory
from sparsereel.prefetch import prefetch
from sparsereel.progress_bars import progress_bar
from sparsereel.runs.changes import check_same_sources, continued, source_digests
from sparsereel.runs.checkpoints.folder import saved_steps
from sparsereel.runs.checkpoints.writer import CheckpointWriter
from sparsereel.runs.claiming import claimed
from sparsereel.runs.datasets import load_batch, open_dataset, with_steps
from sparsereel.runs.experts import training_runs
from sparsereel.runs.exports.kept_loras import lora_writer, needs_writing
from sparsereel.runs.metrics import MetricsLog
from sparsereel.runs.restore import buffer_gb, starting_state
from sparsereel.runs.workdir import Workdir
from sparsereel.runs.writers import MetricWriter, writers_of
from sparsereel.training import progress
from sparsereel.training.buckets import BucketNetworks
from sparsereel.training.clock import StepClock
from sparsereel.training.measuring.calibration import measure
from sparsereel.training.measuring.error_report import error_report, log_report
from sparsereel.training.measuring.validation import Samples, validation_metrics
from sparsereel.training.preconditions import check_can_start
from sparsereel.training.sampled_clips import sample_clips
from sparsereel.training.step import train_step
from sparsereel.training.step_metrics import Metrics
from sparsereel.training.stopping import DataError, StopRequests, reading_data

_logger = logging.getLogger(__name__)
_BAR_STYLE: dict[str, Any] = {"unit": "step", "dynamic_ncols": True, "mininterval": 1, "delay": 0, "leave": True}


def train(config: RunConfig, workdir: str | Path, *, overwrite: bool = False) -> None:
    """Trains up to `config.steps`, from the newest whole checkpoint in `workdir` if there is one.

    On SIGTERM or Ctrl-C it finishes its step, saves, and raises `errors.Stopped`, a `KeyboardInterrupt`.
    It refuses a folder in which it would replace files that are not a run's, unless `overwrite` is set.
    Under `model.expert=both` it trains each expert in turn, as a run of its own within `workdir`.
    """
    folder, config = Workdir(workdir), with_pretrained(config)
    runs = [(run, continued(run, own)) for run, own in training_runs(folder, config)]
    with contextlib.ExitStack() as claims:
        # Every run is checked and locked before anything is written, and before the first expert trains.
        for run, own in runs:
            check_can_start(own)
            writers_of(own)
            sources = source_digests(own, own.built_objective, own.update_rule.optimizer)
            claims.enter_context(claimed(run, own, overwrite=overwrite))
            check_same_sources(run, sources)
        clips = {}
        if config.data.prompts:
            is_in_use = any(saved_steps(run.checkpoints) for run, _ in runs)
            sample_clips(config if len(runs) > 1 else runs[0][1], folder.sampled_clips, is_in_use=is_in_use)
            clips = {"data.prompts": "", "data.videos": str(folder.sampled_clips.absolute())}
        for run, own in runs:
            if len(runs) > 1:
                _logger.info("the %s-noise expert trains in %s", own.model.expert, run.path)
                gc.collect()  # One expert's weights must leave the device before the next one's arrive.
            _train_run(run, own.changed(clips), sources)


def _train_run(folder: Workdir, config: RunConfig, sources: dict[str, str]) -> None:
    # The encoders come and go before the weights arrive. The leader fills a shared cache.
    with leader_first():
        dataset = open_dataset(config)
        samples = Samples(config, dataset, folder)
    if config.epochs:
        config = with_steps(config, dataset)
        _logger.info("with epochs=%g, the run has %d steps", config.epochs, config.steps)
    networks = BucketNetworks(config, dataset)
    largest, mesh = config.changed(Size.of(networks.largest.config.data).settings), networks.largest.mesh
    with explaining_exhaustion(largest, mesh):
        claim_memory(largest, mesh)
        run = _Run(folder, networks, dataset, samples, sources)
        if run.prepare():
            run.take_steps(writers_of(config))


class _Run:
    """Holds a run's state, and takes it from its first step or its newest checkpoint to its last step."""

    def __init__(
        self, folder: Workdir, networks: BucketNetworks, dataset: Dataset, samples: Samples, sources: dict[str, str]
    ) -> None:
        self._folder, self._networks, self._dataset, self._samples = folder, networks, dataset, samples
        self._config, self._fingerprint = networks.config, dataset.fingerprint()
        self._state: TrainState = starting_state(folder, networks.config, networks.base, self._fingerprint, sources)
        if (owned := self._state.owned).negative_text is not None:
            text = networks.base.mesh.place(dataset.texts[self._config.objective.negative_prompt])
            self._state = self._state._replace(owned=owned._replace(negative_text=text))

    def prepare(self) -> bool:
        """Completes what an earlier process left undone, and returns whether there are steps to take."""
        barrier()  # reading the weights can take one process far longer than a first collective would wait
        config, done = self._config, self._state.step
        kept = self._folder.lora_file(done)
        if done and config.lora.rank and decided_by_leader(lambda: needs_writing(kept, self._folder.origin().id)):
            self._lora_writer()()  # as when the run was cut off just after this step's checkpoint
        self._measure()  # the predictors came from a file, or the data failed when this was due
        if done and done >= config.steps:
            self._write_missing_samples(None)
            _logger.info("%s is at step %d already; raise `steps` to train on", self._folder.path, done)
            return False
        if is_leader():
            self._folder.write_config(config)
            self._folder.samples.mkdir(exist_ok=True)
        progress.report_start(self._networks, self._state, self._dataset)
        return True

    def take_steps(self, writers: list[MetricWriter]) -> None:
        config, folder, done = self._config, self._folder, self._state.step
        steps = range(done + 1, config.steps + 1)
        load = functools.partial(load_batch, self._networks.base, self._dataset)
        with (
            StopRequests(active=bool(config.checkpoint.every)) as stop,
            CheckpointWriter(
                folder.checkpoints, done, keep=config.checkpoint.keep, buffer_gb=buffer_gb(config)
            ) as checkpoints,
            MetricsLog(folder.metrics_file, done, writers, folder.origin().id, config)
            if is_leader()
            else contextlib.nullcontext() as log,
            StepClock(folder.metrics_file, done) as clock,
            contextlib.closing(prefetch(load, steps)) as batches,
            logging_redirect_tqdm(),
            progress_bar(total=config.steps, initial=done, is_shown=is_leader(), **_BAR_STYLE) as bar,
        ):
            if not steps:  # The run only judges the weights that it starts from.
                pattern = self._networks.parameters(self._state, self._networks.base).pattern
                metrics: Metrics = {"step": 0, "density": float(self._networks.base.layer_density(pattern).mean())}
                with self._logging(metrics, log):
                    self._validate(metrics)
            self._write_missing_samples(log)
            for step in steps:
                overdue = self._state.skipped_in_a_row
                progress.report_phase(self._networks.base, self._state)
                with self._saving_on_bad_input(checkpoints, log):
                    with self._jax_profile(step):
                        metrics = self._step(batches, clock)
                    checkpoints.raise_failure()
                    with self._logging(metrics, log):
                        self._measure()
                        self._report_warm_up()
                        self._validate(metrics)
                # Weights that give NaN must not push the older checkpoints out, so a save waits for a finite step.
                is_finite = not self._state.skipped_in_a_row or step == config.steps
                if is_finite and self._is_due(config.checkpoint.every, overdue=overdue):
                    self._save(checkpoints, log)
                if self._is_due(config.validation.sample_every) and not (is_finite and stop.pending()):
                    with self._saving_on_bad_input(checkpoints, log):
                        self._samples.write(self._networks, self._state, log)
                if is_finite and stop.pending():
                    self._save(checkpoints, log)
                    break
                progress.report_step(bar, metrics)
            checkpoints.wait()
            if number := stop.pending():
                raise Stopped(
                    f"stopped by {signal.Signals(number).name}, with step {self._state.step} of {config.steps} saved. "
                    "The same command goes on from there",
                    number,
                )
        progress.report_end(self._networks.base, self._state)

    def _jax_profile(self, step: int) -> contextlib.AbstractContextManager[object]:
        """Traces the step with JAX's profiler, if it is one of `logging.profile_steps`."""
        if step not in self._config.logging.profile_steps:
            return contextlib.nullcontext()
        return jax.profiler.trace(self._folder.jax_profiles / f"step_{step}")

    def _step(self, batches: Iterator[Batch], clock: StepClock) -> Metrics:
        networks, step, started = self._networks, self._state.step + 1, time.perf_counter()
        clock.start_step()
        with reading_data():
            batch = next(batches)
        waited = time.perf_counter() - started
        network, before = networks.of_step(step), self._state
        after, metrics = train_step(network, networks.enter_step(before), batch, networks.profiled_steps(before))
        self._state = networks.leave_step(before, after)
        metrics |= progress.speed(network, metrics, time.perf_counter() - started)
        metrics |= {"data_seconds": waited, "train_seconds": clock.end_step(step, metrics["step_seconds"])}
        return metrics

    def _measure(self) -> None:
        """Takes the measurements that the schedule wants after this step."""
        self._state = self._state._replace(measured=measure(self._networks, self._state, self._dataset))

    def _report_warm_up(self) -> None:
        if self._config.schedule.ends_warm_up(self._state.step):
            report = error_report(self._networks, self._state, self._dataset)
            log_report(report, self._config)
            if is_leader():
                write_json(self._folder.warmup_report, report)

    def _validate(self, metrics: Metrics) -> None:
        """Adds any held-out loss that is due to the step's metrics."""
        if self._dataset.held_out_clips and self._is_due(self._config.validation.every, at_start=True):
            metrics |= validation_metrics(self._networks, self._state, self._dataset)
            require_finite(self._state.step, validation_loss=metrics["validation_loss"])
        if self._samples.has_teacher and self._is_due(self._config.validation.every, at_start=True):
            metrics["teacher_distance"] = self._samples.teacher_distance(self._networks, self._state)
            _logger.info("step %(step)d: the samples' distance from the teacher's is %(teacher_distance).4f", metrics)

    @contextlib.contextmanager
    def _logging(self, metrics: Metrics, log: MetricsLog | None) -> Iterator[None]:
        """Logs the step's metrics after the block, even if its data fails."""
        failure = None
        try:
            yield
        except DataError as error:
            failure = error
        if log and (
            metrics.keys() & {"validation_loss", "teacher_distance"}
            or self._is_due(self._config.log_every, at_start=True)
        ):
            log.write(metrics)
        if failure:
            raise failure

    @contextlib.contextmanager
    def _saving_on_bad_input(self, checkpoints: CheckpointWriter, log: MetricsLog | None) -> Iterator[None]:
        """Saves the steps so far before passing on a failure of the data or of an encoder."""
        try:
            yield
        except InputError as error:
            all_know = isinstance(error, DataError) or jax.process_count() == 1
            if not (all_know and self._config.checkpoint.every and self._state.step) or self._state.skipped_in_a_row:
                raise
            self._save(checkpoints, log)
            checkpoints.wait()
            raise InputError(f"{error}. Step {self._state.step} is saved, and the run goes on from there") from error

    def _save(self, checkpoints: CheckpointWriter, log: MetricsLog | None) -> None:
        state = self._state
        if checkpoints.last_step == state.step:
            return
        # The step's loss was taken before its update, so these weights have not been checked.
        parts = [*state.model.flat(), *(state.predictors or [])]
        require_finite(state.step, largest_weight=largest_magnitude(parts, self._config.offload))
        if log:
            log.flush()  # before the checkpoint, so that a resumed log has no gap
        checkpoints.save(state, self._fingerprint, then=self._lora_writer())

    def _lora_writer(self) -> Callable[[], None]:
        run_id = self._folder.origin().id if is_leader() else ""
        return lora_writer(self._folder.lora_file(self._state.step), self._networks.base, self._state, run_id)

    def _write_missing_samples(self, log: MetricsLog | None) -> None:
        """Samples trained weights that a run starts from, or a save whose videos an earlier process did not finish."""
        config, done = self._config, self._state.step
        is_due = self._is_due(config.validation.sample_every) and (
            done or (config.starts_trained and not config.objective.few_steps)
        )
        if is_due and not (done and self._samples.are_written(done)):
            self._samples.write(self._networks, self._state, log)

    def _is_due(self, every: int, *, at_start: bool = False, overdue: int = 0) -> bool:
        """Returns whether an interval ends now, or did up to `overdue` steps ago. Each ends with the run."""
        step = self._state.step
        return every > 0 and (step % every <= overdue or step == self._config.steps or (at_start and step == 1))

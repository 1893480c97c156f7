"""Describes a run's folder, or work directory: where its files are, and what they say about the run."""

import contextlib
import dataclasses
import itertools
import logging
from pathlib import Path
from typing import Any

from sparsereel.config.conversion import flatten
from sparsereel.config.run import RunConfig
from sparsereel.digests import digest
from sparsereel.errors import InputError
from sparsereel.files import read_json, write_json
from sparsereel.migrations import migrated_config
from sparsereel.model.config import EXPERTS
from sparsereel.parallel import MeshConfig
from sparsereel.parallel.mesh import fits
from sparsereel.parallel.processes import all_devices
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.runs.checkpoints.folder import keep_for_good, read_metadata, saved_steps
from sparsereel.runs.exports.kept_loras import KeptLora
from sparsereel.runs.metrics import read_rows
from sparsereel.runs.origin import Origin, read_origin
from sparsereel.runs.saved_weights import SavedWeights

_logger = logging.getLogger(__name__)


class Workdir:
    """Names the files in a run's folder, and reads them. Making one touches nothing on the disk."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.json"
        self.origin_file = self.path / "run.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.warmup_report = self.path / "warmup.json"
        self.curves_plot = self.path / "curves.png"
        self.offsets_plot = self.path / "offsets.png"
        self.samples = self.path / "samples"
        self.tensorboard = self.path / "tensorboard"
        self.jax_profiles = self.path / "jax_profiles"
        self.sampled_clips = self.path / "sampled_clips"
        self.loras = self.path / "loras"

    def of_expert(self, expert: str) -> "Workdir":
        """Returns one expert's run, in a work directory for both."""
        return Workdir(self.path / f"{expert}_noise")

    @property
    def holds_experts(self) -> bool:
        """Returns whether this folder is not a run itself, and holds one for either of two experts."""
        return not self.origin_file.exists() and any(self.of_expert(name).origin_file.is_file() for name in EXPERTS)

    @property
    def first_run(self) -> "Workdir":
        """Returns the run whose config stands for the folder: itself, or else that of the first expert that it has."""
        runs = map(self.of_expert, EXPERTS if self.holds_experts else ())
        return next((run for run in runs if run.config_file.is_file()), self)

    def read_config(self) -> RunConfig:
        """Returns the config that the run saved."""
        if self.holds_experts:
            names = " or ".join(str(self.of_expert(name).path) for name in EXPERTS)
            raise InputError(f"{self.path} holds a run for each of two experts, and this takes one: name {names}")
        if not self.config_file.is_file():
            raise InputError(f"{self.path} is not a training run: it has no config.json")
        return RunConfig.from_dict(read_stored_config(self.config_file))

    def read_config_for_inference(self) -> RunConfig:
        """Returns the config with no data axis, and with every device on the context axis if the run's does not fit."""
        config, devices = self.first_run.read_config(), len(all_devices())
        context = config.mesh.context
        if not fits(context, devices):
            _logger.info("the run's mesh.context=%d does not fit this machine, so the default is %d", context, devices)
            context = devices
        return dataclasses.replace(config, mesh=MeshConfig(context=context))

    def write_config(self, config: RunConfig) -> None:
        """Saves the config. A lower `checkpoint.keep` than before applies only to later checkpoints."""
        steps = saved_steps(self.checkpoints)
        before = self.read_config().checkpoint.keep if steps else 0
        if config.checkpoint.keep < before:
            keep_for_good(self.checkpoints)
            _logger.info(
                "checkpoint.keep was %d, so the %d checkpoints in %s stay until you delete them",
                before,
                len(steps),
                self.checkpoints,
            )
        write_json(self.config_file, dataclasses.asdict(config))

    def origin(self) -> Origin:
        """Returns the run's identity. A run from sparsereel 0.1 has no run.json, and is known by its place."""
        if origin := read_origin(self.origin_file):
            return origin
        data = ""
        for step in saved_steps(self.checkpoints):
            with contextlib.suppress(InputError, OSError):  # a damaged checkpoint is reported when it is loaded
                data = read_metadata(self.checkpoints / str(step))["data"]
        return Origin(digest(str(self.path.resolve())), "", data, {})

    def saved_weights(self, pretrained: str = "", step: int | None = None) -> SavedWeights:
        """Opens the weights of `step`, or else the newest. `pretrained` is where the run's own has moved to."""
        config = self.read_config().changed({"model.pretrained": pretrained} if pretrained else {})
        if step is not None and self.has_only_lora_of(step):
            return KeptLora(Checkpoint.newest(self.checkpoints), config, self.origin().id, self.lora_file(step), step)
        return SavedWeights(Checkpoint.of_step(self.checkpoints, step), config, self.origin().id)

    def lora_file(self, step: int) -> Path:
        """Returns the path of the LoRA file that is kept of a step."""
        return self.loras / f"step_{step:07}.safetensors"

    def has_only_lora_of(self, step: int) -> bool:
        """Returns whether a step has a LoRA file and no checkpoint. It raises if a run with such files has neither."""
        saved = saved_steps(self.checkpoints)
        kept = sorted(int(file.stem[5:]) for file in self.loras.glob(f"step_{'[0-9]' * 7}.safetensors"))
        if kept and step not in (*saved, *kept):
            raise InputError(f"{self.path} has the steps {sorted({*saved, *kept})}, not {step}")
        return step in kept and step not in saved

    @property
    def sample_time_file(self) -> Path:
        """The file that says how long the last validation videos took to denoise."""
        return self.path / "sample_seconds.json"

    def sample_file(self, step: int, index: int) -> Path:
        """Returns the path of one of a step's validation videos."""
        return self.samples / f"step_{step:07}_{index}.mp4"

    def sample_files(self, step: int) -> list[Path]:
        """Returns the validation videos that exist for a step."""
        return list(itertools.takewhile(Path.exists, (self.sample_file(step, index) for index in itertools.count())))

    def logged_steps(self) -> int:
        """Returns the last step in the metrics log, or 0 if there is none."""
        rows = read_rows(self.metrics_file) if self.metrics_file.is_file() else ()
        return max((row["step"] for row in rows), default=0)

    def has_finished(self, config: RunConfig) -> bool:
        """Returns whether the run has logged its last step, and has any checkpoint and videos of it."""
        step = self.logged_steps()
        has_logged = step or (self.metrics_file.is_file() and any(read_rows(self.metrics_file)))
        if not has_logged or step < (1 if config.epochs else config.steps):
            return False
        own = self.read_config()
        if config.epochs and (own.epochs < config.epochs or step < own.steps):
            return False
        videos = len(self.sample_files(step))
        has_videos = not own.validation.sample_every or videos >= (len(own.validation.prompts) or 1)
        return has_videos and (not (own.checkpoint.every and step) or step in saved_steps(self.checkpoints))


def read_stored_config(file: Path) -> dict[str, Any]:
    """Returns the nested settings in a config.json that any release wrote."""
    values = read_json(file)
    if not isinstance(values, dict):
        raise InputError(f"{file} must hold a JSON object, as a run's config.json does")
    # A release writes every key. A file with only some is a user's own, and takes today's defaults.
    is_complete = flatten(values).keys() >= {"data.zoom", "model.freq_dim", "sparsity.smoothing"}
    return migrated_config(values) if is_complete else values

"""A run's folder: where its files are, and which state a run or a sample starts from."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

import jax

from sparsereel.errors import InputError
from sparsereel.files import read_json, write_json
from sparsereel.model.parts import Parts
from sparsereel.parallel import MeshConfig
from sparsereel.parallel.mesh import fits
from sparsereel.training.checkpoints import Checkpoints, latest_step, require_latest_step
from sparsereel.training.config import RunConfig, flatten
from sparsereel.training.network import Network, Parameters
from sparsereel.training.optimizer import Trained
from sparsereel.training.pretrained import open_pretrained
from sparsereel.training.resources import checkpoint_buffer_gb
from sparsereel.training.saved_weights import SavedWeights
from sparsereel.training.state import Base, TrainState, abstract_state, frozen_weights, initial_state, with_working_copy

_logger = logging.getLogger(__name__)

# Keys, and whole sections, that may differ when a run resumes: they leave its model, data and objective as they were.
_FREE_ON_RESUME = (
    "steps",
    "log_every",
    "checkpoint.",
    "validation.",
    "sampler.",
    "attention.backend",
    "attention.deterministic",
    "data.videos",  # the clips themselves are compared
    "data.require_captions",
    "data.vae",  # so are the encoders, and the base of a LoRA
    "data.text_encoder",
    "model.pretrained",
    "model.remat",
    "model.init_from",
    "predictor.init_from",
    "optimizer.accumulation",
    "optimizer.clip_rule",
    "optimizer.state",
    "offload.",
    "mesh.",
    "parallel.",
    "cluster.",
)
_FREE_ON_SAMPLING: tuple[str, ...] = (*_FREE_ON_RESUME, "seed", "flow.", "model.dtype", "data.fps")
_FREE_ON_SAMPLING += ("attention.kind", "attention.window_share", "attention.swin_window")
_FREE_ON_SAMPLING += ("data.frames", "data.height", "data.width", "sparsity.density", "sparsity.break_even")


class Workdir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.warmup_report = self.path / "warmup.json"
        self.samples = self.path / "samples"
        self.tensorboard = self.path / "tensorboard"

    def read_config(self) -> RunConfig:
        if not self.config_file.is_file():
            raise InputError(f"{self.path} is not a training run: it has no config.json")
        return RunConfig.from_dict(read_json(self.config_file))

    def read_config_for_inference(self) -> RunConfig:
        """With no data axis, and with all the devices on the context axis if the run's does not fit this machine."""
        config, devices = self.read_config(), jax.device_count()
        if not fits(context := config.mesh.context, devices):
            _logger.info("the run's mesh.context=%d does not fit this machine, so the default is %d", context, devices)
            context = devices
        return dataclasses.replace(config, mesh=MeshConfig(context=context))

    def write_config(self, config: RunConfig) -> None:
        write_json(self.config_file, dataclasses.asdict(config))

    def open_checkpoints(self, config: RunConfig, *, writing: bool = False) -> Checkpoints:
        buffer_gb = checkpoint_buffer_gb(config) if config.offload.active else None
        return Checkpoints(self.checkpoints, keep=config.checkpoint.keep if writing else None, buffer_gb=buffer_gb)

    def check_can_train(self, config: RunConfig) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"the work directory {self.path} is a file")
        if latest_step(self.checkpoints) is not None:
            advice = "Use a new work directory; model.init_from starts it from these weights."
            self._check_changes(config, _FREE_ON_RESUME, "resume", advice)
        elif self.config_file.exists():
            try:
                self.read_config()
            except InputError as error:
                raise InputError(
                    f"{self.config_file} is not a run's config, and would be overwritten: {error}"
                ) from error

    def starting_state(self, network: Network, data_fingerprint: str) -> TrainState:
        """The newest checkpoint, or else a fresh state."""
        if (step := latest_step(self.checkpoints)) is None:
            return _fresh_state(network)
        with self.open_checkpoints(network.config) as checkpoints:
            if checkpoints.metadata(step)["data"] != data_fingerprint:
                raise InputError(
                    f"cannot resume {self.path}: the clips, captions or encoders of {network.config.data.videos} are "
                    "not those it was trained on. "
                    "Use a new work directory; model.init_from starts it from these weights."
                )
            _logger.info("resuming %s from step %d", self.path, step)
            if (self.read_config().optimizer.state, network.config.optimizer.state) == ("float32", "compact"):
                _logger.warning("optimizer.state=compact rounds this checkpoint's float32 matrices to bfloat16")
            return with_working_copy(network.config, _restore(checkpoints, step, network, abstract_state(network)))

    def check_can_sample(self, wanted: RunConfig) -> None:
        self._check_changes(wanted, _FREE_ON_SAMPLING, "sample", "These keys are fixed by training.")
        trained = self.read_config()
        refusal = f"{self.path} was trained with {trained.attention.kind} attention, so"
        if wanted.predicted_layers not in ([], trained.predicted_layers):
            raise InputError(f"{refusal} it has no predictors for attention.kind={wanted.attention.kind}")
        if wanted.predictor.init_from not in ("", trained.predictor.init_from):
            raise InputError(f"{self.path} samples with its own predictors, so predictor.init_from would do nothing")
        if wanted.local_parts != trained.local_parts:
            raise InputError(
                f"{refusal} attention.kind={wanted.attention.kind} would add or drop offsets or convolutions. "
                "model.init_from adapts its weights, in a new run"
            )
        require_latest_step(self.checkpoints)

    def read_parameters(self, network: Network) -> Parameters:
        """What sampling needs from the newest checkpoint: no optimizer state, and the averaged weights if any."""
        self.check_can_sample(wanted := network.config)
        trained = self.read_config()
        parameters = with_working_copy(wanted, self._read_weights(network)).parameters()
        same = (wanted.grid, wanted.sparsity) == (trained.grid, trained.sparsity)
        return parameters if same else network.resized(parameters)

    @contextlib.contextmanager
    def open_weights(self, pretrained: str = "") -> Iterator[SavedWeights]:
        """`pretrained` is where the run's own has moved to."""
        config = self.read_config()
        require_latest_step(self.checkpoints)
        with Checkpoints(self.checkpoints) as checkpoints:
            yield SavedWeights.newest(
                checkpoints, config.changed({"model.pretrained": pretrained} if pretrained else {})
            )

    def _read_weights(self, network: Network) -> TrainState:
        """With no moments, and with any average in the place of the weights."""
        step, like = require_latest_step(self.checkpoints), abstract_state(network)
        averaged = bool(network.config.optimizer.ema)
        parts = [
            Trained(None, None, p.average) if averaged else Trained(p.weights, None, None) for p in like.model.flat()
        ]
        _logger.info("reading the %sweights of %s at step %d", "averaged " if averaged else "", self.path, step)
        predictors = like.predictors and [predictor._replace(moments=None) for predictor in like.predictors]
        with self.open_checkpoints(network.config) as checkpoints:
            state = _restore(checkpoints, step, network, like._replace(model=Parts.of(parts), predictors=predictors))
        weights = [part.average if averaged else part.weights for part in state.model.flat()]
        return state._replace(model=Parts.of([Trained(part, None, None) for part in weights]))

    def _check_changes(self, config: RunConfig, free: tuple[str, ...], action: str, advice: str) -> None:
        old, new = (flatten(dataclasses.asdict(c)) for c in (self.read_config(), config))
        changed = [key for key in new if old[key] != new[key] and not key.startswith(free)]
        if changed:
            changes = ", ".join(f"{key} (was {old[key]}, now {new[key]})" for key in changed)
            raise InputError(f"cannot {action} {self.path} with a changed {changes}. {advice}")


def _fresh_state(network: Network) -> TrainState:
    config = network.config
    if config.model.init_from:
        with Workdir(config.model.init_from).open_weights(config.model.pretrained) as saved:
            if config.lora.rank and saved.base_digest and not config.model.pretrained:
                raise InputError(
                    f"model.init_from: {saved.run} is a LoRA on {saved.config.model.pretrained}, "
                    "so name that in model.pretrained too"
                )
            _logger.info("starting from the weights of %s at step %d", saved.run, saved.step)
            return initial_state(network, saved.parts_for(config), saved.base_digest if config.model.pretrained else "")
    if config.model.pretrained:
        _logger.info("starting from %s", config.model.pretrained)
        checkpoint = open_pretrained(config)
        return initial_state(network, checkpoint.read_parts(), checkpoint.digest() if config.lora.rank else "")
    return initial_state(network)


def _restore(checkpoints: Checkpoints, step: int, network: Network, like: TrainState) -> TrainState:
    state = checkpoints.restore(step, like)
    if digest := checkpoints.metadata(step)["base"]:
        parts = open_pretrained(network.config, digest).read_parts()
        state = state._replace(base=Base(frozen_weights(network, parts), digest))
    return state

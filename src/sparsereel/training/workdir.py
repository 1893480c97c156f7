"""A run's folder: where its files are, and which state a run or a sample starts from."""

import dataclasses
import logging
from pathlib import Path

import jax

from sparsereel.errors import InputError
from sparsereel.files import read_json, write_json
from sparsereel.model.parts import Parts
from sparsereel.parallel import MeshConfig
from sparsereel.parallel.mesh import fits
from sparsereel.training.checkpoints import Checkpoints, latest_step
from sparsereel.training.config import RunConfig, flatten
from sparsereel.training.network import Network, Parameters
from sparsereel.training.optimizer import Trained
from sparsereel.training.resources import checkpoint_buffer_gb
from sparsereel.training.state import TrainState, abstract_state, initial_state, with_working_copy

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
    "model.remat",
    "model.init_from",
    "optimizer.accumulation",
    "optimizer.clip_rule",
    "optimizer.state",
    "offload.",
    "mesh.",
    "parallel.",
    "cluster.",
)
# Sampling takes its budgets from the checkpoint, and counts them in tiles of the trained size.
_FREE_ON_SAMPLING: tuple[str, ...] = (*_FREE_ON_RESUME, "seed", "flow.", "model.dtype", "data.fps")
_FREE_ON_SAMPLING += ("attention.kind", "attention.window_share", "attention.swin_window")


class Workdir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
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
            source = network.config.model.init_from
            return initial_state(network, Workdir(source).read_weights(network) if source else None)
        with self.open_checkpoints(network.config) as checkpoints:
            if checkpoints.metadata(step)["data"] != data_fingerprint:
                raise InputError(
                    f"cannot resume {self.path}: the clips or captions in {network.config.data.videos} are not those "
                    "it was trained on. Use a new work directory; model.init_from starts it from these weights."
                )
            _logger.info("resuming %s from step %d", self.path, step)
            if (self.read_config().optimizer.state, network.config.optimizer.state) == ("float32", "compact"):
                _logger.warning("optimizer.state=compact rounds this checkpoint's float32 matrices to bfloat16")
            return with_working_copy(network.config, checkpoints.restore(step, abstract_state(network)))

    def read_weights(self, network: Network) -> Parts:
        """The newest weights alone, for a new run to start from. They have only the local parts that both runs have."""
        source = (theirs := self.read_config()).model
        for name in ("layers", "heads", "head_dim", "patch"):  # these can differ between weights of equal shapes
            if (found := getattr(source, name)) != (wanted := getattr(network.config.model, name)):
                raise InputError(f"model.init_from: {self.path} has model.{name}={found}, not {wanted}")
        like = abstract_state(network)._replace(predictors=None, sparsity=None)
        blocks, stored, lost = [], _local_parts(theirs), set()
        for block, has, wants in zip(like.model.blocks, stored, _local_parts(network.config), strict=True):
            weights = {name: tree for name, tree in block.weights.items() if name != "local"}
            shared = {name: block.weights["local"][name] for name in has & wants}
            blocks.append(block._replace(weights=weights | ({"local": shared} if shared else {})))
            lost |= has - wants
        if lost:
            _logger.warning("model.init_from: layers of this run have no use for %s of %s", sorted(lost), self.path)
        like = like._replace(model=like.model._replace(blocks=blocks))
        return self._read(network, like, averaged=False).parameters().weights

    def read_parameters(self, network: Network) -> Parameters:
        """What sampling needs from the newest checkpoint: no optimizer state, and the averaged weights if any."""
        self._check_changes(network.config, _FREE_ON_SAMPLING, "sample", "These keys are fixed by training.")
        trained, wanted = self.read_config(), network.config
        refusal = f"{self.path} was trained with {trained.attention.kind} attention, so"
        if wanted.predicted_layers not in ([], trained.predicted_layers):
            raise InputError(f"{refusal} it has no predictors for attention.kind={wanted.attention.kind}")
        if _local_parts(wanted) != _local_parts(trained):
            raise InputError(
                f"{refusal} attention.kind={wanted.attention.kind} would add or drop offsets or convolutions. "
                "model.init_from adapts its weights, in a new run"
            )
        state = self._read(network, abstract_state(network), averaged=bool(network.config.optimizer.ema))
        return with_working_copy(network.config, state).parameters()

    def _read(self, network: Network, like: TrainState, *, averaged: bool) -> TrainState:
        """With no moments, and if `averaged`, with the average in the place of the weights."""
        if (step := latest_step(self.checkpoints)) is None:
            raise InputError(f"{self.path} has no checkpoint: train it first, with checkpoint.every above 0")
        parts = [
            Trained(None, None, p.average) if averaged else Trained(p.weights, None, None) for p in like.model.flat()
        ]
        _logger.info("reading the %sweights of %s at step %d", "averaged " if averaged else "", self.path, step)
        predictors = like.predictors and [predictor._replace(moments=None) for predictor in like.predictors]
        with self.open_checkpoints(network.config) as checkpoints:
            state = checkpoints.restore(step, like._replace(model=Parts.of(parts), predictors=predictors))
        weights = state.parameters(averaged=averaged).weights.flat()
        return state._replace(model=Parts.of([Trained(part, None, None) for part in weights]))

    def _check_changes(self, config: RunConfig, free: tuple[str, ...], action: str, advice: str) -> None:
        old, new = (flatten(dataclasses.asdict(c)) for c in (self.read_config(), config))
        changed = [key for key in new if old[key] != new[key] and not key.startswith(free)]
        if changed:
            changes = ", ".join(f"{key} (was {old[key]}, now {new[key]})" for key in changed)
            raise InputError(f"cannot {action} {self.path} with a changed {changes}. {advice}")


def _local_parts(config: RunConfig) -> list[set[str]]:
    """The names of each block's local weights."""
    return [
        {name for name, has in (("offsets", plan.offsets_shape), ("convolution", plan.convolves)) if has}
        if plan
        else set()
        for plan in config.local_plans
    ]

"""Opens the weights that a run starts from, and fits those of `model.init_from` to it."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from flax import traverse_util

from sparsereel.config.pretrained import open_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.digests import files_digest
from sparsereel.errors import InputError
from sparsereel.model import lora
from sparsereel.model.parts import Tree, part_names, weight_shapes
from sparsereel.model.wan.expert_names import expert_named
from sparsereel.model.wan.lora_file import LoraFile, holds_lora, with_loras
from sparsereel.model.wan.lora_source import LoraSource, describe_stack, merged_loras
from sparsereel.runs.checkpoints.arrays import MOMENTS
from sparsereel.runs.checkpoints.folder import checkpoint_digest, newest_whole_step
from sparsereel.runs.exports.weights_file import read_weights
from sparsereel.runs.workdir import Workdir

_logger = logging.getLogger(__name__)


class StartingWeights(NamedTuple):
    """Holds the weights that a run starts from, and the digests that identify them."""

    parts: Iterator[Tree] | None  # None for random weights
    digest: Callable[[], str]  # a function, since it may read every file
    base_digest: str = ""  # that of `model.pretrained`, if the frozen weights are exactly those


def starting_weights(config: RunConfig, *, complete: bool = False) -> StartingWeights:
    """Opens the weights of `model.init_from`, or else of `model.pretrained`. A part is read when it is wanted.

    `complete` is for sampling, where no missing offsets or convolutions can be learned.
    """
    precision = config.model.precision if complete else config.starting_precision
    if config.model.init_from:
        source = _init_source(config.model.init_from)
        if holds_lora(source):
            return _with_lora_file(config, source, precision)
        if source.is_file():
            own, parts = read_weights(source)
            _check_same_loras(own, config)
            _logger.info("starting from the weights in %s", source)
            return StartingWeights(inherited_parts(parts, own, config, complete), lambda: files_digest([source]))
        saved = Workdir(source).saved_weights(config.model.pretrained)
        _check_same_loras(saved.config, config)
        if config.lora.rank and saved.base_digest and not config.model.pretrained:
            raise InputError(
                f"model.init_from: {saved.run} is a LoRA on {saved.config.model.pretrained}, "
                "so name that in model.pretrained too"
            )
        _logger.info("starting from the weights of %s at step %d", saved.run, saved.step)
        parts = inherited_parts(saved.parts(averaged=True, precision=precision), saved.config, config, complete)
        is_same_base = config.model.pretrained and config.lora.rank  # with no rank, any LoRA has been merged in
        return StartingWeights(parts, lambda: saved.digest, saved.base_digest if is_same_base else "")
    if config.model.pretrained:
        _logger.info("starting from %s", config.model.pretrained)
        checkpoint = open_pretrained(config)
        parts = checkpoint.read_parts(precision)
        is_kept = not complete and config.has_frozen_weights
        return StartingWeights(parts, checkpoint.digest, checkpoint.digest() if is_kept else "")
    return StartingWeights(None, lambda: "")


def _with_lora_file(config: RunConfig, file: Path, precision: str) -> StartingWeights:
    """Opens the pretrained model with a LoRA file as its adapters or, if it has none, merged into it."""
    checkpoint = open_pretrained(config)
    loaded = LoraFile(LoraSource(file), config.model)
    if config.model.expert and expert_named(file) not in ("", config.model.expert):
        raise InputError(f"model.init_from: {file} is for the other expert, and model.expert is {config.model.expert}")
    if loaded.trained_on_top_of not in (None, describe_stack(config.model)):
        raise InputError(
            f"model.init_from: {file} was trained on top of {loaded.trained_on_top_of}, so name those in model.loras"
        )
    _logger.info("starting from %s with the LoRA in %s", config.model.pretrained, file)
    if not config.lora.rank:
        parts = with_loras(checkpoint.read_parts(precision), config.model, [loaded], precision)
        return StartingWeights(parts, lambda: files_digest([loaded.path]))
    loaded.warn([source.label for source in merged_loras(config.model)])
    parts = map(lora.joined, checkpoint.read_parts(precision), loaded.adapters(config.lora, config.seed))
    return StartingWeights(parts, lambda: files_digest([loaded.path]), checkpoint.digest())


def _check_same_loras(own: RunConfig, new: RunConfig) -> None:
    """Raises if `model.loras` would be ignored, or if a LoRA that is carried on would lose those beneath it."""
    if own.model.loras != new.model.loras and (new.model.loras or (own.lora.rank and new.lora.rank)):
        raise InputError(
            f"model.init_from: {new.model.init_from} was trained with model.loras={own.model.loras}, "
            f"which cannot change to {new.model.loras}"
        )


def has_adapters(source: str) -> bool:
    """Returns whether `model.init_from=source` names a LoRA file, or a run that trained a LoRA."""
    run = Workdir(source)
    return holds_lora(run.path) or (run.config_file.is_file() and bool(run.read_config().lora.rank))


def starting_digest(config: RunConfig) -> str:
    """Returns the digest of the weights that a run with this config would start from now."""
    return weights_digest(config.model.init_from) if config.model.init_from else open_pretrained(config).digest()


def weights_digest(source: str) -> str:
    """Returns the digest of the weights that `model.init_from=source` would give now."""
    path = _init_source(source)
    if (file := LoraSource(path).file).is_file():  # of weights or a LoRA, which may be in PEFT's folder
        return files_digest([file])
    checkpoints = Workdir(path).checkpoints  # no `Checkpoint` is opened, since that would start JAX and take the GPU
    return checkpoint_digest(checkpoints / str(newest_whole_step(checkpoints, unread=MOMENTS)))


def _init_source(source: str) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"model.init_from: there is no run or file at {path}")
    return path


def inherited_parts(parts: Iterator[Tree], own: RunConfig, new: RunConfig, complete: bool = False) -> Iterator[Tree]:
    """Fits weights that were trained under the config `own` to the config `new`, and yields them a part at a time.

    Attention weights that the new run has no use for, such as offsets and convolutions, are dropped. With `complete`,
    none that it needs may be missing. A LoRA is carried on if the new run has one, and is merged otherwise.
    """
    source = new.model.init_from
    for name in ("layers", "heads", "head_dim", "patch"):  # these can differ between weights of equal shapes
        found, wanted = getattr(own.model, name), getattr(new.model, name)
        if found != wanted:
            raise InputError(f"model.init_from: {source} has model.{name}={found}, not {wanted}")
    if own.objective.few_steps and not new.objective.few_steps:
        raise InputError(f"model.init_from: {source} is a few-step model, so sample the run itself")
    if own.model.expert not in ("", new.model.expert):
        raise InputError(
            f"model.init_from: {source} is a {own.model.expert}-noise expert, and serves only those noise levels. "
            f"It needs model.expert={own.model.expert}"
        )
    if own.lora.rank and new.lora.rank and (own.lora.rank, own.lora.scale) != (new.lora.rank, new.lora.scale):
        raise InputError(
            f"model.init_from: {source} has lora.rank={own.lora.rank} and lora.alpha={own.lora.alpha}. Keep "
            "those to train it on, or set lora.rank=0 to merge it. For another LoRA on top of it, export it first"
        )
    missing = set().union(*map(set.difference, new.local_parts, own.local_parts))
    if complete and missing:
        raise InputError(f"model.init_from: {source} has no {' or '.join(sorted(missing))}, which attention.kind needs")
    if lost := set().union(*map(set.difference, own.local_parts, new.local_parts)):
        _logger.warning("model.init_from: layers of this run have no use for %s of %s", sorted(lost), source)
    if not new.lora.rank:
        precision = new.model.precision if complete else new.starting_precision
        named = zip(part_names(own.model), parts, strict=True)
        parts = (lora.merged(part, own.lora, precision, name) for name, part in named)
    fitting = zip(part_names(new.model), parts, weight_shapes(new.model, new.layers, new.lora), strict=True)
    return (_fitted(source, *part) for part in fitting)


def _fitted(source: str, part: str, weights: Tree, shapes: Tree) -> Tree:
    """Returns one part's weights in float32, after checking them against the shapes that the new run needs."""
    found, wanted = (traverse_util.flatten_dict(tree) for tree in (weights, shapes))
    stored_paths = {path: tuple(map(str, path)) for path in wanted}  # a checkpoint's keys are all strings
    found = {path: found[stored] for path, stored in stored_paths.items() if stored in found}
    for path, leaf in wanted.items():
        name = ".".join(map(str, (part, *path)))
        if path in found and found[path].shape != leaf.shape:
            raise InputError(f"{name} in {source} has shape {found[path].shape}, and this config needs {leaf.shape}")
        if path not in found and not lora.is_trained(path):
            raise InputError(f"model.init_from: {source} lacks {name}")
    return traverse_util.unflatten_dict({path: found[path].astype("float32") for path in found})

"""Hands a run's newest weights to other tools, or to other runs. It uses no device."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.encoders.pipeline import write_pipeline
from sparsereel.errors import InputError, unknown_name
from sparsereel.files import PARTIAL_PREFIX, filling
from sparsereel.model import lora
from sparsereel.model.parts import Tree
from sparsereel.model.wan_export import write_lora, write_transformer
from sparsereel.training.config import RunConfig
from sparsereel.training.precision import is_matrix
from sparsereel.training.predictor_file import write_predictors
from sparsereel.training.saved_weights import SavedWeights
from sparsereel.training.weights_file import write_weights
from sparsereel.training.workdir import Workdir

_logger = logging.getLogger(__name__)
_FORMATS, _DTYPES = ("diffusers", "lora", "weights"), ("float32", "bfloat16")
_PREDICTOR = "predictor.safetensors"


def export(
    workdir: str | Path,
    out: str | Path,
    *,
    format: str,
    dtype: str = "float32",
    pretrained: str = "",
    vae: str = "",
    text_encoder: str = "",
) -> None:
    """Writes a `diffusers` folder, one `lora` file, or one file of `weights` for `model.init_from`.

    The weights are their moving average, if one was kept, and all but `lora` merge any LoRA. Any predictor gets a file
    of its own. The last three arguments name the run's own, if they have moved.
    """
    for what, name, known in (("format", format, _FORMATS), ("dtype", dtype, _DTYPES)):
        if name not in known:
            raise unknown_name(what, name, known)
    saved = Workdir(workdir).saved_weights(pretrained)
    if format != "weights":
        _check_is_wan(saved)
    if saved.step <= saved.config.warmup_steps:
        _logger.warning("step %d is within predictor.warmup_steps, so only the predictor has trained", saved.step)
    moved = {key: place for key, place in (("data.vae", vae), ("data.text_encoder", text_encoder)) if place}
    saved = dataclasses.replace(saved, config=saved.config.changed(moved))
    write = {"diffusers": _export_folder, "lora": _export_lora, "weights": _export_weights}[format]
    write(saved, Path(out).expanduser().absolute(), jnp.dtype(dtype))


def _check_is_wan(saved: SavedWeights) -> None:
    config = saved.config
    if config.model.vocabulary:
        raise InputError(f"{saved.run} has a word embedding of its own, for which Wan's formats have no place")
    if names := sorted(set().union(*config.local_parts)):
        raise InputError(f"{saved.run} has trained {' and '.join(names)}, for which Wan's formats have no place")
    if windows := {"window", "swin"} & set(config.attention.pattern):
        _logger.warning("the run trained with %s attention, and other tools will attend densely", min(windows))
    if config.attention.predicts and config.sparsity.has_stand_ins and saved.predictors()[1].sparse.any():
        _logger.warning(
            "the run trained with sparsity.dropped_keys=pooled, which other tools lack. "
            "Judge it with `sample --config.attention.kind=dense`"
        )


def _export_lora(saved: SavedWeights, out: Path, dtype: np.dtype) -> None:
    config = saved.config
    if not config.lora.rank:
        raise InputError(f"{saved.run} trained every weight, so it has no LoRA: use --format=diffusers")
    _check_file_name(out)
    if not saved.base_digest:
        _logger.warning("this LoRA adapts the weights of %s, so load it on an export of those", config.model.init_from)
    write_lora(out, config.model, config.lora, saved.trained_parts(averaged=True), dtype)
    _write_predictors(saved, out.with_suffix(f".{_PREDICTOR}"))


def _export_weights(saved: SavedWeights, out: Path, dtype: np.dtype) -> None:
    _check_file_name(out)
    write_weights(out, saved.config, _merged_parts(saved, dtype))
    _write_predictors(saved, out.with_suffix(f".{_PREDICTOR}"))


def _check_file_name(out: Path) -> None:
    if out.suffix != ".safetensors" or out.is_dir():
        raise InputError(f"{out} must be a file name that ends in .safetensors")


def _export_folder(saved: SavedWeights, out: Path, dtype: np.dtype) -> None:
    if out.exists() and (not out.is_dir() or any(not file.name.startswith(PARTIAL_PREFIX) for file in out.iterdir())):
        raise InputError(f"{out} exists: export into a new or empty folder")
    config, encoders = saved.config, _encoders(saved.config)
    with filling(out) as partial:
        write_transformer(partial / "transformer", config.model, _merged_parts(saved, dtype))
        if encoders:
            write_pipeline(partial, *encoders, config.flow.shift)
        _write_predictors(saved, partial / _PREDICTOR, shown=out / _PREDICTOR)


def _encoders(config: RunConfig) -> tuple[Vae, TextEncoder] | None:
    data = config.encoded_data
    try:
        if not (data.vae and data.text_encoder):
            raise InputError("the run names no data.vae and data.text_encoder")
        return Vae(data.vae), TextEncoder(data.text_encoder)
    except InputError as error:
        _logger.warning("the folder will hold the transformer alone, and not a whole pipeline: %s", error)
        return None


def _merged_parts(saved: SavedWeights, dtype: np.dtype) -> Iterator[Tree]:
    """Under bfloat16 the blocks' matrices are rounded, and what that does to a LoRA's update is logged."""
    settings, lost, update = saved.config.lora, 0.0, 0.0
    for part in saved.parts(averaged=True):
        whole = jax.tree.map(lambda x: x.astype(np.float32), lora.merged(part, settings))
        if dtype == np.float32 or "feed_forward" not in part:
            yield whole
            continue
        rounded = jax.tree.map_with_path(lambda path, x: x.astype(dtype) if is_matrix(path) else x, whole)
        if settings.rank:
            lost += _squared_distance(rounded, whole)
            update += _squared_distance(lora.split_frozen(part)[1], whole)
        yield rounded
    if update:
        _logger.warning(
            "rounding the merged matrices to %s changes them by %.2g times the LoRA's update. "
            "float32, or --format=lora, keeps it whole",
            dtype,
            math.sqrt(lost / update),
        )


def _squared_distance(first: Tree, second: Tree) -> float:
    squares = jax.tree.map(lambda a, b: float(np.square(a.astype(np.float32) - b).sum()), first, second)
    return sum(jax.tree.leaves(squares))


def _write_predictors(saved: SavedWeights, path: Path, shown: Path | None = None) -> None:
    if saved.config.attention.predicts:
        write_predictors(path, saved.config, *saved.predictors())
        _logger.info("the predictor is in %s. Other tools ignore it, and attend densely", shown or path)

"""Exports a run's weights for other tools, or for other runs. It uses no device."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from sparsereel import hub
from sparsereel.attention.dense import Dense
from sparsereel.attention.dsv import DSV
from sparsereel.config.pretrained import open_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.encoders.pipeline import write_pipeline
from sparsereel.engine.precision import is_matrix
from sparsereel.errors import InputError, no_effect, unknown_name
from sparsereel.files import PARTIAL_PREFIX, filling
from sparsereel.model import lora
from sparsereel.model.parts import Tree
from sparsereel.model.tensor_format import exporting_run
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.model.wan.export import write_lora, write_transformer
from sparsereel.model.wan.pipeline import INDEX, read_settings, scheduler_for_export
from sparsereel.ownership import refuse_to_replace
from sparsereel.runs.predictor_file import write_predictors
from sparsereel.runs.saved_weights import SavedWeights
from sparsereel.runs.weights_file import write_weights
from sparsereel.runs.workdir import Workdir

_logger = logging.getLogger(__name__)
_FORMATS, _DTYPES = ("diffusers", "lora", "weights", "predictor"), ("float32", "bfloat16")
_PREDICTOR = "predictor.safetensors"


def export(
    workdir: str | Path,
    out: str | Path,
    *,
    format: str,
    dtype: str = "float32",
    step: int | None = None,
    pretrained: str = "",
    vae: str = "",
    text_encoder: str = "",
    overwrite: bool = False,
) -> None:
    """Writes a `diffusers` folder, one `lora` file, one file of `weights` for `model.init_from`, or the `predictor`.

    `step` chooses a checkpoint other than the newest.
    The weights are their moving average, if one was kept, and all but `lora` merge any LoRA. Any predictor gets a file
    of its own beside them. `pretrained`, `vae` and `text_encoder` name the run's own, if they have moved. Only files
    that the same run exported are replaced, unless `overwrite` is set.
    """
    for what, name, known in (("format", format, _FORMATS), ("dtype", dtype, _DTYPES)):
        if name not in known:
            raise unknown_name(what, name, known)
    moved = {key: place for key, place in (("data.vae", vae), ("data.text_encoder", text_encoder)) if place}
    if moved and format != "diffusers":
        raise no_effect(min(moved), "only --format=diffusers holds the encoders")
    saved = Workdir(workdir).saved_weights(pretrained, step)
    saved = dataclasses.replace(saved, config=saved.config.changed(moved))
    _check_has_trained(saved, format, dtype)
    out = Path(out).expanduser().absolute()
    _check_destination(saved, out, format, overwrite)
    if format == "predictor":
        _write_predictors(saved, out)
    elif format == "diffusers":
        _export_folder(saved, out, jnp.dtype(dtype))
    else:
        write = _export_lora if format == "lora" else _export_weights
        write(saved, out, jnp.dtype(dtype))
        _write_predictors(saved, _predictor_beside(out))


def _check_has_trained(saved: SavedWeights, format: str, dtype: str) -> None:
    """Raises unless the run has trained what this format holds."""
    config = saved.config
    if format == "predictor":
        if not config.predicts:
            raise InputError(f"{saved.run} was trained with {config.attention.kind} attention, so it has no predictor")
        if dtype != "float32":
            raise no_effect("--dtype", "a predictor is always stored in float32")
        return
    if saved.step <= config.warmup_steps:
        raise InputError(
            f"{saved.run} is at step {saved.step}, and the model is frozen for predictor.warmup_steps="
            f"{config.warmup_steps}, so its weights have not trained. Raise `steps`, or use --format=predictor"
        )
    if format != "weights":
        _check_is_wan(saved)
    if format == "lora" and not config.lora.rank:
        raise InputError(f"{saved.run} trained every weight, so it has no LoRA: use --format=diffusers")


def _check_destination(saved: SavedWeights, out: Path, format: str, overwrite: bool) -> None:
    """Raises if `out` does not suit the format, or if the export would replace files that it must not."""
    if format == "diffusers":
        is_empty = out.is_dir() and all(file.name.startswith(PARTIAL_PREFIX) for file in out.iterdir())
        if out.exists() and not is_empty and not (overwrite and out.is_dir()):
            raise InputError(f"{out} exists: export into a new or empty folder, or give --overwrite")
    else:
        if out.suffix != ".safetensors" or out.is_dir():
            raise InputError(f"{out} must be a file name that ends in .safetensors")
        files = [out] if format == "predictor" else [out, _predictor_beside(out)]
        if not overwrite:
            refuse_to_replace(files, lambda file: exporting_run(file) == saved.run_id, "this run")
    data = saved.config.encoded_data
    for source in (saved.config.model.pretrained, data.vae, data.text_encoder):
        place = hub.already_here(source)
        if place and place.resolve().is_relative_to(out.resolve()):
            raise InputError(f"{out} would replace {source}, which the run needs: export to another place")


def _predictor_beside(out: Path) -> Path:
    return out.with_suffix(f".{_PREDICTOR}")


def _check_is_wan(saved: SavedWeights) -> None:
    """Raises if Wan's formats cannot hold the run's weights, and warns if other tools will attend differently."""
    config = saved.config
    if config.model.vocabulary:
        raise InputError(f"{saved.run} has a word embedding of its own, for which Wan's formats have no place")
    if names := sorted(set().union(*config.local_parts)):
        raise InputError(f"{saved.run} has trained {' and '.join(names)}, for which Wan's formats have no place")
    if others := [kind for kind in config.attention_kinds if type(kind) not in (Dense, DSV)]:
        name = type(others[0]).__name__
        _logger.warning("the run trained with %s attention, and other tools will attend densely", name)
    if config.predicts and config.sparsity.pools_dropped_keys and saved.predictors()[1].sparse.any():
        _logger.warning(
            "the run trained with sparsity.dropped_keys=pooled, which other tools lack. "
            "Judge it with `sample --config.attention.kind=dense`"
        )


def _export_lora(saved: SavedWeights, out: Path, dtype: np.dtype) -> None:
    config = saved.config
    if not saved.base_digest:
        _logger.warning("this LoRA adapts the weights of %s, so load it on an export of those", config.model.init_from)
    if config.model.loras:
        _logger.warning("this LoRA was trained on top of %s, so load it with those", " and ".join(config.model.loras))
    write_lora(out, config.model, config.lora, saved.trained_parts(averaged=True), dtype, saved.run_id)


def _export_weights(saved: SavedWeights, out: Path, dtype: np.dtype) -> None:
    write_weights(out, saved.config, _merged_parts(saved, dtype), saved.run_id)


def _export_folder(saved: SavedWeights, out: Path, dtype: np.dtype) -> None:
    """Writes a diffusers folder, with the settings of the pipeline that training began with and the run's shift."""
    config, encoders, source = saved.config, _encoders(saved.config), _pretrained_checkpoint(saved.config)
    pipeline = source.pipeline if source else None
    settings = source.settings if source and source.has_diffusers_config else {}
    with filling(out) as partial:
        write_transformer(partial / "transformer", config.model, _merged_parts(saved, dtype), settings)
        if encoders:
            scheduler = scheduler_for_export(pipeline, config.flow.shift)
            write_pipeline(partial, *encoders, scheduler, read_settings(pipeline, INDEX))
        _write_predictors(saved, partial / _PREDICTOR, shown=out / _PREDICTOR)
        (out / _PREDICTOR).unlink(missing_ok=True)


def _pretrained_checkpoint(config: RunConfig) -> WanCheckpoint | None:
    """Returns the pretrained model that the run began with, or None if there is none or it is gone and not needed."""
    if not config.model.pretrained:
        return None
    try:
        return open_pretrained(config)
    except InputError as error:
        if config.lora.rank:
            raise
        _logger.warning("the export will lack any settings of model.pretrained's own: %s", error)
        return None


def _encoders(config: RunConfig) -> tuple[Vae, TextEncoder] | None:
    """Returns the run's VAE and text encoder, or warns and returns None if either is missing."""
    data = config.encoded_data
    try:
        if not (data.vae and data.text_encoder):
            raise InputError("the run names no data.vae and data.text_encoder")
        return Vae(data.vae), TextEncoder(data.text_encoder)
    except InputError as error:
        _logger.warning("the folder will hold the transformer alone, and not a whole pipeline: %s", error)
        return None


def _merged_parts(saved: SavedWeights, dtype: np.dtype) -> Iterator[Tree]:
    """Yields the model's weights a part at a time, with any LoRA merged in.

    Under bfloat16 the blocks' matrices are rounded, and what that does to a LoRA's update is logged.
    """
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
    """Writes the run's predictors to `path`.

    If the run has none, it removes any file that is there, which would be taken for these weights' predictor.
    """
    if not saved.config.predicts:
        path.unlink(missing_ok=True)
        return
    write_predictors(path, saved.config, *saved.predictors(), saved.run_id)
    _logger.info("the predictor is in %s. Other tools ignore it, and attend densely", shown or path)

"""Exports a run's weights for other tools, or for other runs. It uses no device."""

import dataclasses
import logging
import math
import shutil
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
from sparsereel.encoders.folders import ImageEncoder, TextEncoder, Vae
from sparsereel.encoders.pipeline import PipelineEncoders, write_pipeline
from sparsereel.engine.precision import cast_matrices
from sparsereel.errors import InputError, no_effect, unknown_name
from sparsereel.files import PARTIAL_PREFIX, filling
from sparsereel.model import lora
from sparsereel.model.config import EXPERTS
from sparsereel.model.parts import Tree, part_names
from sparsereel.model.wan.checkpoint import WanCheckpoint
from sparsereel.model.wan.expert_names import expert_named
from sparsereel.model.wan.experts import DIFFUSERS_FOLDERS, exported_as
from sparsereel.model.wan.export import write_lora, write_transformer
from sparsereel.model.wan.pipeline import FEW_STEP_SCHEDULER, index_for_export, scheduler_for_export
from sparsereel.ownership import refuse_to_replace
from sparsereel.runs.experts import trained_runs, untrained
from sparsereel.runs.exports.predictor_file import PREDICTOR, predictor_beside, write_predictors
from sparsereel.runs.exports.weights_file import write_weights
from sparsereel.runs.saved_weights import SavedWeights
from sparsereel.runs.workdir import Workdir
from sparsereel.tensor_format import exporting_run

_logger = logging.getLogger(__name__)
_FORMATS, _DTYPES = ("diffusers", "lora", "weights", "predictor"), ("float32", "bfloat16")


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
    image_encoder: str = "",
    overwrite: bool = False,
) -> list[Path]:
    """Writes a `diffusers` folder, one `lora` file, one file of `weights` for `model.init_from`, or the `predictor`.

    `step` chooses a save other than the newest.
    The weights are their moving average, if one was kept, and all but `lora` merge any LoRA. Any predictor gets a file
    of its own beside them. `pretrained` and the encoders name the run's own, if they have moved. Only files that the
    same run exported are replaced, unless `overwrite` is set.

    Two experts share a folder, and otherwise get a file each, with `_high_noise` or `_low_noise` added to its name.
    It returns the folder or the files.
    """
    for what, name, known in (("format", format, _FORMATS), ("dtype", dtype, _DTYPES)):
        if name not in known:
            raise unknown_name(what, name, known)
    encoders = {"data.vae": vae, "data.text_encoder": text_encoder, "data.image_encoder": image_encoder}
    moved = {key: place for key, place in encoders.items() if place}
    if moved and format != "diffusers":
        raise no_effect(min(moved), "only --format=diffusers holds the encoders")
    out, jobs = Path(out).expanduser().absolute(), []
    for expert, run in trained_runs(Workdir(workdir)).items():
        saved = run.saved_weights(pretrained, step)
        saved = dataclasses.replace(saved, config=saved.config.changed(moved))
        place = exported_as(expert, out) if expert and format != "diffusers" else out
        _check_has_trained(saved, format, dtype)
        _check_destination(saved, place, format, overwrite)
        jobs.append((saved, place))
    if format == "diffusers":
        _export_folder([saved for saved, _ in jobs], out, jnp.dtype(dtype))
        return [out]
    for saved, file in jobs:
        if format == "predictor":
            _write_predictors(saved, file)
        else:
            write = _export_lora if format == "lora" else _export_weights
            write(saved, file, jnp.dtype(dtype))
            _write_predictors(saved, predictor_beside(file))
    return [file for _, file in jobs]


def _check_has_trained(saved: SavedWeights, format: str, dtype: str) -> None:
    """Raises unless the run has trained what this format holds."""
    config = saved.config
    if format == "predictor":
        if not config.predicts:
            raise InputError(f"{saved.run} was trained with {config.attention.kind} attention, so it has no predictor")
        if dtype != "float32":
            raise no_effect("--dtype", "a predictor is always stored in float32")
        return
    if not config.schedule.trains_model(saved.step):
        raise InputError(
            f"{saved.run} is at step {saved.step}, and the model is frozen for predictor.warmup_steps="
            f"{config.schedule.warmup_steps}, so its weights have not trained. Raise `steps`, or use --format=predictor"
        )
    if config.objective.few_steps and format != "diffusers":
        raise InputError(
            f"{saved.run} is a few-step model, and --format={format} cannot hold its noise levels, or that it takes no "
            "guidance. Use --format=diffusers"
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
        if out.parent.resolve() == Workdir(saved.run).loras.resolve():
            raise InputError(f"{out.parent} holds the run's own saves: export to another place")
        expert = saved.config.model.expert
        if expert and expert_named(out) not in ("", expert):
            raise InputError(f"this is the {expert}-noise expert, and {out.name} would be taken for the other one's")
        files = [out] if format == "predictor" else [out, predictor_beside(out)]
        if not overwrite:
            refuse_to_replace(files, lambda file: exporting_run(file) == saved.run_id, "this run")
    data = saved.config.encoded_data
    for source in (saved.config.model.pretrained, data.vae, data.text_encoder, data.image_encoder):
        place = hub.already_here(source)
        if place and place.resolve().is_relative_to(out.resolve()):
            raise InputError(f"{out} would replace {source}, which the run needs: export to another place")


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
    if config.schedule.phase(saved.step, saved.predictors()[1]).is_sparse and not config.objective.few_steps:
        _logger.warning(
            "these weights were last trained with sparse attention, and other tools will attend densely. "
            "Judge them with `sample --attention=dense`"
        )


def _export_lora(saved: SavedWeights, out: Path, dtype: np.dtype) -> None:
    config = saved.config
    if not saved.base_digest:
        _logger.warning("this LoRA adapts the weights of %s, so load it on an export of those", config.model.init_from)
    if config.model.loras:
        _logger.warning("this LoRA was trained on top of %s, so load it with those", " and ".join(config.model.loras))
    write_lora(out, config.model, config.lora, saved.trained_parts(averaged=True), dtype, saved.run_id, saved.step)


def _export_weights(saved: SavedWeights, out: Path, dtype: np.dtype) -> None:
    write_weights(out, saved.config, _merged_parts(saved, dtype), saved.run_id)
    stretch = saved.predictors()[1].tile_stretch
    if stretch > 1 and saved.config.schedule.can_stretch and not saved.config.predicts:  # No predictor file holds it.
        _logger.warning(
            "these weights were trained on stretched tiles: use them with sparsity.tile_stretches=(%d,)", stretch
        )


def _export_folder(runs: list[SavedWeights], out: Path, dtype: np.dtype) -> None:
    """Writes a diffusers folder, with the settings of the pipeline that training began with and the run's shift.

    If only one of two experts was trained, the folder has the other as it was pretrained.
    """
    config, encoders, source = runs[0].config, _encoders(runs[0].config), _pretrained_checkpoint(runs[0].config)
    pipeline = source.pipeline if source else None
    settings = source.settings if source and source.has_diffusers_config else {}
    transformers = {saved.config.model.expert: _merged_parts(saved, dtype) for saved in runs}
    for expert in set(EXPERTS if config.model.expert else ()) - transformers.keys():
        parts = open_pretrained(untrained(config, expert)).read_parts(dtype.name)
        transformers[expert] = (cast_matrices(part, dtype) if "feed_forward" in part else part for part in parts)
    with filling(out) as partial:
        for expert, parts in transformers.items():
            write_transformer(partial / DIFFUSERS_FOLDERS[expert or "high"], config.model, parts, settings)
        if encoders:
            scheduler = scheduler_for_export(pipeline, config.flow.shift)
            if steps := config.objective.few_steps:
                levels = config.changed({"sampler.steps": steps}).sampler_in_effect.levels
                scheduler = {
                    "_class_name": FEW_STEP_SCHEDULER,
                    "_library": "sparsereel.torch.pipeline",
                    "levels": levels,
                }
            write_pipeline(partial, encoders, scheduler, index_for_export(pipeline, config.model))
        for saved in runs:
            name = f"{saved.config.model.expert}_noise.{PREDICTOR}" if config.model.expert else PREDICTOR
            _write_predictors(saved, partial / name, shown=out / name)
        for name in (PREDICTOR, *(f"{expert}_noise.{PREDICTOR}" for expert in EXPERTS)):
            (out / name).unlink(missing_ok=True)
    if not config.model.expert and (stale := out / DIFFUSERS_FOLDERS["low"]).is_dir():
        (Path.unlink if stale.is_symlink() else shutil.rmtree)(stale)  # or the folder would load as two experts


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


def _encoders(config: RunConfig) -> PipelineEncoders | None:
    """Returns the run's encoders, or warns and returns None if any is missing."""
    data = config.encoded_data
    try:
        if not (data.vae and data.text_encoder):
            raise InputError("the run names no data.vae and data.text_encoder")
        image_encoder = ImageEncoder(data.image_encoder) if config.model.image_dim else None
        return PipelineEncoders(Vae(data.vae), TextEncoder(data.text_encoder), image_encoder).in_folders()
    except InputError as error:
        if config.objective.few_steps:
            raise InputError(f"a few-step model exports only as a whole pipeline, with its levels: {error}") from error
        _logger.warning("the folder will hold the transformer alone, and not a whole pipeline: %s", error)
        return None


def _merged_parts(saved: SavedWeights, dtype: np.dtype) -> Iterator[Tree]:
    """Yields the model's weights a part at a time, with any LoRA merged in.

    Under bfloat16 the blocks' matrices are rounded. Those with a LoRA are rounded at random, and the noise is logged.
    """
    settings, lost, update = saved.config.lora, 0.0, 0.0
    parts = saved.parts(averaged=True, precision=dtype.name)
    for name, part in zip(part_names(saved.config.model), parts, strict=True):
        whole = jax.tree.map(lambda x: x.astype(np.float32), lora.merged(part, settings))
        if dtype == np.float32 or "feed_forward" not in part:
            yield whole
            continue
        rounded = cast_matrices(lora.merged(part, settings, dtype.name, name), dtype)
        if settings.rank:
            lost += _squared_distance(rounded, whole)
            update += _squared_distance(lora.split_frozen(part)[1], whole)
        yield rounded
    if update:
        _logger.warning(
            "rounding the merged matrices to %s keeps the LoRA's update, and adds noise of %.2g times its size. "
            "float32, or --format=lora, adds none",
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
    write_predictors(path, saved.config, *saved.predictors(), saved.step, saved.run_id)
    _logger.info("the predictor is in %s. Other tools ignore it, and attend densely", shown or path)

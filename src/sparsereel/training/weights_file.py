"""The file that carries a model's weights alone to `model.init_from`."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors
from flax import traverse_util

from sparsereel.errors import InputError
from sparsereel.model.parts import Tree, part_names
from sparsereel.model.tensor_file import write_tensors
from sparsereel.training.config import RunConfig

FORMAT_VERSION = 1
_FORMAT = "sparsereel-weights"


def write_weights(path: Path, config: RunConfig, parts: Iterable[Tree]) -> None:
    """Any LoRA is merged into `parts`. Of the config it keeps what shapes them, and no path."""
    named = dict(zip(part_names(config.model), parts, strict=True))
    tensors = {name: np.ascontiguousarray(x) for name, x in traverse_util.flatten_dict(named, sep=".").items()}
    settings = {
        "model": dataclasses.asdict(dataclasses.replace(config.model, pretrained="", init_from="")),
        "attention": dataclasses.asdict(config.attention),
        "data": {name: getattr(config.data, name) for name in ("frames", "height", "width")},
    }
    write_tensors(path, tensors, {"format": _FORMAT, "version": str(FORMAT_VERSION), "config": json.dumps(settings)})


def read_weights(path: Path) -> tuple[RunConfig, Iterator[Tree]]:
    """The file is checked now, and each part is read when it is wanted."""
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"model.init_from: {path} cannot be read as safetensors: {error}") from error
    if (metadata := file.metadata() or {}).get("format") != _FORMAT:
        raise InputError(
            f"model.init_from: {path} is not from `export --format=weights`. Wan's checkpoints go in model.pretrained"
        )
    if int(metadata["version"]) > FORMAT_VERSION:
        raise InputError(f"{path} has format version {metadata['version']}, which needs a newer sparsereel")
    config, names = RunConfig.from_dict(json.loads(metadata["config"])), file.keys()

    def read_below(prefix: str) -> Tree:
        found = {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}
        return traverse_util.unflatten_dict(found, sep=".")

    return config, (read_below(f"{part}.") for part in part_names(config.model))

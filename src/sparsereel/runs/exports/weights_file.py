"""Reads and writes the file that carries a model's weights alone to `model.init_from`."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from flax import traverse_util

from sparsereel.config.run import RunConfig
from sparsereel.model.parts import Tree, part_names
from sparsereel.tensor_format import RUN_ID, TensorFormat

FORMAT_VERSION = 1
_FORMAT = TensorFormat(
    "sparsereel-weights",
    FORMAT_VERSION,
    "model.init_from",
    "is not from `export --format=weights`. Wan's checkpoints go in model.pretrained",
)


def write_weights(path: Path, config: RunConfig, parts: Iterable[Tree], run_id: str) -> None:
    """Writes the weights, in which any LoRA is already merged, with the settings that shape them and no paths."""
    named = dict(zip(part_names(config.model), parts, strict=True))
    tensors = {name: np.ascontiguousarray(x) for name, x in traverse_util.flatten_dict(named, sep=".").items()}
    settings = {
        "model": dataclasses.asdict(dataclasses.replace(config.model, pretrained="", loras=(), init_from="")),
        "attention": dataclasses.asdict(config.attention),
        "data": {name: getattr(config.data, name) for name in ("frames", "height", "width")},
    }
    _FORMAT.write(path, tensors, config=json.dumps(settings), **{RUN_ID: run_id})


def read_weights(path: Path) -> tuple[RunConfig, Iterator[Tree]]:
    """Returns the file's config and its weights. The file is checked now, and each part is read when it is wanted."""
    file = _FORMAT.open(path)
    config, names = RunConfig.from_dict(json.loads(file.metadata()["config"])), file.keys()

    def read_below(prefix: str) -> Tree:
        found = {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}
        return traverse_util.unflatten_dict(found, sep=".")

    return config, (read_below(f"{part}.") for part in part_names(config.model))

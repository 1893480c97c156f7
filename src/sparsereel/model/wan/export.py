"""Writes weights for other tools: a transformer folder for diffusers, or a LoRA for diffusers and ComfyUI."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from sparsereel import hub
from sparsereel.files import write_json
from sparsereel.model.config import ModelConfig
from sparsereel.model.lora import DOWN, UP, LoraConfig
from sparsereel.model.parts import Tree, part_names
from sparsereel.model.wan.architecture import to_diffusers_config
from sparsereel.model.wan.checkpoint import WEIGHTS_STEM
from sparsereel.model.wan.lora_file import ON_TOP_OF
from sparsereel.model.wan.lora_source import describe_stack
from sparsereel.model.wan.names import DIFFUSERS, ORIGINAL, rename, to_stored_layout
from sparsereel.tensor_format import RUN_ID, write_tensors

SHARD_BYTES = 5e9  # a shard ends once it has this many, which bounds the memory that an export takes
STEP = "sparsereel_step"  # in a LoRA's metadata
_METADATA = {"format": "pt"}


def write_transformer(folder: Path, config: ModelConfig, parts: Iterable[Tree], settings: dict[str, Any]) -> None:
    """Writes the weights into a new folder, as diffusers stores a transformer.

    `settings` is the config.json of the diffusers model that training began with, or is empty.
    """
    settings = {name: value for name, value in settings.items() if name != "_name_or_path"}
    write_json(folder / "config.json", to_diffusers_config(config) | settings)
    shards: list[list[str]] = []
    tensors: dict[str, np.ndarray] = {}
    total = 0
    for name, part in zip(part_names(config), parts, strict=True):
        for path, weight in traverse_util.flatten_dict(part, sep=".").items():
            stored = to_stored_layout(f"{name}.{path}", weight, config)
            tensors[rename(f"{name}.{path}", DIFFUSERS)] = stored
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size >= SHARD_BYTES or name == "head":
            write_tensors(folder / str(len(shards)), tensors, _METADATA)
            shards.append(list(tensors))
            tensors, total = {}, total + size
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        place = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = (folder / str(number)).rename(folder / f"{WEIGHTS_STEM}{place}.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / f"{WEIGHTS_STEM}.safetensors.index.json", index)


def write_lora(
    file: Path, config: ModelConfig, lora: LoraConfig, parts: Iterable[Tree], dtype: np.dtype, run_id: str, step: int
) -> None:
    """Writes a LoRA under the tensor names that diffusion-pipe uses, which diffusers and ComfyUI read.

    The scale is folded into B, since loaders differ on where they look for alpha.
    """
    tensors, stack = {}, describe_stack(config)
    for name, part in zip(part_names(config), parts, strict=True):
        for (*layer, factor), weight in traverse_util.flatten_dict(part).items():
            letter, scale = {DOWN: ("A", 1), UP: ("B", lora.scale)}[factor]
            key = rename(".".join([name, *layer, f"lora_{letter}.weight"]), ORIGINAL)
            tensors[f"diffusion_model.{key}"] = np.ascontiguousarray(scale * weight.T, dtype)
    base = config.pretrained or config.init_from
    described = {
        RUN_ID: run_id,
        STEP: str(step),
        "sparsereel_rank": str(lora.rank),
        "sparsereel_base_model": base if hub.is_hub_name(base) else Path(base).name,  # A shared file names no folders.
    }
    write_tensors(file, tensors, _METADATA | described | ({ON_TOP_OF: stack} if stack else {}))

"""Loads a Wan transformer, a part at a time."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.typing import DTypeLike

from sparsereel import hub
from sparsereel.digests import digest, files_digest
from sparsereel.errors import InputError
from sparsereel.files import read_json
from sparsereel.model.config import ModelConfig
from sparsereel.model.dit import DiT
from sparsereel.model.parts import Parts, Tree, part_names, weight_shapes
from sparsereel.model.wan import architecture, experts, names
from sparsereel.model.wan.lora_file import LoraFile, with_loras
from sparsereel.model.wan.lora_source import LoraSource
from sparsereel.prefetch import prefetch
from sparsereel.stored_tensors import StoredTensor, list_tensors, with_scales

WEIGHTS_STEM = "diffusion_pytorch_model"
_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
# What ComfyUI's all-in-one checkpoints hold besides the transformer.
BUNDLED = ("vae.", "text_encoders.", "clip_vision.", "first_stage_model.", "cond_stage_model.")


def load_wan(
    path: str | Path, *, dtype: DTypeLike, head_dim: int = 128, loras: Sequence[tuple[str | Path, float]] = ()
) -> DiT:
    """Loads a diffusers folder, a Hub name, or safetensors in diffusers' naming or the original one.

    `dtype`, bfloat16 or float32, is that of the computation: the weights are held in float32.
    `head_dim` serves files that have no config beside them.
    Each of `loras` is a LoRA file and its strength, and is merged in.
    """
    checkpoint = WanCheckpoint(str(path), head_dim, [LoraSource(*lora) for lora in loras])
    if checkpoint.named_experts == "both":
        raise InputError(f"{path} holds two experts: name one's folder, such as transformer or transformer_2")
    config = dataclasses.replace(checkpoint.model, dtype=jnp.dtype(dtype).name)
    parts = Parts.of([jax.device_put(part) for part in checkpoint.read_parts(config.precision)])
    graph = nnx.graphdef(nnx.eval_shape(lambda: DiT(config, rngs=nnx.Rngs(0))))
    return nnx.merge(graph, parts._asdict() | {"blocks": dict(enumerate(parts.blocks))})


class WanCheckpoint:
    """Opens a Wan transformer in a file, in a folder or on the Hub. Weights are downloaded only when needed."""

    def __init__(
        self, source: str, head_dim: int, loras: Sequence[LoraSource] = (), expert: str = "", *, is_expert: bool = False
    ) -> None:
        """Opens the transformer that `source` names. Of two experts, it opens `expert`, or else the first named.

        `is_expert` says that the checkpoint is one of two, so that a bare high or low in its name tells which.
        """
        self._lora_sources, self._head_dim, place = loras, head_dim, hub.locate(source)
        self.pipeline = _pipeline_of(place)
        self.named_experts = named = experts.experts_at(
            source, place, self.pipeline, is_expert=is_expert or bool(expert)
        )
        if named == "both" or (named and expert not in ("", named)):
            source, place = experts.locate_expert(expert or "high", source, place, self.pipeline)
        self.source = source
        self._place = place / "transformer" if (place / "transformer").is_dir() else place
        # A config beside a file of another name is likely to be another model's.
        config = self._place / "config.json" if place.is_dir() else place.with_name("config.json")
        owned = config.is_file() and (place.is_dir() or place.name.startswith(WEIGHTS_STEM))
        self.settings: dict[str, Any] = read_json(config) if owned else {}

    @property
    def has_diffusers_config(self) -> bool:
        return "num_attention_heads" in self.settings

    @property
    def knows_head_dim(self) -> bool:
        return self.has_diffusers_config or "num_heads" in self.settings

    @functools.cached_property
    def model(self) -> ModelConfig:
        if self.has_diffusers_config:
            return architecture.from_diffusers_config(self.source, self.settings)
        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        return architecture.from_shapes(self.source, shapes, self._naming, self.settings, self._head_dim)

    @functools.cached_property
    def files(self) -> list[Path]:
        return hub.weight_files(self.source, self._place, WEIGHTS_STEM)

    def digest(self) -> str:
        """Returns a digest of the contents of the weight files, and of any LoRAs with their strengths."""
        own = files_digest(self.files)
        return digest(own, [(x.digest(), x.strength) for x in self._loras]) if self._loras else own

    def check(self) -> None:
        """Raises an InputError that names any tensors that are missing, extra or misshapen. It reads only headers."""
        found, faults, wanted = self._tensors, [], set()
        for part, shapes in zip(part_names(self.model), weight_shapes(self.model), strict=True):
            for path, leaf in traverse_util.flatten_dict(shapes, sep=".").items():
                name = names.rename(f"{part}.{path}", self._naming)
                shape = names.stored_shape(f"{part}.{path}", leaf.shape, self.model)
                wanted.add(name)
                if name not in found:
                    faults.append(f"{name} is missing")
                elif found[name].shape != shape:
                    faults.append(f"{name} is {found[name].shape}, not {shape}")
                elif not found[name].holds_reals:
                    faults.append(f"{name} is {found[name].type}, not a float or INT8 with a scale")
        faults += [f"{name} is unknown" for name in found if name not in wanted and ".norm_added_q." not in name]
        if faults:
            more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
            raise InputError(f"{self.source} is not a Wan transformer: {'; '.join(faults[:5])}{more}")
        _ = self._loras

    def read_parts(self, precision: str = "float32") -> Iterator[Tree]:
        """Checks the tensors, and yields the weights of each part of the model in turn, as float32 NumPy arrays.

        Any LoRAs are merged so that they keep their effect when the matrices are held in `precision`.
        """
        self.check()
        names_and_shapes = zip(part_names(self.model), weight_shapes(self.model), strict=True)
        parts = prefetch(lambda part: self._read_part(*part), names_and_shapes, ahead=2)
        return with_loras(parts, self.model, self._loras, precision)

    def _read_part(self, part: str, shapes: Tree) -> Tree:
        def read(keys: tuple[Any, ...]) -> np.ndarray:
            path = ".".join((part, *keys))
            return names.to_our_layout(path, self._tensors[names.rename(path, self._naming)].read())

        paths = traverse_util.flatten_dict(shapes)
        with ThreadPoolExecutor() as pool:  # widening to float32 is slower than most disks
            return traverse_util.unflatten_dict(dict(zip(paths, pool.map(read, paths), strict=True)))

    @functools.cached_property
    def _loras(self) -> list[LoraFile]:
        return [LoraFile(source, self.model) for source in self._lora_sources]

    @functools.cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        own = [tensor for tensor in list_tensors(self.files) if not tensor.name.startswith(BUNDLED)]
        tensors = {functools.reduce(str.removeprefix, _PREFIXES, tensor.name): tensor for tensor in own}
        architecture.refuse_variant_tensors(self.source, {name: t.shape for name, t in tensors.items()})
        return with_scales(tensors)

    @functools.cached_property
    def _naming(self) -> names.Renames:
        return names.ORIGINAL if any(".self_attn." in name for name in self._tensors) else names.DIFFUSERS


def _pipeline_of(place: Path) -> Path | None:
    """Returns the folder of the whole pipeline, if this is it, its transformer's folder, or a file in that."""
    place = place.absolute()
    folder = place if place.is_dir() else place.parent
    if folder.name in experts.FOLDERS:
        return folder.parent
    return folder if place.is_dir() else None

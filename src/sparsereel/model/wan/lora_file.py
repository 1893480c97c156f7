"""Reads a LoRA file in any trainer's dialect, and merges it into a model's weights."""

import collections
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from flax import traverse_util

from sparsereel.digests import files_digest
from sparsereel.errors import InputError
from sparsereel.files import read_json
from sparsereel.model.config import ModelConfig
from sparsereel.model.lora import DOWN, UP, LoraConfig, rounded_at_random
from sparsereel.model.parts import Tree, part_names, weight_shapes
from sparsereel.model.wan import names
from sparsereel.model.wan.lora_source import PEFT_SETTINGS, PEFT_WEIGHTS, LoraSource, merged_loras
from sparsereel.model.wan.lora_updates import ROLES, MisfitError, Update
from sparsereel.stored_tensors import FLOAT_TYPES, StoredTensor, list_tensors
from sparsereel.tensor_format import verified_metadata

_logger = logging.getLogger(__name__)
ON_TOP_OF = "sparsereel_on_top_of"  # in the metadata of our own exports
# What a tensor is, by the ending of its name.
_ENDINGS = {
    **{role: role for role in (*ROLES, "alpha", "diff") if role not in ("up", "down")},
    **{"lora_A": "down", "lora_down": "down", "lora_B": "up", "lora_up": "up", "lora_B.bias": "bias"},
    **{"lora_alpha": "alpha", "lora_rank": "rank", "diff_b": "diff", "diff_m": "diff"},
    **{"lora_magnitude_vector": "magnitude", "dora_scale": "magnitude"},
}
# The weight of its layer that a tensor changes, where that is not the layer's matrix.
_TARGETS = {"lora_B.bias": ["_bias"], "diff_b": ["_bias"], "diff_m": ["_modulation", "_scale_shift_table"]}
_KEY = re.compile(
    r"(?:(?:base_model\.model|model|diffusion_model|transformer)\.|(?:lora_unet|lycoris)_+)*(?P<layer>.+?)\."
    rf"(?P<ending>{'|'.join(map(re.escape, _ENDINGS))})(?:\.weight)?"
)
_WRAPPERS = re.compile(r"_orig_mod[._]|\.default(?=\.|$)")  # torch.compile's module, and PEFT's name for an adapter
_IMAGE_LAYER = re.compile(r"img_emb_.*|.*_image_embedder_.*|.*_([kv]_img|add_[kv]_proj|norm_added_k)")


class LoraFile:
    """Opens a LoRA for one model, and checks from its header that every tensor will be applied."""

    def __init__(self, source: LoraSource, config: ModelConfig) -> None:
        self.path, self.strength, self.label = source.file, float(source.strength), source.label
        self._config = config
        if not math.isfinite(self.strength):
            raise InputError(f"the strength of {self.path} must be finite, not {self.strength}")
        if not self.path.is_file():
            raise InputError(f"there is no LoRA file at {self.path}")
        self._shapes = {
            f"{part}.{path}": names.stored_shape(f"{part}.{path}", leaf.shape, config)
            for part, shapes in zip(part_names(config), weight_shapes(config), strict=True)
            for path, leaf in traverse_util.flatten_dict(shapes, sep=".").items()
        }
        tensors = list_tensors([self.path])
        self.metadata = verified_metadata(self.path)
        self._warnings: list[str] = []
        self._peft = self._peft_settings(source, tensors)
        try:
            self._updates = {path: Update(own, self._shapes[path]) for path, own in self._by_weight(tensors).items()}
        except MisfitError as error:
            raise InputError(f"the LoRA {self.path} cannot be applied to this model: {error}") from error
        if not self._updates:
            raise InputError(f"{self.path} holds no tensors for this model")

    @property
    def trained_on_top_of(self) -> str | None:
        """The LoRAs that lay beneath it in training, if it records any."""
        return self.metadata.get(ON_TOP_OF)

    def warn(self, others: Sequence[str] = ()) -> None:
        """Logs how its effect will differ from what it was trained for, among the LoRAs with these labels."""
        for warning in self._warnings:
            _logger.warning("%s", warning)
        beneath = self.trained_on_top_of
        if beneath and beneath != ", ".join(sorted(label for label in others if label in beneath)):
            _logger.warning("%s was trained on top of %s, and is used without that. Name both", self.path, beneath)

    def applied(self, path: str, weight: np.ndarray) -> np.ndarray:
        """Returns the weight at a dotted path with any update of this LoRA's, in float32."""
        if path not in self._updates:
            return weight
        stored = names.to_stored_layout(path, weight.astype(np.float32, copy=False), self._config)
        stored = self._updates[path].applied(stored, self._scale(path), self.strength)
        if not np.isfinite(stored).all():
            raise InputError(f"{self.path} gives values that are not finite, for {names.rename(path, names.ORIGINAL)}")
        return names.to_our_layout(path, stored)

    def adapters(self, lora: LoraConfig, seed: int = 0) -> list[Tree]:
        """Returns the file as each part's adapters. Any rank that a layer lacks starts as in a new LoRA."""
        parts: dict[str, dict[str, np.ndarray]] = {name: {} for name in part_names(self._config)}
        rng, advice = np.random.default_rng(seed), "Name the file in model.loras, to train a new LoRA on top of it"
        for path, update in sorted(self._updates.items()):
            place = re.fullmatch(r"(blocks\.\d+)\.(.*)\.kernel", path)
            if not (place and update.is_plain):
                first = next(iter(update.tensors.values()))
                raise self._refusal(first, f"is not of a plain LoRA on a block's linear layer. {advice}")
            down, up = update.tensors["down"], update.tensors["up"]
            (rank, inputs), spare = down.shape, lora.rank - update.rank
            if spare < 0:
                raise self._refusal(down, f"has rank {rank}, above lora.rank={lora.rank}")
            fresh = rng.uniform(-1, 1, (inputs, spare)).astype(np.float32) / math.sqrt(inputs)
            factors = {
                DOWN: np.concatenate([down.read().T, fresh], axis=1),
                UP: np.pad(up.read().T * (self.strength * self._scale(path) / lora.scale), [(0, spare), (0, 0)]),
            }
            if not all(np.isfinite(factor).all() for factor in factors.values()):
                raise self._refusal(down, "or its other factor has values that are not finite")
            parts[place[1]] |= {f"{place[2]}.{name}": factor for name, factor in factors.items()}
        return [traverse_util.unflatten_dict(part, sep=".") for part in parts.values()]

    def _by_weight(self, tensors: list[StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
        """Groups the tensors by the path of the weight that they change, and then by their role."""
        # kohya writes underscores for dots, which cannot be undone, so the model's own names are written likewise.
        paths = {names.rename(path, own).replace(".", "_"): path for path in self._shapes for own in names.NAMINGS}
        found: dict[str, dict[str, StoredTensor]] = collections.defaultdict(dict)
        for_images = 0
        for tensor in tensors:
            key = _parsed(tensor.name)
            if key is None:
                raise self._refusal(tensor, "is not a LoRA's factor, alpha or difference")
            role, layer = _ENDINGS[key["ending"]], key["layer"].replace(".", "_")
            targets = (layer + ending for ending in _TARGETS.get(key["ending"], ["_weight", ""]))
            path = next((paths[target] for target in targets if target in paths), None)
            # Wan 2.2's image model has no CLIP layers, and LoRAs that were made from Wan 2.1's still hold them.
            if path is None and not self._config.image_dim and _IMAGE_LAYER.fullmatch(layer):
                for_images += 1
                continue
            if path is None:
                raise self._refusal(tensor, "is for a layer that this model lacks")
            if tensor.type not in FLOAT_TYPES and not (role in ("alpha", "rank") and tensor.type in ("I32", "I64")):
                raise self._refusal(tensor, f"is {tensor.type}, not a float")
            earlier = found[path].setdefault(role, tensor)
            if earlier is not tensor:
                raise self._refusal(tensor, f"repeats {earlier.name}")
        if for_images:
            self._warnings.append(
                f"{for_images} tensors of {self.path} are passed over: they are for Wan 2.1's image layers "
                "(k_img, v_img, img_emb), which this model lacks"
            )
        return found

    def _scale(self, path: str) -> float:
        """Returns alpha / rank for the factors of this weight's layer, or 1 if nothing gives an alpha."""
        matrix = re.sub(r"\.bias$", ".kernel", path)
        update = self._updates.get(matrix)
        if update is None or not update.rank:
            return 1
        if "alpha" in update.tensors:
            return update.tensors["alpha"].read().item() / update.rank
        if "lora_alpha" not in self._peft:
            return 1
        layers = [names.rename(matrix, naming).removesuffix(".weight") for naming in names.NAMINGS]
        alphas = (
            alpha
            for pattern, alpha in (self._peft.get("alpha_pattern") or {}).items()
            if any(re.fullmatch(rf"(.*\.)?({pattern})", layer) for layer in layers)
        )
        return next(alphas, self._peft["lora_alpha"]) / update.rank ** (0.5 if self._peft.get("use_rslora") else 1)

    def _peft_settings(self, source: LoraSource, tensors: list[StoredTensor]) -> dict[str, Any]:
        """Returns PEFT's settings, from the file's header or from beside it."""
        is_pefts = any(tensor.name.startswith("base_model.") for tensor in tensors)
        beside = self.path.with_name(PEFT_SETTINGS)
        if text := self.metadata.get("lora_adapter_metadata"):
            try:
                settings = json.loads(text)
            except ValueError as error:
                raise InputError(f"the lora_adapter_metadata of {self.path} is not JSON: {error}") from error
        elif beside.is_file() and source.reads_peft_settings and (is_pefts or self.path.name == PEFT_WEIGHTS):
            settings = read_json(beside)
        else:
            if is_pefts and not any(tensor.name.endswith("alpha") for tensor in tensors):
                self._warnings.append(
                    f"{self.path} is PEFT's, and with no {PEFT_SETTINGS} its alpha is taken as its rank"
                )
            return {}
        if not isinstance(settings, dict):
            raise InputError(f"PEFT's settings for {self.path} are not a JSON object")
        settings = {name.removeprefix("transformer."): value for name, value in settings.items()}
        if (kind := settings.get("peft_type") or "LORA") != "LORA":
            raise InputError(f"{self.path} is of PEFT's type {kind}, and only its LORA is read")
        if str(start := settings.get("init_lora_weights")).startswith(("pissa", "olora", "corda")):
            raise InputError(f"{self.path} began by {start}, which changes the base: have PEFT save it as a plain LoRA")
        return settings

    def digest(self) -> str:
        """Returns a digest of the file, and of any settings beside it that change its scale."""
        is_from_beside = bool(self._peft) and "lora_adapter_metadata" not in self.metadata
        is_rescaled = is_from_beside and any(self._scale(path) != 1 for path in self._updates)
        return files_digest([self.path, *([self.path.with_name(PEFT_SETTINGS)] if is_rescaled else [])])

    def _refusal(self, tensor: StoredTensor, fault: str) -> InputError:
        return InputError(f"the LoRA {self.path} cannot be applied to this model: {tensor.name} {fault}")


def holds_lora(path: Path) -> bool:
    """Returns whether this is a safetensors file, or PEFT's folder, with any of a LoRA's tensors."""
    try:
        with safetensors.safe_open(LoraSource(path).file, framework="numpy") as file:
            return any(map(_parsed, file.keys()))
    except (OSError, safetensors.SafetensorError):
        return False


def with_loras(parts: Iterable[Tree], config: ModelConfig, loras: Sequence[LoraFile], precision: str) -> Iterator[Tree]:
    """Yields each part of the model with all these LoRAs merged into it, ready to be held in this precision."""
    labels = [source.label for source in merged_loras(config)] + [lora.label for lora in loras]
    for lora in loras:
        lora.warn(labels)
    for part, weights in zip(part_names(config), parts, strict=True):

        def merge(keys: tuple[Any, ...], base: np.ndarray, part: str = part) -> np.ndarray:
            path, weight = ".".join(map(str, (part, *keys))), base
            for lora in loras:
                weight = lora.applied(path, weight)
            if weight is base or keys[-1] != "kernel":
                return weight
            return rounded_at_random(weight, base, precision, path)

        yield traverse_util.path_aware_map(merge, weights) if loras else weights


def _parsed(name: str) -> re.Match[str] | None:
    return _KEY.fullmatch(_WRAPPERS.sub("", name))

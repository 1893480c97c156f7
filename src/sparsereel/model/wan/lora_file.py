"""Reads a LoRA file in any trainer's dialect, and merges it into a model's weights."""

import collections
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from flax import traverse_util

from sparsereel.errors import InputError, no_effect
from sparsereel.model.config import EXPERTS, ModelConfig
from sparsereel.model.lora import DOWN, UP, LoraConfig
from sparsereel.model.parts import Tree, part_names, weight_shapes
from sparsereel.model.wan import names
from sparsereel.model.wan.experts import expert_of_file
from sparsereel.model.wan.stored_tensors import FLOAT_TYPES, StoredTensor, list_tensors

# A key is any prefixes, a layer's name, and an ending that says what the tensor is.
_KEY = re.compile(
    r"(?:(?:base_model\.model|model|diffusion_model|transformer)\.|lora_unet_)*(?P<layer>.+?)\."
    r"(?:lora_(?P<factor>A|B|down|up)(?:\.default)?\.weight|(?P<other>alpha|diff|diff_b|diff_m))"
)
ON_TOP_OF = "sparsereel_on_top_of"  # in the metadata of our own exports
_FACTORS = {"A": "down", "B": "up", "down": "down", "up": "up"}


class LoraSource(NamedTuple):
    """Names a LoRA file, the strength at which it is applied, and any expert that it is for."""

    path: str | Path
    strength: float = 1.0
    expert: str = ""  # high, low or both. If it is empty, the file's name tells.

    @classmethod
    def parse(cls, text: str) -> "LoraSource":
        """Reads FILE, which :STRENGTH and then @EXPERT may follow."""
        rest, at, expert = text.rpartition("@")
        if not (at and expert in (*EXPERTS, "both")):
            rest, expert = text, ""
        path, colon, strength = rest.rpartition(":")
        if not colon or rest.lower().endswith(".safetensors"):
            return cls(rest, expert=expert)
        try:
            return cls(path, float(strength), expert)
        except ValueError:
            raise InputError(
                f"a LoRA is FILE.safetensors or FILE.safetensors:STRENGTH, with any @high, @low or @both last, "
                f"not {text!r}"
            ) from None


def merged_loras(config: ModelConfig) -> list[LoraSource]:
    """Returns those of `model.loras` that are merged into this model, or into this expert of it."""
    return loras_of_expert(list(map(LoraSource.parse, config.loras)), config.expert)


def describe_stack(config: ModelConfig) -> str:
    """Names the LoRAs that are merged into a model, with their strengths and without their folders."""
    return ", ".join(sorted(f"{Path(source.path).name}:{source.strength:g}" for source in merged_loras(config)))


def loras_of_expert(sources: Sequence[LoraSource], expert: str) -> list[LoraSource]:
    """Returns the LoRAs that are for this expert or, if that is empty, for a model that has none."""
    if not expert:
        if marked := [source for source in sources if source.expert]:
            raise no_effect(f"@{marked[0].expert}, on {marked[0].path},", "this model does not have two experts")
        return list(sources)
    own = []
    for source in sources:
        target = source.expert or expert_of_file(source.path)
        if target not in (*EXPERTS, "both"):
            raise InputError(
                f"this model has two experts, and nothing says which {source.path} is for: "
                "put @high, @low or @both after it, or high_noise or low_noise in its name"
            )
        if target in (expert, "both"):
            own.append(source)
    return own


class _Update(NamedTuple):
    """Holds what a file adds to one weight: a full difference, a product of two factors, or both."""

    difference: StoredTensor | None
    down: StoredTensor | None
    up: StoredTensor | None
    scale: float  # of the product


class LoraFile:
    """Opens a LoRA for one model, and checks from its header that every tensor will be applied."""

    def __init__(self, source: LoraSource, config: ModelConfig) -> None:
        self.path, self.strength, self._config = Path(source.path).expanduser(), float(source.strength), config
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
        with safetensors.safe_open(self.path, framework="numpy") as file:
            metadata = file.metadata() or {}
        self._peft, self.trained_on_top_of = _peft_settings(self.path, metadata), metadata.get(ON_TOP_OF)
        self._updates = {path: self._update(path, own) for path, own in self._by_weight(tensors).items()}
        if not self._updates:
            raise InputError(f"{self.path} holds no tensors")

    def merged(self, part: str, weights: Tree) -> Tree:
        """Returns one part's NumPy weights with this LoRA's updates added, in float32."""

        def merge(keys: tuple[Any, ...], weight: np.ndarray) -> np.ndarray:
            path = ".".join(map(str, (part, *keys)))
            if path not in self._updates:
                return weight
            return weight.astype(np.float32) + self.strength * names.to_our_layout(path, self._read(path))

        return traverse_util.path_aware_map(merge, weights)

    def adapters(self, lora: LoraConfig, seed: int = 0) -> list[Tree]:
        """Returns the file as each part's adapters. Any rank that a layer lacks starts as in a new LoRA."""
        parts: dict[str, dict[str, np.ndarray]] = {name: {} for name in part_names(self._config)}
        rng, advice = np.random.default_rng(seed), "Name the file in model.loras, to train a new LoRA on top of it"
        for path, (difference, down, up, scale) in sorted(self._updates.items()):
            place = re.fullmatch(r"(blocks\.\d+)\.(.*)\.kernel", path)
            if difference or not (place and down and up):
                raise self._refusal(difference or down, f"is not a factor of a block's linear layer. {advice}")  # type: ignore[arg-type]
            (rank, inputs), spare = down.shape, lora.rank - down.shape[0]
            if spare < 0:
                raise self._refusal(down, f"has rank {rank}, above lora.rank={lora.rank}")
            fresh = rng.uniform(-1, 1, (inputs, spare)).astype(np.float32) / math.sqrt(inputs)
            factors = {
                DOWN: np.concatenate([down.read().T, fresh], axis=1),
                UP: np.pad(up.read().T * (self.strength * scale / lora.scale), [(0, spare), (0, 0)]),
            }
            if not all(np.isfinite(factor).all() for factor in factors.values()):
                raise self._refusal(down, "or its other factor has values that are not finite")
            parts[place[1]] |= {f"{place[2]}.{name}": factor for name, factor in factors.items()}
        return [traverse_util.unflatten_dict(part, sep=".") for part in parts.values()]

    def _read(self, path: str) -> np.ndarray:
        (difference, down, up, scale), shape = self._updates[path], self._shapes[path]
        total = np.zeros(shape, np.float32) if difference is None else difference.read().reshape(shape)
        if down and up:
            rank = down.shape[0]
            total = total + scale * (up.read().reshape(-1, rank) @ down.read().reshape(rank, -1)).reshape(shape)
        if not np.isfinite(total).all():
            raise InputError(f"{self.path} has values that are not finite, for {names.rename(path, names.ORIGINAL)}")
        return total

    def _by_weight(self, tensors: list[StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
        """Groups the tensors by the path of the weight that they change, and then by their role."""
        # kohya writes underscores for dots, which cannot be undone, so the model's own names are written likewise.
        namings = names.ORIGINAL, names.DIFFUSERS
        paths = {names.rename(path, naming).replace(".", "_"): path for path in self._shapes for naming in namings}
        found: dict[str, dict[str, StoredTensor]] = collections.defaultdict(dict)
        for tensor in tensors:
            key = _KEY.fullmatch(tensor.name)
            if key is None:
                raise self._refusal(tensor, "is not a LoRA's factor, alpha or difference")
            role, layer = _FACTORS.get(key["factor"], key["other"]), key["layer"].replace(".", "_")
            endings = {"diff_b": ["_bias"], "diff_m": ["_modulation", "_scale_shift_table"]}.get(role, ["_weight", ""])
            path = next((paths[layer + ending] for ending in endings if layer + ending in paths), None)
            if path is None:
                raise self._refusal(tensor, "is for a layer that this model lacks")
            if tensor.type not in FLOAT_TYPES and not (role == "alpha" and tensor.type in ("I32", "I64")):
                raise self._refusal(tensor, f"is {tensor.type}, not a float")
            earlier = found[path].setdefault(role.partition("_")[0], tensor)
            if earlier is not tensor:
                raise self._refusal(tensor, f"repeats {earlier.name}")
        return found

    def _update(self, path: str, own: dict[str, StoredTensor]) -> _Update:
        shape = self._shapes[path]
        difference, down, up, alpha = (own.get(role) for role in ("diff", "down", "up", "alpha"))
        if difference and [n for n in difference.shape if n > 1] != [n for n in shape if n > 1]:
            raise self._refusal(difference, f"is {difference.shape}, and this model's weight is {shape}")
        if not (down and up):
            if lone := down or up or alpha:
                raise self._refusal(lone, "lacks one of its layer's two factors")
            return _Update(difference, None, None, 0)
        rank = down.shape[0] if down.shape else 0
        if not rank or up.shape[:2] != (shape[0], rank) or down.shape[1:] != shape[1:]:
            raise self._refusal(down, f"is {down.shape} with {up.shape}, and this model's weight is {shape}")
        return _Update(difference, down, up, alpha.read().item() / rank if alpha else self._peft_scale(path, rank))

    def _peft_scale(self, path: str, rank: int) -> float:
        """Returns alpha / rank as PEFT's settings in the header give it, or 1 if there are none."""
        if "lora_alpha" not in self._peft:
            return 1
        layer, patterns = names.rename(path, names.DIFFUSERS).removesuffix(".weight"), self._peft.get("alpha_pattern")
        matching = (alpha for pattern, alpha in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        return next(matching, self._peft["lora_alpha"]) / (math.sqrt(rank) if self._peft.get("use_rslora") else rank)

    def _refusal(self, tensor: StoredTensor, fault: str) -> InputError:
        return InputError(f"the LoRA {self.path} cannot be applied to this model: {tensor.name} {fault}")


def holds_lora(path: Path) -> bool:
    """Returns whether this is a safetensors file with any of a LoRA's tensors."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return any(map(_KEY.fullmatch, file.keys()))
    except (OSError, safetensors.SafetensorError):
        return False


def with_loras(parts: Iterable[Tree], config: ModelConfig, loras: Sequence[LoraFile]) -> Iterator[Tree]:
    """Yields each part of the model with all these LoRAs merged into it."""
    for name, weights in zip(part_names(config), parts, strict=True):
        for lora in loras:
            weights = lora.merged(name, weights)
        yield weights


def _peft_settings(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    try:
        settings = json.loads(metadata.get("lora_adapter_metadata", "{}"))
        return {name.removeprefix("transformer."): value for name, value in settings.items()}
    except (ValueError, AttributeError) as error:
        raise InputError(f"the lora_adapter_metadata of {path} is not a JSON object: {error}") from error

"""Names the LoRAs that a user asks for, and gives each to the expert that it is for."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sparsereel.errors import InputError, no_effect
from sparsereel.model.config import EXPERTS, ModelConfig
from sparsereel.model.wan.expert_names import expert_named

PEFT_WEIGHTS, PEFT_SETTINGS = "adapter_model.safetensors", "adapter_config.json"


class LoraSource(NamedTuple):
    """Names a LoRA file or PEFT's folder, the strength at which it is applied, and any expert that it is for."""

    path: str | Path
    strength: float = 1.0
    expert: str = ""  # high, low or both. If it is empty, the file's name tells.
    reads_peft_settings: bool = True  # False for a run that was trained when adapter_config.json was passed over

    @property
    def file(self) -> Path:
        path = Path(self.path).expanduser()
        return path / PEFT_WEIGHTS if path.is_dir() else path

    @property
    def label(self) -> str:
        """The name and the strength, without any folder."""
        return f"{Path(self.path).name}:{self.strength:g}"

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
    return ", ".join(sorted(source.label for source in merged_loras(config)))


def loras_of_expert(sources: Sequence[LoraSource], expert: str) -> list[LoraSource]:
    """Returns the LoRAs that are for this expert or, if that is empty, for a model that has none."""
    if not expert:
        if marked := [source for source in sources if source.expert]:
            raise no_effect(f"@{marked[0].expert}, on {marked[0].path},", "this model does not have two experts")
        return list(sources)
    own = []
    for source in sources:
        target = source.expert or expert_named(source.path)
        if target not in (*EXPERTS, "both"):
            raise InputError(
                f"this model has two experts, and nothing says which {source.path} is for: "
                "put @high, @low or @both after it, or high_noise or low_noise in its name"
            )
        if target in (expert, "both"):
            own.append(source)
    return own

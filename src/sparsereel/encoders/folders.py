"""Finds a VAE, a text or image encoder or a feature model, and tells what it gives without loading it."""

import functools
from pathlib import Path
from typing import Any, ClassVar, Self

from jax.typing import DTypeLike

from sparsereel import hub
from sparsereel.digests import files_digest
from sparsereel.encoders.tensors import Tensors
from sparsereel.errors import InputError
from sparsereel.files import read_json

TEXT_CLASSES = {"t5": "T5EncoderModel", "umt5": "UMT5EncoderModel"}
_VBENCH_SIDE = 224  # to which it scales the shorter side of a frame
_PROCESSOR_FILE = "preprocessor_config.json"
_LATENT_STATISTICS = Path(__file__).with_name("latent_statistics.json")  # of Wan's published VAEs, by their channels
_TOKENIZER_FILES = ("tokenizer.json", "spiece.model", "tokenizer_config.json", "special_tokens_map.json")


class _Encoder:
    """Locates an encoder's files.

    `source` is a diffusers pipeline, its transformer, or the encoder by itself, as a folder or a Hub name. It may
    also be one of ComfyUI's files, whose settings follow from its tensors.
    """

    key: str  # in the config's `data`, and the name of its folder in a pipeline
    stem: str  # of its weight files' names
    example = hub.DIFFUSERS_FOLDERS
    renaming: ClassVar[dict[str, str]] = {}  # regular expressions, which turn other tools' names into those of a folder

    def __init__(self, source: str) -> None:
        self.source, self.root = source, hub.locate(source)
        pipeline = self.root.parent if self.root.name in ("transformer", "transformer_2") else self.root
        self.folder = pipeline / self.key if (pipeline / self.key).is_dir() else self.root
        config = self.folder / "config.json"
        self.settings: dict[str, Any] = read_json(config) if config.is_file() else {}
        if self.root.is_file():
            self.settings = self._settings_in(self.tensors("float32"))

    def tensors(self, dtype: DTypeLike) -> Tensors:
        return Tensors.of(self.files, self.renaming, self.source, dtype)

    def _settings_in(self, tensors: Tensors) -> dict[str, Any]:
        """Returns the settings that a folder would have for a file's tensors, or none if they are another model's."""
        return {}

    @functools.cached_property
    def files(self) -> list[Path]:
        """Returns the model's config and weight files, downloading any that are on the Hub."""
        if self.root.is_file():
            return hub.weight_files(self.source, self.root, self.stem)
        indices = self.folder.glob(f"{self.stem}.safetensors.index.json")
        return [self.folder / "config.json", *indices, *hub.weight_files(self.source, self.folder, self.stem)]

    def fetched(self) -> Self:
        """Returns this encoder once all of its files are on disk."""
        if missing := [file for file in self.files if not file.is_file()]:
            raise InputError(f"{missing[0]} is missing")
        return self

    def _not_here(self, what: str) -> InputError:
        pickled = self.root.is_dir() and any(file.suffix.lower() in hub.PICKLES for file in self.root.iterdir())
        return InputError(
            f"{self.source} has no {what}{', only pickles, which are never opened' if pickled else ''}. "
            f"Set data.{self.key} to its file, or to a diffusers folder or Hub name such as {self.example}"
        )


class Vae(_Encoder):
    key, stem = "vae", "diffusion_pytorch_model"
    renaming: ClassVar[dict[str, str]] = {
        r"^(vae|first_stage_model)\.": "",
        r"^conv1\.": "quant_conv.",
        r"^conv2\.": "post_quant_conv.",
        r"coder\.conv1\.": "coder.conv_in.",
        r"coder\.(down|up)samples\.": r"coder.\1_blocks.",
        r"\.head\.0\.": ".norm_out.",
        r"\.head\.2\.": ".conv_out.",
        r"\.shortcut\.": ".conv_shortcut.",
        **{rf"\.residual\.{n}\.": f".{name}." for n, name in {0: "norm1", 2: "conv1", 3: "norm2", 6: "conv2"}.items()},
        # The middle's layers take turns, so there Wan's own numbering serves better.
        r"mid_block\.resnets\.0": "middle.0",
        r"mid_block\.attentions\.0": "middle.1",
        r"mid_block\.resnets\.1": "middle.2",
    }

    def __init__(self, source: str) -> None:
        super().__init__(source)
        if self.settings.get("_class_name") != "AutoencoderKLWan":
            raise self._not_here("Wan VAE")
        side = self.settings.get("scale_factor_spatial", 8)
        self.stride: tuple[int, int, int] = self.settings.get("scale_factor_temporal", 4), side, side
        self.channels: int = self.settings["z_dim"]
        self.patch: int = self.settings.get("patch_size") or 1
        self.has_shortcuts = bool(self.settings.get("is_residual"))

    @property
    def latent_statistics(self) -> tuple[list[float], list[float]]:
        """The mean and the deviation of each channel, by which the transformer's latents are normalised."""
        stated = read_json(_LATENT_STATISTICS).get(str(self.channels), {}) | self.settings
        mean, std = (stated.get(f"latents_{name}") or [] for name in ("mean", "std"))
        if not len(mean) == len(std) == self.channels:
            raise InputError(f"{self.source} gives no latents_mean and latents_std for its {self.channels} channels")
        return mean, std

    def _settings_in(self, tensors: Tensors) -> dict[str, Any]:
        if not all(
            name in tensors for name in ("post_quant_conv", "encoder.middle.1.to_qkv", "decoder.norm_out.gamma")
        ):
            return {}
        patch = 2 if tensors.stored("decoder.conv_out.bias").shape == (12,) else 1  # as in Wan 2.2's
        found = {"z_dim": tensors.stored("post_quant_conv.bias").shape[0], "scale_factor_spatial": 8 * patch}
        return found | {"_class_name": "AutoencoderKLWan", "patch_size": patch, "is_residual": patch > 1}

    @functools.cached_property
    def digest(self) -> str:
        return files_digest(self.fetched().files)


class TextEncoder(_Encoder):
    key, stem = "text_encoder", "model"
    renaming: ClassVar[dict[str, str]] = {r"^text_encoders\.(\w+\.transformer\.)?": "", r"^encoder\.embed_": "embed_"}

    def __init__(self, source: str) -> None:
        super().__init__(source)
        if self.settings.get("model_type") not in TEXT_CLASSES:
            raise self._not_here("T5 or umT5 encoder in transformers' form")
        self.class_name, self.width = TEXT_CLASSES[self.settings["model_type"]], self.settings["d_model"]
        spellings = self.folder.absolute(), self.folder.resolve()  # either may be the one that is in the pipeline
        places = [folder.with_name("tokenizer") for folder in spellings if folder.name == self.key]
        if self.root.is_file():  # ComfyUI's holds its tokenizer.
            has_own, beside = "spiece_model" in self.tensors("float32"), self.root.parent
            places = [] if has_own else [beside, beside / "tokenizer"]
        found = (
            [place / name for name in _TOKENIZER_FILES if (place / name).is_file()] for place in (self.folder, *places)
        )
        self.tokenizer_files = next((files for files in found if files and files[0].name in _TOKENIZER_FILES[:2]), [])
        if not (self.tokenizer_files or (self.root.is_file() and not places)):
            raise self._not_here("tokenizer")

    def _settings_in(self, tensors: Tensors) -> dict[str, Any]:
        if "encoder.block.0.layer.0.SelfAttention" not in tensors:
            return {}
        return {
            "model_type": "umt5"
            if "encoder.block.1.layer.0.SelfAttention.relative_attention_bias" in tensors
            else "t5",
            "d_model": tensors.stored("encoder.final_layer_norm.weight").shape[0],
            "feed_forward_proj": "relu" if "encoder.block.0.layer.1.DenseReluDense.wi" in tensors else "gated-gelu",
        }

    @functools.cached_property
    def digest(self) -> str:
        return files_digest([*self.fetched().files, *self.tokenizer_files])


class ImageEncoder(_Encoder):
    key, stem, example = "image_encoder", "model", "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
    renaming: ClassVar[dict[str, str]] = {r"^(clip_vision\.)?(vision_model\.)?": ""}

    def __init__(self, source: str) -> None:
        super().__init__(source)
        if self.settings.get("model_type") != "clip_vision_model":
            raise self._not_here("CLIP image encoder in transformers' form")
        self.width: int = self.settings["hidden_size"]
        places = self.folder, self.folder.absolute().with_name("image_processor")
        found = [place / _PROCESSOR_FILE for place in places if (place / _PROCESSOR_FILE).is_file()]
        self.processor_files = [] if self.root.is_file() else found[:1]
        if not (found or self.root.is_file()):
            raise self._not_here("image processor")

    @property
    def processor(self) -> dict[str, Any]:
        """The settings by which an image is scaled. With none, it is squashed to a square, as in Wan's own code."""
        return read_json(*self.processor_files) if self.processor_files else {"size": {"height": 224, "width": 224}}

    def _settings_in(self, tensors: Tensors) -> dict[str, Any]:
        # No tensor tells the number of heads, so a file must hold the ViT-H that Wan uses.
        if "pre_layrnorm" not in tensors or tensors.stored("pre_layrnorm.weight").shape != (1280,):
            return {}
        settings = {"model_type": "clip_vision_model", "hidden_size": 1280, "hidden_act": "gelu"}
        return settings | {"num_attention_heads": 16, "num_hidden_layers": len(tensors["encoder.layers"].children)}

    @functools.cached_property
    def digest(self) -> str:
        return files_digest([*self.fetched().files, *self.processor_files])


class FeatureModel(_Encoder):
    """Locates a transformers model of images or of videos, by whose features videos are judged."""

    key, stem = "features", "model"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        files = [self.folder / name for name in ("video_preprocessor_config.json", _PROCESSOR_FILE)]
        processor: dict[str, Any] = next((read_json(file) for file in files if file.is_file()), {})
        if "model_type" not in self.settings or "image_mean" not in processor:
            raise InputError(
                f"{source} is not a model of images or videos in transformers' form, with the settings of its "
                "processor. Name a folder or a Hub model such as facebook/dinov2-small"
            )
        self.mean, self.std = processor["image_mean"], processor["image_std"]
        # A model of videos takes so many frames at once. It is 0 for a model of images.
        self.frames: int = self.settings.get("num_frames") or self.settings.get("frames_per_clip") or 0
        self.side: int = (
            (self.settings.get("crop_size") or self.settings["image_size"]) if self.frames else _VBENCH_SIDE
        )

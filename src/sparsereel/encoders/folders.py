"""Finds a VAE, a text or image encoder or a feature model, and tells what it gives without loading it."""

import functools
from pathlib import Path
from typing import Any, Self

from sparsereel import hub
from sparsereel.digests import files_digest
from sparsereel.errors import InputError
from sparsereel.files import read_json

TEXT_CLASSES = {"t5": "T5EncoderModel", "umt5": "UMT5EncoderModel"}
_VBENCH_SIDE = 224  # to which it scales the shorter side of a frame
_PROCESSOR_FILE = "preprocessor_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "spiece.model", "tokenizer_config.json", "special_tokens_map.json")


class _Encoder:
    """Locates an encoder's files.

    `source` is a diffusers pipeline, its transformer, or the encoder by itself, as a folder or a Hub name.
    """

    key: str  # in the config's `data`, and the name of its folder in a pipeline
    stem: str  # of its weight files' names
    example = hub.DIFFUSERS_FOLDERS

    def __init__(self, source: str) -> None:
        self.source, self.root = source, hub.locate(source)
        pipeline = self.root.parent if self.root.name in ("transformer", "transformer_2") else self.root
        self.folder = pipeline / self.key if (pipeline / self.key).is_dir() else self.root
        config = self.folder / "config.json"
        self.settings: dict[str, Any] = read_json(config) if config.is_file() else {}

    @functools.cached_property
    def files(self) -> list[Path]:
        """Returns the model's config and weight files, downloading any that are on the Hub."""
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
            f"Set data.{self.key} to a diffusers folder or Hub name, such as {self.example}"
        )


class Vae(_Encoder):
    key, stem = "vae", "diffusion_pytorch_model"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        if self.settings.get("_class_name") != "AutoencoderKLWan":
            raise self._not_here("Wan VAE in diffusers' form")
        side = self.settings.get("scale_factor_spatial", 8)
        self.stride: tuple[int, int, int] = self.settings.get("scale_factor_temporal", 4), side, side
        self.channels: int = self.settings["z_dim"]

    @functools.cached_property
    def digest(self) -> str:
        return files_digest(self.fetched().files)


class TextEncoder(_Encoder):
    key, stem = "text_encoder", "model"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        if self.settings.get("model_type") not in TEXT_CLASSES:
            raise self._not_here("T5 or umT5 encoder in transformers' form")
        self.class_name, self.width = TEXT_CLASSES[self.settings["model_type"]], self.settings["d_model"]
        spellings = self.folder.absolute(), self.folder.resolve()  # either may be the one that is in the pipeline
        places = [folder.with_name("tokenizer") for folder in spellings if folder.name == self.key]
        for place in (self.folder, *places):
            self.tokenizer_files = [place / name for name in _TOKENIZER_FILES if (place / name).is_file()]
            if self.tokenizer_files:
                break
        else:
            raise self._not_here("tokenizer")

    @functools.cached_property
    def digest(self) -> str:
        return files_digest([*self.fetched().files, *self.tokenizer_files])


class ImageEncoder(_Encoder):
    key, stem, example = "image_encoder", "model", "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        if self.settings.get("model_type") != "clip_vision_model":
            raise self._not_here("CLIP image encoder in transformers' form")
        self.width: int = self.settings["hidden_size"]
        places = self.folder, self.folder.absolute().with_name("image_processor")
        found = [place / _PROCESSOR_FILE for place in places if (place / _PROCESSOR_FILE).is_file()]
        if not found:
            raise self._not_here("image processor")
        self.processor_file = found[0]

    @functools.cached_property
    def digest(self) -> str:
        return files_digest([*self.fetched().files, self.processor_file])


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

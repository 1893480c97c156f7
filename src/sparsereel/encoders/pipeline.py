"""Writes what a diffusers pipeline folder holds besides its transformer."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple, Self

from sparsereel.encoders.folders import ImageEncoder, TextEncoder, Vae
from sparsereel.errors import InputError
from sparsereel.files import write_json

_DIFFUSERS_VERSION = "0.43.0"  # whose layout this is


class PipelineEncoders(NamedTuple):
    vae: Vae
    text: TextEncoder
    image: ImageEncoder | None

    def in_folders(self) -> Self:
        """Returns these encoders, and raises if diffusers could not load one."""
        if file := next((encoder.source for encoder in self if encoder and encoder.root.is_file()), None):
            raise InputError(f"diffusers takes an encoder as a folder, and {file} is a single file")
        return self


def write_pipeline(folder: Path, encoders: PipelineEncoders, scheduler: dict[str, Any], index: dict[str, Any]) -> None:
    """Copies the encoders, and writes the settings. `index` is model_index.json, which need not list the encoders."""
    vae, text_encoder, image_encoder = encoders
    copies = {
        "vae": vae.fetched().files,
        "text_encoder": text_encoder.fetched().files,
        "tokenizer": text_encoder.tokenizer_files,
    }
    if image_encoder:
        copies |= {"image_encoder": image_encoder.fetched().files, "image_processor": image_encoder.processor_files}
    for name, files in copies.items():
        (folder / name).mkdir()
        for file in files:
            shutil.copyfile(file, folder / name / file.name)
    version = {"_diffusers_version": _DIFFUSERS_VERSION}
    write_json(folder / "scheduler" / "scheduler_config.json", version | scheduler)
    components = {
        "scheduler": [scheduler.get("_library", "diffusers"), scheduler["_class_name"]],
        "text_encoder": ["transformers", text_encoder.class_name],
        "tokenizer": ["transformers", "T5TokenizerFast"],
        "vae": ["diffusers", "AutoencoderKLWan"],
    }
    if image_encoder:
        components["image_encoder"] = ["transformers", "CLIPVisionModel"]
        components["image_processor"] = ["transformers", "CLIPImageProcessor"]
    write_json(folder / "model_index.json", version | index | components)

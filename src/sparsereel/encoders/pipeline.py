"""Writes what a diffusers pipeline folder holds besides its transformer."""

import shutil
from pathlib import Path

from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.files import write_json

_DIFFUSERS_VERSION = "0.43.0"  # whose layout this is


def write_pipeline(folder: Path, vae: Vae, text_encoder: TextEncoder, shift: float) -> None:
    copies = {
        "vae": vae.fetched().files,
        "text_encoder": text_encoder.fetched().files,
        "tokenizer": text_encoder.tokenizer_files,
    }
    for name, files in copies.items():
        (folder / name).mkdir()
        for file in files:
            shutil.copyfile(file, folder / name / file.name)
    scheduler = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    write_json(folder / "scheduler" / "scheduler_config.json", _described("UniPCMultistepScheduler") | scheduler)
    components = {
        "scheduler": ["diffusers", "UniPCMultistepScheduler"],
        "text_encoder": ["transformers", text_encoder.class_name],
        "tokenizer": ["transformers", "T5TokenizerFast"],
        "transformer": ["diffusers", "WanTransformer3DModel"],
        "vae": ["diffusers", "AutoencoderKLWan"],
    }
    write_json(folder / "model_index.json", _described("WanPipeline") | components)


def _described(class_name: str) -> dict[str, object]:
    return {"_class_name": class_name, "_diffusers_version": _DIFFUSERS_VERSION}

"""Runs the arms of `bench step` that time diffusers with PEFT, each in a process of its own."""

import json
import subprocess
from pathlib import Path
from typing import Any

from sparsereel.errors import InputError
from sparsereel.model.wan.architecture import to_diffusers_config
from sparsereel.torch_scripts import torch_python
from sparsereel.training import RunConfig

ARMS = ("diffusers", "diffusers_checkpointed", "diffusers_compiled", "diffusers_checkpointed_compiled")
SPARSE_ARMS = tuple(f"{arm}_sparse" for arm in ARMS)


def unavailable_reason(config: RunConfig) -> str | None:
    """Returns why diffusers cannot run this config's step here, or None if it can."""
    if config.model.vocabulary or config.model.condition_channels or config.given_frames != "none":
        return "diffusers' Wan transformer takes a text encoder's output, and no other condition"
    if config.mesh.size > 1 or config.offload.active or config.optimizer.accumulation > 1:
        return "it is timed on one device, with no offload and no accumulation"
    try:
        torch_python("peft")
    except InputError:
        return "it needs torch, diffusers, transformers and peft, here or in the Python of SPARSEREEL_TORCH_PYTHON"
    return None


def measure(arm: str, config: RunConfig, work: list[str], repeats: int) -> dict[str, Any]:
    """Returns one arm's figures. JAX must not be holding the GPU's memory."""
    case = {
        "transformer": to_diffusers_config(config.model),
        "dtype": config.model.dtype,
        "latent_size": config.latent_size,
        "text_length": config.model.text_length,
        "batch_size": config.data.batch_size,
        "lora_rank": config.lora.rank,
        "branches": 1 if config.sampler_in_effect.guidance == 1 else 2,
        "checkpointed": "checkpointed" in arm,
        "compiled": "compiled" in arm,
        "density": config.sparsity.density if arm in SPARSE_ARMS else None,
        "work": work,
        "repeats": repeats,
    }
    # -P keeps this folder's modules from shadowing any of torch's.
    command = [torch_python("peft"), "-P", str(Path(__file__).with_name("diffusers_step.py")), json.dumps(case)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise InputError(f"the {arm} arm ended with status {result.returncode}: {cause}")
    return json.loads(result.stdout.splitlines()[-1])

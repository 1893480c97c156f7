"""Reads tensors from safetensors files, one at a time. The library's own NumPy reader lacks the 8-bit floats."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors
from huggingface_hub.errors import SafetensorsParsingError

from sparsereel.errors import InputError

FLOAT_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}
_NUMBER_TYPES = FLOAT_TYPES | {"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}
_SCALE = re.compile(r"(.*)\.(?:scale_weight|weight_scale)")
# ComfyUI's markers of a quantised file, and its scales for the activations, which are not needed in float32.
_QUANTISATION_NOTES = re.compile(r"scaled_fp8|.*\.(scale_input|input_scale|comfy_quant)")


class StoredTensor(NamedTuple):
    """Says where one tensor lies in a safetensors file."""

    name: str
    shape: tuple[int, ...]
    type: str
    file: Path
    offset: int
    scale: "StoredTensor | None" = None  # of a quantised weight: one for all of it, or one for each row

    @property
    def holds_reals(self) -> bool:
        """Whether its values are floats, or 8-bit integers with a scale."""
        return self.type in FLOAT_TYPES or (self.type == "I8" and self.scale is not None)

    def mapped(self) -> np.ndarray:
        """Returns the values as they are stored, without any scale. They are read from the file only when used."""
        return np.asarray(np.memmap(self.file, _NUMBER_TYPES[self.type], "r", self.offset, self.shape))

    def read(self) -> np.ndarray:
        """Reads the tensor, and returns it in float32."""
        values = np.fromfile(self.file, _NUMBER_TYPES[self.type], math.prod(self.shape), offset=self.offset)
        values = values.reshape(self.shape).astype(np.float32, copy=False)
        return values if self.scale is None else values * self.scale.read().reshape(-1, *[1] * (values.ndim - 1))


def list_tensors(files: list[Path]) -> list[StoredTensor]:
    """Returns the tensors in these files, without reading their values. No name may appear twice."""
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for tensor in _list_file(file):
            if tensor.name in tensors:
                raise InputError(f"{tensor.name} is in both {tensors[tensor.name].file} and {file}")
            tensors[tensor.name] = tensor
    return list(tensors.values())


def with_scales(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Joins each quantised weight to its scale, as ComfyUI and LightX2V store them, and drops their notes."""
    joined = {name: tensor for name, tensor in tensors.items() if not _QUANTISATION_NOTES.fullmatch(name)}
    for name, scale in tensors.items():
        match = _SCALE.fullmatch(name)
        if match is None or f"{match[1]}.weight" not in tensors:
            continue
        weight = tensors[f"{match[1]}.weight"]
        is_per_row = scale.shape[:1] == weight.shape[:1] == (math.prod(scale.shape),)
        if scale.type not in FLOAT_TYPES or not (is_per_row or math.prod(scale.shape) == 1):
            raise InputError(
                f"{scale.file} is quantised in a form that is not supported: {name} is {scale.type} {scale.shape}, "
                "and not one float for the weight or for each of its rows"
            )
        joined[f"{match[1]}.weight"] = weight._replace(scale=joined.pop(name))
    return joined


def _list_file(file: Path) -> list[StoredTensor]:
    try:
        with file.open("rb") as content:
            if content.read(4) == b"GGUF":
                raise InputError(f"{file} is a GGUF file, which is not read: use the same weights as .safetensors")
        # Opening it checks that the tensors fill the rest of the file exactly, which the header's parser does not.
        with safetensors.safe_open(file, framework="numpy"):
            entries = huggingface_hub.parse_local_safetensors_file_metadata(file).tensors
    except OSError as error:
        raise InputError(f"{file} cannot be read as safetensors: {error}") from error
    except (safetensors.SafetensorError, SafetensorsParsingError) as error:
        raise InputError(
            f"{file} cannot be read as safetensors: {error}. It has {file.stat().st_size:,} bytes. "
            "If it was cut short, download it again, and if it is a Git LFS pointer, run `git lfs pull`"
        ) from error
    data_bytes = max((entry.data_offsets[1] for entry in entries.values()), default=0)
    data_start = file.stat().st_size - data_bytes
    return [
        StoredTensor(name, tuple(entry.shape), entry.dtype, file, data_start + entry.data_offsets[0])
        for name, entry in sorted(entries.items())
    ]

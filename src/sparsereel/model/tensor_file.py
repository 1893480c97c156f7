"""Writes a safetensors file whole, or not at all."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from sparsereel.files import replacing


def write_tensors(file: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    with replacing(file) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # the library makes a file that only its owner can read
        try:
            safetensors.numpy.save_file(tensors, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{file} cannot be written: {error}") from error
        partial.chmod(mode)

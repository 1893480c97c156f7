"""Writes safetensors files atomically and with a checksum, and marks sparsereel's own with a format and a version."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import safetensors.numpy
from huggingface_hub.errors import SafetensorsParsingError

from sparsereel.errors import InputError
from sparsereel.files import replacing

RUN_ID = "sparsereel_run"  # in an export's metadata
_CHECKSUM = "sparsereel_crc32"  # of the tensors' bytes, in the order of their names


class TensorFormat(NamedTuple):
    """Describes one of sparsereel's safetensors formats, and writes and opens files of it."""

    name: str
    version: int
    key: str  # the config key that names such a file
    otherwise: str  # what is said of a file of another format

    def write(self, path: Path, tensors: dict[str, np.ndarray], **metadata: str) -> None:
        write_tensors(path, tensors, {"format": self.name, "version": str(self.version), **metadata})

    def open(self, path: Path) -> Any:
        """Returns safetensors' reader for a file, after checking its format, version and checksum."""
        try:
            file = safetensors.safe_open(path, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"{self.key}: {path} cannot be read as safetensors: {error}") from error
        metadata = file.metadata() or {}
        if metadata.get("format") != self.name:
            raise InputError(f"{self.key}: {path} {self.otherwise}")
        if int(metadata["version"]) > self.version:
            raise InputError(f"{path} has format version {metadata['version']}, which needs a newer sparsereel")
        verified_metadata(path)
        return file


def verified_metadata(path: Path) -> dict[str, str]:
    """Returns a safetensors file's metadata. It raises if the file is cut short, or fails a checksum that it has."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata, names = file.metadata() or {}, sorted(file.keys())
            if _CHECKSUM not in metadata or metadata[_CHECKSUM] == _checksum(map(file.get_tensor, names)):
                return metadata
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged, and cannot be read as safetensors: {error}") from error
    raise InputError(
        f"{path} is damaged: its tensors do not match its checksum. If you have edited them, remove {_CHECKSUM} "
        "from its metadata"
    )


def exporting_run(path: Path) -> str | None:
    """Returns the id of the run that exported this file, or None if no run did. It needs only the header whole."""
    try:
        return huggingface_hub.parse_local_safetensors_file_metadata(path).metadata.get(RUN_ID)
    except (OSError, SafetensorsParsingError):
        return None


def write_tensors(file: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    checksum = _checksum(tensors[name] for name in sorted(tensors))
    with replacing(file) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # the library makes a file that only its owner can read
        try:
            safetensors.numpy.save_file(tensors, partial, metadata | {_CHECKSUM: checksum})
        except safetensors.SafetensorError as error:
            raise OSError(f"{file} cannot be written: {error}") from error
        partial.chmod(mode)


def _checksum(tensors: Iterable[np.ndarray]) -> str:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.ravel().view(np.uint8), total)  # type: ignore[arg-type]
    return f"{total:08x}"

"""Talks to the process that runs the encoders. When it ends, torch holds none of the GPU."""

import contextlib
import json
import logging
from typing import Any, Self

import numpy as np

from pallas_kernels.shapes import Float, Int
from sparsereel.encoders import process as encoder_process
from sparsereel.encoders.folders import FeatureModel, ImageEncoder, TextEncoder, Vae
from sparsereel.errors import InputError

_logger = logging.getLogger(__name__)


class Worker:
    """Runs the encoders in a child process, which starts at the first call and holds one model at a time."""

    def __init__(self, *, use_gpu: bool = True, keeps_models: bool = False) -> None:
        """Makes a worker, and starts no process yet.

        With `keeps_models`, a model that makes way for another waits in host memory, and is not read again.
        """
        self._use_gpu, self._keeps_models = use_gpu, keeps_models
        self._process: encoder_process.Process | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the process. A later call starts another."""
        if process := self._process:
            self._process = None
            encoder_process.end(process)

    def start(self) -> None:
        """Starts the process without waiting for it, so that torch is imported while the caller does other work."""
        self._running()

    def load(self, vae: Vae) -> None:
        """Loads the VAE ahead of its first use, in the place of any other model."""
        self._call({"task": "load", "model": {"folder": str(vae.files[0].parent)}}, np.zeros(0, np.uint8))

    def has_gpu(self) -> bool:
        """Returns whether torch can use a GPU. Asking starts the process, and takes none of the GPU's memory."""
        return bool(self._call({"task": "has_gpu", "model": {"folder": "the encoders"}}, np.zeros(0, np.uint8))[0])

    def encode_video(self, vae: Vae, frames: Int[np.ndarray, "T Y X 3"]) -> Float[np.ndarray, "t y x C"]:
        """Returns the mode of the VAE's posterior for these frames, normalised as the transformer takes it."""
        return self._call({"task": "encode_video", "model": {"folder": str(vae.files[0].parent)}}, frames)

    def encode_given_frames(
        self, vae: Vae, images: Int[np.ndarray, "images Y X 3"], frames: int
    ) -> Float[np.ndarray, "t y x C"]:
        """Encodes a grey video of so many frames, which starts with the first image and ends with any second."""
        model = {"folder": str(vae.files[0].parent)}
        return self._call({"task": "encode_given_frames", "model": model, "frames": frames}, images)

    def encode_images(self, encoder: ImageEncoder, images: Int[np.ndarray, "images Y X 3"]) -> Float[np.ndarray, "M W"]:
        """Returns the image encoder's tokens of each image in turn."""
        model = {"folder": str(encoder.files[0].parent), "processor": str(encoder.processor_file.parent)}
        return self._call({"task": "encode_images", "model": model}, images)

    def features(self, model: FeatureModel, frames: Int[np.ndarray, "T Y X 3"]) -> Float[np.ndarray, "rows W"]:
        """Returns an image model's features of each frame, or a video model's one row for them all."""
        settings = {name: getattr(model, name) for name in ("mean", "std", "frames", "side")}
        return self._call({"task": "features", "model": {"folder": str(model.files[0].parent), **settings}}, frames)

    def decode_video(self, vae: Vae, latents: Float[np.ndarray, "t y x C"]) -> Int[np.ndarray, "T Y X 3"]:
        return self._call({"task": "decode_video", "model": {"folder": str(vae.files[0].parent)}}, latents)

    def encode_text(self, encoder: TextEncoder, text: str) -> Float[np.ndarray, "L text_dim"]:
        """Returns the text encoder's output for a text, unpadded and of at most 512 tokens."""
        folder, tokenizer = (str(files[0].parent) for files in (encoder.files, encoder.tokenizer_files))
        model = {"folder": folder, "tokenizer": tokenizer, "class_name": encoder.class_name}
        return self._call({"task": "encode_text", "model": model, "text": text}, np.zeros(0, np.uint8))

    def _running(self) -> encoder_process.Process:
        if self._process is None:
            self._process = encoder_process.start(use_gpu=self._use_gpu, keeps_models=self._keeps_models)
        return self._process

    def _call(self, request: dict[str, Any], array: np.ndarray) -> np.ndarray:
        process = self._running()
        requests, replies = process.stdin, process.stdout
        assert requests and replies
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps(request | {"shape": array.shape, "dtype": array.dtype.name}).encode() + b"\n")
            requests.write(array.tobytes())
            requests.flush()
        while line := replies.readline():
            reply = json.loads(line)
            if "log" in reply:
                _logger.log(reply["level"], "%s", reply["log"])
                continue
            if "error" in reply:
                raise InputError(f"{request['model']['folder']} failed under torch: {reply['error']}")
            result = np.empty(reply["shape"], reply["dtype"])
            if replies.readinto(result) == result.nbytes:  # type: ignore[attr-defined]
                return result
        status = process.wait()
        cause = ", as when the system runs out of memory" if status == -9 else ""
        raise InputError(f"the process that runs {request['model']['folder']} ended with status {status}{cause}")

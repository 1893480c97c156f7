"""Runs the encoders for the commands, on one video or image at a time, in the precision that each use needs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Bool, Float, Int
from sparsereel.encoders.clip import Clip
from sparsereel.encoders.folders import ImageEncoder, TextEncoder, Vae
from sparsereel.encoders.t5 import T5
from sparsereel.encoders.vae import WanVae
from sparsereel.errors import InputError
from sparsereel.prefetch import prefetch

type Frames = Int[np.ndarray, "T Y X 3"]

_logger = logging.getLogger(__name__)
_ALL_ENCODERS = 18e9  # bytes: umT5 in bfloat16, CLIP, and a VAE with its activations
_TEXTS_AT_ONCE = 64  # which share one pass of a streamed encoder's weights


class Encoders:
    """Loads each encoder when it is first used, and holds it until this object goes."""

    def __init__(self, *, reserved: float = 0, exact: bool = False) -> None:
        """The text encoder streams unless all the encoders fit the GPU beside so many `reserved` bytes.

        With `exact`, everything is computed in full float32, as it always is on a CPU.
        """
        self.is_exact, self._reserved = exact, reserved
        self._loaded: dict[tuple[str, ...], Any] = {}
        self._tried: set[tuple[tuple[int, ...], str]] = set()

    def encode_video(self, vae: Vae, frames: Frames) -> Float[np.ndarray, "t y x C"]:
        """Returns the mean of the VAE's posterior for these frames, normalised as the transformer takes it."""
        return _finite(self._vae(vae, "float32").encode(frames[None]), vae)[0]

    def encode_given_frames(self, vae: Vae, images: Frames, frames: int) -> Float[np.ndarray, "t y x C"]:
        """Encodes a grey video of so many frames, which starts with the first image and ends with any second."""
        video = np.zeros((1, frames, *images.shape[1:]), np.float32)  # This grey lies between two bytes.
        video[0, [0, -1][: len(images)]] = images / np.float32(127.5) - 1
        return _finite(self._vae(vae, "float32").encode(video), vae)[0]

    def encode_images(self, encoder: ImageEncoder, images: Frames) -> Float[np.ndarray, "M W"]:
        """Returns the image encoder's tokens of each image in turn."""
        model = self._load(encoder, "float32", lambda: Clip(encoder, "float32"))
        return np.concatenate(_finite(model(images), encoder))

    def encode_texts(self, encoder: TextEncoder, texts: Sequence[str]) -> Iterator[Float[np.ndarray, "tokens W"]]:
        """Yields the text encoder's output for each text, unpadded. Like Wan, a GPU computes it in bfloat16."""
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            dtype = self._fast("bfloat16")
            model = self._load(encoder, dtype, lambda dtype=dtype: T5(encoder, dtype, stream=not self._has_room))  # type: ignore[misc]
            yield from (_finite(x, encoder)[:count] for x, count in model.encode(texts[first : first + _TEXTS_AT_ONCE]))

    def decode_video(self, vae: Vae, latents: Float[np.ndarray, "t y x C"], dtype: str) -> Frames:
        """Returns uint8 frames. A GPU computes them in `dtype`, and each chunk leaves it while the next is decoded."""
        step, side, _ = vae.stride
        frames = np.empty((len(latents), step, side * latents.shape[1], side * latents.shape[2], 3), np.uint8)
        chunks = self._vae(vae, self._fast(dtype)).decoded_chunks(latents[None])
        for number, (chunk, is_finite) in enumerate(prefetch(jax.device_get, map(_to_bytes, chunks), ahead=2)):
            if not is_finite:
                raise InputError(f"the frames that {vae.source} decoded are not finite")
            frames[number] = chunk
        return frames.reshape(-1, *frames.shape[2:])[step - 1 :]

    def try_decoding(self, vae: Vae, size: tuple[int, ...], dtype: str) -> None:
        """Decodes one blank latent frame of this height and width, which takes as much memory as a whole video."""
        if (size, dtype) not in self._tried:
            blank = np.zeros((1, 1, *size, vae.channels), np.float32)
            jax.block_until_ready(_to_bytes(next(self._vae(vae, self._fast(dtype)).decoded_chunks(blank))))
            self._tried.add((size, dtype))

    def make_room(self) -> None:
        """Lets the encoders go, unless they fit beside the reserved bytes. They load again when they are needed."""
        if _gpu_bytes() and not self._has_room:
            self._loaded.clear()

    @property
    def _has_room(self) -> bool:
        return self._reserved + _ALL_ENCODERS < _gpu_bytes()

    def _fast(self, dtype: str) -> str:
        return dtype if _gpu_bytes() and not self.is_exact else "float32"

    def _vae(self, vae: Vae, dtype: str) -> WanVae:
        return self._load(vae, dtype, lambda: WanVae(vae, dtype, "highest" if self.is_exact else "default"))

    def _load[T](self, files: Vae | TextEncoder | ImageEncoder, dtype: str, load: Callable[[], T]) -> T:
        if (key := (files.key, files.source, dtype)) not in self._loaded:
            _logger.info("loading %s, in %s", files.folder, dtype)
            self._loaded[key] = load()
        return self._loaded[key]


def _gpu_bytes() -> float:
    """Returns what JAX may take of this process's GPU, or 0 on a CPU."""
    device = jax.local_devices()[0]
    return 0 if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit", 1)


@jax.jit
def _to_bytes(frames: Float[Array, "1 T Y X 3"]) -> tuple[Int[Array, "T Y X 3"], Bool[Array, ""]]:
    return jnp.rint((frames[0] + 1) * 127.5).astype(jnp.uint8), jnp.isfinite(frames).all()


def _finite(result: Array, files: Vae | TextEncoder | ImageEncoder) -> np.ndarray:
    if not np.isfinite(values := np.asarray(result)).all():
        raise InputError(f"the output of {files.source} is not finite")
    return values

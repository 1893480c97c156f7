"""Encodes the frames that an image-to-video model is given, and turns them into its conditions.

Training takes them from each clip's own ends, and sampling from the user's images. Both come through here.
"""

import hashlib
from pathlib import Path

import numpy as np

from pallas_kernels.shapes import Float, Int
from sparsereel.data.prepared import arrays
from sparsereel.digests import digest
from sparsereel.encoders.folders import ImageEncoder, Vae
from sparsereel.encoders.running import Encoders

type Images = Int[np.ndarray, "images Y X 3"]  # the first frame, and then any last one


def store_latents(images: Images, frames: int, folder: Path, vae: Vae, encoders: Encoders) -> Path:
    """Returns the file with the latents of a video of so many frames, which is grey but for these images."""
    array = _file(images, folder, frames, vae.digest)
    if not arrays.intact_length(array):
        arrays.write_array(array, encoders.encode_given_frames(vae, images, frames))
    return array


def store_tokens(images: Images, folder: Path, encoder: ImageEncoder, encoders: Encoders) -> Path:
    """Returns the file with the image encoder's tokens of these images."""
    array = _file(images, folder, encoder.digest)
    if not arrays.intact_length(array):
        arrays.write_array(array, encoders.encode_images(encoder, images))
    return array


def with_mask(latents: Float[np.ndarray, "t y x C"], images: int, stride: int) -> Float[np.ndarray, "t y x channels"]:
    """Puts a mask before these latents, with a channel for each of the `stride` frames that a latent frame holds.

    It is 1 for a frame that is given. The first latent frame holds the first frame alone, so all its channels are 1.
    """
    mask = np.zeros((*latents.shape[:-1], stride), latents.dtype)
    mask[0] = 1
    if images == 2:
        mask[-1, ..., -1] = 1
    return np.concatenate([mask, latents], axis=-1)


def _file(images: Images, folder: Path, *inputs: object) -> Path:
    return folder / f"{digest(hashlib.sha256(images.tobytes()).hexdigest(), images.shape, *inputs)}{arrays.SUFFIX}"

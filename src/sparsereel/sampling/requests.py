"""Checks what is asked of one video, its prompt and any images, and encodes that as the model's conditions."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsereel.conditions import FIRST_FRAME, GIVEN_FRAMES, IMAGE_TOKENS, Conditions
from sparsereel.config.run import RunConfig
from sparsereel.data import given_frames
from sparsereel.data.buckets import Buckets
from sparsereel.data.config import GIVEN_FRAMES_BY_COUNT
from sparsereel.data.prepared.arrays import open_array
from sparsereel.data.prepared.holding import Held, hold
from sparsereel.data.texts import Texts
from sparsereel.data.video.media_files import is_still
from sparsereel.data.video.reader import read_clip, survey
from sparsereel.encoders.folders import ImageEncoder, Vae
from sparsereel.encoders.worker import Worker
from sparsereel.errors import InputError
from sparsereel.files import cache_root

_NEEDS = {"none": "no image", "first": "an image", "first_last": "an image and a last image"}


class Request(NamedTuple):
    """Describes one video to sample."""

    prompt: str
    config: RunConfig
    images: tuple[Path, ...] = ()  # its first frame, and then any last one

    def pixels(self) -> given_frames.Images:
        """Returns the images, upright, scaled to cover the video's size and cropped at the centre."""
        height, width = self.config.data.height, self.config.data.width
        return np.concatenate([read_clip(image, frames=1, fps=1, height=height, width=width) for image in self.images])


def checked_request(
    prompt: str, config: RunConfig, image: str | Path | None, last_image: str | Path | None, *, keeps_size: bool
) -> Request:
    """Returns the request, if the model takes these images and they can be read.

    The video takes the shape of the bucket that is nearest to its image, as a clip would, unless it `keeps_size`.
    """
    images = tuple(Path(file).expanduser() for file in (image, last_image) if file is not None)
    choices = config.model.given_frames
    if image is None and last_image is not None:
        raise InputError("a last image needs an image for the first frame too")
    if (given := GIVEN_FRAMES_BY_COUNT[len(images)]) not in choices:
        name = config.model.pretrained or "this model"
        raise InputError(
            f"{name} takes {', or '.join(_NEEDS[choice] for choice in choices)}, and was given {_NEEDS[given]}"
        )
    if not images:
        return Request(prompt, config)
    if config.data.frames == 1:
        raise InputError("with data.frames=1 the video would be the image alone")
    for file in images:
        if not file.is_file():
            raise InputError(f"there is no image file at {file}")
        if not is_still(file):
            raise InputError(f"{file} is not a still image")
    first, *_ = (survey(file, fps=1) for file in images)
    if not keeps_size:
        height, width = Buckets(config.data, config.model.latent_stride).shape(first.height, first.width)
        config = config.changed({"data.height": height, "data.width": width})
    return Request(prompt, config, images)


class EncodedRequests:
    """Encodes requests' texts and images into the cache, and reads them back as conditions."""

    def __init__(self, config: RunConfig) -> None:
        self._model, self._data = config.model, config.encoded_data
        self._texts = Texts(config.model.text_length, config.model.vocabulary)
        self._latents: dict[Request, Path] = {}
        self._tokens: dict[Request, Path] = {}
        self._holds: list[Held] = []

    def add(self, requests: Sequence[Request], worker: Worker | None = None, *, use_gpu: bool = True) -> None:
        """Runs each encoder in turn on what is not cached yet, in the given worker or else in one of its own."""
        with_images = [request for request in requests if request.images]
        with contextlib.nullcontext(worker) if worker else Worker(use_gpu=use_gpu) as running:
            texts = [text for request in requests for text in (request.prompt, request.config.sampler.negative_prompt)]
            self._texts.add(texts, self._data.text_encoder, use_gpu=use_gpu, worker=running)
            if with_images:
                self._add_images(with_images, running)

    def _add_images(self, requests: list[Request], worker: Worker) -> None:
        folder, vae = cache_root() / "images", Vae(self._data.vae)
        if self._model.image_dim:
            encoder = ImageEncoder(self._data.image_encoder)
            for request in requests:
                self._tokens[request] = given_frames.store_tokens(request.pixels(), folder, encoder, worker)
        for request in requests:
            frames = 1 if self._model.pins_first_frame else request.config.data.frames
            self._latents[request] = given_frames.store_latents(request.pixels(), frames, folder, vae, worker)
        self._holds = hold([*self._latents.values(), *self._tokens.values()], copy_excess=False)

    def conditions(self, request: Request) -> tuple[Conditions, Conditions]:
        """Returns the conditions of the two branches of guidance, which differ only in their text."""
        per_sample, per_token = {}, {}
        if request.images:
            source = str(request.images[0])
            latents = open_array(self._latents[request], source)
            if self._model.pins_first_frame:
                per_sample[FIRST_FRAME] = latents[None]
            else:
                masked = given_frames.with_mask(latents, len(request.images), self._model.latent_stride[0])
                per_token[GIVEN_FRAMES] = masked[None]
            if self._model.image_dim:
                per_sample[IMAGE_TOKENS] = open_array(self._tokens[request], source)[None]
        wanted, negative = (
            Conditions({"text": self._texts[text][None], **per_sample}, per_token)
            for text in (request.prompt, request.config.sampler.negative_prompt)
        )
        return wanted, negative

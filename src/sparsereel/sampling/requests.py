"""Checks what is asked of one video, its prompt and any images or clip, and encodes that as the model's conditions."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sparsereel.conditions import FIRST_FRAME, GIVEN_FRAMES, IMAGE_TOKENS, Conditions
from sparsereel.config.run import RunConfig
from sparsereel.data import given_frames
from sparsereel.data.buckets import Buckets, Size
from sparsereel.data.config import GIVEN_FRAMES_BY_COUNT
from sparsereel.data.prepared.arrays import open_array
from sparsereel.data.prepared.holding import Held, hold
from sparsereel.data.texts import Texts
from sparsereel.data.video.media_files import is_still
from sparsereel.data.video.reader import read_clip, survey
from sparsereel.diffusion.sampler import FROM_NOISE, Start
from sparsereel.encoders.folders import ImageEncoder, Vae
from sparsereel.encoders.running import Encoders
from sparsereel.errors import InputError, no_effect
from sparsereel.files import cache_root
from sparsereel.geometry.token_order import to_tokens
from sparsereel.model.wan.lora_source import LoraSource

_STRENGTH = 0.6
_NEEDS = {"none": "no image", "first": "an image", "first_last": "an image and a last image"}


class Request(NamedTuple):
    """Describes one video to sample."""

    prompt: str
    config: RunConfig
    images: tuple[Path, ...] = ()  # its first frame, and then any last one
    video: Path | None = None  # a clip to start from
    strength: float = 1  # the share of the steps that is taken from it
    step: int | None = None  # of the run's save, or None for the newest
    loras: tuple[LoraSource, ...] = ()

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


def from_video(request: Request, video: str | Path | None, strength: float | None, given: Collection[str]) -> Request:
    """Returns the request to start from any clip, at the clip's shape and length unless their keys are `given`."""
    if video is None and strength is not None:
        raise no_effect("a strength", "it says how far to move from a video, and none was given")
    if video is None:
        return request
    file, config, strength = Path(video).expanduser(), request.config, _STRENGTH if strength is None else strength
    if not 0 < strength <= 1:
        raise InputError(f"the strength must lie in (0, 1], not {strength}")
    if not file.exists():
        raise InputError(f"there is no video at {file}")
    data, model = config.data, config.model
    found, changes = survey(file, data.fps, data.frames), {}
    if "data.frames" not in given:
        unit, spare = model.latent_stride[0] * model.patch[0], model.latent_stride[0] - 1
        changes["data.frames"] = max((min(found.frames, data.frames) + spare) // unit, 1) * unit - spare
    if model.takes_latents and not (request.images or {"data.height", "data.width"} & set(given)):
        shape = Buckets(data, model.latent_stride).shape(found.height, found.width)
        changes |= dict(zip(("data.height", "data.width"), shape, strict=True))
    return request._replace(config=config.changed(changes), video=file, strength=strength)


class EncodedRequests:
    """Encodes requests' texts and images into the cache, and reads them back as conditions."""

    def __init__(self, config: RunConfig, encoders: Encoders) -> None:
        self._model, self._data, self._encoders = config.model, config.encoded_data, encoders
        self._texts = Texts(config.model.text_length, config.model.vocabulary)
        self._latents: dict[Request, Path] = {}
        self._tokens: dict[Request, Path] = {}
        self._starts: dict[tuple[Path, Size, float], np.ndarray] = {}
        self._holds: list[Held] = []

    def add_texts(self, requests: Sequence[Request]) -> None:
        """Runs the text encoder on the prompts that are not cached yet."""
        texts = [text for request in requests for text in (request.prompt, request.config.sampler.negative_prompt)]
        self._texts.add(texts, self._data.text_encoder, self._encoders)

    def add_pictures(self, requests: Sequence[Request]) -> None:
        """Encodes any clips to start from, and any images that are not cached yet."""
        encoders = self._encoders
        folder = cache_root() / ("float32-images" if encoders.is_exact else "images")  # a GPU encodes in TF32
        vae, encoder = functools.cache(Vae), functools.cache(ImageEncoder)
        for request in requests:
            if (key := _clip_of(request)) and key not in self._starts:
                clip = read_clip(key[0], **key[1]._asdict(), fps=key[2])
                is_latent = self._model.takes_latents
                self._starts[key] = encoders.encode_video(vae(self._data.vae), clip) if is_latent else clip / 127.5 - 1
            if not request.images:
                continue
            pixels, frames = request.pixels(), 1 if self._model.pins_first_frame else request.config.data.frames
            self._latents[request] = given_frames.store_latents(pixels, frames, folder, vae(self._data.vae), encoders)
            if self._model.image_dim:
                self._tokens[request] = given_frames.store_tokens(
                    pixels, folder, encoder(self._data.image_encoder), encoders
                )
        self._holds = hold([*self._latents.values(), *self._tokens.values()], copy_excess=False)

    def start(self, request: Request) -> Start:
        if not (key := _clip_of(request)):
            return FROM_NOISE
        return Start(to_tokens(jnp.float32(self._starts[key][None]), self._model.patch), request.strength)

    def conditions(self, request: Request, *, is_blank: bool = False) -> tuple[Conditions, Conditions]:
        """Returns the conditions of the two branches of guidance. They differ in their text, unless that `is_blank`."""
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
        like = request.config.condition_shapes(1).per_sample["text"]
        blank = np.zeros(like.shape, like.dtype)
        wanted, negative = (
            Conditions({"text": blank if is_blank else self._texts[text][None], **per_sample}, per_token)
            for text in (request.prompt, request.config.sampler.negative_prompt)
        )
        return wanted, negative


def _clip_of(request: Request) -> tuple[Path, Size, float] | None:
    """Returns any clip that the request starts from, with the size and the rate at which it is read."""
    return (request.video, Size.of(request.config.data), request.config.data.fps) if request.video else None

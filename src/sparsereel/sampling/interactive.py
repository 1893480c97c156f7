"""Samples from Python: one video with `sample`, or many from a model that stays loaded with `Sampler`."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageOps

from sparsereel.config.effects import require_effect
from sparsereel.config.pretrained import with_defaults_of
from sparsereel.config.run import RunConfig
from sparsereel.encoders.worker import Worker
from sparsereel.errors import InputError
from sparsereel.model.wan.lora_source import LoraSource
from sparsereel.parallel.processes import leader_first
from sparsereel.runs.datasets import check_encoders
from sparsereel.runs.exports.predictor_file import pattern_settings
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.loading import as_asked, for_pretrained
from sparsereel.sampling.model import SampledModel
from sparsereel.sampling.requests import EncodedRequests, Request, checked_request
from sparsereel.sampling.videos import Frames, denoised, sample_videos, to_frames, vae_of

type Picture = str | Path | Image.Image | np.ndarray | None  # a file, an image of Pillow's, or uint8 [Y, X, 3]
type Loras = Sequence[tuple[str | Path, float] | tuple[str | Path, float, str]]


def sample(
    workdir: str | Path | None,
    prompt: str,
    *,
    seed: int | None = None,
    config: RunConfig | None = None,
    step: int | None = None,
    loras: Loras = (),
    image: Picture = None,
    last_image: Picture = None,
) -> Frames:
    """Returns uint8 frames from a run's newest checkpoint or, with no `workdir`, from `model.pretrained`.

    For a run, `config` may change the sampler, shift, size, attention, mesh or offload.
    `seed` chooses the noise, and is the config's by default. `step` chooses another of the run's saves. Each of `loras`
    is a LoRA file, its strength and, if its name does not say, its expert: "high", "low" or "both". `image` and
    `last_image` are the video's first and last frames, for a model that takes them.
    """
    videos: dict[int, Frames] = {}
    with _requesting(workdir, _config_of(workdir, config), prompt, seed, (image, last_image)) as request:
        sample_videos(workdir, [request], videos.__setitem__, decodes=True, step=step, loras=_sources(loras))
    return videos[0]


class Sampler:
    """Samples many videos from one model, as in a notebook. The arguments are those of `sample`.

    The first video loads the weights and the encoders, which then stay. Later prompts, images and LoRAs compile nothing
    unless the video's size changes. Leaving a `with` block, or `close`, ends the encoders' process.
    """

    def __init__(
        self,
        workdir: str | Path | None = None,
        *,
        config: RunConfig | None = None,
        step: int | None = None,
        loras: Loras = (),
    ) -> None:
        self.config = _config_of(workdir, config)
        self._workdir, self._loras = workdir, loras
        self._model = SampledModel(workdir, self.config, step, _sources(loras), is_reused=True)
        check_encoders(self.config)
        self._vae, self._worker = vae_of(self.config), Worker(keeps_models=True)

    def __call__(
        self,
        prompt: str,
        *,
        seed: int | None = None,
        loras: Loras | None = None,
        image: Picture = None,
        last_image: Picture = None,
    ) -> Frames:
        """Returns uint8 frames. `loras` take the place of the sampler's own, and any change merges them anew."""
        encoded = EncodedRequests(self.config)
        try:
            with _requesting(self._workdir, self.config, prompt, seed, (image, last_image)) as request:
                self._model.use_loras(_sources(self._loras if loras is None else loras))
                with leader_first():
                    encoded.add([request], self._worker)
            if self._vae:
                self._worker.load(self._vae)  # so that the text encoder leaves the GPU
            return to_frames(denoised(self._model, request, encoded), self._vae, self._worker)
        except KeyboardInterrupt:
            self.close()  # or the next call could read the reply to this one
            raise

    def close(self) -> None:
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _config_of(workdir: str | Path | None, config: RunConfig | None) -> RunConfig:
    if workdir is not None:
        run = Workdir(workdir)
        trained = run.first_run.read_config()
        config = with_defaults_of(trained, config or run.read_config_for_inference())
        before, now = trained.settings, config.settings
        changed = [key for key in now if now[key] != before.get(key)]
        if config.predicts:
            require_effect([key for key in changed if key.startswith("sparsity.")], "sample", config)
        return as_asked(config, changed)
    if config is None:
        raise InputError("sampling needs a work directory, or a config with model.pretrained")
    # A predictor file gives the keys of its pattern that the config leaves at their defaults.
    defaults, now = RunConfig().settings, config.settings
    stored = pattern_settings(dataclasses.asdict(config))
    return for_pretrained(config.changed({key: value for key, value in stored.items() if now[key] == defaults[key]}))


def _sources(loras: Loras) -> list[LoraSource]:
    return [LoraSource(*lora) for lora in loras]


@contextlib.contextmanager
def _requesting(
    workdir: str | Path | None, config: RunConfig, prompt: str, seed: int | None, pictures: tuple[Picture, Picture]
) -> Iterator[Request]:
    """Yields the request. An image in memory goes through a file, so that it is fitted exactly as a file is."""
    trained = config if workdir is None else Workdir(workdir).first_run.read_config()
    has_own_size = (config.data.height, config.data.width) != (trained.data.height, trained.data.width)
    config = config if seed is None else config.changed({"seed": seed})
    with tempfile.TemporaryDirectory() as folder:
        first, last = (_as_file(picture, Path(folder, f"{number}.png")) for number, picture in enumerate(pictures))
        yield checked_request(prompt, config, first, last, keeps_size=has_own_size)


def _as_file(picture: Picture, spare: Path) -> str | Path | None:
    if picture is None or isinstance(picture, str | Path):
        return picture
    if isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
            raise InputError(f"an image must be uint8 of shape [height, width, 3], not {picture.dtype} {picture.shape}")
        picture = Image.fromarray(picture)
    upright = ImageOps.exif_transpose(picture)
    (upright.convert("RGB") if upright.mode == "CMYK" else upright).save(spare)
    return spare

"""Takes prompts all the way to frames, with a model that stays loaded: it encodes, denoises and decodes."""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import jax
import numpy as np
from PIL import Image, ImageOps

from pallas_kernels.shapes import Float
from sparsereel.config.effects import require_effect
from sparsereel.config.pretrained import with_defaults_of
from sparsereel.config.run import RunConfig
from sparsereel.data.buckets import Size
from sparsereel.encoders.running import Encoders, Frames
from sparsereel.errors import InputError
from sparsereel.model.wan.lora_source import LoraSource
from sparsereel.parallel.processes import barrier, is_leader, leader_first
from sparsereel.planning.exhaustion import explaining_exhaustion
from sparsereel.planning.resources import needs
from sparsereel.runs.datasets import check_encoders
from sparsereel.runs.exports.predictor_file import pattern_settings
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.denoising import compile_blocks, generate, random_noise, to_frames, try_decoding, vae_of
from sparsereel.sampling.loading import as_asked, attention_settings, for_pretrained
from sparsereel.sampling.model import SampledModel
from sparsereel.sampling.requests import EncodedRequests, Request, checked_request, from_video

type Picture = str | Path | Image.Image | np.ndarray | None  # a file, an image of Pillow's, or uint8 [Y, X, 3]
type Loras = Sequence[tuple[str | Path, float] | tuple[str | Path, float, str] | LoraSource]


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
    sampler = Sampler(workdir, config=config, step=step, loras=loras, is_reused=False)
    return sampler(prompt, seed=seed, image=image, last_image=last_image)


class Sampler:
    """Samples many videos from one model, as in a notebook. The arguments are those of `sample`.

    The first video loads the weights and the encoders, which then stay. Leaving a `with` block, or `close`, lets the
    encoders go.
    """

    def __init__(
        self,
        workdir: str | Path | None = None,
        *,
        config: RunConfig | None = None,
        step: int | None = None,
        loras: Loras = (),
        is_reused: bool = True,
        is_resolved: bool = False,
    ) -> None:
        """If it `is_reused`, an idle expert waits in host memory. A config that `is_resolved` is taken as it is."""
        self.config = config if config and is_resolved else _config_of(workdir, config)
        self._workdir, self._step, self._loras = workdir, step, loras
        self._model = SampledModel(workdir, self.config, step, _sources(loras), is_reused=is_reused)
        self._has_started = False
        check_encoders(self.config)
        self._encoders = Encoders(reserved=needs(self.config, training=False).device)

    def __call__(
        self,
        prompt: str,
        *,
        seed: int | None = None,
        negative_prompt: str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        size: tuple[int, int, int] | None = None,
        attention: str | float | None = None,
        loras: Loras | None = None,
        image: Picture = None,
        last_image: Picture = None,
        video: str | Path | None = None,
        strength: float | None = None,
    ) -> Frames:
        """Returns uint8 frames. Whatever is left out is as in the sampler's config.

        Args:
          size: The frames, height and width. A new one compiles the model again.
          attention: "dense", "learned" or a density. Dense and sparse attention compile once each, and so do guidance
            and a guidance of 1.
          loras: These take the place of the sampler's own, and any change merges them anew.
          video: A clip to start from, in the place of pure noise.
          strength: The share of the steps that is taken from that clip, by default 0.6. At 1 nothing of it is left.
        """
        chosen = {"seed": seed, "sampler.negative_prompt": negative_prompt, "sampler.steps": steps}
        changes: dict[str, object] = chosen | {"sampler.guidance": guidance}  # type: ignore[assignment]
        if size is not None and len(size) != 3:
            raise InputError(f"size must be (frames, height, width), not {size}")
        changes |= {} if size is None else Size(*size).settings
        changes |= {} if attention is None else attention_settings(attention)
        changes = {key: value for key, value in changes.items() if value is not None}
        config = self.config.changed(({} if attention is None else {"sampler.attention": "auto"}) | changes)
        require_effect(changes, "sample", config)
        trained = (self.config if self._workdir is None else Workdir(self._workdir).first_run.read_config()).settings
        given = {*changes, *(key for key in Size.of(config.data).settings if config.settings[key] != trained[key])}
        frames: dict[int, Frames] = {}
        with tempfile.TemporaryDirectory() as folder:
            # An image in memory goes through a file, so that it is fitted exactly as a file is.
            images = [_as_file(picture, Path(folder, f"{n}.png")) for n, picture in enumerate((image, last_image))]
            keeps_size = bool(given & {"data.height", "data.width"})
            request = checked_request(prompt, as_asked(config, changes), images[0], images[1], keeps_size=keeps_size)
            request = request._replace(step=self._step, loras=_sources(self._loras if loras is None else loras))
            self.sample_all([from_video(request, video, strength, given)], frames.__setitem__)
        return frames[0]

    def sample_all(self, requests: Sequence[Request], save: Callable[[int, Frames], object] | None) -> None:
        """Samples each request, and calls any `save` with its number and frames while the next one is denoised."""
        with ThreadPoolExecutor(1) as writer:
            saving: Future[object] | None = None
            try:
                for number, video in enumerate(self.denoised(requests, decodes=save is not None)):
                    if save is not None:
                        with self._explaining_exhaustion(requests[number]):
                            frames = to_frames(video, requests[number].config, self._encoders)
                        last, saving = saving, None
                        if last:
                            last.result()
                        saving = writer.submit(save, number, frames)
                    barrier()
            finally:
                if saving:  # A finished video is kept, whatever happens to the next.
                    saving.result()
        barrier()

    def denoised(self, requests: Sequence[Request], *, decodes: bool = False) -> Iterator[Float[np.ndarray, "t y x C"]]:
        """Yields each request's latents. If it then `decodes` them, it first makes sure that it can."""
        encoded = self._start(requests, decodes=decodes)
        for request in requests:
            config, network = request.config, self._model.first_network(request.config)
            self._model.use(request.step, request.loras)
            with self._explaining_exhaustion(request):
                load, noise = functools.partial(self._model.load, config), random_noise(network, config.seed)
                start = encoded.start(request)
                video = generate(config, load, *encoded.conditions(request), noise, start=start, progress=is_leader())
            yield video

    def close(self) -> None:
        self._encoders = Encoders(reserved=needs(self.config, training=False).device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, requests: Sequence[Request], *, decodes: bool) -> EncodedRequests:
        """Checks and encodes the requests. The encoders load and compile on other threads, while the model does."""
        first, encoded = requests[0], EncodedRequests(self.config, self._encoders)
        network, *_ = (self._model.first_network(request.config) for request in requests)
        for step, loras in reversed(dict.fromkeys((request.step, request.loras) for request in requests)):
            self._model.use(step, loras)
        if decodes:
            vae_of(self.config)
        with self._explaining_exhaustion(first), ThreadPoolExecutor(2) as threads:
            with leader_first():
                encoded.add_pictures(requests)
                if any(request.images or request.video for request in requests):
                    self._encoders.make_room()
                texts = threads.submit(encoded.add_texts, requests)
                if jax.process_count() > 1:  # They may share a cache, which the leader fills.
                    texts.result()
            largest = max((own.config for own in requests), key=lambda config: math.prod(config.latent_size[1:]))
            decoding = threads.submit(try_decoding, largest, self._encoders) if decodes else texts
            load = functools.partial(self._model.load, first.config, network.config.model.expert)
            if first.config.mesh.size == 1 and not (first.config.offload.active or self._has_started):
                compile_blocks(*load(), encoded.conditions(first, is_blank=True)[0])
            load()
            self._has_started = True
            texts.result()
            decoding.result()
        barrier()  # reading the weights can take one process far longer than a first collective would wait
        return encoded

    def _explaining_exhaustion(self, request: Request) -> contextlib.AbstractContextManager[None]:
        network = self._model.first_network(request.config)
        return explaining_exhaustion(network.config, network.mesh, training=False)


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


def _sources(loras: Loras) -> tuple[LoraSource, ...]:
    return tuple(LoraSource(*lora) for lora in loras)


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

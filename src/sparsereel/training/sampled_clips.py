"""Makes a run's clips from `data.prompts`, by sampling the model that it starts from with dense attention.

The results go straight into a prepared folder, so latents are never decoded and encoded again.
"""

import dataclasses
import logging
from pathlib import Path

from sparsereel.config.run import RunConfig
from sparsereel.data.buckets import Size
from sparsereel.data.captions.prompts import Prompt, read_prompts
from sparsereel.data.prepared import arrays, stores
from sparsereel.data.prepared.destination import check_destination
from sparsereel.data.prepared.index import (
    CLIPS,
    Clip,
    Prepared,
    Window,
    frame_settings,
    is_prepared,
    read_stored,
    write_index,
)
from sparsereel.data.prepared.preparation import encoding_of
from sparsereel.digests import digest
from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.encoders.running import Encoders
from sparsereel.errors import InputError
from sparsereel.parallel.processes import barrier, decided_by_leader, is_leader, leader_first
from sparsereel.progress_bars import progress_bar
from sparsereel.runs.datasets import check_encoders
from sparsereel.runs.experts import sampling_sources
from sparsereel.runs.starting_weights import starting_digest
from sparsereel.sampling.denoising import to_frames
from sparsereel.sampling.loading import for_pretrained
from sparsereel.sampling.requests import Request
from sparsereel.sampling.sampler import Sampler
from sparsereel.training.measuring.error_report import CALIBRATION_BATCHES

_logger = logging.getLogger(__name__)


def sample_clips(config: RunConfig, folder: Path, *, is_in_use: bool) -> None:
    """Samples the videos that `folder` lacks, and makes it a prepared folder.

    If the folder `is_in_use` by a run that has saved, they must be the videos that it lists.
    """
    if config.encoded_data.given_count:
        raise InputError(
            "an image-to-video model takes its images from clips, so it needs data.videos, not data.prompts"
        )
    check_encoders(config)
    teacher = for_pretrained(config.for_teacher.changed({"predictor.init_from": ""}))
    prompts = read_prompts(config.data.prompts)
    requests = [_request(teacher, prompt, number) for number, prompt in enumerate(prompts)]
    with leader_first():
        check_destination(folder)
        prepared = _planned(teacher, requests, folder, len(requests) if _reads_videos(config) else CALIBRATION_BATCHES)
    clips = prepared.clips
    if (
        is_in_use
        and is_prepared(folder)
        and [own.content for own in read_stored(folder).clips] != [own.content for own in clips]
    ):
        raise InputError(
            f"cannot resume on {folder}, which was sampled from other prompts or weights, or under other `sampler` "
            "settings. Give the earlier ones, or name that folder in data.videos, in the place of data.prompts"
        )
    own = [number for number, clip in enumerate(clips) if clip.array.name.startswith(clip.content)]
    missing = decided_by_leader(lambda: [number for number in own if not arrays.intact_length(clips[number].array)])
    if missing:
        _logger.info("sampling %d of the %d prompts, with dense attention, into %s", len(missing), len(clips), folder)
        _sample(teacher, {clips[number].array: requests[number] for number in missing})
    if is_leader():
        write_index(folder, prepared)
    barrier()


def _reads_videos(config: RunConfig) -> bool:
    return any(own.built_objective.reads_videos for _, own in sampling_sources(None, config).values())


def _request(teacher: RunConfig, prompt: Prompt, number: int) -> Request:
    """Returns a prompt's request, with noise of its own."""
    if prompt.image or prompt.last_image or "data.fps" in prompt.settings:
        raise InputError(f"data.prompts takes no images or frame rates, and {prompt.text!r:.60} has one")
    return Request(prompt.text, teacher.changed({"seed": (teacher.seed + number) % 2**32, **prompt.settings}))


def _planned(teacher: RunConfig, requests: list[Request], folder: Path, videos: int) -> Prepared:
    """Returns the folder's index, and stores its captions. A video's array is named by all that it depends on.

    Only so many prompts get `videos` of their own, and the others borrow those.
    """
    data, texts, digests = teacher.encoded_data, dict[str, Path](), {}
    if data.vae:
        digests[Vae.key] = Vae(data.vae).digest
    if data.text_encoder:
        encoder, captions = TextEncoder(data.text_encoder), dict.fromkeys(["", *(own.prompt for own in requests)])
        digests[encoder.key] = encoder.digest
        texts = stores.store_captions(captions, folder / CLIPS, encoder, Encoders())
    sources = [own for _, own in sampling_sources(None, teacher).values()]
    weights = [starting_digest(own) for own in sources]
    clips: list[Clip] = []
    for number, (prompt, own, *_) in enumerate(requests):
        size, sampler = Size.of(own.data), dataclasses.asdict(own.sampler_in_effect)
        name = digest(weights, digests, prompt, own.seed, size, own.flow.shift, own.model.boundary, sampler)
        window = Window(0, folder / CLIPS / f"{name}{arrays.SUFFIX}")
        if number >= videos:
            window, size = clips[number % videos].windows[0], clips[number % videos].bucket or size
        clips.append(Clip(f"prompt {number + 1}", name, prompt, size.frames, (window,), size, texts.get(prompt)))
    return Prepared(clips, encoding_of(data), digests, texts.get(""), frame_settings(data, latents=bool(data.vae)))


def _sample(teacher: RunConfig, requests: dict[Path, Request]) -> None:
    sampler = Sampler(config=teacher, is_reused=len(requests) > 1, is_resolved=True)
    files = progress_bar(requests, desc="sampling clips", unit="clip", is_shown=is_leader())
    for array, video in zip(files, sampler.denoised(list(requests.values())), strict=True):
        if is_leader():
            arrays.write_array(array, video if teacher.model.takes_latents else to_frames(video, teacher, Encoders()))
        barrier()

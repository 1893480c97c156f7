"""Decodes and encodes a folder of clips once, into a prepared folder. Preparing again redoes only what changed."""

import collections
import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tqdm.contrib.logging import logging_redirect_tqdm

from sparsereel.data import given_frames
from sparsereel.data.buckets import Buckets
from sparsereel.data.captions.sources import Source, find_sources
from sparsereel.data.config import DataConfig
from sparsereel.data.prepared import arrays, stores
from sparsereel.data.prepared.destination import check_destination, has_lost_index, remove_stale
from sparsereel.data.prepared.holding import hold
from sparsereel.data.prepared.index import (
    CLIPS,
    INDEX,
    Clip,
    Encoding,
    Prepared,
    Window,
    frame_settings,
    is_prepared,
    write_index,
)
from sparsereel.data.prepared.leases import leased
from sparsereel.data.prepared.loading import open_prepared
from sparsereel.data.prepared.manifest import write_manifest
from sparsereel.data.split import held_out_paths
from sparsereel.data.video.unusable import UnusableClipError
from sparsereel.digests import digest
from sparsereel.encoders.folders import ImageEncoder, TextEncoder, Vae
from sparsereel.encoders.running import Encoders
from sparsereel.errors import InputError
from sparsereel.files import cache_root
from sparsereel.prefetch import prefetch, read_ahead
from sparsereel.progress_bars import progress_bar

_logger = logging.getLogger(__name__)
_MOST_THREADS = 16
_MOST_SHOWN = 10


def prepare(videos: str | Path, out: str | Path, config: DataConfig) -> None:
    """Prepares every captioned clip of `videos` into `out`, whose `manifest.jsonl` says what became of each.

    With `config.vae` it stores latents, and with `config.text_encoder` that encoder's output for each caption. Arrays
    that are there already are verified, and any that are damaged are made again.
    """
    out = Path(out).expanduser()
    preparation = _Preparation(out, config)
    check_destination(out)
    result = preparation.run(Path(videos).expanduser())
    if held_out := held_out_paths(result.clips, config):
        names = ", ".join(held_out)
        _logger.info("data.validation_share=%g holds these out of training: %s", config.validation_share, names)
    remove_stale(out, {*result.arrays, *preparation.notes})


def load_clips(config: DataConfig) -> Prepared:
    """Returns the clips of `data.videos`, whose arrays stay readable while the result is kept.

    A raw folder is prepared into the cache first.
    """
    if not config.videos:
        raise InputError("data.videos is not set: name a folder of captioned clips")
    folder = Path(config.videos).expanduser().resolve()
    if is_prepared(folder):
        return open_prepared(folder, config)
    if has_lost_index(folder):
        raise InputError(f"{folder / INDEX} is damaged (it is blank): prepare again, which repairs it")
    # Stale arrays stay, since another run may still be reading them.
    result = _Preparation(cache_root() / "clips" / digest(str(folder)), config).run(folder)
    return result._replace(holds=(hold(result.arrays, copy_excess=True),))


def encoding_of(config: DataConfig) -> Encoding:
    """Returns the form of input that preparing with this config would give, without reading any weights."""
    encoding = Encoding(text_dim=TextEncoder(config.text_encoder).width if config.text_encoder else 0)
    if not config.vae:
        return encoding
    vae, image_dim = Vae(config.vae), ImageEncoder(config.image_encoder).width if config.image_encoder else 0
    return encoding._replace(
        channels=vae.channels, stride=vae.stride, given_count=config.given_count, image_dim=image_dim
    )


class _Preparation:
    """Prepares one folder of clips, and collects the reason for each clip that it skips."""

    def __init__(self, out: Path, config: DataConfig) -> None:
        config.require_size()
        self._out, self._config = out, config
        self._vae = Vae(config.vae) if config.vae else None
        self._text_encoder = TextEncoder(config.text_encoder) if config.text_encoder else None
        self._image_encoder = ImageEncoder(config.image_encoder) if config.image_encoder else None
        if (config.given_count and not config.vae) or (config.image_encoder and not config.given_count):
            raise InputError("data.image_encoder needs data.given_frames, which needs data.vae")
        self._reasons: dict[str, str] = {}
        self.notes: set[Path] = set()
        if self._vae:
            Buckets(config, self._vae.stride)  # a wrong size is refused before any download

    def run(self, videos: Path) -> Prepared:
        sources = find_sources(videos, require_captions=self._config.require_captions)
        encoders = self._vae, self._text_encoder, self._image_encoder
        digests = {encoder.key: encoder.digest for encoder in encoders if encoder}
        (self._out / CLIPS).mkdir(parents=True, exist_ok=True)
        with leased(self._out):  # or another preparation would take these arrays for stale
            result = self._store(videos, sources, digests)
        clips = result.clips
        for path, reason in self._reasons.items():
            _logger.warning("skipped %s: %s", path, reason)
        _logger.info("%d of %d clips are ready in %s", len(clips), len(sources), self._out)
        if self._vae:
            counts = collections.Counter(str(clip.bucket) for clip in clips).most_common()
            _logger.info("as frames x height x width: %s", ", ".join(f"{n} at {size}" for size, n in counts))
            windows = sum(len(clip.windows) for clip in clips)
            kept = "cover the clips" if self._config.windows == "all" else "hold only the start of each clip"
            _logger.info("%d windows %s", windows, kept)
        return result

    def _store(self, videos: Path, sources: list[Source], digests: dict[str, str]) -> Prepared:
        encoders = Encoders()
        with logging_redirect_tqdm():
            clips = list(self._store_videos(sources, encoders))
            if not clips:
                raise self._nothing_usable(videos, sources)
            if self._config.given_count:
                clips = self._store_given_frames(clips, encoders)
            texts = self._store_texts(["", *(clip.caption for clip in clips)], encoders)
        clips = [dataclasses.replace(clip, text=texts.get(clip.caption)) for clip in clips]
        settings = frame_settings(self._config, latents=bool(self._vae))
        result = Prepared(clips, encoding_of(self._config), digests, texts.get(""), settings)
        write_manifest(self._out, self._config, sources, clips, self._reasons)
        write_index(self._out, result)
        return result

    def _store_videos(self, sources: list[Source], encoders: Encoders) -> Iterator[Clip]:
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        with contextlib.closing(prefetch(self._decode, sources, ahead=threads)) as decoded:
            for source, result in zip(_progress(sources, "clip"), decoded, strict=True):
                if isinstance(result, str):
                    self._reasons[source.path] = result
                    continue
                try:
                    self._encode(result, encoders)
                except UnusableClipError as error:  # a later window is decoded only now
                    self._reasons[source.path] = error.reason
                    continue
                self.notes.add(result.notes)
                yield result.clip

    def _encode(self, decoded: stores.Decoded, encoders: Encoders) -> None:
        if self._vae:
            for array, pixels in read_ahead(decoded.unencoded):
                if not arrays.intact_length(array):
                    arrays.write_array(array, encoders.encode_video(self._vae, pixels))
                if self._config.given_count:
                    arrays.write_array(stores.ends_of(array), pixels[[0, -1]])

    def _store_given_frames(self, clips: list[Clip], encoders: Encoders) -> list[Clip]:
        """Returns the clips with each window's conditions."""
        assert self._vae is not None
        folder, windows = self._out / CLIPS, [(clip, window) for clip in clips for window in clip.windows]
        self.notes |= {stores.ends_of(window.array) for _, window in windows}

        def images(clip: Clip, window: Window) -> given_frames.Images:
            return arrays.open_array(stores.ends_of(window.array), clip.path)[: self._config.given_count]

        done = {}
        for clip, window in _progress(windows, "condition"):
            given = given_frames.store_latents(images(clip, window), clip.frames, folder, self._vae, encoders)
            done[window] = window._replace(given=given)
        if encoder := self._image_encoder:
            for clip, window in _progress(windows, "image"):
                tokens = given_frames.store_tokens(images(clip, window), folder, encoder, encoders)
                done[window] = done[window]._replace(image=tokens)
        return [dataclasses.replace(clip, windows=tuple(done[window] for window in clip.windows)) for clip in clips]

    def _decode(self, source: Source) -> stores.Decoded | str:
        """Returns the decoded clip, or the reason to skip it."""
        if source.problem:
            return source.problem
        try:
            if self._vae:
                return stores.decode_windows(source, self._out / CLIPS, self._config, self._vae)
            return stores.store_pixels(source, self._out / CLIPS, self._config)
        except UnusableClipError as error:
            return error.reason

    def _store_texts(self, captions: list[str], encoders: Encoders) -> dict[str, Path]:
        encoder = self._text_encoder
        if encoder is None:
            return {}
        return stores.store_captions(captions, self._out / CLIPS, encoder, encoders)

    def _nothing_usable(self, videos: Path, sources: list[Source]) -> InputError:
        if not is_prepared(self._out):  # a failed attempt leaves an earlier preparation whole
            write_manifest(self._out, self._config, sources, [], self._reasons)
        lines = [f"{path}: {reason}" for path, reason in self._reasons.items()]
        more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
        return InputError("\n  ".join([f"no usable clip in {videos}:", *lines[:_MOST_SHOWN], *more]))


def _progress[T](items: list[T], unit: str) -> Iterable[T]:
    return progress_bar(items, desc=f"preparing {unit}s", unit=unit)

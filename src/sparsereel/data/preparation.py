"""Decodes and encodes a folder of clips once, into a prepared folder. Preparing again redoes only what changed."""

import collections
import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sparsereel.data import prepared, stores
from sparsereel.data.buckets import Buckets
from sparsereel.data.config import DataConfig
from sparsereel.data.prefetch import prefetch
from sparsereel.data.prepared import CLIPS, INDEX, MANIFEST, Clip, Encoding, Prepared
from sparsereel.data.sources import Source, find_sources
from sparsereel.data.video_reader import UnusableClipError
from sparsereel.digests import digest
from sparsereel.encoders.folders import TextEncoder, Vae
from sparsereel.encoders.worker import Worker
from sparsereel.errors import InputError
from sparsereel.files import PARTIAL_PREFIX, cache_root, write_json_lines

_logger = logging.getLogger(__name__)
_STORED_NAME = re.compile(r"[0-9a-f]{32}\.(npy|json)")
_MOST_THREADS = 16
_MOST_SHOWN = 10


def prepare(videos: str | Path, out: str | Path, config: DataConfig) -> None:
    """Prepares every captioned clip of `videos` into `out`, whose `manifest.jsonl` says what became of each.

    With `config.vae` it stores latents, and with `config.text_encoder` that encoder's output for each caption.
    """
    out = Path(out).expanduser()
    (preparation := _Preparation(out, config)).run(Path(videos).expanduser())
    for stale in set((out / CLIPS).iterdir()) - preparation.in_use:
        if _STORED_NAME.fullmatch(stale.name):
            stale.unlink(missing_ok=True)


def load_clips(config: DataConfig) -> Prepared:
    """The clips of `data.videos`. A raw folder is prepared into the cache first."""
    if not config.videos:
        raise InputError("data.videos is not set: name a folder of captioned clips")
    folder = Path(config.videos).expanduser().resolve()
    if prepared.is_prepared(folder):
        return prepared.read_index(folder, config)
    # Stale arrays stay, since another run may still be reading them.
    return _Preparation(cache_root() / "clips" / digest(str(folder)), config).run(folder)


def encoding_of(config: DataConfig) -> Encoding:
    """What preparing would give. It reads no weights."""
    encoding = Encoding(text_dim=TextEncoder(config.text_encoder).width if config.text_encoder else 0)
    vae = config.vae and Vae(config.vae)
    return encoding._replace(channels=vae.channels, stride=vae.stride) if vae else encoding


class _Preparation:
    def __init__(self, out: Path, config: DataConfig) -> None:
        self._out, self._config = out, config
        self._vae = Vae(config.vae) if config.vae else None
        self._text_encoder = TextEncoder(config.text_encoder) if config.text_encoder else None
        self._reasons: dict[str, str] = {}
        self.in_use: set[Path | None] = set()
        if self._vae:
            Buckets(config, self._vae.stride)  # a wrong size is refused before any download

    def run(self, videos: Path) -> Prepared:
        sources = find_sources(videos, require_captions=self._config.require_captions)
        _check_destination(self._out)
        digests = {encoder.key: encoder.digest for encoder in (self._vae, self._text_encoder) if encoder}
        (self._out / CLIPS).mkdir(parents=True, exist_ok=True)
        with Worker() as worker, logging_redirect_tqdm():
            if not (clips := list(self._store_videos(sources, worker))):
                raise self._nothing_usable(videos, sources)
            texts = self._store_texts(["", *(clip.caption for clip in clips)], worker)
        clips = [dataclasses.replace(clip, text=texts.get(clip.caption)) for clip in clips]
        result = Prepared(clips, encoding_of(self._config), digests, texts.get(""))
        self._write_manifest(sources, clips)
        prepared.write_index(self._out, self._config, result)
        for path, reason in self._reasons.items():
            _logger.warning("skipped %s: %s", path, reason)
        _logger.info("%d of %d clips are ready in %s", len(clips), len(sources), self._out)
        if self._vae:
            counts = collections.Counter(str(clip.bucket) for clip in clips).most_common()
            _logger.info("as frames x height x width: %s", ", ".join(f"{n} at {size}" for size, n in counts))
        return result

    def _store_videos(self, sources: list[Source], worker: Worker) -> Iterator[Clip]:
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        with contextlib.closing(prefetch(self._decode, sources, ahead=threads)) as decoded:
            for source, result in zip(_progress(sources, "clip"), decoded, strict=True):
                if isinstance(result, str):
                    self._reasons[source.path] = result
                    continue
                if self._vae and result.pixels is not None:
                    prepared.write_array(result.clip.array, worker.encode_video(self._vae, result.pixels))
                self.in_use |= {result.clip.array, result.notes}
                yield result.clip

    def _decode(self, source: Source) -> stores.Decoded | str:
        """Or the reason to skip it."""
        if source.problem:
            return source.problem
        try:
            if self._vae:
                return stores.decode_bucket(source, self._out / CLIPS, self._config, self._vae)
            return stores.store_pixels(source, self._out / CLIPS, self._config)
        except UnusableClipError as error:
            return error.reason

    def _store_texts(self, captions: list[str], worker: Worker) -> dict[str, Path]:
        if not (encoder := self._text_encoder):
            return {}
        distinct = _progress(list(dict.fromkeys(captions)), "caption")
        texts = {caption: stores.store_text(caption, self._out / CLIPS, encoder, worker) for caption in distinct}
        self.in_use.update(texts.values())
        return texts

    def _write_manifest(self, sources: list[Source], clips: list[Clip]) -> None:
        buckets = {clip.path: clip.bucket for clip in clips}
        rows = (
            {
                "path": source.path,
                "status": "used" if source.path in buckets else "skipped",
                "reason": self._reasons.get(source.path, ""),
                "caption": source.caption,
                **({"bucket": buckets.get(source.path)} if self._vae else {}),
            }
            for source in sources
        )
        write_json_lines(self._out / MANIFEST, rows)

    def _nothing_usable(self, videos: Path, sources: list[Source]) -> InputError:
        if not prepared.is_prepared(self._out):  # a failed attempt leaves an earlier preparation whole
            self._write_manifest(sources, [])
        lines = [f"{path}: {reason}" for path, reason in self._reasons.items()]
        more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
        return InputError("\n  ".join([f"no usable clip in {videos}:", *lines[:_MOST_SHOWN], *more]))


def _progress[T](items: list[T], unit: str) -> Iterable[T]:
    return tqdm(items, desc=f"preparing {unit}s", unit=unit, delay=1, leave=False)


def _check_destination(out: Path) -> None:
    if not out.exists() or prepared.is_prepared(out):
        return
    # An interrupted preparation leaves arrays, and a failed one a manifest beside them, but never an index.
    names, arrays = (
        {path.name for path in folder.glob("*") if not path.name.startswith(PARTIAL_PREFIX)}
        for folder in (out, out / CLIPS)
    )
    if names - {CLIPS, MANIFEST} or names == {MANIFEST} or not all(map(_STORED_NAME.fullmatch, arrays)):
        raise InputError(f"{out} holds other files and no {INDEX} of ours: prepare into a new or empty folder")

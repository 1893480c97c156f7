"""Batches, each of one size. Each is a function of the seed and the step alone, so a resumed run sees the same data."""

import functools
import hashlib
import json
import logging
from typing import NamedTuple

import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.data.buckets import Size
from sparsereel.data.config import DataConfig
from sparsereel.data.prepared import Clip, Prepared
from sparsereel.data.texts import Texts
from sparsereel.randomness import Stream, generator

_logger = logging.getLogger(__name__)


class Batch(NamedTuple):
    video: np.ndarray  # [B, T, Y, X, C]: uint8 pixels, or float latents
    text: np.ndarray  # [B, L] word numbers, or [B, L, text_dim] from an encoder


class Dataset:
    def __init__(self, prepared: Prepared, config: DataConfig, text_length: int, vocabulary: int) -> None:
        self.training_clips, self.held_out_clips = _split(prepared.clips, config.validation_share)
        self.texts = Texts(text_length, vocabulary, prepared)
        self.texts.add([clip.caption for clip in prepared.clips], config.text_encoder)
        self._config, self._digests = config, prepared.digests
        self.buckets: dict[Size, list[Clip]] = {}  # of the training clips
        for clip in self.training_clips:
            self.buckets.setdefault(self.size_of(clip), []).append(clip)

    def fingerprint(self) -> str:
        """Changes with an encoder, and when a clip is added, removed, renamed, recaptioned or replaced."""
        clips = [(c.path, c.content, c.caption, c.frames, c.bucket) for c in self.training_clips + self.held_out_clips]
        return hashlib.sha256(json.dumps([clips, self._digests]).encode()).hexdigest()

    def keep_only(self, size: Size) -> None:
        self.training_clips, self.buckets = self.buckets[size], {size: self.buckets[size]}
        self.held_out_clips = [clip for clip in self.held_out_clips if self.size_of(clip) == size]

    def size_of(self, clip: Clip) -> Size:
        return clip.bucket or Size.of(self._config)

    def training_size(self, seed: int, step: int) -> Size:
        return self._turn(seed, step)[0]

    def training_batch(self, seed: int, step: int, share: slice = slice(None)) -> Batch:
        """Steps count from 1. Each epoch of a bucket visits its every clip once, in an order of its own.

        Only `share` of the batch's samples are read.
        """
        config, (size, earlier_turns), crops, captions = self._config, self._turn(seed, step), [], []
        for row in range(config.batch_size)[share]:
            epoch, place = divmod(earlier_turns * config.batch_size + row, len(clips := self.buckets[size]))
            clip = clips[_epoch_order(seed, epoch, len(clips))[place]]
            rng = generator(seed, Stream.CROPS, (step - 1) * config.batch_size + row)
            crops.append(self._crop(clip, rng))
            captions.append("" if rng.random() < config.caption_dropout else clip.caption)
        return self._batch(crops, captions)

    def validation_clip(self, sample: int) -> Clip:
        """The held-out clips take turns. The first of a batch decides its size."""
        number, row = divmod(sample, self._config.batch_size)
        first = self.held_out_clips[number * self._config.batch_size % len(self.held_out_clips)]
        alike = [clip for clip in self.held_out_clips if clip.bucket == first.bucket]
        return alike[(alike.index(first) + row) % len(alike)]

    def validation_batch(self, samples: range) -> Batch:
        """Of samples within one batch. Their crops are the same under every seed."""
        clips = list(map(self.validation_clip, samples))
        crops = [self._crop(clip, generator(0, Stream.VALIDATION, n)) for clip, n in zip(clips, samples, strict=True)]
        return self._batch(crops, [clip.caption for clip in clips])

    def _turn(self, seed: int, step: int) -> tuple[Size, int]:
        """A step's bucket, and how many steps it has had. In a round, each bucket has a step for each of its clips."""
        number, place = divmod(step - 1, len(self.training_clips))
        counts = tuple(map(len, self.buckets.values()))
        bucket, earlier = (int(x[place]) for x in _round(seed, number, counts))
        return list(self.buckets)[bucket], number * counts[bucket] + earlier

    def _crop(self, clip: Clip, rng: np.random.Generator) -> np.ndarray:
        if clip.bucket:
            return np.array(clip.open())  # a copy, so that the file closes
        frames, size = clip.open(), np.array(Size.of(self._config))
        start = rng.integers(0, frames.shape[:3] - size, endpoint=True)
        return np.array(frames[tuple(map(slice, start, start + size))])

    def _batch(self, crops: list[np.ndarray], captions: list[str]) -> Batch:
        return Batch(np.stack(crops), np.stack([self.texts[caption] for caption in captions]))


def _split(clips: list[Clip], share: float) -> tuple[list[Clip], list[Clip]]:
    """Holds out whole clips, chosen by name, so that every seed is validated on the same ones."""
    count = min(max(1, round(share * len(clips))), len(clips) - 1) if share else 0
    if share and not count:
        _logger.warning("there is only one clip, so none is held out and there is no validation loss")
    held_out = set(sorted(clips, key=lambda clip: hashlib.sha256(json.dumps(clip.path).encode()).digest())[:count])
    return [clip for clip in clips if clip not in held_out], [clip for clip in clips if clip in held_out]


@functools.lru_cache(maxsize=64)
def _epoch_order(seed: int, epoch: int, clips: int) -> Int[np.ndarray, " clips"]:
    return generator(seed, Stream.ORDER, epoch).permutation(clips)


@functools.lru_cache(maxsize=4)
def _round(seed: int, number: int, counts: tuple[int, ...]) -> tuple[Int[np.ndarray, " steps"], ...]:
    """Each step's bucket, and how many of the round's earlier steps had it."""
    buckets = generator(seed, Stream.BUCKETS, number).permutation(np.repeat(np.arange(len(counts)), counts))
    earlier = np.empty_like(buckets)
    earlier[np.argsort(buckets, kind="stable")] = np.concatenate(list(map(np.arange, counts)))
    return buckets, earlier

"""Builds batches from prepared clips.

A batch is a function of the seed and the step alone, so a resumed run sees the same data. All of its clips come from
one bucket, which is the set of clips of one size.
"""

import functools
import hashlib
import json
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.conditions import FIRST_FRAME, GIVEN_FRAMES, IMAGE_TOKENS, Conditions
from sparsereel.data.buckets import Size
from sparsereel.data.config import DataConfig
from sparsereel.data.given_frames import with_mask
from sparsereel.data.prepared.arrays import open_array
from sparsereel.data.prepared.index import Clip, Prepared
from sparsereel.data.split import split_folders
from sparsereel.data.texts import Texts
from sparsereel.digests import digest
from sparsereel.encoders.running import Encoders
from sparsereel.randomness import Stream, generator

_logger = logging.getLogger(__name__)


class Batch(NamedTuple):
    video: np.ndarray  # [B, T, Y, X, C]: uint8 pixels, or float latents
    conditions: Conditions


class _Turns:
    """Orders the visits to one bucket's clips. In a round, a clip of a heavier folder has more turns."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._counts = np.array(counts, np.int64)
        self._firsts = self._counts.cumsum() - self._counts  # the number of each clip's first turn
        self.total = int(self._counts.sum())
        self._order: tuple[tuple[int, int], np.ndarray] | None = None  # the last one, by seed and round

    def at(self, seed: int, sample: int) -> tuple[int, int]:
        """Returns the clip of the bucket's `sample`-th sample, and how many earlier samples were of that clip."""
        number, place = divmod(sample, self.total)
        known = self._order  # read once, since batches are built on several threads
        if known is None or known[0] != (seed, number):
            known = self._order = (seed, number), self._shuffled(seed, number)
        turn = known[1][place]
        clip = int(np.searchsorted(self._firsts, turn, side="right")) - 1
        return clip, int(number * self._counts[clip] + turn - self._firsts[clip])

    def _shuffled(self, seed: int, number: int) -> Int[np.ndarray, " turns"]:
        """Returns a round's order of the turns: shuffled, with each clip's turns spread evenly through it."""
        turns = generator(seed, Stream.ORDER, number).permutation(np.arange(self.total, dtype=np.int32))
        clips = np.arange(len(self._counts), dtype=np.int32).repeat(self._counts)[turns]
        times = np.arange(self.total) / self.total
        times += turns - self._firsts.astype(np.int32)[clips]
        times /= self._counts.astype(np.int32)[clips]
        del clips
        return turns[np.argsort(times, kind="stable")]


class Dataset:
    """Splits prepared clips into training and held-out clips, and builds the batches of both."""

    def __init__(
        self,
        prepared: Prepared,
        config: DataConfig,
        text_length: int,
        vocabulary: int,
        more: Sequence[Prepared] = (),
        *,
        pins_first_frame: bool = False,
    ) -> None:
        """Makes the dataset of `data.videos`, and of `more`, which has the clips of `data.more_videos`.

        With `pins_first_frame`, a clip's first frame is a condition.
        """
        folders, weights = [prepared, *more], [weight for _, weight in config.folders]
        self.texts = Texts(text_length, vocabulary, *folders)
        self.texts.add([clip.caption for folder in folders for clip in folder.clips], config.text_encoder, Encoders())
        self._config, self._digests, self._encoding = config, prepared.digests, prepared.encoding
        self._pins_first_frame = pins_first_frame
        self._holds = [folder.holds for folder in folders]  # keeps the arrays readable
        self.training_clips: list[Clip] = []
        self.held_out_clips: list[Clip] = []
        self.buckets: dict[Size, list[Clip]] = {}  # the training clips, by size
        self._shares = [(len(folder.clips), str(weight)) for folder, weight in zip(folders, weights, strict=True)]
        # A round is the fewest epochs in which every clip is seen a whole number of times.
        self._epochs_in_round = math.lcm(*(weight.denominator for weight in weights))
        counts: dict[Size, list[int]] = {}
        splits = split_folders([folder.clips for folder in folders], config)
        for (training, held_out), weight in zip(splits, weights, strict=True):
            self.training_clips += training
            self.held_out_clips += held_out
            for clip in training:
                self.buckets.setdefault(self.size_of(clip), []).append(clip)
                counts.setdefault(self.size_of(clip), []).append(int(weight * self._epochs_in_round))
        self._turns = {size: _Turns(own) for size, own in counts.items()}
        self._report_split()

    @property
    def samples_in_epoch(self) -> float:
        """Returns how many samples it takes to see each training clip as often as its folder's weight says."""
        return sum(turns.total for turns in self._turns.values()) / self._epochs_in_round

    def fingerprint(self) -> str:
        """Returns a digest that changes with an encoder, and when a clip is added, removed or changed in any way."""
        clips = list(map(_identity, self.training_clips + self.held_out_clips))
        mixture = [self._shares] if len(self._shares) > 1 else []
        return hashlib.sha256(json.dumps([clips, self._digests, *mixture]).encode()).hexdigest()

    def keep_only(self, size: Size) -> None:
        """Drops every clip of another size."""
        self.training_clips, self.buckets = self.buckets[size], {size: self.buckets[size]}
        self._turns = {size: self._turns[size]}
        self.held_out_clips = [clip for clip in self.held_out_clips if self.size_of(clip) == size]

    def size_of(self, clip: Clip) -> Size:
        return clip.bucket or Size.of(self._config)

    def training_size(self, seed: int, step: int) -> Size:
        """Returns the size of the videos in a step's batch, without reading them."""
        return self._bucket_at(seed, step)[0]

    def training_batch(self, seed: int, step: int, share: slice = slice(None)) -> Batch:
        """Returns the batch of a step, counted from 1, or only the slice `share` of its samples.

        Each round of a bucket takes all of its clips' turns, in an order of its own. A turn takes one of the clip's
        windows.
        """
        config = self._config
        size, earlier_steps = self._bucket_at(seed, step)
        clips, crops, captions = [], [], []
        for row in range(config.batch_size)[share]:
            place, visit = self._turns[size].at(seed, earlier_steps * config.batch_size + row)
            clip = self.buckets[size][place]
            clips.append(clip.at_window(_window_at(seed, visit, clip)))
            rng = generator(seed, Stream.CROPS, (step - 1) * config.batch_size + row)
            crops.append(self._crop(clips[-1], rng))
            captions.append("" if rng.random() < config.caption_dropout else clip.caption)
        return self._batch(clips, crops, captions)

    def conditions(self, clip: Clip, text: str) -> Conditions:
        """Returns one sample's conditions: the text, and any frames of the clip's first window that are given."""
        window, per_sample, per_token = clip.windows[0], {"text": self.texts[text]}, {}
        if window.given:
            latents = open_array(window.given, clip.path)
            per_token[GIVEN_FRAMES] = with_mask(latents, self._encoding.given_count, self._encoding.stride[0])
        if window.image:
            per_sample[IMAGE_TOKENS] = open_array(window.image, clip.path)
        if self._pins_first_frame and clip.frames > 1:  # a still is learned from its text alone
            per_sample[FIRST_FRAME] = clip.open(range(1))
        return jax.tree.map(lambda x: x[None], Conditions(per_sample, per_token))

    def validation_clip(self, sample: int) -> Clip:
        """Returns the held-out clip of a validation sample, with one window.

        The clips take turns, and the first of a batch decides the batch's size.
        """
        number, row = divmod(sample, self._config.batch_size)
        first = self.held_out_clips[number * self._config.batch_size % len(self.held_out_clips)]
        alike = [clip for clip in self.held_out_clips if clip.bucket == first.bucket]
        clip = alike[(alike.index(first) + row) % len(alike)]
        return clip.at_window(int(generator(0, Stream.VALIDATION, sample).integers(len(clip.windows))))

    def validation_batch(self, samples: range) -> Batch:
        """Returns these validation samples, which must lie in one batch. Their crops are the same under every seed."""
        clips = list(map(self.validation_clip, samples))
        crops = [self._crop(clip, generator(0, Stream.VALIDATION, n)) for clip, n in zip(clips, samples, strict=True)]
        return self._batch(clips, crops, [clip.caption for clip in clips])

    def _bucket_at(self, seed: int, step: int) -> tuple[Size, int]:
        """Returns a step's bucket, and how many earlier steps drew from it.

        Steps come in rounds. In a round, each bucket has one step for each of its clips' turns.
        """
        counts = tuple(turns.total for turns in self._turns.values())
        if len(counts) == 1:
            return next(iter(self.buckets)), step - 1
        number, place = divmod(step - 1, sum(counts))
        bucket, earlier = (int(x[place]) for x in _bucket_order(seed, number, counts, self._epochs_in_round))
        return list(self.buckets)[bucket], number * counts[bucket] + earlier

    def _report_split(self) -> None:
        trained = {clip.content for clip in self.training_clips}
        if copied := sorted({clip.path for clip in self.held_out_clips if clip.content in trained}):
            _logger.warning("as when this run began, copies of these held-out clips train: %s", ", ".join(copied))
        if names := sorted(clip.path for clip in self.held_out_clips if clip.content not in trained):
            _logger.info("held out for validation, and not trained on: %s", ", ".join(names))
        if self._config.validation_share and not self.held_out_clips:
            _logger.warning("there is only one clip, so none is held out and there is no validation loss")

    def _crop(self, clip: Clip, rng: np.random.Generator) -> np.ndarray:
        if clip.bucket:
            return clip.open()
        size, shape = Size.of(self._config), (clip.frames, *clip.open(range(0)).shape[1:3])
        room, path = np.subtract(shape, size), np.zeros((size.frames, 2), int)
        if pan := self._config.pan:
            travel = rng.uniform(-1, 1, 2) * np.minimum(pan * (size.frames - 1), room[1:])
            path = np.linspace(0, travel, size.frames).round().astype(int)
            path -= path.min(axis=0)
        first, *corner = rng.integers(0, room - [0, *path.max(axis=0)], endpoint=True).tolist()
        frames = zip(clip.open(range(first, first + size.frames)), corner + path, strict=True)
        return np.stack([frame[top : top + size.height, left : left + size.width] for frame, (top, left) in frames])

    def _batch(self, clips: list[Clip], crops: list[np.ndarray], captions: list[str]) -> Batch:
        conditions = map(self.conditions, clips, captions)
        return Batch(np.stack(crops), jax.tree.map(lambda *rows: np.concatenate(rows), *conditions))


def _identity(clip: Clip) -> list[object]:
    """Returns what a fingerprint covers of a clip. Checkpoints store fingerprints, so these must not change."""
    identity: list[object] = [clip.path, clip.content, clip.caption, clip.frames, clip.bucket]
    if len(clip.windows) > 1 or clip.deinterlaced:
        identity += [[window.start for window in clip.windows], clip.deinterlaced]
    return identity


def _window_at(seed: int, visit: int, clip: Clip) -> int:
    """Returns the window for this visit to a clip. All have their turn, in a shuffled order, before any has another."""
    cycle, place = divmod(visit, len(clip.windows))
    order = generator(seed, Stream.ORDER, int(digest(clip.path, cycle), 16)).permutation(len(clip.windows))
    return int(order[place])


@functools.lru_cache(maxsize=4)
def _bucket_order(
    seed: int, number: int, counts: tuple[int, ...], epochs: int
) -> tuple[Int[np.ndarray, " steps"], ...]:
    """Returns the bucket of each step of a round, and how many of the round's earlier steps had that bucket."""
    rng = generator(seed, Stream.BUCKETS, number)
    buckets = rng.permutation(np.arange(len(counts), dtype=np.int16).repeat(counts))
    if epochs > 1:  # each of the round's epochs gets its share of every bucket
        epoch = np.empty_like(buckets)
        for bucket, count in enumerate(counts):
            epoch[buckets == bucket] = rng.permutation(np.arange(count) * epochs // count)
        buckets = buckets[np.argsort(epoch, kind="stable")]
    earlier = np.empty(len(buckets), np.int32)
    for bucket, count in enumerate(counts):
        earlier[buckets == bucket] = np.arange(count, dtype=np.int32)
    return buckets, earlier

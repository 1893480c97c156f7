import dataclasses
import threading

import jax
import numpy as np
import pytest

from sparsereel.data import DataConfig
from sparsereel.data.batches import Dataset
from sparsereel.data.prepared.preparation import load_clips
from sparsereel.data.words import encode_words
from sparsereel.prefetch import prefetch
from tests.data.footage import write_clip


@pytest.fixture(scope="module")
def make_dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number in range(8):
        write_clip(folder / f"{number}.mp4", f"clip {number}", frames=12 + number)
    config = DataConfig(videos=str(folder), frames=4, height=16, width=16, batch_size=2, caption_dropout=0)
    prepared = load_clips(config)
    return lambda count=8, **changes: Dataset(
        prepared._replace(clips=prepared.clips[:count]), dataclasses.replace(config, **changes), 4, 9973
    )


def texts(batches):
    return [tuple(text) for batch in batches for text in batch.conditions.per_sample["text"]]


def test_each_epoch_has_every_training_clip_and_no_held_out_one(make_dataset):
    dataset = make_dataset()
    seen = texts(dataset.training_batch(0, step) for step in range(1, 8))
    held_out = set(texts([dataset.validation_batch(range(4))]))
    assert len(set(seen[:7])) == 7 and set(seen[:7]) == set(seen[7:]) and seen[:7] != seen[7:]
    assert len(held_out) == 1 and not held_out & set(seen)


def test_a_batch_depends_on_seed_and_step_alone(make_dataset):
    dataset = make_dataset()
    in_order = [dataset.training_batch(0, step) for step in range(1, 6)]
    np.testing.assert_equal(jax.tree.leaves(make_dataset().training_batch(0, 5)), jax.tree.leaves(in_order[-1]))
    assert (dataset.training_batch(1, 5).video != in_order[-1].video).any()


def test_crops_move_in_time_and_space(make_dataset):
    video = make_dataset(batch_size=64).training_batch(0, 1).video
    assert video.shape == (64, 4, 16, 16, 3)
    assert (np.ptp(video.mean(axis=(1, 2, 3)), axis=0) > [30, 15, 60]).all()


def test_caption_dropout_gives_the_empty_prompt(make_dataset):
    text = make_dataset(batch_size=400, caption_dropout=0.25).training_batch(0, 1).conditions.per_sample["text"]
    assert 0.18 < (text == encode_words("", 4, 9973)).all(axis=1).mean() < 0.32


def test_a_lone_clip_is_trained_on(make_dataset, caplog):
    dataset = make_dataset(count=1)
    assert (len(dataset.training_clips), dataset.held_out_clips) == (1, []) and "no validation loss" in caplog.text


def test_words_ignore_case_and_spelling_of_accents_and_split_unspaced_scripts():
    np.testing.assert_array_equal(encode_words("Café, OPEN!", 4, 99), encode_words("cafe\u0301 open", 4, 99))
    assert np.count_nonzero(encode_words("一只猫 cat", 8, 99)) == 4
    assert np.count_nonzero(encode_words("बिल्ली सोती है", 8, 99)) == 3  # its vowels are combining marks


def test_prefetch_loads_ahead_keeps_order_and_passes_errors_on():
    third_started = threading.Event()

    def load(key):
        if key == 2:
            third_started.set()
        assert third_started.wait(timeout=60)
        return 6 // (3 - key)

    loaded = prefetch(load, range(9), ahead=3)
    assert [next(loaded) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(loaded)


def test_a_pan_moves_each_crop_steadily_and_no_faster_than_it_may(tmp_path):
    write_clip(tmp_path / "a.mp4")
    config = DataConfig(videos=str(tmp_path), frames=5, height=16, width=16, zoom=2, pan=2, batch_size=64)
    video = Dataset(load_clips(config), config, 4, 9973).training_batch(0, 1).video
    speeds = np.diff(video[..., 1:].mean(axis=(2, 3)) / (7, 5), axis=1)  # Green counts rows, and blue columns.
    assert np.ptp(speeds, axis=1).max() < 1.5 and abs(speeds.mean(axis=1)).max() < 2.2
    assert (speeds.mean(axis=1).min(axis=0) < -1.5).all() and (speeds.mean(axis=1).max(axis=0) > 1.5).all()

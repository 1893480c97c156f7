"""Several folders of clips with weights, and a run's length in epochs."""

import collections
import shutil
import tracemalloc

import pytest

from sparsereel.analysis import read_metrics
from sparsereel.data.captions.sources import find_sources
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.runs.datasets import open_dataset
from sparsereel.runs.workdir import Workdir
from sparsereel.training import train
from tests import FIXTURES
from tests.training.setups import flags, smoke
from tests.wan.setups import write_moving_clip


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    for seed, folder in enumerate("abc"):
        for name in ("one", "two"):
            write_moving_clip(root / folder / f"{name}.mp4", 8, 48, 48, seed)
            (root / folder / f"{name}.txt").write_text(f"{folder} {name}")
    return root


def mixed(root, *more, **changes):
    sizes = {"data__frames": 4, "data__height": 32, "data__width": 32, "data__batch_size": 2}
    sizes |= {"data__validation_share": 0, "data__caption_dropout": 0, "validation__sample_every": 0}
    folders = {"data__videos": root / "a", "data__more_videos": tuple(f"{root}/{folder}" for folder in more)}
    return smoke(attention__kind="dense", model__layers=1, **sizes | folders | changes)


def test_each_clip_is_seen_as_often_as_its_folders_weight_says(root):
    dataset = open_dataset(mixed(root, "b:3", "c:0.5"))
    captions = {dataset.texts[clip.caption].tobytes(): clip.caption for clip in dataset.training_clips}
    texts = [row for step in range(1, 10) for row in dataset.training_batch(0, step).conditions.per_sample["text"]]
    assert dataset.samples_in_epoch == 9
    wanted = {
        f"{folder} {name}": count for folder, count in zip("abc", (2, 6, 1), strict=True) for name in ("one", "two")
    }
    assert collections.Counter(captions[text.tobytes()] for text in texts) == wanted


def test_each_folder_holds_out_its_own_and_the_fingerprint_covers_the_weights(root):
    held_out = open_dataset(mixed(root, "b", data__validation_share=0.1)).held_out_clips
    assert [clip.caption[0] for clip in held_out] == ["a", "b"]
    fingerprints = [open_dataset(mixed(root, *more)).fingerprint() for more in ([], ["b"], ["b:1.0"], ["b:2"], ["c"])]
    assert len(set(fingerprints)) == 4 and fingerprints[1] == fingerprints[2]


@pytest.mark.parametrize("folder", ["b:0", "b:-1", "b:0,5", "b:0.001", "b:5000"])
def test_a_wrong_weight_is_refused(root, folder):
    with pytest.raises(InputError, match="FOLDER:WEIGHT"):
        mixed(root, folder)


@pytest.mark.slow
def test_epochs_set_the_steps_and_can_be_raised(root, tmp_path):
    for epochs, steps in ((0.5, 2), (0.5, 2), (2, 6)):
        train(config := mixed(root, "b:2", epochs=epochs), tmp_path)
        assert [row["step"] for row in read_metrics(tmp_path)] == list(range(1, steps + 1))
        assert Workdir(tmp_path).has_finished(config)
        assert not Workdir(tmp_path).has_finished(config.changed({"epochs": 3}))
    with pytest.raises(SystemExit, match="epochs sets it"):
        cli.main(["train", "--config=smoke", f"--workdir={tmp_path}", *flags(epochs=1, steps=3)])


@pytest.mark.parametrize("seed", range(3))
def test_a_light_folder_does_not_let_the_others_clips_come_in_bursts(root, seed):
    dataset = open_dataset(mixed(root, "b:0.33"))
    captions = {dataset.texts[clip.caption].tobytes(): clip.caption for clip in dataset.training_clips}
    seen = collections.Counter()
    for step in range(1, 30):
        seen.update(captions[row.tobytes()] for row in dataset.training_batch(seed, step).conditions.per_sample["text"])
        assert abs(seen["a one"] - seen["a two"]) <= 1 and abs(seen["b one"] - 0.33 * seen["a one"]) < 1.4


@pytest.fixture(scope="module")
def nested(root):
    """Six clips, of which three are in the subfolder `sub`, and copies of all under other names in `copies`."""
    for number in range(6):
        write_moving_clip(file := root / "all" / ("sub" if number % 2 else "") / f"{number}.mp4", 8, 48, 48)
        (root / "copies").mkdir(exist_ok=True)
        for suffix in (".mp4", ".txt"):
            shutil.copy(file.with_suffix(suffix), root / "copies" / f"copy_{number}{suffix}")
    return {"data__videos": root / "all"}


@pytest.mark.parametrize("more", [["all/sub:3"], ["copies"], ["copies", "all/sub", "b"], []])
def test_no_copy_of_a_held_out_clip_trains(root, nested, more):
    folders = nested if more else {"data__videos": root}  # which has the copies within it
    dataset = open_dataset(mixed(root, *more, **folders, data__validation_share=0.4))
    held_out = {clip.content for clip in dataset.held_out_clips}
    assert held_out and dataset.training_clips and held_out.isdisjoint(clip.content for clip in dataset.training_clips)
    alone = open_dataset(mixed(root, **folders, data__validation_share=0.4))
    assert {clip.content for clip in alone.held_out_clips} <= held_out


@pytest.mark.parametrize(("more", "samples"), [(["all/sub:3"], 3 + 9), (["all/sub:3", "copies:2"], 6 + 9)])
def test_a_subfolders_weight_takes_the_place_of_its_parents(root, nested, more, samples):
    assert open_dataset(mixed(root, *more, **nested)).samples_in_epoch == samples


def test_a_run_from_before_version_3_keeps_its_split_and_is_told_of_the_copies(root, nested, caplog):
    config = mixed(root, "copies", **nested, data__validation_share=0.4).changed({"data.version": 2})
    assert len(open_dataset(config).training_clips) == 8 and "copies of these held-out clips train" in caplog.text


def test_a_weight_with_decimals_keeps_no_object_for_each_turn(root):
    tracemalloc.start()
    dataset = open_dataset(mixed(root, "b:999.99"))
    dataset.training_batch(0, 1)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert dataset.samples_in_epoch == pytest.approx(2001.98) and kept < 10 * 200_000


def test_another_trainers_repeats_are_named_with_the_setting_that_gives_them(caplog):
    assert len(find_sources(FIXTURES / "reported" / "dataset_toml_repeats" / "input")) == 2
    assert "dataset.toml are not followed" in caplog.text and "data.more_videos=('close_ups:5',)" in caplog.text

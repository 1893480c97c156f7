"""A sweep's figures, on logs whose answers can be worked out on paper."""

import dataclasses
import math

import numpy as np
import pytest

from sparsereel.analysis import compare_runs, plot_sweep, read_sweep
from sparsereel.analysis.comparison import compare_arms, to_markdown
from sparsereel.analysis.sweep_folder import SweepFolder
from sparsereel.data import write_video
from sparsereel.errors import InputError
from sparsereel.files import write_json, write_json_lines
from tests.training.setups import smoke

CONFIG = smoke(steps=3, checkpoint__every=0, validation__sample_every=3)
# Each run's held-out losses, the seconds of a step, and its sample's first grey and change from frame to frame.
RUNS = {
    ("dense", 0): ([4, 3, 2], 10, (100, 5)),
    ("dense", 1): ([4, 3, 2.5], 10, (100, 5)),
    ("007", 0): ([4, 2.2, 1.8], 5, (125, 5)),
    ("007", 1): ([4, 3, 3], 5, (100, 10)),
    ("cut", 0): ([4, 1], 1, None),
}


@pytest.fixture
def folder(tmp_path):
    (folder := SweepFolder(tmp_path)).index.write(["dense", "007", "cut"], [0, 1])
    for run in folder.runs().values():
        write_json(run.config_file, dataclasses.asdict(CONFIG))
    for key, (losses, seconds, greys) in RUNS.items():
        (run := folder.run(*key).workdir).write_config(CONFIG)
        rows = ({"step": n, "validation_loss": x, "train_seconds": n * seconds} for n, x in enumerate(losses, start=1))
        write_json_lines(run.metrics_file, rows)
        if greys:
            frames = np.uint8(greys[0] + greys[1] * np.arange(8))[:, None, None, None]
            write_video(run.sample_file(3, 0), np.broadcast_to(frames, (8, 32, 32, 3)), fps=16)
    return tmp_path


def test_each_run_is_compared_with_the_first_arms_of_its_seed(folder):
    runs = compare_runs(folder).set_index(["arm", "seed"])
    assert runs.finished.tolist() == [True] * 4 + [False] * 2 and runs.loc["cut"].validation_loss.isna().all()
    assert runs.loc["007"].loss_change.tolist() == pytest.approx([-0.1, 0.2])
    assert runs.loss_at_equal_time.tolist()[:4] == pytest.approx([3.5, 3.5, 1.8, 3])
    assert runs.loc["007"].time_to_first_loss.tolist() == pytest.approx([12.5 / 30, math.nan], nan_ok=True)
    assert runs.sample_psnr["007", 0] == pytest.approx(20 * math.log10(255 / 25), abs=0.5)
    assert runs.frame_psnr["007", 1] == pytest.approx(20 * math.log10(255 / 10), abs=0.5)


def test_an_arm_has_its_mean_and_spread_but_no_time_that_a_seed_missed(folder):
    arms = compare_arms(compare_runs(folder))
    assert arms.validation_loss_std[0] == pytest.approx(0.5 / 2**0.5) and arms.time_to_first_loss.isna().all()
    rows = to_markdown(arms).splitlines()
    assert (
        rows[3].startswith("| 007 | 2 of 2 | 2.40000 ± 0.84853 | +5.00% ± 21.21% |") and "| cut | 0 of 2 |" in rows[4]
    )


def test_an_arm_that_is_scored_on_other_samples_is_not_set_against_the_first(folder, caplog):
    for batches, is_compared in ((CONFIG.validation.batches, False), (2 * CONFIG.validation.batches, True)):
        config = CONFIG.changed({"data.batch_size": CONFIG.data.batch_size // 2, "validation.batches": batches})
        for seed in (0, 1):
            write_json(SweepFolder(folder).run("007", seed).config_file, dataclasses.asdict(config))
        assert compare_runs(folder).loss_change.notna().any() == is_compared
    assert caplog.text.count("007 and dense differ in validation.batches x data.batch_size") == 1


def test_a_run_that_starts_below_the_loss_has_no_time_and_one_with_no_loss_is_named(folder):
    file = SweepFolder(folder).run("007", 0).workdir.metrics_file
    write_json_lines(file, ({"step": n, "validation_loss": n, "train_seconds": n} for n in (1, 2, 3)))
    assert compare_runs(folder).time_to_first_loss.isna().all()
    write_json_lines(file, ({"step": n, "train_seconds": n} for n in (1, 2, 3)))
    with pytest.raises(InputError, match="seed_0 has no held-out loss"):
        compare_runs(folder)


def test_the_plot_has_every_run_against_steps_and_time(folder):
    by_step, by_time = plot_sweep(folder).axes
    assert [line.get_linestyle() for line in by_step.lines] == ["-"] * 4 + ["--"] and len(read_sweep(folder)) == 14
    assert by_time.lines[2].get_xydata().tolist() == [[5, 4], [10, 2.2], [15, 1.8]]


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a sweep's folder"):
        read_sweep(tmp_path)


def test_a_far_worse_arm_is_left_off_the_plots_scale(folder):
    file = SweepFolder(folder).run("cut", 0).workdir.metrics_file
    write_json_lines(file, ({"step": n, "validation_loss": 50 - n} for n in (1, 2)))
    figure = plot_sweep(folder)
    assert 3 < figure.axes[0].get_ylim()[1] < 3.5
    assert [text.get_text() for text in figure.legends[0].texts] == ["dense", "007", "cut (off the scale)"]


def test_arms_that_validated_once_after_their_start_are_plotted_as_points_by_arm(folder):
    for (arm, seed), (losses, *_) in RUNS.items():
        rows = [
            {"step": 1, "validation_loss": 40},
            {"step": 3, "validation_loss": 2 + losses[-1] / 10, "train_seconds": 9},
        ]
        write_json_lines(SweepFolder(folder).run(arm, seed).workdir.metrics_file, rows)
    by_arm = plot_sweep(folder).axes[0]
    assert [list(line.get_xdata()) for line in by_arm.lines] == [[arm] for arm, _ in RUNS]
    assert by_arm.get_ylim()[1] < 2.4


def test_videos_of_one_prompt_give_the_spread_between_seeds(folder):
    config, run = CONFIG.changed({"validation.prompts": ("a", "b", "a")}), SweepFolder(folder).run("dense", 0)
    write_json(run.config_file, dataclasses.asdict(config))
    run.workdir.write_config(config)
    for index, grey in enumerate((100, 250, 151)):
        write_video(run.workdir.sample_file(3, index), np.full((8, 32, 32, 3), grey, np.uint8), fps=16)
    spreads = compare_runs(folder).seed_spread
    assert spreads[0] == pytest.approx(0.2, abs=0.01) and spreads[1:].isna().all()

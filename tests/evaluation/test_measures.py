from pathlib import Path

import numpy as np
import pytest
from scipy import linalg, ndimage

from sparsereel.data import read_clip
from sparsereel.evaluation.feature_measures import frame_consistency, frechet_distance
from sparsereel.evaluation.motion import motion
from sparsereel.evaluation.pixel_measures import psnr, saturation, seams, ssim
from sparsereel.experiments.configs import BUNDLED_CLIPS

RNG = np.random.default_rng(0)
TEXTURE = sum(ndimage.gaussian_filter(RNG.standard_normal((128, 192)), s, mode="wrap") * s for s in (1, 2, 4, 8))


def as_video(pictures):
    return np.clip(128 + 60 * np.stack(pictures), 0, 255).astype(np.uint8)[..., None].repeat(3, -1)


def test_consistency_is_the_mean_of_two_cosines_of_which_neither_is_negative():
    scores = frame_consistency(np.array([[2, 0], [1, 1], [0, 5], [-1, 0.0]]))
    np.testing.assert_allclose(scores, [0.5**0.5, 0.5**0.5 / 2, 0], atol=1e-9)


def test_the_frechet_distance_is_the_usual_formula_and_holds_for_few_samples():
    first, second = RNG.standard_normal((50, 6)), 1 + RNG.standard_normal((70, 6)) @ RNG.standard_normal((6, 6))
    a, b = np.cov(first.T), np.cov(second.T)
    wanted = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(a + b - 2 * linalg.sqrtm(a @ b)).real
    assert frechet_distance(first, second) == pytest.approx(wanted)
    assert frechet_distance(first[:3], first[:3] + 2) == pytest.approx(24)


def test_psnr_and_ssim_have_their_known_values():
    video = as_video([TEXTURE] * 2).clip(0, 250)
    assert psnr(video, video + 5) == pytest.approx(20 * np.log10(51))
    assert ssim(video, video) == pytest.approx(1)
    assert ssim(video, np.roll(video, 1, 2)) == pytest.approx(0.79781, abs=1e-4)  # as scikit-image gives it


@pytest.mark.parametrize("pixels", [0.25, 1, 4, 10])
def test_motion_is_a_pans_speed(pixels):
    video = as_video([ndimage.shift(TEXTURE, (0, pixels * frame), mode="grid-wrap") for frame in range(3)])
    assert motion(video, fps=16) == pytest.approx(16 * pixels / 128, rel=0.15)


def test_a_small_subject_moves_and_a_still_flicker_or_noise_does_not():
    pictures = [TEXTURE.copy() for _ in range(3)]
    for frame, picture in enumerate(pictures):
        picture[40:88, 40 + 2 * frame : 88 + 2 * frame] = TEXTURE[:48, -48:]
    assert motion(as_video(pictures), 16) == pytest.approx(0.25, rel=0.3)
    assert motion(as_video([TEXTURE] * 3), 16) == 0
    assert motion(as_video([TEXTURE, TEXTURE + 0.2, 0.9 * TEXTURE]), 16) < 0.01
    assert motion(as_video([TEXTURE + 0.2 * RNG.standard_normal(TEXTURE.shape) for _ in range(3)]), 16) < 0.01
    assert motion(as_video(RNG.standard_normal((3, 128, 192))), 16) < 0.01


def test_seams_show_where_tiles_disagree_and_not_in_real_footage():
    videos = [
        read_clip(file, frames=4, height=128, width=128, fps=16) for file in sorted(Path(BUNDLED_CLIPS).glob("*.mp4"))
    ]
    offsets = RNG.integers(-8, 9, (4, 4, 1)).repeat(32, 0).repeat(32, 1)

    def mean_seams(change):
        return np.mean([seams(np.clip(video + change, 0, 255).astype(np.uint8), 16) for video in videos])

    clean, tiled, off_the_grid = map(mean_seams, (0 * offsets, offsets, np.roll(offsets, (5, 5), (0, 1))))
    assert 0.8 < clean < 1.2 and off_the_grid < clean and tiled > 1.25 * clean
    assert seams(np.zeros((2, 64, 64, 3), np.uint8), 16) == 1


@pytest.mark.parametrize(("held", "first"), [(2, 0), (2, 1), (3, 0), (4, 2)])
def test_repeated_frames_do_not_change_a_pans_speed(held, first):
    shifts = 4 * (np.arange(first, first + 24) // held)
    video = as_video([np.roll(TEXTURE, shift, 1) + 0.01 * RNG.standard_normal(TEXTURE.shape) for shift in shifts])
    assert motion(video, fps=16) == pytest.approx(16 * np.diff(shifts).mean() / 128, rel=0.1)


@pytest.mark.parametrize(("colour", "expected"), [((90, 90, 90), 0), ((255, 0, 0), 1), ((100, 151, 120), 0.2)])
def test_saturation_is_the_gap_between_the_channels(colour, expected):
    assert saturation(np.full((2, 4, 4, 3), colour, np.uint8)) == pytest.approx(expected)

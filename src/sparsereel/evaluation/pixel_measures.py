"""Defines the measures that need no model: PSNR and SSIM between two videos, and one's saturation and seams."""

import math

import numpy as np
from scipy import ndimage

from pallas_kernels.shapes import Float, Int

type Video = Int[np.ndarray, "T Y X 3"]

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SSIM_SIGMA, _SSIM_RADIUS = 1.5, 5
_SEAM_LENGTH = 32  # pixels, along which a step must keep its sign
# In levels of 255. The first keeps a flat video's rounding from counting, and the second a scene's few strong edges.
_FAINTEST_STEP, _STRONGEST_STEP = 0.25, 4.0


def luma(frame: Int[np.ndarray, "Y X 3"]) -> Float[np.ndarray, "Y X"]:
    return frame @ _LUMA


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the peak signal-to-noise ratio of two uint8 arrays in dB, which is infinite if they are equal."""
    error = np.mean([np.square(a.astype(np.float32) - b).mean() for a, b in zip(first, second, strict=True)])
    return 10 * math.log10(255**2 / error) if error else math.inf


def ssim(first: Video, second: Video) -> float:
    """Returns the frames' mean structural similarity, on luma and with the Gaussian window of Wang et al. (2004)."""
    if min(first.shape[1:3]) <= 2 * _SSIM_RADIUS:
        return math.nan
    return float(np.mean([_frame_ssim(luma(a), luma(b)) for a, b in zip(first, second, strict=True)]))


def saturation(video: Video) -> float:
    """Returns how far a pixel's strongest channel lies above its weakest, on average, from 0 for grey to 1."""
    return float(np.ptp(video, axis=-1).mean() / 255)


def seams(video: Video, token_size: int) -> float:
    """Returns how much stronger straight steps in brightness are on the borders of tokens than elsewhere.

    A scene's own edges lie anywhere, and give about 1. Tiles that disagree can meet only on those borders.
    """
    on_borders, elsewhere = [], []
    for frame in map(luma, video):
        for picture in (frame, frame.T):
            energy = _step_energy(picture)
            is_border = np.arange(2, len(energy) + 2) % token_size == 0
            on_borders.append(energy[is_border])
            elsewhere.append(energy[~is_border])
    border, other = np.concatenate(on_borders), np.concatenate(elsewhere)
    if not (border.size and other.size):
        return math.nan
    return math.sqrt((border.mean() + _FAINTEST_STEP**2) / (other.mean() + _FAINTEST_STEP**2))


def _step_energy(picture: Float[np.ndarray, "Y X"]) -> Float[np.ndarray, " inner_columns"]:
    """Returns the mean squared step before each column from the third on, less the slope on either side of it."""
    slope = np.diff(ndimage.uniform_filter1d(picture, _SEAM_LENGTH, axis=0), axis=1)
    steps = slope[:, 1:-1] - (slope[:, :-2] + slope[:, 2:]) / 2
    return np.square(steps.clip(-_STRONGEST_STEP, _STRONGEST_STEP)).mean(axis=0)


def _frame_ssim(first: Float[np.ndarray, "Y X"], second: Float[np.ndarray, "Y X"]) -> float:
    def local_mean(picture: np.ndarray) -> np.ndarray:
        inner = slice(_SSIM_RADIUS, -_SSIM_RADIUS)
        return ndimage.gaussian_filter(picture, _SSIM_SIGMA, radius=_SSIM_RADIUS)[inner, inner]

    a, b = first.astype(float), second.astype(float)
    mean_a, mean_b = local_mean(a), local_mean(b)
    squares = mean_a**2 + mean_b**2
    variances, covariance = local_mean(a * a + b * b) - squares, local_mean(a * b) - mean_a * mean_b
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(((2 * mean_a * mean_b + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))).mean())

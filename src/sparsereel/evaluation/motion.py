"""Measures how fast a video moves, by optical flow. A still video scores 0, and so do flicker and noise."""

import itertools
import math

import numpy as np
from PIL import Image
from scipy import ndimage

from pallas_kernels.shapes import Bool, Float, Int
from sparsereel.evaluation.pixel_measures import Video, luma

type Picture = Float[np.ndarray, "Y X"]
type Flow = Float[np.ndarray, "2 Y X"]

_SHORTER_SIDES = (16, 32, 64, 128)  # of the pyramid's levels, in pixels
_PAIRS = 6  # of frames, among the quieter ones and again among the busier
_ITERATIONS = 3
_WINDOW = 3.0  # the standard deviation of the Gaussian within which the flow is taken to be constant
_DAMPING = 1.0  # in squared levels of brightness, so that a flat region stays still
_FASTEST_SHARE = 0.05  # as in VBench's dynamic degree, so that a small subject counts as much as a pan
_LEFT_UNEXPLAINED = 0.25


def motion(video: Video, fps: float) -> float:
    """Returns the speed of the fastest twentieth of the picture, in lengths of its shorter side a second."""
    if len(video) < 2:
        return math.nan
    changes = np.array([abs(luma(after) - luma(before)).mean() for before, after in itertools.pairwise(video)])
    # Evenly spaced pairs could all be repeated frames, or none. So the quieter and the busier pairs are sampled apart.
    quiet, busy = np.split(np.argsort(changes), [np.sum(changes <= changes.mean())])
    total = sum(
        len(pairs) * np.mean([_speed(video, n) for n in _few_of(pairs)]) for pairs in (quiet, busy) if len(pairs)
    )
    return float(total) / len(changes) * fps / _SHORTER_SIDES[-1]


def _few_of(pairs: Int[np.ndarray, " pairs"]) -> Int[np.ndarray, " few"]:
    return np.array([part[len(part) // 2] for part in np.array_split(pairs, min(_PAIRS, len(pairs)))])


def _speed(video: Video, frame: int) -> float:
    """Returns how far the fastest part moves from this frame to the next, in pixels of the pyramid's last level."""
    before, after = luma(video[frame]), luma(video[frame + 1])
    lengths = np.sort(_explaining_flow(before, after - after.mean() + before.mean()), axis=None)
    return lengths[-math.ceil(_FASTEST_SHARE * lengths.size) :].mean()


def _explaining_flow(before: Picture, after: Picture) -> Picture:
    """Returns the length of the flow wherever it explains most of the change between two frames, and 0 elsewhere."""
    flow = np.zeros((2, 1, 1), np.float32)
    for side in _SHORTER_SIDES:
        shape = tuple(round(side * own / min(before.shape)) for own in before.shape)
        first, second = _resized(before, shape), _resized(after, shape)
        flow = np.stack([2 * _resized(component, shape) for component in flow])
        for _ in range(_ITERATIONS):
            flow = _refined(flow, first, second)
    change, left = (_pooled(np.square(other - first)) for other in (second, _warped(second, flow)))
    return np.hypot(*flow) * _stays_inside(flow) * (left + _DAMPING / 100 < _LEFT_UNEXPLAINED * change)


def _refined(flow: Flow, first: Picture, second: Picture) -> Flow:
    """Takes one step of Lucas and Kanade's method, on the pixels that stay in the picture."""
    warped = _warped(second, flow)
    d_y, d_x = np.gradient((first + warped) / 2) * _stays_inside(flow)
    change = first - warped + d_y * flow[0] + d_x * flow[1]  # as if the pixel had not been moved yet
    yy, xx, yx = _pooled(d_y * d_y) + _DAMPING, _pooled(d_x * d_x) + _DAMPING, _pooled(d_y * d_x)
    y_t, x_t = _pooled(d_y * change + _DAMPING * flow[0]), _pooled(d_x * change + _DAMPING * flow[1])
    return np.stack([xx * y_t - yx * x_t, yy * x_t - yx * y_t]) / (yy * xx - yx * yx)


def _stays_inside(flow: Flow) -> Bool[np.ndarray, "Y X"]:
    rows, columns = np.indices(flow.shape[1:]) + flow
    return (rows >= 0) & (rows <= flow.shape[1] - 1) & (columns >= 0) & (columns <= flow.shape[2] - 1)


def _pooled(picture: Picture) -> Picture:
    return ndimage.gaussian_filter(picture, _WINDOW)


def _warped(picture: Picture, flow: Flow) -> Picture:
    return ndimage.map_coordinates(picture, np.indices(picture.shape) + flow, order=1, mode="nearest")


def _resized(picture: Picture, shape: tuple[int, ...]) -> Picture:
    image = Image.fromarray(picture.astype(np.float32))
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))

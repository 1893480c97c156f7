"""Defines the measures that are taken on a model's features of frames or videos."""

import numpy as np

from pallas_kernels.shapes import Float


def frame_consistency(features: Float[np.ndarray, "T W"]) -> Float[np.ndarray, " later_frames"]:
    """Returns VBench's score of each frame but the first: its mean similarity to the first and to the one before.

    A negative cosine counts as 0. Subject consistency is the mean over the frames of all the videos.
    """
    unit = features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
    to_first, to_last = unit[1:] @ unit[0], (unit[1:] * unit[:-1]).sum(axis=1)
    return (to_first.clip(0) + to_last.clip(0)) / 2


def frechet_distance(first: Float[np.ndarray, "N W"], second: Float[np.ndarray, "M W"]) -> float:
    """Returns the squared Fréchet distance between the Gaussians that fit two sets of features, as FID does."""
    a, b = _covariance_factor(first), _covariance_factor(second)
    # This is the trace of the root of the covariances' product, and stays exact when they are singular.
    shared = np.linalg.norm(a @ b.T, "nuc")
    apart = np.square(first.mean(axis=0, dtype=float) - second.mean(axis=0, dtype=float)).sum()
    return max(float(apart + np.square(a).sum() + np.square(b).sum() - 2 * shared), 0)


def _covariance_factor(features: Float[np.ndarray, "N W"]) -> Float[np.ndarray, "rank W"]:
    """Returns the matrix R for which R.T @ R is the features' covariance."""
    return np.linalg.qr((features - features.mean(axis=0, dtype=float)) / np.sqrt(len(features) - 1), mode="r")

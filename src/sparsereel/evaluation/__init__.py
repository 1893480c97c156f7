"""Measures the quality of videos: their consistency, motion and seams, and their distance from other videos."""

from sparsereel.evaluation.folders import evaluate

__all__ = ["evaluate"]

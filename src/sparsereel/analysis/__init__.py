"""Runs as tables and plots."""

from sparsereel.analysis.curves import plot_curves, read_metrics
from sparsereel.analysis.offsets import plot_offsets

__all__ = ["plot_curves", "plot_offsets", "read_metrics"]

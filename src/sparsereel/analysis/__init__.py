"""Runs as tables and plots."""

from sparsereel.analysis.curves import plot_curves, read_metrics

__all__ = ["plot_curves", "read_metrics"]

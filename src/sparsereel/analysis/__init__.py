"""Runs, sweeps and their attention, as tables and plots."""

from sparsereel.analysis.comparison import compare_runs
from sparsereel.analysis.curves import plot_curves, read_metrics
from sparsereel.analysis.offsets import plot_offsets
from sparsereel.analysis.sweep_folder import read_sweep
from sparsereel.analysis.sweep_plots import plot_sweep

__all__ = ["compare_runs", "plot_curves", "plot_offsets", "plot_sweep", "read_metrics", "read_sweep"]

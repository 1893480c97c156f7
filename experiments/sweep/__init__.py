"""Implements `sparsereel sweep`. The packaged sweeps themselves are in `experiments.sweeps`."""

from sparsereel.experiments.sweep.command import main

__all__ = ["main"]

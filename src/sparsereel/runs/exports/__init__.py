"""Writes and reads the files that carry a run's weights and predictors to other runs and tools."""

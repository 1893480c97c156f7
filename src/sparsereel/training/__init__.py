"""Training runs, and the models that they leave."""

from sparsereel.training.config import CheckpointConfig, OptimizerConfig, RunConfig, ValidationConfig
from sparsereel.training.exporting import export
from sparsereel.training.generation import sample
from sparsereel.training.loop import train

__all__ = ["CheckpointConfig", "OptimizerConfig", "RunConfig", "ValidationConfig", "export", "sample", "train"]

"""Trains a model, and samples and exports what it learned. Also the base classes for changing how it trains."""

from sparsereel.conditions import Conditions
from sparsereel.config.run import CheckpointConfig, LoggingConfig, RunConfig, ValidationConfig
from sparsereel.data.batches import Batch
from sparsereel.diffusion.config import ObjectiveConfig
from sparsereel.diffusion.flow import Noise
from sparsereel.model.blocks import ModelInputs
from sparsereel.objectives import FewStep, FlowMatching
from sparsereel.objectives.objective import Objective, Review, TrainedModel
from sparsereel.optimizers import AdamW, Optimizer, OptimizerConfig
from sparsereel.runs.exports.exporting import export
from sparsereel.runs.writers import MetricWriter, SampleVideo
from sparsereel.sampling.sampler import Sampler, sample
from sparsereel.training.loop import train

__all__ = [
    "AdamW",
    "Batch",
    "CheckpointConfig",
    "Conditions",
    "FewStep",
    "FlowMatching",
    "LoggingConfig",
    "MetricWriter",
    "ModelInputs",
    "Noise",
    "Objective",
    "ObjectiveConfig",
    "Optimizer",
    "OptimizerConfig",
    "Review",
    "RunConfig",
    "SampleVideo",
    "Sampler",
    "TrainedModel",
    "ValidationConfig",
    "export",
    "sample",
    "train",
]

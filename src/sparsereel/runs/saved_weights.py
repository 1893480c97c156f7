"""Reads a run's newest weights as NumPy arrays, a part at a time, to export them or start another run from them."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from sparsereel.config.pretrained import open_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.model import lora
from sparsereel.model.parts import Tree, part_names
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.runs.checkpoints.folder import checkpoint_digest
from sparsereel.sparsity.measured import Measured


@dataclasses.dataclass(frozen=True)
class SavedWeights:
    """Gives the weights in one checkpoint. A part is the model's stem, one of its blocks, or its output layer."""

    checkpoint: Checkpoint
    config: RunConfig  # the run's own
    run_id: str

    @property
    def step(self) -> int:
        return self.checkpoint.step

    @property
    def run(self) -> Path:
        return self.checkpoint.path.parents[1]

    @property
    def digest(self) -> str:
        return checkpoint_digest(self.checkpoint.path)

    @property
    def base_digest(self) -> str:
        """Returns the digest of `model.pretrained` if that is what a LoRA adapts, or else an empty string."""
        return self.checkpoint.metadata["base"] if self.config.lora.rank else ""

    def trained_parts(self, *, averaged: bool) -> Iterator[Tree]:
        """Yields the trained weights of each part, or with `averaged` their moving average, if one was kept."""
        field = "average" if averaged and self.config.optimizer.ema else "weights"
        return (self._read(f"model.{part}.{field}") for part in part_names(self.config.model))

    def base_parts(self, precision: str = "float32") -> Iterator[Tree]:
        """Yields the frozen weights of each part of a LoRA run, with any `model.loras` merged for this precision."""
        if digest := self.base_digest:
            return open_pretrained(self.config, digest).read_parts(precision)
        return (self._read(f"base.weights.{part}") for part in part_names(self.config.model))

    def parts(self, *, averaged: bool, precision: str = "float32") -> Iterator[Tree]:
        """Yields all the weights of each part. Under LoRA, the adapters stand beside the matrices, unmerged."""
        trained = self.trained_parts(averaged=averaged)
        return map(lora.joined, self.base_parts(precision), trained) if self.config.lora.rank else trained

    def predictors(self) -> tuple[list[Tree], Measured]:
        """Returns each predictor's weights, and what the run had measured."""
        layers = self._read("predictors")
        weights = [layers[str(n)].get("weights", {}) for n in range(len(layers))]
        return weights, self.checkpoint.measured() or self.config.schedule.start()

    def _read(self, path: str) -> Tree:
        return self.checkpoint.read(path.split("."))

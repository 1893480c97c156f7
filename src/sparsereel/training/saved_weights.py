"""A run's newest weights as NumPy arrays, a part at a time: to export them, or to start another run from them."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from flax import traverse_util

from sparsereel.errors import InputError
from sparsereel.model import lora
from sparsereel.model.parts import Tree, part_names, weight_shapes
from sparsereel.sparsity.stages import SparsityState
from sparsereel.training.checkpoints import Checkpoint
from sparsereel.training.config import RunConfig
from sparsereel.training.pretrained import open_pretrained

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SavedWeights:
    checkpoint: Checkpoint
    config: RunConfig  # the run's own

    @property
    def step(self) -> int:
        return self.checkpoint.step

    @property
    def run(self) -> Path:
        return self.checkpoint.path.parents[1]

    @property
    def base_digest(self) -> str:
        """Of `model.pretrained`, if that is what a LoRA adapts."""
        return self.checkpoint.metadata["base"]

    def trained_parts(self, *, averaged: bool) -> Iterator[Tree]:
        field = "average" if averaged and self.config.optimizer.ema else "weights"
        return (self._read(f"model.{part}.{field}") for part in part_names(self.config.model))

    def base_parts(self) -> Iterator[Tree]:
        if digest := self.base_digest:
            return open_pretrained(self.config, digest).read_parts()
        return (self._read(f"base.weights.{part}") for part in part_names(self.config.model))

    def parts(self, *, averaged: bool) -> Iterator[Tree]:
        """Under LoRA, with the adapters beside the matrices."""
        trained = self.trained_parts(averaged=averaged)
        return map(lora.joined, self.base_parts(), trained) if self.config.lora.rank else trained

    def predictors(self) -> tuple[list[Tree], SparsityState]:
        layers = self._read("predictors")
        weights = [layers[str(n)].get("weights", {}) for n in range(len(layers))]
        return weights, SparsityState(**self._read("sparsity"))

    def parts_for(self, new: RunConfig) -> Iterator[Tree]:
        """For a new run, with only the local parts that it has a use for. A LoRA is carried on, or merged."""
        own = self.config
        for name in ("layers", "heads", "head_dim", "patch"):  # these can differ between weights of equal shapes
            if (found := getattr(own.model, name)) != (wanted := getattr(new.model, name)):
                raise InputError(f"model.init_from: {self.run} has model.{name}={found}, not {wanted}")
        if own.lora.rank and new.lora.rank and (own.lora.rank, own.lora.scale) != (new.lora.rank, new.lora.scale):
            raise InputError(
                f"model.init_from: {self.run} has lora.rank={own.lora.rank} and lora.alpha={own.lora.alpha}. Keep "
                "those to train it on, or set lora.rank=0 to merge it. For another LoRA on top of it, export it first"
            )
        if lost := set().union(*map(set.difference, own.local_parts, new.local_parts)):
            _logger.warning("model.init_from: layers of this run have no use for %s of %s", sorted(lost), self.run)
        parts = self.parts(averaged=False)
        if not new.lora.rank:
            parts = (lora.merged(part, own.lora) for part in parts)
        return map(self._fitted, part_names(new.model), parts, weight_shapes(new.model, new.local_plans, new.lora))

    def _fitted(self, part: str, weights: Tree, shapes: Tree) -> Tree:
        found, wanted = (traverse_util.flatten_dict(tree) for tree in (weights, shapes))
        for path, leaf in wanted.items():
            name = ".".join((part, *path))
            if path in found and found[path].shape != leaf.shape:
                raise InputError(
                    f"{name} in {self.run} has shape {found[path].shape}, and this config needs {leaf.shape}"
                )
            if path not in found and not lora.is_trained(path):
                raise InputError(f"model.init_from: {self.run} lacks {name}")
        return traverse_util.unflatten_dict({path: found[path].astype("float32") for path in wanted if path in found})

    def _read(self, path: str) -> Tree:
        return self.checkpoint.read(path.split("."))

"""Keeps a LoRA file of every save, and opens one as it would that step's checkpoint, which may be long gone.

It is the file that `export --format=lora` would write, with any predictor beside it.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from sparsereel.digests import files_digest
from sparsereel.engine.network import Network
from sparsereel.engine.state import TrainState
from sparsereel.errors import InputError
from sparsereel.model.parts import Tree
from sparsereel.model.wan.export import STEP, write_lora
from sparsereel.model.wan.lora_file import LoraFile
from sparsereel.model.wan.lora_source import LoraSource
from sparsereel.offload.host import to_device
from sparsereel.parallel.processes import is_leader
from sparsereel.runs.exports.predictor_file import predictor_beside, read_predictors, write_predictors
from sparsereel.runs.saved_weights import SavedWeights
from sparsereel.sparsity.measured import Measured
from sparsereel.tensor_format import RUN_ID, exporting_run, verified_metadata

_logger = logging.getLogger(__name__)


def lora_writer(file: Path, network: Network, state: TrainState, run_id: str) -> Callable[[], None]:
    """Copies the state's LoRA to the host, and returns a function that writes it. Every process must call this.

    Nothing is written unless the state has trained a LoRA, and nothing else.
    """
    config = network.config
    if not config.lora.rank or any(config.local_parts) or not config.schedule.trains_model(state.step):
        return lambda: None
    trained = [part.weights if part.average is None else part.average for part in state.model.flat()]
    # They are true copies, since the next step overwrites these arrays.
    parts = [jax.tree.map(np.array, network.mesh.replicate(to_device(part))) for part in trained]
    predictors = jax.tree.map(np.array, [predictor.weights for predictor in state.predictors])

    def write() -> None:
        if predictors:
            write_predictors(predictor_beside(file), config, predictors, state.measured, state.step, run_id)
        write_lora(file, config.model, config.lora, parts, np.dtype(np.float32), run_id, state.step)

    return write if is_leader() else lambda: None


def needs_writing(file: Path, run_id: str) -> bool:
    """Returns whether a kept LoRA is missing, or is this run's and is damaged, or has a predictor that is."""
    try:
        for own in filter(Path.exists, (file, predictor_beside(file))):
            verified_metadata(own)
    except InputError as error:
        _logger.warning("%s", error)
        return exporting_run(file) == run_id
    return not file.exists()


@dataclasses.dataclass(frozen=True)
class KeptLora(SavedWeights):
    """Gives the weights of an earlier step from its LoRA file. The frozen ones are those of any checkpoint."""

    file: Path
    own_step: int

    def __post_init__(self) -> None:
        metadata = verified_metadata(self.file)
        if metadata.get(RUN_ID) != self.run_id:
            raise InputError(f"{self.file} is not this run's")
        if int(metadata.get(STEP, self.own_step)) != self.own_step:
            raise InputError(f"{self.file} holds step {metadata[STEP]}, and not the step in its name")

    @property
    def step(self) -> int:
        return self.own_step

    @property
    def digest(self) -> str:
        return files_digest([self.file])

    def trained_parts(self, *, averaged: bool) -> Iterator[Tree]:
        return iter(LoraFile(LoraSource(self.file), self.config.model).adapters(self.config.lora))

    def predictors(self) -> tuple[list[Tree], Measured]:
        if not self.config.predicts:
            return super().predictors()
        return read_predictors(self.config, predictor_beside(self.file))

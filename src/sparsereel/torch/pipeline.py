"""Loads a run's export as a diffusers pipeline that attends, and takes its steps, as the run does."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
from diffusers import SchedulerMixin  # diffusers looks for a component's base class in the component's own module
from diffusers.configuration_utils import register_to_config

from sparsereel.errors import InputError
from sparsereel.files import read_json
from sparsereel.model.wan.pipeline import FEW_STEP_SCHEDULER, INDEX, SCHEDULER
from sparsereel.torch.models import sparsify

__all__ = ["FewStepScheduler", "SchedulerMixin", "load_pipeline"]

_PREDICTORS = {
    "predictor.safetensors": "transformer",
    "high_noise.predictor.safetensors": "transformer",
    "low_noise.predictor.safetensors": "transformer_2",
}


def load_pipeline(folder: str | Path, **options: Any) -> Any:
    """Returns the pipeline that `export --format=diffusers` wrote, with its learned sparse attention.

    A few-step run's takes its own steps, with no guidance. The options are those of `from_pretrained`.
    """
    folder = Path(folder).expanduser()
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} has no {INDEX}, so it is not a whole pipeline")
    scheduler = read_json(folder / SCHEDULER)
    is_few_step = scheduler["_class_name"] == FEW_STEP_SCHEDULER
    kind = getattr(diffusers, read_json(folder / INDEX)["_class_name"])
    own = {"scheduler": FewStepScheduler(scheduler["levels"])} if is_few_step else {}
    pipeline = kind.from_pretrained(folder, **own | options)
    for name, component in _PREDICTORS.items():
        if (folder / name).is_file():
            sparsify(getattr(pipeline, component), pattern=folder / name)
    if is_few_step:
        pipeline.__class__ = _unguided(kind)
    return pipeline


class FewStepScheduler(diffusers.FlowMatchEulerDiscreteScheduler):
    """Takes Euler steps from the noise levels that a few-step model was trained for, and from no others."""

    @register_to_config
    def __init__(self, levels: Sequence[float]) -> None:
        super().__init__()

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        if num_inference_steps != len(levels := self.config.levels):
            raise InputError(
                f"this export takes {len(levels)} steps with no guidance, and not {num_inference_steps}. "
                "sparsereel.torch.load_pipeline sets both"
            )
        super().set_timesteps(sigmas=list(levels), device=device)


@functools.cache
def _unguided(kind: Any) -> type:
    """Returns the pipeline's class with a few-step model's defaults."""

    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        if any(options.get(name) not in (None, 1) for name in ("guidance_scale", "guidance_scale_2")):
            raise InputError("a few-step model has its guidance built in, so guidance_scale must be 1")
        steps = {"num_inference_steps": len(self.scheduler.config.levels)}
        return kind.__call__(self, *arguments, **steps | options | {"guidance_scale": 1})

    return type(kind.__name__, (kind,), {"__call__": call})

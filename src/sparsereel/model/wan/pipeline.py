"""Reads what a diffusers pipeline says besides its weights: its scheduler, and its own settings."""

from pathlib import Path
from typing import Any, NamedTuple

from sparsereel.errors import InputError
from sparsereel.files import read_json
from sparsereel.model.config import ModelConfig

INDEX, SCHEDULER = "model_index.json", "scheduler/scheduler_config.json"
FEW_STEP_SCHEDULER = "FewStepScheduler"  # a class of `sparsereel.torch.pipeline`

_CONVERTERS_SHIFT = 3.0
_CHOSEN = "_shift_is_chosen"  # in an export's scheduler. diffusers ignores a key with an underscore
_SHARED = {
    "num_train_timesteps": 1000,
    "use_dynamic_shifting": False,
    "use_karras_sigmas": False,
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
    "shift_terminal": None,
}


class _Scheduler(NamedTuple):
    """Says which of our solvers a diffusers scheduler equals, and under which settings."""

    solver: str
    shift_key: str
    defaults: dict[str, Any]  # the settings under which it is our solver, where those are diffusers' defaults
    required: dict[str, Any]  # the same, where they are not


_SCHEDULERS = {
    "UniPCMultistepScheduler": _Scheduler(
        "unipc",
        "flow_shift",
        _SHARED
        | {"solver_order": 2, "solver_type": "bh2", "predict_x0": True, "lower_order_final": True}
        | {"thresholding": False, "disable_corrector": [], "final_sigmas_type": "zero"},
        {"prediction_type": "flow_prediction", "use_flow_sigmas": True},
    ),
    "FlowMatchEulerDiscreteScheduler": _Scheduler(
        "euler", "shift", _SHARED | {"invert_sigmas": False, "stochastic_sampling": False}, {}
    ),
}


def read_settings(pipeline: Path | None, name: str) -> dict[str, Any]:
    """Returns one of a pipeline's JSON files, or nothing if there is no such file."""
    if pipeline is None or not (pipeline / name).is_file():
        return {}
    settings = read_json(pipeline / name)
    if not isinstance(settings, dict):
        raise InputError(f"{pipeline / name} must hold a JSON object")
    return settings


def pipeline_boundary(pipeline: Path | None) -> float | None:
    """Returns the noise level at which the pipeline changes experts, or None if it names none."""
    boundary = read_settings(pipeline, INDEX).get("boundary_ratio")
    if boundary is not None and not (isinstance(boundary, float) and 0 < boundary < 1):
        raise InputError(f"the boundary_ratio of {pipeline} must lie between 0 and 1, and is {boundary!r}")
    return boundary


def has_placeholder_shift(pipeline: Path | None) -> bool:
    """Returns whether the scheduler has the shift that diffusers' converter writes, whatever the model's own."""
    return scheduler_shift(pipeline) == _CONVERTERS_SHIFT and not read_settings(pipeline, SCHEDULER).get(_CHOSEN)


def scheduler_shift(pipeline: Path | None) -> float | None:
    """Returns the shift of the pipeline's noise levels, or None if it has no scheduler."""
    settings = read_settings(pipeline, SCHEDULER)
    if not settings:
        return None
    if settings.get("use_dynamic_shifting"):
        raise InputError(
            f"the scheduler of {pipeline} shifts by the video's size, which is not supported: set flow.shift"
        )
    shift = settings.get(_shift_key(settings), 1.0)
    if not isinstance(shift, int | float) or shift <= 0:
        raise InputError(f"the scheduler of {pipeline} has a shift of {shift!r}: set flow.shift")
    return float(shift)


def scheduler_solver(pipeline: Path | None) -> str | None:
    """Returns the solver that does what the pipeline's scheduler does, or None if it has no scheduler."""
    settings = read_settings(pipeline, SCHEDULER)
    if not settings:
        return None
    advice = "which is not supported: set sampler.solver to unipc or euler"
    known = _SCHEDULERS.get(str(settings.get("_class_name")))
    if known is None:
        raise InputError(f"the scheduler of {pipeline} is a {settings.get('_class_name')}, {advice}")
    for name, wanted in (known.defaults | known.required).items():
        found = settings.get(name, known.defaults.get(name))
        if found != wanted:
            raise InputError(f"the scheduler of {pipeline} has {name}={found}, {advice}")
    return known.solver


def scheduler_for_export(pipeline: Path | None, shift: float) -> dict[str, Any]:
    """Returns the pipeline's own scheduler, or Wan's if it has none, with this shift."""
    wans = {"_class_name": "UniPCMultistepScheduler", **_SCHEDULERS["UniPCMultistepScheduler"].required}
    settings = read_settings(pipeline, SCHEDULER) or wans
    return settings | {_shift_key(settings): shift, _CHOSEN: True}


def index_for_export(pipeline: Path | None, model: ModelConfig) -> dict[str, Any]:
    """Returns the pipeline's own model_index.json, with what it must say of this model's transformers."""
    transformer = ["diffusers", "WanTransformer3DModel"]
    index: dict[str, Any] = {"_class_name": "WanImageToVideoPipeline" if model.condition_channels else "WanPipeline"}
    index |= {name: value for name, value in read_settings(pipeline, INDEX).items() if name != "_name_or_path"}
    experts = {"transformer_2": transformer, "boundary_ratio": model.boundary} if model.expert else {}
    return (
        index | {"transformer": transformer} | experts | ({"expand_timesteps": True} if model.pins_first_frame else {})
    )


def _shift_key(settings: dict[str, Any]) -> str:
    if known := _SCHEDULERS.get(str(settings.get("_class_name"))):
        return known.shift_key
    return "flow_shift" if "flow_shift" in settings else "shift"

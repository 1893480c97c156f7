"""Chooses a backend: a named one runs or raises, and `auto` logs what it picked."""

import functools
import logging

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from pallas_kernels import interpreter
from pallas_kernels.shapes import Array

BACKENDS = ("auto", "hopper", "xla", "reference")
_logger = logging.getLogger(__name__)


class BackendError(ValueError):
    """The named backend cannot run these inputs on this device."""


def choose_backend(operator: str, requested: str, input_obstacle: str | None) -> str:
    """The backend to run here. `input_obstacle` says why the Hopper kernel cannot take the inputs, if so."""
    if requested not in BACKENDS:
        raise BackendError(f"{operator} has no backend {requested!r}; choose one of {', '.join(BACKENDS)}")
    if requested in ("xla", "reference"):
        return requested
    obstacle = _device_obstacle() or input_obstacle
    if requested == "auto":
        return _log_choice(operator, obstacle)
    if obstacle:
        raise _refusal(operator, obstacle)
    return "hopper"


def choose_for_call(operator: str, requested: str, input_obstacle: str | None, operand: Array) -> tuple[str, Array]:
    """As `choose_backend`, but a host with no GPU may still trace the Hopper kernels, to compile them for one.

    The refusal then rides on the returned `operand`, and is raised if that is evaluated or lowered for the CPU.
    """
    if requested != "hopper" or jax.default_backend() != "cpu" or interpreter.is_active():
        return choose_backend(operator, requested, input_obstacle), operand
    if input_obstacle:
        raise _refusal(operator, input_obstacle)
    return "hopper", _require_cuda.bind(operand, operator=operator)


def _device_obstacle() -> str | None:
    device = jax.local_devices()[0]
    if interpreter.is_active() or getattr(device, "compute_capability", None) == "9.0":
        return None
    return f"it needs a Hopper GPU (H100, H200), and this device is {device.device_kind}"


def _refusal(operator: str, obstacle: str | None) -> BackendError:
    return BackendError(f"the hopper backend cannot run {operator}: {obstacle}. Use the xla or auto backend.")


@functools.cache  # one line per distinct choice, not one per trace
def _log_choice(operator: str, obstacle: str | None) -> str:
    if obstacle:
        _logger.info("%s uses the xla backend, not hopper: %s", operator, obstacle)
        return "xla"
    _logger.info("%s uses the hopper backend", operator)
    return "hopper"


def _refuse_device(*_: object, operator: str) -> list[Array]:
    raise _refusal(operator, _device_obstacle())


_require_cuda = Primitive("require_cuda")
_require_cuda.def_impl(_refuse_device)
_require_cuda.def_abstract_eval(lambda operand, operator: operand)
mlir.register_lowering(_require_cuda, _refuse_device)  # type: ignore[arg-type]
mlir.register_lowering(_require_cuda, lambda _, operand, operator: [operand], platform="cuda")

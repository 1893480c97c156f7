"""Chooses a backend: a named one runs or raises, and `auto` logs what it picked."""

import contextlib
import contextvars
import functools
import importlib.util
import logging
from collections.abc import Iterator, Mapping

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels import interpreter
from pallas_kernels.shapes import Array

# An operator's GPU backends, fastest first, each with the reason why it cannot take the inputs, or None.
type Obstacles = Mapping[str, str | None]

_ANY_DEVICE = ("xla", "reference")
_assumed_capability = contextvars.ContextVar("assumed_capability", default=0.0)
_logger = logging.getLogger(__name__)


class BackendError(ValueError):
    """The named backend cannot run these inputs on this device."""


def compute_capability() -> float:
    """Of this process's NVIDIA GPU, or 0 on any other device."""
    device = jax.local_devices()[0]
    on_gpu = "cuda" in device.client.platform_version
    return _assumed_capability.get() or (float(device.compute_capability) if on_gpu else 0)


@contextlib.contextmanager
def assuming_hopper() -> Iterator[None]:
    """Chooses backends as an H100 would, to compile for one that is not there."""
    token = _assumed_capability.set(9.0)
    try:
        yield
    finally:
        _assumed_capability.reset(token)


def choose_backend(operator: str, requested: str, input_obstacles: Obstacles) -> str:
    """The backend to run here."""
    if requested not in (known := ("auto", *input_obstacles, *_ANY_DEVICE)):
        raise BackendError(f"{operator} has no backend {requested!r}; choose one of {', '.join(known)}")
    if requested in _ANY_DEVICE:
        return requested
    if requested != "auto":
        if obstacle := _device_obstacle(requested) or input_obstacles[requested]:
            raise _refusal(operator, requested, obstacle)
        return requested
    passed_over: list[str] = []
    for backend, input_obstacle in input_obstacles.items():
        if not (obstacle := _device_obstacle(backend) or input_obstacle):
            return _log_choice(operator, backend, *passed_over)
        passed_over.append(f"not {backend}: {obstacle}")
    return _log_choice(operator, "xla", *passed_over)


def choose_for_call(operator: str, requested: str, input_obstacles: Obstacles, operand: Array) -> tuple[str, Array]:
    """As `choose_backend`, but a host with no GPU may still trace the Hopper kernels, to compile them for one.

    The refusal then rides on the returned `operand`, and is raised if that is evaluated or lowered for the CPU.
    """
    if requested != "hopper" or jax.default_backend() != "cpu" or interpreter.is_active():
        return choose_backend(operator, requested, input_obstacles), operand
    if obstacle := input_obstacles["hopper"]:
        raise _refusal(operator, "hopper", obstacle)
    return "hopper", _require_cuda.bind(operand, operator=operator)


def _device_obstacle(backend: str) -> str | None:
    device = jax.local_devices()[0].device_kind
    if backend == "hopper":
        runs = interpreter.is_active() or compute_capability() == 9
        return None if runs else f"it needs a Hopper GPU (H100, H200), and this device is {device}"
    if compute_capability() < 8:
        return f"it needs an NVIDIA GPU of compute capability 8.0 or more, and this device is {device}"
    return None if importlib.util.find_spec("jax_triton") else "it needs the jax-triton package, which is not installed"


def _refusal(operator: str, backend: str, obstacle: str | None) -> BackendError:
    return BackendError(f"the {backend} backend cannot run {operator}: {obstacle}. Use the xla or auto backend.")


@functools.cache  # one line per distinct choice, not one per trace
def _log_choice(operator: str, backend: str, *passed_over: str) -> str:
    _logger.info("; ".join([f"{operator} uses the {backend} backend", *passed_over]))
    return backend


def _refuse_device(*_: object, operator: str) -> list[Array]:
    raise _refusal(operator, "hopper", _device_obstacle("hopper"))


_require_cuda = Primitive("require_cuda")
_require_cuda.def_impl(_refuse_device)
_require_cuda.def_abstract_eval(lambda operand, operator: operand)
batching.defvectorized(_require_cuda)
ad.defjvp(_require_cuda, lambda tangent, operand, operator: tangent)
mlir.register_lowering(_require_cuda, _refuse_device)  # type: ignore[arg-type]
mlir.register_lowering(_require_cuda, lambda _, operand, operator: [operand], platform="cuda")

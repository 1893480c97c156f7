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

from pallas_kernels.shapes import Array

# Maps each of an operator's GPU backends, fastest first, to the reason why it cannot take the inputs, or None.
type UnsupportedReasons = Mapping[str, str | None]

_ANY_DEVICE = ("xla", "reference")
_H100_MULTIPROCESSORS = 132
_assumed_capability = contextvars.ContextVar("assumed_capability", default=0.0)
_logger = logging.getLogger(__name__)


class BackendError(ValueError):
    """Reports that the named backend cannot run these inputs on this device."""


def compute_capability() -> float:
    """Returns the compute capability of this process's NVIDIA GPU, or 0 on any other device."""
    if _assumed_capability.get():
        return _assumed_capability.get()
    device = jax.local_devices()[0]
    on_gpu = "cuda" in device.client.platform_version
    return float(device.compute_capability) if on_gpu else 0


def count_multiprocessors() -> int:
    """Returns the GPU's number of streaming multiprocessors, or an H100's if there is no GPU."""
    return getattr(jax.local_devices()[0], "core_count", _H100_MULTIPROCESSORS)


@contextlib.contextmanager
def assuming_hopper() -> Iterator[None]:
    """Makes operators choose their backends as on an H100, in order to compile for one that is not there."""
    token = _assumed_capability.set(9.0)
    try:
        yield
    finally:
        _assumed_capability.reset(token)


def choose_backend(operator: str, requested: str, input_reasons: UnsupportedReasons) -> str:
    """Returns the backend that will run the operator here, or raises `BackendError` if the requested one cannot."""
    known = ("auto", *input_reasons, *_ANY_DEVICE)
    if requested not in known:
        raise BackendError(f"{operator} has no backend {requested!r}; choose one of {', '.join(known)}")
    if requested in _ANY_DEVICE:
        return requested
    if requested != "auto":
        reason = _unsupported_device_reason(requested) or input_reasons[requested]
        if reason:
            raise _refusal(operator, requested, reason)
        return requested
    passed_over: list[str] = []
    for backend, input_reason in input_reasons.items():
        reason = _unsupported_device_reason(backend) or input_reason
        if not reason:
            return _log_choice(operator, backend, *passed_over)
        passed_over.append(f"not {backend}: {reason}")
    return _log_choice(operator, "xla", *passed_over)


def choose_for_call(
    operator: str, requested: str, input_reasons: UnsupportedReasons, operand: Array
) -> tuple[str, Array]:
    """Chooses a backend as `choose_backend` does, but lets a host with no GPU trace the Hopper kernels.

    That is how they are compiled for a GPU elsewhere. The returned `operand` then carries the device check, which
    raises `BackendError` if it is evaluated or lowered for the CPU.
    """
    if requested != "hopper" or jax.default_backend() != "cpu" or _has_hopper_gpu():
        return choose_backend(operator, requested, input_reasons), operand
    if input_reasons["hopper"]:
        raise _refusal(operator, "hopper", input_reasons["hopper"])
    return "hopper", _require_cuda.bind(operand, operator=operator)


def _has_hopper_gpu() -> bool:
    return compute_capability() == 9


def _unsupported_device_reason(backend: str) -> str | None:
    """Returns why this process's device cannot run a GPU backend, or None if it can."""
    device = jax.local_devices()[0].device_kind
    if backend == "hopper":
        return None if _has_hopper_gpu() else f"it needs a Hopper GPU (H100, H200), and this device is {device}"
    if compute_capability() < 8:
        return f"it needs an NVIDIA GPU of compute capability 8.0 or more, and this device is {device}"
    return None if importlib.util.find_spec("jax_triton") else "it needs the jax-triton package, which is not installed"


def _refusal(operator: str, backend: str, reason: str | None) -> BackendError:
    return BackendError(f"the {backend} backend cannot run {operator}: {reason}. Use the xla or auto backend.")


@functools.cache  # one line per distinct choice, not one per trace
def _log_choice(operator: str, backend: str, *passed_over: str) -> str:
    _logger.info("; ".join([f"{operator} uses the {backend} backend", *passed_over]))
    return backend


def _refuse_device(*_: object, operator: str) -> list[Array]:
    raise _refusal(operator, "hopper", _unsupported_device_reason("hopper"))


_require_cuda = Primitive("require_cuda")
_require_cuda.def_impl(_refuse_device)
_require_cuda.def_abstract_eval(lambda operand, operator: operand)
batching.defvectorized(_require_cuda)
ad.defjvp(_require_cuda, lambda tangent, operand, operator: tangent)
mlir.register_lowering(_require_cuda, _refuse_device)  # type: ignore[arg-type]
mlir.register_lowering(_require_cuda, lambda _, operand, operator: [operand], platform="cuda")

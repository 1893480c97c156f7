"""Runs a JAX function on PyTorch's tensors, without copying its inputs."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from sparsereel.errors import InputError

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_ALIGNMENT = 64  # bytes, which XLA assumes of every buffer
_last_streams: dict[torch.device, torch.cuda.Stream] = {}


def run(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` with every tensor as a JAX array, in the order of the current stream, and returns tensors.

    These lie in JAX's memory, which PyTorch's `record_stream` cannot guard. So clone any that a user will get.
    """
    _start_jax()
    device = next(x.device for x in jax.tree.leaves(arguments) if isinstance(x, torch.Tensor))
    if device.type == "cuda":
        # JAX waits for the stream that gives it its inputs, and may then reuse memory that the last one still reads.
        stream = torch.cuda.current_stream(device)
        if (last := _last_streams.get(device, stream)) != stream:
            stream.wait_stream(last)
        _last_streams[device] = stream
    with _current(device):
        results = function(*jax.tree.map(lambda x: _to_jax(x) if isinstance(x, torch.Tensor) else x, arguments))
        return jax.tree.map(lambda x: torch.from_dlpack(x) if isinstance(x, jax.Array) else x, results)


def constants[T](values: T, device: torch.device) -> T:
    """Puts NumPy arrays on a device as JAX's own, which `run` then passes on at no cost."""
    with _current(device):
        return jax.block_until_ready(jax.tree.map(lambda x: _to_jax(torch.tensor(x, device=device)), values))


def _current(device: torch.device) -> torch.cuda.device:
    return torch.cuda.device(device if device.type == "cuda" else -1)


def abstract(x: torch.Tensor) -> jax.ShapeDtypeStruct:
    """Returns a tensor's shape and type, as JAX names them."""
    if x.dtype == torch.float64:
        raise InputError("sparse attention takes bfloat16, float16 or float32, and not float64")
    return jax.ShapeDtypeStruct(tuple(map(int, x.shape)), jnp.dtype(str(x.dtype).removeprefix("torch.")))


def _to_jax(x: torch.Tensor) -> jax.Array:
    x = x.detach().contiguous()
    return jax.dlpack.from_dlpack(x.clone() if x.data_ptr() % _ALIGNMENT else x)


@functools.cache
def _start_jax() -> None:
    """Starts JAX so that it takes GPU memory as it needs it, and not three quarters at once."""
    if is_ours := _PREALLOCATE not in os.environ:
        os.environ[_PREALLOCATE] = "false"
    try:
        jax.devices()
    finally:
        if is_ours:
            del os.environ[_PREALLOCATE]


def require_backend(device: torch.device) -> None:
    """Raises unless JAX can compute where a tensor lies."""
    _start_jax()
    if device.type not in ("cpu", "meta") and (device.type, jax.default_backend()) != ("cuda", "gpu"):
        raise InputError(f"JAX cannot compute on {device}. For an NVIDIA GPU, install sparsereel's cuda extra")

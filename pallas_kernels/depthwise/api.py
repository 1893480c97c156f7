"""Defines `depthwise_convolution`, which picks a backend and gives it a gradient rule."""

import functools

import jax

from pallas_kernels.backends import choose_for_call
from pallas_kernels.depthwise import hopper, reference, xla
from pallas_kernels.shapes import Array, Float
from pallas_kernels.varying import vary_alike, vary_like

type _Video = Float[Array, "B T Y X W"]
type _Kernel = Float[Array, "frames rows columns W"]

_BACKENDS = {"hopper": hopper, "xla": xla}


def depthwise_convolution(x: _Video, kernel: _Kernel, *, backend: str = "auto") -> _Video:
    """Convolves each channel of a video with its own kernel, whose sides are odd. Values outside the grid are zero.

    `backend` is "hopper", "xla", "reference", or "auto" for the fastest that can run.
    """
    backend, x = choose_for_call("depthwise_convolution", backend, hopper.unsupported_reasons(x, kernel), x)
    return reference.convolve(x, kernel) if backend == "reference" else _convolve(backend, *vary_alike((x, kernel)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve(backend: str, x: _Video, kernel: _Kernel) -> _Video:
    return vary_like(_BACKENDS[backend].convolve(x, kernel), x)


def _forward(backend: str, x: _Video, kernel: _Kernel) -> tuple[_Video, tuple[_Video, _Kernel]]:
    return _convolve(backend, x, kernel), (x, kernel)


def _backward(backend: str, inputs: tuple[_Video, _Kernel], d_out: _Video) -> tuple[_Video, _Kernel]:
    x, kernel = inputs
    # With the two swapped and the result flipped, both gradients read one copy of `d_out` with a border of zeros.
    d_kernel = _BACKENDS[backend].correlate(d_out, x, kernel)[::-1, ::-1, ::-1].astype(kernel.dtype)
    return _convolve(backend, d_out, kernel[::-1, ::-1, ::-1]), vary_like(d_kernel, x)


_convolve.defvjp(_forward, _backward)

"""Runs the kernels on the GPU where it can take them, and else in an interpreter: Hopper's with race detection."""

import contextlib
import os
from unittest import mock

import jax
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends import compute_capability

ON_HOPPER, ON_GPU = compute_capability() == 9, compute_capability() >= 8
BACKENDS = ["xla", "hopper", "triton"]
SLOW_ON_HOPPER = ["xla", pytest.param("hopper", marks=pytest.mark.slow), "triton"]

os.environ.setdefault("TRITON_INTERPRET", "0" if ON_GPU else "1")


def running(backend):
    if backend == "triton" and not ON_GPU:
        pytest.importorskip("jax_triton", reason="Triton is for Linux only")
        from tests.kernels.triton_stand_ins import interpreted

        return interpreted()
    return _interpreted_with_race_detection() if backend == "hopper" and not ON_HOPPER else contextlib.nullcontext()


@contextlib.contextmanager
def _interpreted_with_race_detection():
    # The interpreter makes a detector for each kernel and forgets the last, so collect them all.
    detectors, make_detector = [], gpu_callbacks.GPURaceDetectionState

    def collect(**arguments):
        detectors.append(make_detector(**arguments))
        return detectors[-1]

    with (
        mock.patch.object(gpu_callbacks, "GPURaceDetectionState", collect),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield
        jax.effects_barrier()
    assert detectors, "no kernel was interpreted"
    assert not any(detector.races_found for detector in detectors), "the interpreter found a race"

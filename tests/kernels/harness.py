"""Runs the Hopper kernels on the GPU where there is one, and else in the interpreter with race detection."""

import contextlib
from unittest import mock

import jax
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
BACKENDS = ["xla", "hopper"]
SLOW_ON_HOPPER = ["xla", pytest.param("hopper", marks=pytest.mark.slow)]


@contextlib.contextmanager
def running(backend):
    if backend != "hopper" or ON_HOPPER:
        yield
        return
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

import gc
import os
import tempfile
from pathlib import Path

import pytest

from sparsereel.launch.environment import configure_xla

# Test processes share one GPU, and one fresh cache that never touches the user's.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# An interpreted warp that waits at a barrier can hold one of XLA's threads, and with one a core they could all be held.
os.environ.setdefault("PJRT_NPROC", str(max(8, os.cpu_count() or 0)))
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="sparsereel-tests-")
    os.environ["SPARSEREEL_CACHE"] = _cache.name
# Tests that compare bit for bit need it on a GPU, where sums in scatters and in cuDNN otherwise come in any order.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_exclude_nondeterministic_ops=true"
configure_xla()  # as the command does, which also lets the workers and their subprocesses share compilations


def pytest_runtest_setup(item):
    from tests.kernels.harness import ON_HOPPER

    if item.get_closest_marker("gpu") and not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A worker cannot send a captured log that names a file whose name is not UTF-8."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


def pytest_runtest_teardown():
    """Each program compiled for a CPU holds memory mappings, and Linux gives a process only 65,530."""
    import jax

    if (mappings := Path("/proc/self/maps")).exists() and mappings.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()

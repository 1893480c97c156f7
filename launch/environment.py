"""Makes XLA's settings. They are read once, when JAX starts, and any that the user has set are left alone."""

import os
import subprocess
from typing import TYPE_CHECKING

from sparsereel.files import cache_root
from sparsereel.planning.host import POOL_LIMIT, limit_for

if TYPE_CHECKING:  # It imports JAX, which must wait for these settings.
    from sparsereel.planning.resources import Needs

_XLA_FLAGS = {
    # cuBLAS is as fast at these sizes, and tuning Triton's products costs most of a first step.
    "xla_gpu_enable_triton_gemm": "false",
    # This overlaps the exchange with attention. By itself, XLA turns it on only for Hopper and Blackwell.
    "xla_gpu_enable_latency_hiding_scheduler": "true",
}


def configure_xla() -> None:
    """Sets the command's defaults for XLA's flags, its GPU memory and the compilation cache, in the environment."""
    defaults = {
        "JAX_COMPILATION_CACHE_DIR": str(cache_root() / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",  # a step is many small programs
    }
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both spellings at once
        defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.92"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    given = os.environ.get("XLA_FLAGS", "")
    added = [f"--{name}={value}" for name, value in _XLA_FLAGS.items() if name not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()


def take_memory_on_demand() -> None:
    """Leaves what JAX does not use of a GPU to other processes. Call it before anything uses a device."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def gpu_bytes() -> int:
    """Returns the memory of the first GPU that a run takes, or 0. It asks the driver, to leave JAX unstarted."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    try:
        listed = subprocess.check_output(
            query if first.isdecimal() else [*query, f"--id={first}"], text=True, stderr=subprocess.DEVNULL
        )
        sizes = [2**20 * int(size) for size in listed.split()]
        if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            sizes.sort(reverse=True)  # CUDA counts the fastest cards first, so a small one for the display comes last.
        return sizes[int(first) if first.isdecimal() else 0]
    except (OSError, ValueError, IndexError, subprocess.CalledProcessError):
        return 0


def size_memory(*runs: "Needs") -> None:
    """Fits XLA's pinned host memory and its GPU allocator to these runs. Call it before anything uses a device."""
    if pool := max(run.pool for run in runs):
        os.environ.setdefault(POOL_LIMIT, str(limit_for(pool)))
    # XLA's own allocator leaves a block's output in the middle of its pool, and then has no piece of this size.
    if max(run.working for run in runs) > gpu_bytes() / 2 > 0:
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")

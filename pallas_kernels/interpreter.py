"""Every allowance made for Pallas's GPU interpreter, which runs the Hopper kernels on a CPU.

It has no rule for `run_state`, and its `wgmma` takes the left operand from shared memory only.
"""

from typing import Any

import jax.numpy as jnp
from jax._src import config  # Pallas has a public setter for the mode, but no getter
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.shapes import Array, Float

type Ref = Any


def is_active() -> bool:
    """Whether tracing is under `plgpu.force_gpu_interpret_mode`."""
    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def staging_buffer(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    """Scratch for `wgmma_from_registers`. A GPU needs none."""
    return plgpu.SMEM(shape, dtype) if is_active() else None


def wgmma_from_registers(accumulator: Ref, a: Float[Array, "m k"], b: Ref, staging: Ref, place: Any) -> None:
    if staging is not None:
        staging[place] = a
        plgpu.commit_smem()
        a = staging.at[place]
    plgpu.wgmma(accumulator, a, b)


def add_product(total: Float[Array, "m n"], a: Float[Array, "m k"], b: Ref) -> Float[Array, "m n"]:
    """total + a @ b, awaited."""
    if is_active():
        total += jnp.dot(a, b[...], preferred_element_type=jnp.float32)
        plgpu.commit_smem()
        return total
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, a, b))(plgpu.ACC.init(total))

"""Pins a given first frame, which is how Wan 2.2's 5B model takes an image.

The frame's clean latents take the place of its noisy tokens, at timestep 0. What the model predicts there is not used.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.conditions import FIRST_FRAME, Conditions
from sparsereel.geometry.token_order import Grid, to_tokens, token_positions
from sparsereel.model.blocks import ModelInputs


def with_first_frame_pinned(inputs: ModelInputs, grid: Grid, patch: Grid) -> ModelInputs:
    """Returns the inputs with any first frame among their conditions moved into their tokens."""
    return _pinned(inputs, grid, patch) if FIRST_FRAME in inputs.conditions.per_sample else inputs


def predicted_tokens(inputs: ModelInputs, grid: Grid) -> Int[np.ndarray, " M"] | None:
    """Returns the tokens that a loss should cover, or None if that is all of them."""
    return np.flatnonzero(~_is_first(grid)) if FIRST_FRAME in inputs.conditions.per_sample else None


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pinned(inputs: ModelInputs, grid: Grid, patch: Grid) -> ModelInputs:
    per_sample, is_first = dict(inputs.conditions.per_sample), _is_first(grid)
    still = to_tokens(per_sample.pop(FIRST_FRAME).repeat(grid[0] * patch[0], axis=1), patch)
    tokens = jnp.where(is_first[:, None], still, inputs.tokens)
    # Timestep 0 becomes the last entry of each sample's table.
    table = jnp.pad(inputs.timesteps.reshape(len(inputs.timesteps), -1), [(0, 0), (0, 1)])
    index = jnp.zeros(tokens.shape[:2], jnp.int32) if inputs.timestep_index is None else inputs.timestep_index
    return ModelInputs(
        tokens,
        jnp.broadcast_to(table, (len(tokens), table.shape[1])),
        Conditions(per_sample, inputs.conditions.per_token),
        jnp.where(is_first, table.shape[1] - 1, index),
    )


@functools.lru_cache(32)
def _is_first(grid: Grid) -> np.ndarray:
    return token_positions(grid)[:, 0] == 0

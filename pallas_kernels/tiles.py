"""Defines the units in which every operator counts tokens.

A run is any fixed number of consecutive tokens. A tile is a run of 128, and a granule is a key block: the run of keys
that one entry of an index list names.
"""

import jax.numpy as jnp

from pallas_kernels.shapes import Array, Float, Int

TILE = 128
GRANULES = (1, 2, 4, 8, 16, 32, 64, 128)


def count_runs(tokens: int, run: int = TILE) -> int:
    """Returns how many runs cover `tokens`, a partial last one included."""
    return -(-tokens // run)


def run_lengths(tokens: int, run: int = TILE) -> Int[Array, " runs"]:
    """Returns the number of real tokens in each run."""
    return jnp.minimum(tokens - run * jnp.arange(count_runs(tokens, run), dtype=jnp.int32), run)


def pad_to_multiple(x: Array, multiple: int, axis: int, fill: float = 0) -> Array:
    """Pads the end of `axis` with `fill`, until its length is a multiple of `multiple`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths, constant_values=fill) if widths[axis][1] else x


def split_runs(x: Array, run: int, axis: int, fill: float = 0) -> Array:
    """Replaces `axis` by [runs, run], padding the last run with `fill`."""
    x = pad_to_multiple(x, run, axis, fill)
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], -1, run, *x.shape[axis + 1 :])


def run_means(
    x: Float[Array, "B N *features"], run: int, lengths: Int[Array, "#B runs *some_features"] | None = None
) -> Float[Array, "B runs *features"]:
    """Averages the first `lengths` tokens of each run, in float32. By default only the last run may be short."""
    runs = split_runs(x, run, axis=1)
    counts = run_lengths(x.shape[1], run)[None] if lengths is None else lengths
    counts = counts.reshape(*counts.shape, *[1] * (x.ndim - counts.ndim))
    if lengths is not None:
        runs = jnp.where(jnp.arange(run).reshape(-1, *[1] * (x.ndim - 2)) < counts[:, :, None], runs, 0)
    return runs.sum(axis=2, dtype=jnp.float32) / jnp.maximum(counts, 1)


def check_granule(granule: int) -> None:
    if granule not in GRANULES:
        raise ValueError(f"granule must be one of {GRANULES}, not {granule}")

"""Checks the arguments of the drop-in, for JAX and PyTorch alike, and sorts them into static ones and arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.tiles import count_runs
from sparsereel.errors import InputError
from sparsereel.geometry.token_order import Grid
from sparsereel.sparsity.attention import count_slots
from sparsereel.sparsity.baselines import EveryKeyRule, PooledRule
from sparsereel.sparsity.config import DROPPED_KEYS
from sparsereel.sparsity.layer_pattern import STRETCHES, LayerPattern
from sparsereel.sparsity.learned import RotaryRule
from sparsereel.sparsity.raster_attention import ByHead, Call
from sparsereel.sparsity.rules import SelectionRule, Weights

type GlobalTokens = int | tuple[int, int]


def call_for(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    *,
    grid: Grid,
    density: float | None = None,
    pattern: LayerPattern | None = None,
    global_tokens: GlobalTokens = 0,
    scale: float | None = None,
    dropped_keys: str | None = None,
) -> tuple[Call, ByHead]:
    """Returns the call's settings, with NumPy arrays. Of q, k, v and the mask, it reads only the shapes and types."""
    check_settings(density, pattern, global_tokens, scale, dropped_keys)
    ends = before_and_after(global_tokens)
    grid = _check_inputs(q, k, v, grid, sum(ends))
    if mask is not None and (mask.dtype != bool or mask.shape != (q.shape[0], sum(ends))):
        wanted = q.shape[0], sum(ends)
        raise InputError(f"global_mask must be bool [batch, global tokens] = {wanted}, not {mask.dtype} {mask.shape}")
    tiles, count = count_runs(math.prod(grid)), q.shape[2]
    if pattern is None:
        rule: SelectionRule = PooledRule()
        pattern, dropped_keys = LayerPattern.even(count, density or 1), dropped_keys or "pooled"
    elif len(pattern.gains) != count:
        raise InputError(f"the pattern is for a layer of {len(pattern.gains)} heads, and q has {count}")
    else:
        rule, dropped_keys = EveryKeyRule(), dropped_keys or ("first_order" if any(pattern.gains) else "pooled")
    stretches, shapes = pattern.stretches[:1], None
    if len(set(pattern.stretches)) > 1:  # Every layer gets the same table, so that all share one compilation.
        stretches = tuple(dict.fromkeys(STRETCHES + pattern.stretches))
        shapes = np.array([stretches.index(stretch) for stretch in pattern.stretches], np.int32)
    heads = ByHead(pattern.budgets(tiles), shapes, np.array(pattern.gains, np.float32), {})  # type: ignore[arg-type]
    dropped_keys = "ignored" if heads.budgets.min() == tiles else dropped_keys
    scale, slots = None if scale is None else float(scale), count_slots(tiles, int(heads.budgets.max()))
    return Call(rule, grid, ends, scale, dropped_keys, slots, stretches), heads


def with_predictor(call: Call, heads: ByHead, weights: Weights) -> tuple[Call, ByHead]:
    """Returns the settings under which a learned predictor, with these weights, chooses the keys."""
    return call._replace(rule=RotaryRule(weights["query"].shape[-1])), heads._replace(weights=weights)


def before_and_after(global_tokens: GlobalTokens) -> tuple[int, int]:
    ends = tuple(global_tokens) if isinstance(global_tokens, tuple | list) else (global_tokens, 0)
    if len(ends) != 2 or not all(isinstance(count, int | np.integer) and count >= 0 for count in ends):
        raise InputError(f"global_tokens must be a whole number of 0 or more, or two of them, not {global_tokens}")
    return int(ends[0]), int(ends[1])


def check_settings(
    density: float | None,
    pattern: LayerPattern | None = None,
    global_tokens: GlobalTokens = 0,
    scale: float | None = None,
    dropped_keys: str | None = None,
) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((density, global_tokens, scale))):
        raise InputError("density, global_tokens and scale must be Python numbers: under jit, make them static")
    if (density is None) == (pattern is None):
        raise InputError("give either a density or a pattern")
    if pattern is not None and not isinstance(pattern, LayerPattern):
        raise InputError(f"pattern must be a LayerPattern, from `calibrate` or `LayerPattern.load`, not {pattern!r}")
    if density is not None and not 0 < density <= 1:
        raise InputError(f"density must lie in (0, 1], not {density}")
    before_and_after(global_tokens)
    if scale is not None and not 0 < scale < math.inf:
        raise InputError(f"scale must be positive and finite, not {scale}")
    if dropped_keys not in (None, *DROPPED_KEYS):
        raise InputError(f"dropped_keys must be one of {', '.join(DROPPED_KEYS)}, not {dropped_keys!r}")


def _check_inputs(q: Any, k: Any, v: Any, grid: Grid, global_tokens: int) -> Grid:
    """Returns the grid as a tuple of Python integers."""
    if len(grid) != 3 or not all(isinstance(side, int | np.integer) and side > 0 for side in grid):
        raise InputError(f"grid must be three positive, static sizes (frames, rows, columns), not {grid}")
    frames, rows, columns = map(int, grid)
    if not (q.ndim == k.ndim == 4 and k.shape == v.shape and (*q.shape[:2], q.shape[3]) == (*k.shape[:2], k.shape[3])):
        raise InputError(
            "q, k and v must be [batch, tokens, heads, dim], and only q's heads may differ; "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    if q.shape[2] % k.shape[2]:
        raise InputError(f"q's {q.shape[2]} heads must be a multiple of the {k.shape[2]} of k and v")
    if not (q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)):
        raise InputError(f"q, k and v must share one floating type; got {q.dtype}, {k.dtype} and {v.dtype}")
    if q.shape[1] != (wanted := global_tokens + frames * rows * columns):
        raise InputError(
            f"{global_tokens} global tokens and the grid {grid} make {wanted} tokens, and q has {q.shape[1]}"
        )
    return frames, rows, columns

"""Finds deformable attention's offsets by block matching between frames, as a video codec finds motion vectors.

Interpolation gives an offset a gradient from the tokens beside its points alone, so a match that lies further away
cannot attract it. Here every displacement within reach is scored, on a few learned features of each token.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_kernels.deformable.points import TILE_SIDE
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tiles import count_runs, run_lengths, split_runs
from sparsereel.attention.deformable import Deformable, Offsets
from sparsereel.errors import InputError
from sparsereel.geometry.token_order import Grid, to_grid
from sparsereel.model import ModelConfig
from sparsereel.parallel import ClusterConfig
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.sparsity.shard import Shard

RANK = 16  # the features of a token
_SHARPNESS = 2.0  # at the start. It multiplies scores whose standard deviation is 1 between frames of white noise

type _Features = Float[Array, "B T Y X rank"]
type _Scores = Float[Array, "B T tiles_y tiles_x down right"]


class OffsetMatcher(nnx.Module):
    """Moves each tile's window to where the tile's features lie in the other frames. All heads share the offsets."""

    def __init__(self, model: ModelConfig, frames: int, reach: int, rngs: nnx.Rngs) -> None:
        self.heads, self.frames, self.reach = model.heads, frames, reach
        self.features = nnx.Param(jax.random.normal(rngs.params(), (model.width, RANK)) * model.width**-0.5)
        # These weigh a tile's own scores, and those around it. While they are equal, a tile can follow its own motion.
        self.log_sharpness = nnx.Param(jnp.full(2, np.log(_SHARPNESS), jnp.float32))

    def __call__(self, x: Float[Array, "B N W"], grid: Grid, shard: Shard) -> Offsets:
        """Returns the whole video's offsets for this device's share of the heads, from its tokens of the input."""
        # The features are few, so every device gathers them all, and then matches a share of the frames.
        features = _normalised(to_grid(shard.whole(x @ self.features[...].astype(x.dtype)), grid))
        own, sharpness = shard.own_heads(features, axis=1), jnp.exp(self.log_sharpness[...])

        def motion(step: int) -> Float[Array, "B own_frames tiles_y tiles_x 2"]:
            other = shard.own_heads(features[:, np.clip(np.arange(grid[0]) + step, 0, grid[0] - 1)], axis=1)
            scores = match_scores(own, other, self.reach)
            return _expected_displacement(sharpness[0] * scores + sharpness[1] * _neighbourhood_means(scores))

        steps = range(1, self.frames // 2 + 1)
        before, after = [motion(-step) for step in reversed(steps)], [motion(step) for step in steps]
        offsets = shard.all_heads(jnp.stack([*before, jnp.zeros_like(after[0]), *after], axis=-2), grid[0], axis=1)
        return shard.own_heads(offsets[:, :, :, :, None].repeat(self.heads, axis=4), axis=4)


@dataclasses.dataclass(frozen=True)
class Matched(Deformable):
    """Gives tiled deformable attention whose offsets come from block matching, in place of the offset network."""

    match_reach: int

    module_name = "matcher"

    def __post_init__(self) -> None:
        if not self.is_tiled:
            raise InputError("it matches tiles, so attention.deformable_form=published needs attention.kind=deformable")
        if self.deformable_window[0] == 1:
            raise InputError("it matches between frames, so attention.deformable_window needs 3 frames or more")

    def module(self, model: ModelConfig, rngs: nnx.Rngs) -> OffsetMatcher:
        return OffsetMatcher(model, self.deformable_window[0], self.match_reach, rngs)

    def offsets_cost(self, work: Workload, cluster: ClusterConfig) -> Cost:
        """Counts the matching's products and its shifted copies of the features, which outweigh its other arrays."""
        frames = count_runs(work.grid[0], work.devices) * (self.deformable_window[0] - 1)
        pairs = work.samples * frames * math.prod(work.grid[1:]) * (TILE_SIDE + 2 * self.match_reach)
        products = pairs * (2 * self.match_reach + 1) * RANK
        # Each product is a multiplication and an addition: forward, recomputed, and for both gradients.
        seconds = 8 * products / (1e12 * cluster.matmul_tflops)
        copies = products / TILE_SIDE * (work.value_bytes + 4)  # with their gradients, which are in float32
        return Cost(seconds, 0, 0, 0, copies)


def match_scores(features: _Features, other: _Features, reach: int) -> _Scores:
    """Correlates each tile of `features` with `other`, at each displacement from `-reach` to `reach` along both axes.

    Positions are clamped to the grid, as the attention's are. A tile's sum is divided by the root of its size.
    """
    rows, columns, rank = features.shape[2:]
    span, tiles_y = 2 * reach + 1, count_runs(rows, TILE_SIDE)
    other = jnp.pad(other, [(0, 0), (0, 0), (reach, reach + -rows % TILE_SIDE), (reach, reach), (0, 0)], mode="edge")
    bands = jnp.stack([other[:, :, TILE_SIDE * n : TILE_SIDE * (n + 1) + 2 * reach] for n in range(tiles_y)], axis=2)
    shifted = jnp.stack([bands[:, :, :, :, right : right + columns] for right in range(span)], axis=4)
    tiles = split_runs(split_runs(features, TILE_SIDE, 3), TILE_SIDE, 2)
    # One product scores each row of a tile against each row within reach, and a second sums its diagonals.
    by_row = _product("btiyjxr,btizdjxr->btijyzd", tiles, split_runs(shifted, TILE_SIDE, 5))
    y, z, down = np.indices((TILE_SIDE, TILE_SIDE + 2 * reach, span), sparse=True)
    sums = _product("btijyzd,yze->btijed", by_row, jnp.asarray(z == y + down, jnp.float32))
    sizes = rank * jnp.outer(run_lengths(rows, TILE_SIDE), run_lengths(columns, TILE_SIDE))
    return sums * jax.lax.rsqrt(sizes.astype(jnp.float32))[..., None, None]


def _normalised(features: _Features) -> _Features:
    """Removes each frame's mean and each token's scale, so that only a pattern can match."""
    centred = features - features.mean((2, 3), jnp.float32, keepdims=True)
    return (centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-6)).astype(features.dtype)


def _neighbourhood_means(scores: _Scores) -> _Scores:
    """Averages over the 3 x 3 tiles around each, which guide a tile that is noisy or whose match has left the frame."""
    near = [abs(tiles[:, None] - tiles) <= 1 for tiles in map(np.arange, scores.shape[2:4])]
    rows, columns = (jnp.asarray(x / x.sum(1, keepdims=True), jnp.float32) for x in near)
    return _product("btijed,kj->btiked", _product("btijed,ki->btkjed", scores, rows), columns)


def _expected_displacement(logits: Float[Array, "*tiles down right"]) -> Float[Array, "*tiles 2"]:
    """Returns the mean displacement under the softmax, which is near zero where nothing matches."""
    weights, reach = jax.nn.softmax(logits, axis=(-2, -1)), logits.shape[-1] // 2
    return (weights[..., None] * (np.indices(logits.shape[-2:]).transpose(1, 2, 0) - reach)).sum((-3, -2))


def _product(subscripts: str, a: Array, b: Array) -> Array:
    precision = "highest" if a.dtype == jnp.float32 else None  # a GPU would otherwise round to TF32
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)

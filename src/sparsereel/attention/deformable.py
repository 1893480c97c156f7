"""In MegaSlide-DiT's 3D deformable attention, each query reads a small window of points that learned offsets move."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels import ATTENTION_RESIDUALS, deformable_attention, tiled_deformable_attention
from pallas_kernels.backends import choose_backend
from pallas_kernels.deformable.chunks import CHUNK_VALUES
from pallas_kernels.deformable.hopper import unsupported_reasons
from pallas_kernels.deformable.points import TILE_SIDE
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tiles import run_lengths, split_runs
from sparsereel.attention import costs
from sparsereel.attention.convolution import DepthwiseConvolution
from sparsereel.attention.kind import AttentionKind, LayerContext
from sparsereel.geometry.token_order import Grid, from_grid, to_grid
from sparsereel.model import ModelConfig
from sparsereel.model.layers import gelu, linear
from sparsereel.parallel import ClusterConfig
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.sparsity import AttentionConfig, AttentionInputs
from sparsereel.sparsity.shard import Shard

type Offsets = Float[Array, "B T rows columns H points axes"]  # of the tiles, or of the tokens

_OFFSET_SIDES = (3, 3, 3)
_WORKING_ARRAYS = 6  # that it adds to the backward pass's peak, each as large as a device's queries
_RECOMPUTED_ARRAYS = 8  # more, where the backward pass runs the attention again
_CHUNK_BYTES = 16  # for each gathered value
# The measured time of each form on an H200, over that of its points' products at the sparse kernels' speed.
_SLOWDOWN = {"tiled": 23, "published": 3300}


class OffsetNetwork(nnx.Module):
    """Predicts the offsets. It starts at zero, where deformable attention is neighbourhood attention."""

    def __init__(self, model: ModelConfig, shape: tuple[int, int], tiled: bool, rngs: nnx.Rngs) -> None:
        self.shape, self.tiled = (model.heads, *shape), tiled
        self.depthwise = DepthwiseConvolution(_OFFSET_SIDES, model.width, rngs)
        self.pointwise = linear(model.width, math.prod(self.shape), model.dtype, rngs, zero=True)
        self.pointwise.preferred_element_type = jnp.float32  # bfloat16 would round a far offset coarsely

    def __call__(self, x: Float[Array, "B N W"], grid: Grid, shard: Shard) -> Offsets:
        """Returns the whole video's offsets for this device's share of the heads, from its tokens of the input."""
        # The backward pass keeps these wherever it keeps the attention's output, and so does not convolve again.
        hidden, width = gelu(checkpoint_name(self.depthwise(x, grid, shard), ATTENTION_RESIDUALS)), x.shape[2]
        if self.tiled:  # the tiles' means are few, so every device takes all their channels
            means = checkpoint_name(_tile_means(hidden), ATTENTION_RESIDUALS)
            offsets = self.pointwise(shard.all_heads(means, width, axis=4))
            return shard.own_heads(offsets.reshape(*offsets.shape[:-1], *self.shape), axis=4)
        offsets = self.pointwise(shard.collect(from_grid(hidden), width))
        return to_grid(shard.spread(offsets.reshape(*offsets.shape[:-1], *self.shape)), grid)


@dataclasses.dataclass(frozen=True)
class Deformable(AttentionKind):
    """Lets each query read a small window of points, which learned offsets move.

    In the tiled form, each 8 x 8 tile of queries shares one offset for each frame of the window.
    """

    deformable_window: Grid
    deformable_form: str
    freeze_offsets: bool

    shards_itself = True
    convolves = True
    module_name = "offsets"

    @property
    def is_tiled(self) -> bool:
        return self.deformable_form == "tiled"

    @property
    def offsets_shape(self) -> tuple[int, int]:
        """The points and axes of one head's offsets, at a token or a tile."""
        window = self.deformable_window
        return (window[0], 2) if self.is_tiled else (math.prod(window), 3)

    def module(self, model: ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        return OffsetNetwork(model, self.offsets_shape, self.is_tiled, rngs)

    def offsets(self, source: Float[Array, "B N W"], module: Any, context: LayerContext) -> Offsets:
        """Returns the whole video's offsets for this device's share of the heads, from its tokens of the input."""
        return module(source, context.grid, context.shard)

    def attend(self, inputs: AttentionInputs, module: Any, context: LayerContext) -> Float[Array, "B N H D"]:
        shard, grid, window, options = context.shard, context.grid, self.deformable_window, context.kernel_options
        q, k, v = (to_grid(shard.spread(x), grid) for x in (inputs.q, inputs.k, inputs.v))
        offsets = self.offsets(inputs.source, module, context)
        if self.freeze_offsets:
            offsets = jax.lax.stop_gradient(offsets)
        if self.is_tiled:
            out = tiled_deformable_attention(q, k, v, offsets, window=window, **options)
        else:
            out = deformable_attention(q, k, v, offsets, window=window, backend=options["backend"])
        return shard.collect(from_grid(out), inputs.q.shape[2])

    def density(self, grid: Grid) -> float:
        return min(math.prod(self.deformable_window) / math.prod(grid), 1)

    def cost(self, work: Workload, cluster: ClusterConfig, planned: Cost) -> Cost:
        share = costs.head_share(work)
        own = share * costs.video_bytes(work)
        offsets = 0 if self.is_tiled else 4 * work.samples * work.tokens * work.heads * math.prod(self.offsets_shape)
        chunk = 0 if self.is_tiled else _CHUNK_BYTES * min(CHUNK_VALUES, 1000 * own)
        working = (_WORKING_ARRAYS + _RECOMPUTED_ARRAYS * (not work.keeps_output)) * own + 2 * share * offsets + chunk
        like_density = share * self.density(work.grid) * _SLOWDOWN[self.deformable_form]
        attending = costs.attending_cost(work, cluster, like_density, own, working)
        return costs.total(costs.spreading_cost(work, cluster, 5), attending, self.offsets_cost(work, cluster))

    def offsets_cost(self, work: Workload, cluster: ClusterConfig) -> Cost:
        """Returns the cost of finding the offsets, nearly all of which is in the offset network's convolution."""
        saved = work.keeps_output * costs.video_bytes(work) / work.devices
        return costs.convolving_cost(work, cluster, _OFFSET_SIDES)._replace(saved_bytes=saved)

    def backend(self, config: AttentionConfig, q: jax.ShapeDtypeStruct, grid: Grid) -> str:
        if not self.is_tiled:
            return choose_backend("deformable_attention", config.backend, {})
        reasons = unsupported_reasons((q.shape[0], *grid, *q.shape[2:]), q.dtype, config.deterministic)
        return choose_backend("tiled_deformable_attention", config.backend, reasons)


def _tile_means(x: Float[Array, "B T Y X W"]) -> Float[Array, "B T tiles_y tiles_x W"]:
    sums = split_runs(split_runs(x, TILE_SIDE, 3), TILE_SIDE, 2).sum((3, 5), dtype=jnp.float32)
    return sums / jnp.outer(run_lengths(x.shape[2], TILE_SIDE), run_lengths(x.shape[3], TILE_SIDE))[..., None]

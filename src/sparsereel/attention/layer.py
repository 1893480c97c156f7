"""Gives each layer its kind of attention, and builds the module that a block is handed."""

import collections
import dataclasses
import numbers

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_kernels.shapes import Array, Float
from sparsereel import extensions
from sparsereel.attention import costs
from sparsereel.attention.convolution import DepthwiseConvolution
from sparsereel.attention.deformable import Deformable
from sparsereel.attention.dense import Dense
from sparsereel.attention.dsv import DSV
from sparsereel.attention.kind import AttentionKind, LayerContext
from sparsereel.attention.matched import Matched
from sparsereel.attention.swin import Swin
from sparsereel.attention.window import Window
from sparsereel.errors import wrong_result
from sparsereel.geometry.token_order import Grid, from_grid
from sparsereel.model import ModelConfig
from sparsereel.parallel import ClusterConfig
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.sparsity import AttentionConfig, AttentionInputs

KINDS: dict[str, type] = {
    "dense": Dense,
    "dsv": DSV,
    "window": Window,
    "swin": Swin,
    "deformable": Deformable,
    "matched": Matched,
}
_CONVOLUTION_SIDES = (3, 7, 7)
_CONVOLUTION_ARRAYS = 1  # that it adds to the backward pass's peak, each as large as a device's queries


@dataclasses.dataclass(frozen=True)
class LayerKind:
    """Holds one layer's kind of attention, and whether MegaSlide-DiT's local convolution runs beside it."""

    kind: AttentionKind
    convolves: bool = False

    def build(self, model: ModelConfig, rngs: nnx.Rngs) -> "LayerAttention":
        return LayerAttention(self, model, rngs)

    @property
    def weight_names(self) -> set[str]:
        """The names of the weights that it adds to Wan's block."""
        present = {self.kind.module_name: self.kind.has_module, "convolution": self.convolves}
        return {name for name, is_present in present.items() if is_present}

    @property
    def is_packaged(self) -> bool:
        return type(self.kind) in KINDS.values()

    def density(self, grid: Grid) -> float:
        density = self.kind.density(grid)
        if not (isinstance(density, numbers.Real) and 0 <= float(density) <= 1):
            raise wrong_result(self.kind, "density", "a number from 0 to 1", density)
        return float(density)

    def cost(self, work: Workload, cluster: ClusterConfig, planned: Cost) -> Cost:
        """Adds the convolution's time, traffic and memory to the kind's cost."""
        cost = self.kind.cost(work, cluster, planned)
        if not isinstance(cost, Cost):
            raise wrong_result(self.kind, "cost", "a Cost", cost)
        if not self.convolves:
            return cost
        working = _CONVOLUTION_ARRAYS * costs.video_bytes(work) / work.devices
        convolving = costs.convolving_cost(work, cluster, _CONVOLUTION_SIDES)
        return costs.total(cost, convolving, costs.spreading_cost(work, cluster, 2, working))


class LayerAttention(nnx.Module):
    """Holds a layer's own weights, and gathers the video for a kind that does not shard itself."""

    def __init__(self, layer: LayerKind, model: ModelConfig, rngs: nnx.Rngs) -> None:
        self.kind = layer.kind
        module = self.kind.module(model, rngs)
        if not isinstance(module, nnx.Module | None):
            raise wrong_result(self.kind, "module", "an NNX module", module)
        setattr(self, self.kind.module_name, module)
        self.convolution = None
        if layer.convolves:  # at zero, so that adding it to trained weights changes nothing at first
            self.convolution = nnx.data(DepthwiseConvolution(_CONVOLUTION_SIDES, model.width, rngs, zero=True))

    def beside(
        self, source: Float[Array, "B N W"], gate: Float[Array, "B N_or_1 W"], context: LayerContext
    ) -> Float[Array, "B N W"] | None:
        """Returns the gated local convolution of the layer's input, which is added after the output projection."""
        if self.convolution is None:
            return None
        # One gate for all tokens goes into the kernel, and then its gradient does not need the convolution's output.
        width = source.shape[2]
        inside, outside = (gate.ravel(), 1) if gate.size == width else (1, gate)
        convolved = self.convolution(source, context.grid, context.shard, gain=inside)
        return outside * context.shard.collect(from_grid(convolved), width)

    def __call__(self, inputs: AttentionInputs, context: LayerContext) -> Float[Array, "B N H D"]:
        """Returns the attention's output for this device's tokens, before the projection."""
        kind = Dense() if context.is_replaced else self.kind
        shard, report = context.shard, context.report
        gathers = context.is_replaced or not kind.is_given_shards
        if gathers:
            inputs, context = jax.tree.map(shard.whole, inputs), context.on_whole_video()
        out = kind.attend(inputs, getattr(self, self.kind.module_name), context)
        if getattr(out, "shape", None) != inputs.q.shape:
            raise wrong_result(kind, "attend", f"an array like q, {inputs.q.shape}", out)
        for name, value in (report.scalars | ({} if report.loss is None else {"add_loss": report.loss})).items():
            if not jnp.isscalar(value) or isinstance(value, str):
                raise wrong_result(kind, "attend", f"a scalar for {name}", value)
        return (shard.part(out) if gathers else out).astype(inputs.q.dtype)


def layer_kinds(config: AttentionConfig, layers: int) -> list[LayerKind]:
    """Returns each layer's kind. The layers take those that `attention.kind` lists in turn."""
    pattern = extensions.build("attention.kind", config.pattern, AttentionKind, KINDS, config)  # type: ignore[type-abstract]
    turns: collections.Counter[AttentionKind] = collections.Counter()
    found = []
    for layer in range(layers):
        kind = pattern[layer % len(pattern)]
        convolves = config.convolution == "on" or (config.convolution == "auto" and kind.convolves)
        found.append(LayerKind(kind.in_turn(turns[kind]), convolves))
        turns[kind] += 1
    return found

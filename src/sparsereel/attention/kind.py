"""Defines the base class of attention kinds, and what a kind is told about the layer that it runs in."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
from flax import nnx

from pallas_kernels.shapes import Array, Float, Int
from sparsereel.attention.costs import estimated_cost
from sparsereel.extensions import overrides
from sparsereel.geometry.token_order import Grid
from sparsereel.model import ModelConfig
from sparsereel.parallel import ClusterConfig
from sparsereel.parallel.attention import ParallelAttention
from sparsereel.parallel.costs import Cost, Workload
from sparsereel.sparsity.attention import SparseOptions, sparse_backend
from sparsereel.sparsity.config import AttentionConfig
from sparsereel.sparsity.lists import ListCheck
from sparsereel.sparsity.predictor import Predictor
from sparsereel.sparsity.rules import AttentionInputs
from sparsereel.sparsity.shard import WHOLE, Shard


@dataclasses.dataclass
class AttentionReport:
    """Holds what a layer's attention tells the engine besides its output. It is filled in during tracing."""

    lists: ListCheck | None = None
    scalars: dict[str, Float[Array, ""]] = dataclasses.field(default_factory=dict)
    loss: Float[Array, ""] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerContext:
    """Tells `AttentionKind.attend` about its layer and its step, and takes what that has to report."""

    grid: Grid  # the video's frames, rows and columns of tokens
    kernel_options: dict[str, Any]  # `backend` and `deterministic`, for the operators of `pallas_kernels`
    # The next four are traced arrays, so that one compiled block serves every layer and step.
    layer: Int[Array, ""] | None = None  # counting from 0
    step: Int[Array, ""] | None = None  # of training, counting from 1. In sampling it is that of the weights.
    timesteps: Float[Array, " B"] | None = None  # from 0, clean, to 1000
    words: Int[Array, "B L"] | None = None  # the captions' word numbers, in a model with no text encoder
    shard: Shard = WHOLE  # this device's part of the video, for a kind that `shards_itself`
    is_replaced: bool = False  # whether dense attention runs in the kind's place
    predictor: Predictor | None = None  # of a DSV layer
    sparse: SparseOptions | None = None  # None while a DSV layer attends densely
    gains: Float[Array, " H"] | float = 1  # on its first-order term
    exchange: ParallelAttention | None = None  # how the planner shares this layer out, under context parallelism
    report: AttentionReport = dataclasses.field(default_factory=AttentionReport)

    def log(self, **scalars: Float[Array, ""] | float) -> None:
        """Logs each scalar's mean over the layers as `attention_NAME`. One named `density` becomes the layer's own."""
        self.report.scalars |= scalars  # type: ignore[arg-type]

    def add_loss(self, loss: Float[Array, ""]) -> None:
        """Adds a scalar, the mean over these samples, to the loss that training minimises."""
        self.report.loss = loss if self.report.loss is None else self.report.loss + loss

    def on_whole_video(self) -> "LayerContext":
        """Returns the context for inputs that have been gathered."""
        predictor = None if self.predictor is None else self.predictor.on_whole_video()
        return dataclasses.replace(self, shard=WHOLE, predictor=predictor, exchange=None)


@dataclasses.dataclass(frozen=True)
class AttentionKind(abc.ABC):
    """Defines a kind of self-attention. Subclass it as a frozen dataclass of its options, and define `attend`."""

    # Under a mesh, `attend` is given the gathered video, and every device repeats its work. A class that defines
    # `attend` may set this to be given one device's tokens, and then reaches the others through `context.shard`.
    shards_itself: ClassVar[bool] = False
    predicts: ClassVar[bool] = False  # whether its layers have a predictor, and follow the sparsity schedule
    follows_planner: ClassVar[bool] = False  # whether it shards itself through `context.exchange`
    convolves: ClassVar[bool] = False  # whether `attention.convolution=auto` gives its layers the local convolution
    # A class whose `attend` does not use `context.grid` may set this. Its tiles are then stretched as DSV's are.
    takes_any_order: ClassVar[bool] = False
    module_name: ClassVar[str] = "module"  # under which checkpoints hold its weights

    @abc.abstractmethod
    def attend(self, inputs: AttentionInputs, module: Any, context: LayerContext) -> Float[Array, "B N H D"]:
        """Returns each head's output. The tokens are in the model's order, which `token_positions(grid)` gives."""

    def module(self, model: ModelConfig, rngs: nnx.Rngs) -> nnx.Module | None:
        """Returns one layer's weights as an NNX module, for `attend`. They train in full, even in a LoRA."""
        return None

    def density(self, grid: Grid) -> float:
        """Returns the mean share of the keys that a query reads. One that depends on the data goes to `context.log`."""
        return 1.0

    def cost(self, work: Workload, cluster: ClusterConfig, planned: Cost) -> Cost:
        """Returns the time and memory of one layer, for `plan`. `planned` is the planner's figure for its own path."""
        return estimated_cost(work, cluster, self.density(work.grid), is_shared=self.is_given_shards)

    def in_turn(self, turn: int) -> Self:
        """Returns the kind for the layer that is the `turn`-th to have it, counting from 0."""
        return self

    def backend(self, config: AttentionConfig, q: jax.ShapeDtypeStruct, grid: Grid) -> str:
        """Returns the backend that it will run on, and raises before any compilation if a named one cannot."""
        return sparse_backend(config.backend, q, rank=1, granule=128)

    @property
    def knows_density(self) -> bool:
        return self.predicts or overrides(self, "density", of=AttentionKind) or self.uses_exchange

    @property
    def has_module(self) -> bool:
        return overrides(self, "module", of=AttentionKind)

    @property
    def is_given_shards(self) -> bool:
        """Whether `shards_itself` was said of this `attend`, and not only of one that a subclass has replaced."""
        return self.shards_itself and self._is_declared_for_attend("shards_itself")

    @property
    def uses_exchange(self) -> bool:
        return self.follows_planner and self.is_given_shards

    @property
    def reads_grid(self) -> bool:
        return not (self.takes_any_order and self._is_declared_for_attend("takes_any_order"))

    @property
    def knows_cost(self) -> bool:
        return self._is_declared_for_attend("cost")

    def _is_declared_for_attend(self, name: str) -> bool:
        nearest = next(kind for kind in type(self).__mro__ if {name, "attend"} & vars(kind).keys())
        return name in vars(nearest)

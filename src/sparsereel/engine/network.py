"""Runs the DiT through its compiled pieces, a layer at a time."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import BackendError, fp8
from pallas_kernels.dense import dense_backend
from pallas_kernels.shapes import Array, Bool, Float, Int
from pallas_kernels.tiles import TILE, count_runs
from sparsereel.config.run import RunConfig
from sparsereel.engine import programs
from sparsereel.engine.backward import ForwardPass, GradientConsumer, backward_pass
from sparsereel.engine.first_frame import predicted_tokens, with_first_frame_pinned
from sparsereel.engine.layout import Layout, lay_out
from sparsereel.engine.programs import BlockInputs, LayerReport, LayerSpec, PredictorSpec, Routing, ShardedModel
from sparsereel.errors import InputError
from sparsereel.model.blocks import ModelInputs, Positions
from sparsereel.model.parts import Parts, Tree
from sparsereel.offload.host import to_device, to_host
from sparsereel.offload.prefetcher import LayerPrefetcher
from sparsereel.parallel.mesh import DeviceMesh
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.planning.remat import with_remat_here
from sparsereel.planning.resources import make_planner, make_sampling_planner
from sparsereel.sparsity.attention import count_slots, sparse_backend
from sparsereel.sparsity.dispatcher import Dispatcher
from sparsereel.sparsity.rules import Weights
from sparsereel.sparsity.stages import SparsityState, Stages

_logger = logging.getLogger(__name__)


class Parameters(NamedTuple):
    """Holds everything that decides the network's output."""

    weights: Parts[Tree]
    predictors: list[Weights] | None  # None without DSV layers, like `sparsity`
    sparsity: SparsityState | None
    plan: ParallelPlan | None = None

    def all_dense(self) -> "Parameters":
        """Returns the parameters under which DSV's layers read every key."""
        if self.sparsity is None:
            return self
        return self._replace(sparsity=self.sparsity._replace(sparse=np.zeros_like(self.sparsity.sparse)))


class Reports(NamedTuple):
    """Holds what a forward pass gives besides its prediction."""

    layers: list[LayerReport]
    plan: ParallelPlan | None  # with any room that the pass had to add


class Backward:
    """Runs the backward pass of one forward pass. It can be called once."""

    def __init__(self, network: "Network", forward: ForwardPass) -> None:
        self._network, self._forward = network, forward

    def __call__(self, d_prediction: Float[Array, "B N P"], *, into: GradientConsumer) -> None:
        """Gives each part's gradients to `into` as soon as they exist, and then reads that part's weights no more."""
        backward_pass(self._network.model, self._network.config.offload, self._forward, d_prediction, into)


# Gives a block's output, anything to keep for a backward pass, and its report.
type RunBlock = Callable[[LayerSpec, BlockInputs, Routing], tuple[Array, Tree, LayerReport]]


class Network:
    """Runs a config's model, at one video size, on its mesh. Making one checks the backends, and compiles nothing."""

    def __init__(self, config: RunConfig, mesh: DeviceMesh | None = None, *, training: bool = True) -> None:
        config.check_attention()
        if config.model.fp8 and (reason := fp8.unsupported_device_reason()):
            raise InputError(f"model.fp8 cannot run here: {reason}")
        self.config, self.tokens, granule = config, math.prod(config.grid), config.sparsity.granule
        self.mesh = mesh or DeviceMesh.create(config.mesh, self.tokens)
        # The estimates of memory and time take this config, in which `model.remat=auto` is resolved.
        self.resolved = with_remat_here(config, self.mesh) if training else config
        self.planner = make_planner(self.resolved) if training else make_sampling_planner(config)
        # Remat is each layer's own, so it stays out of the key under which all the layers are compiled.
        model = dataclasses.replace(config.model.computation, remat="auto")
        self.model = ShardedModel(model, self.mesh, config.lora)
        self._remat = self.resolved.remat
        self.predicted_layers = config.predicted_layers
        # A device's share under head-wise parallelism. Under other splits the operators check their own sizes.
        heads = count_runs(model.heads, config.mesh.context)
        q = jax.ShapeDtypeStruct((self.planner.work.samples, self.tokens, heads, model.head_dim), model.dtype)
        try:
            self.sparse_backend = sparse_backend(
                config.attention.backend, q, config.selection_rank, granule, config.sparsity.density or 1
            )
            self.backends = {kind: kind.backend(config.attention, q, config.grid) for kind in config.attention_kinds}
        except BackendError as error:
            raise InputError(f"attention.backend: {error}") from error
        self.dense_backend = dense_backend(model.head_dim, q.dtype)
        # Beside XLA's slow attention, the first-order term costs next to nothing.
        pooling = config.pooled_keys_cost + config.first_order_cost * (self.sparse_backend != "xla")
        dispatcher = Dispatcher.create(
            self.sparse_backend, self.dense_backend, self.tokens, config.sparsity.break_even, pooling
        )
        self.stages = Stages(config.sparsity, dispatcher, count_runs(self.tokens, granule))
        self._own_density = np.array([layer.kind.density(config.grid) for layer in config.layers], float)
        self._lay_out = functools.lru_cache(1)(functools.partial(lay_out, self.mesh, config.grid, model.head_dim))

    @functools.cached_property
    def teacher(self) -> "Network":
        """The network that runs this one's frozen weights by themselves, with dense attention."""
        return Network(self.config.for_teacher, self.mesh, training=False)

    def predict(
        self, parameters: Parameters, inputs: ModelInputs, *, phase: Array | None = None, profile: bool = False
    ) -> tuple[Float[Array, "B N P"], Reports]:
        """Runs the model forward alone. `phase` and `profile` are as in `vjp`."""
        forward, reports = self.forward(parameters, inputs, programs.block, phase, profile)
        return self.finish(forward), reports

    def vjp(
        self, parameters: Parameters, inputs: ModelInputs, *, phase: Array | None = None, profile: bool = False
    ) -> tuple[Float[Array, "B N P"], Backward, Reports]:
        """Runs the model forward, and returns its prediction, its backward pass and its reports, like `jax.vjp`.

        With a `phase` in [0, 1), which picks a sample of the queries, the reports hold the predictors' gradients. With
        `profile` they also hold a profile of each DSV layer's attention.
        """
        forward, reports = self.forward(parameters, inputs, programs.block_forward, phase, profile)
        return self.finish(forward), Backward(self, forward), reports

    def forward(
        self,
        parameters: Parameters,
        inputs: ModelInputs,
        run_block: RunBlock,
        phase: Array | None = None,
        profile: bool = False,
    ) -> tuple[ForwardPass, Reports]:
        """Runs the stem, and then `run_block` on each layer. It starts over until no exchange of keys overflows."""
        if self.config.mesh.context == 1 or self.needs_plan(parameters):
            parameters = self.with_worst_case_plan(parameters)
        weights, offload = parameters.weights, self.config.offload
        layout = self.layout(parameters)
        inputs = layout.entering(with_first_frame_pinned(inputs, self.config.grid, self.model.config.patch))
        placement, rotary = layout.placement, layout.rotary
        index = None if inputs.timestep_index is None else programs.placed(self.model, inputs.timestep_index, placement)
        reads_words = self.model.config.vocabulary and any(kind.reads_words for kind in self.config.attention_kinds)
        positions = Positions(rotary, index, inputs.conditions.per_sample["text"] if reads_words else None)
        while True:
            kept, reports, prefetcher = [], [], LayerPrefetcher(offload)
            specs, routings = zip(*(self.layer(parameters, n, phase) for n in range(len(weights.blocks))), strict=True)
            arriving = prefetcher.prefetch([weights.stem, *zip(weights.blocks, routings, strict=True)])
            x, embeddings = prefetcher.track(programs.stem(self.model, next(arriving), inputs, placement))
            for spec, (block, routing) in zip(specs, arriving, strict=True):
                block_inputs = BlockInputs(block, x, embeddings, positions)
                measured = self._profile(spec, block_inputs, routing) if profile and spec.predictor else None
                y, activations, report = run_block(spec, block_inputs, routing)
                prefetcher.track(y)
                if activations is not None and offload.stores_inputs:
                    kept.append(prefetcher.track(to_host((x, activations))))
                elif activations is not None:
                    kept.append((x, activations))
                reports.append(report._replace(profile=measured))
                x = y
            plan = self._checked(parameters.plan, reports)
            if plan == parameters.plan:
                kept.append((x, None))
                return ForwardPass(weights, inputs, embeddings, positions, layout, kept), Reports(reports, plan)
            _logger.info("more key tiles were wanted than an exchange had room for: redoing the pass with more")
            parameters = parameters._replace(plan=plan)

    def finish(self, forward: ForwardPass) -> Float[Array, "B N P"]:
        """Returns the prediction, by running the output layer on what `forward` gave."""
        weights = to_device(forward.weights.head) if self.config.offload.active else forward.weights.head
        (x, _), index = forward.kept[-1], forward.positions.timestep_index
        prediction = programs.head(self.model, weights, x, forward.embeddings, index, forward.layout.placement)
        return forward.layout.leaving(prediction)

    def predicted_tokens(self, inputs: ModelInputs) -> Int[np.ndarray, " M"] | None:
        """Returns the tokens whose prediction counts, or None for all. Those of a pinned first frame do not."""
        return predicted_tokens(inputs, self.config.grid)

    def layer(self, parameters: Parameters, layer: int, phase: Array | None = None) -> tuple[LayerSpec, Routing]:
        """Returns what is static about a block under these parameters, and the data that routes its attention."""
        config, attention, parallel = self.config, self.config.layers[layer], parameters.plan
        grid = config.grid if config.reads_grid(layer) else None
        spec = LayerSpec(self.model, attention, grid, config.attention.backend, config.attention.deterministic)
        spec = spec._replace(remat=self._remat[layer])
        routing = Routing(placement=self.layout(parameters).placement)
        if parallel is not None and attention.kind.uses_exchange:
            spec = spec._replace(split=parallel.layers[layer].split)
            routing = routing._replace(head_places=np.array(parallel.layers[layer].head_places, np.int32))
        if parameters.predictors is None or parameters.sparsity is None or not attention.kind.predicts:
            return spec, routing
        own, granule, rule = self.predicted_layers.index(layer), config.sparsity.granule, config.selection_rule
        budgets = self.stages.granules_read(parameters.sparsity)[own]
        spec = spec._replace(predictor=PredictorSpec(rule, granule, config.predictor.tiles, config.predictor.queries))
        # Without cuDNN, dense attention is the sparse operator on every tile, so one compiled block serves both.
        is_same = (
            parallel is None and self.dense_backend == self.sparse_backend and granule == TILE and rule.fills_budgets
        )
        if parameters.sparsity.sparse[own] or is_same:
            spec = spec._replace(sparse=config.sparse_options(count_slots(self.stages.granules, int(budgets.max()))))
        return spec, routing._replace(predictor=parameters.predictors[own], budgets=budgets, phase=phase)

    def layout(self, parameters: Parameters) -> Layout:
        plan = parameters.plan
        return self._lay_out(None if plan is None else plan.placement, self.tile_stretch(parameters))

    def tile_stretch(self, parameters: Parameters) -> int:
        """Returns how many times as long in frames as in rows or columns the layers' tiles are."""
        stretch = None if parameters.sparsity is None else parameters.sparsity.tile_stretch
        return int(stretch) if stretch and self.config.can_stretch_tiles else 1

    def densities(
        self, sparsity: SparsityState | None
    ) -> tuple[Bool[np.ndarray, " layers"], Float[np.ndarray, "layers H"]]:
        """Returns which layers the planner shares out as sparse ones, and each head's budget as a density."""
        model = self.model.config
        sparse, density = np.zeros(model.layers, bool), np.ones((model.layers, model.heads))
        if sparsity is not None:
            sparse[self.predicted_layers] = sparsity.sparse
            density[self.predicted_layers] = self.stages.granules_read(sparsity) / self.stages.granules
        return sparse & [layer.kind.uses_exchange for layer in self.config.layers], density

    def layer_density(self, sparsity: SparsityState | None) -> Float[np.ndarray, " layers"]:
        """Returns the share of the keys that each layer reads, under any kind, if its lists fill their budgets."""
        density = self._own_density.copy()
        if sparsity is not None:
            density[self.predicted_layers] = self.stages.layer_density(sparsity)
        return density

    def needs_plan(self, parameters: Parameters) -> bool:
        sparse, _ = self.densities(parameters.sparsity)
        return self.config.mesh.context > 1 and not self.planner.applies(parameters.plan, sparse)

    def with_worst_case_plan(self, parameters: Parameters) -> Parameters:
        """Returns the parameters under a plan that needs no recording and cannot overflow."""
        if self.config.mesh.context == 1:
            return parameters._replace(plan=None)
        return parameters._replace(plan=self.planner.worst_case_plan(*self.densities(parameters.sparsity)))

    def resized(self, parameters: Parameters) -> Parameters:
        """Rescales budgets that were learned at another video size to this network's size."""
        sparsity = None if parameters.sparsity is None else self.stages.resized(parameters.sparsity)
        return parameters._replace(sparsity=sparsity, plan=None)

    def fill_mesh(self, inputs: ModelInputs) -> ModelInputs:
        """Repeats samples until the data axis divides them."""
        spare = -len(inputs.tokens) % self.config.mesh.data
        return jax.tree.map(lambda x: jnp.concatenate([x, *[x[:1]] * spare]), inputs) if spare else inputs

    def _profile(self, spec: LayerSpec, inputs: BlockInputs, routing: Routing) -> Any:
        # One compiled profile serves every stage and split, unless it has to make the rule's own lists.
        sparse = None if self.config.selection_rule.fills_budgets else spec.sparse
        return programs.block_profile(
            spec._replace(sparse=sparse, split=None, remat="inputs"), self.config.sparsity, inputs, routing
        )

    def _checked(self, plan: ParallelPlan | None, reports: list[LayerReport]) -> ParallelPlan | None:
        """Raises if a rule gave bad lists, and returns the plan with room for all that the layers wanted."""
        for layer, check in enumerate(jax.device_get([report.lists for report in reports])):
            if check is not None:
                check.raise_faults(f"in layer {layer}, {type(self.config.selection_rule).__name__}.select")
        if plan is None:
            return None
        return plan.grown([[] if report.demand is None else report.demand.tolist() for report in reports])

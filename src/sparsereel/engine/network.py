"""Runs the DiT through its compiled pieces, a layer at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.shapes import Array, Bool, Float, Int
from pallas_kernels.tiles import TILE
from sparsereel.attention import Dense
from sparsereel.config.run import RunConfig
from sparsereel.engine import programs
from sparsereel.engine.backends import choose_backends
from sparsereel.engine.backward import ForwardPass, GradientConsumer, backward_pass
from sparsereel.engine.first_frame import predicted_tokens, with_first_frame_pinned
from sparsereel.engine.layout import Layout, head_orders, lay_out
from sparsereel.engine.programs import BlockInputs, LayerReport, LayerSpec, Moment, PredictorSpec, Routing, ShardedModel
from sparsereel.model.blocks import ModelInputs, Positions
from sparsereel.model.parts import Parts, Tree
from sparsereel.offload.host import to_device, to_host
from sparsereel.offload.prefetcher import LayerPrefetcher
from sparsereel.parallel.mesh import DeviceMesh
from sparsereel.parallel.plan import ParallelPlan
from sparsereel.planning.resources import make_planner, make_sampling_planner
from sparsereel.sparsity.attention import count_slots
from sparsereel.sparsity.head_orders import HeadOrders
from sparsereel.sparsity.pattern import NO_PATTERN, Pattern
from sparsereel.sparsity.rules import Weights


class Parameters(NamedTuple):
    """Holds everything that decides the network's output."""

    weights: Parts[Tree]
    predictors: Sequence[Weights] = ()  # of the DSV layers
    pattern: Pattern = NO_PATTERN
    plan: ParallelPlan | None = None
    step: int = 0  # of training, or 0 for weights that come from no run
    interval_heads: Tree = None  # of a few-step model, for sampling it in another number of steps

    def all_dense(self) -> "Parameters":
        return self._replace(pattern=self.pattern.all_dense())

    def only_dsv_dense(self) -> "Parameters":
        return self._replace(pattern=self.pattern.keeping(False))


class Reports(NamedTuple):
    """Holds what a forward pass gives besides its prediction."""

    layers: list[LayerReport]
    plan: ParallelPlan | None  # that the pass ran under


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
        """For training, resolve any `model.remat=auto` first, or the blocks will keep only their inputs."""
        config.check_attention()
        self.config = config
        self.tokens = math.prod(config.grid)
        self.predicted_layers = config.predicted_layers
        self.mesh = mesh or DeviceMesh.create(config.mesh, self.tokens)
        self.planner = make_planner(config) if training else make_sampling_planner(config)
        self.backends = choose_backends(config, self.planner.work.samples)
        self.dispatcher = self.backends.dispatcher
        # Remat is each layer's own, so it stays out of the key under which all the layers are compiled.
        model = dataclasses.replace(config.model.computation, remat="auto")
        self.model = ShardedModel(model, self.mesh, config.lora)
        self._remat = config.remat
        self._reads_grid = list(map(config.reads_grid, range(model.layers)))
        self._kinds_density = np.array([layer.density(config.grid) for layer in config.layers])
        self._lay_out = functools.lru_cache(1)(functools.partial(lay_out, self.mesh, config.grid, model.head_dim))
        self._head_orders = functools.lru_cache(1)(functools.partial(head_orders, self.mesh, config.grid))

    @functools.cached_property
    def teacher(self) -> "Network":
        """The network that runs this one's frozen weights by themselves, with dense attention."""
        return Network(self.config.for_teacher, self.mesh, training=False)

    @functools.cached_property
    def critic(self) -> "Network":
        """The network that trains a second LoRA on those weights."""
        return Network(self.config.for_critic, self.mesh)

    def predict(self, parameters: Parameters, inputs: ModelInputs) -> tuple[Float[Array, "B N P"], Reports]:
        """Runs the model forward alone."""
        forward, reports = self.forward(parameters, inputs, programs.block)
        return self.finish(forward), reports

    def vjp(
        self,
        parameters: Parameters,
        inputs: ModelInputs,
        *,
        offset: Array | None = None,
        profile: bool = False,
        is_frozen: bool = False,
        features: bool = False,
    ) -> tuple[Float[Array, "B N P"], Backward, Reports]:
        """Runs the model forward, and returns its prediction, its backward pass and its reports, like `jax.vjp`.

        With an `offset` in [0, 1), which picks a sample of the queries, the reports hold the predictors' gradients.
        With `profile` they also hold a profile of each DSV layer. A frozen model keeps nothing for a backward pass.
        With `features`, each token's prediction is followed by the output layer's features.
        """
        run_block = programs.block if is_frozen else programs.block_forward
        forward, reports = self.forward(parameters, inputs, run_block, offset, profile)
        return self.finish(forward, features), Backward(self, forward), reports

    def forward(
        self,
        parameters: Parameters,
        inputs: ModelInputs,
        run_block: RunBlock,
        offset: Array | None = None,
        profile: bool = False,
    ) -> tuple[ForwardPass, Reports]:
        """Runs the stem, and then `run_block` on each layer."""
        if self.config.mesh.context == 1 or self.needs_plan(parameters):
            parameters = self.with_default_plan(parameters)
        weights, offload = parameters.weights, self.config.offload
        layout = self.layout(parameters)
        inputs = layout.entering(with_first_frame_pinned(inputs, self.config.grid, self.model.config.patch))
        placement, rotary = layout.placement, layout.rotary
        index = None if inputs.timestep_index is None else programs.placed(self.model, inputs.timestep_index, placement)
        positions = Positions(rotary, index)
        kept, reports, prefetcher = [], [], LayerPrefetcher(offload)
        layers = (self.layer(parameters, n, offset, inputs) for n in range(len(weights.blocks)))
        specs, routings = zip(*layers, strict=True)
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
        self._check_lists(reports)
        kept.append((x, None))
        return ForwardPass(weights, inputs, embeddings, positions, layout, kept), Reports(reports, parameters.plan)

    def finish(self, forward: ForwardPass, features: bool = False) -> Float[Array, "B N P"]:
        """Returns the prediction, by running the output layer on what `forward` gave."""
        weights = to_device(forward.weights.head) if self.config.offload.active else forward.weights.head
        (x, _), index = forward.kept[-1], forward.positions.timestep_index
        prediction = programs.head(
            self.model, weights, x, forward.embeddings, index, forward.layout.placement, features
        )
        return forward.layout.leaving(prediction)

    def predicted_tokens(self, inputs: ModelInputs) -> Int[np.ndarray, " M"] | None:
        """Returns the tokens whose prediction counts, or None for all. Those of a pinned first frame do not."""
        return predicted_tokens(inputs, self.config.grid)

    def layer(
        self, parameters: Parameters, layer: int, offset: Array | None = None, inputs: ModelInputs | None = None
    ) -> tuple[LayerSpec, Routing]:
        """Returns what is static about a block under these parameters, and the data that routes its attention."""
        config, pattern, parallel = self.config, parameters.pattern, parameters.plan
        attention = config.layers[layer]
        spec = LayerSpec(
            self.model,
            attention,
            config.grid if self._reads_grid[layer] else None,
            config.attention.backend,
            config.attention.deterministic,
            remat=self._remat[layer],
            is_replaced=pattern.replaces_kinds and not (attention.kind.predicts or type(attention.kind) is Dense),
        )
        routing = Routing(placement=self.layout(parameters).placement)
        if inputs is not None and not attention.is_packaged:
            routing = routing._replace(moment=Moment.of(inputs, layer, parameters.step or config.steps))
        if parallel is not None and attention.kind.uses_exchange:
            spec = spec._replace(split=parallel.layers[layer].split)
            routing = routing._replace(head_places=np.array(parallel.layers[layer].head_places, np.int32))
        if not attention.kind.predicts:
            return spec, routing
        number, granule, rule = self.predicted_layers.index(layer), config.sparsity.granule, config.selection_rule
        budgets = pattern.budgets[number]
        spec = spec._replace(predictor=PredictorSpec(rule, granule, config.predictor.tiles, config.predictor.queries))
        # Without cuDNN, dense attention is the sparse operator on every tile, so one compiled block serves both.
        is_same = parallel is None and self.backends.dense == self.backends.sparse and granule == TILE
        if pattern.is_sparse[number] or (is_same and rule.fills_budgets):
            spec = spec._replace(sparse=config.sparse_options(count_slots(pattern.granules, int(budgets.max()))))
        routing = routing._replace(budgets=budgets, gains=pattern.gains_of(number), orders=self.orders(pattern, number))
        return spec, routing._replace(predictor=parameters.predictors[number], offset=offset)

    def orders(self, pattern: Pattern, number: int) -> HeadOrders | None:
        """Returns the heads' orders in the DSV layer with this number, or None if they take the tokens as they are."""
        if pattern.head_stretches is None:
            return None
        # Every layer and trial gets the same table, so that all share one compilation.
        stretches = np.unique(np.append(self.config.schedule.head_stretches, pattern.head_stretches).astype(np.float32))
        shapes = np.searchsorted(stretches, np.float32(pattern.head_stretches[number])).astype(np.int32)
        return self._head_orders(tuple(stretches.tolist()), pattern.stretch)._replace(shapes=shapes)

    def layout(self, parameters: Parameters) -> Layout:
        plan = parameters.plan
        return self._lay_out(None if plan is None else plan.placement, parameters.pattern.stretch)

    def densities(self, pattern: Pattern) -> tuple[Bool[np.ndarray, " layers"], Float[np.ndarray, "layers H"]]:
        """Returns which layers the planner shares out as sparse ones, and each head's budget as a density."""
        model = self.model.config
        sparse, density = np.zeros(model.layers, bool), np.ones((model.layers, model.heads))
        sparse[self.predicted_layers] = pattern.is_sparse
        density[self.predicted_layers] = pattern.density
        return sparse & [layer.kind.uses_exchange for layer in self.config.layers], density

    def layer_density(self, pattern: Pattern) -> Float[np.ndarray, " layers"]:
        """Returns the share of the keys that each layer reads, under any kind, if its lists fill their budgets."""
        density = np.where(pattern.replaces_kinds, 1.0, self._kinds_density)
        density[self.predicted_layers] = pattern.density.mean(axis=1)
        return density

    def needs_plan(self, parameters: Parameters) -> bool:
        sparse, _ = self.densities(parameters.pattern)
        return self.config.mesh.context > 1 and not self.planner.applies(parameters.plan, sparse)

    def with_default_plan(self, parameters: Parameters) -> Parameters:
        """Returns the parameters under a plan that needs no recording."""
        if self.config.mesh.context == 1:
            return parameters._replace(plan=None)
        return parameters._replace(plan=self.planner.default_plan(*self.densities(parameters.pattern)))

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

    def _check_lists(self, reports: list[LayerReport]) -> None:
        """Raises if a rule gave bad lists."""
        for layer, check in enumerate(jax.device_get([report.lists for report in reports])):
            if check is not None:
                check.raise_faults(f"in layer {layer}, {type(self.config.selection_rule).__name__}.select")

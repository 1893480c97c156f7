"""Runs the DiT through its compiled pieces, forward for sampling and both ways for training."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import BackendError
from pallas_kernels.shapes import Array, Float
from pallas_kernels.tiles import TILE, count_runs
from sparsereel.data.batches import Batch
from sparsereel.diffusion.flow import Noise, flow_loss
from sparsereel.errors import InputError
from sparsereel.geometry.rotary import rotary_tables
from sparsereel.model.dit import Text
from sparsereel.model.parts import Parts, Tree
from sparsereel.sparsity.attention import Selector, SparsePlan, count_slots, sparse_backend
from sparsereel.sparsity.dense import dense_backend
from sparsereel.sparsity.dispatcher import Dispatcher
from sparsereel.sparsity.predictor import Lesson, Predictor
from sparsereel.sparsity.profiler import Profile
from sparsereel.sparsity.stages import SparsityState, Stages
from sparsereel.training import optimizer, programs
from sparsereel.training.config import RunConfig
from sparsereel.training.programs import BlockInputs, LayerPlan


class Parameters(NamedTuple):
    """Everything that decides the network's output. The last two are None under dense attention."""

    weights: Parts[Tree]
    predictors: list[Predictor] | None
    sparsity: SparsityState | None


class Pass(NamedTuple):
    """The results of one forward and backward pass."""

    loss: Float[Array, ""]
    gradients: Parts[Tree]
    norms: list[Float[Array, ""]]  # of the parts' gradients, in no set order
    lessons: list[Lesson | None]


class Network:
    """Making one checks the backends against this device, and compiles nothing."""

    def __init__(self, config: RunConfig) -> None:
        self.config, self.tokens, granule = config, math.prod(config.grid), config.sparsity.granule
        # The path is no part of what is computed, so it stays out of the compilation key.
        self._model = model = dataclasses.replace(config.model, init_from="")
        q = jax.ShapeDtypeStruct((config.micro_batch_size, self.tokens, model.heads, model.head_dim), model.dtype)
        try:
            self.sparse_backend = sparse_backend(
                config.attention.backend, q, config.predictor.rank, granule, config.sparsity.density or 1
            )
        except BackendError as error:
            raise InputError(f"attention.backend: {error}") from error
        self.dense_backend = dense_backend(model.head_dim, q.dtype)
        dispatcher = Dispatcher.create(self.sparse_backend, self.dense_backend, self.tokens, config.sparsity.break_even)
        self.stages = Stages(config.sparsity, dispatcher, count_runs(self.tokens, granule))
        self._rotary = rotary_tables(config.grid, model.head_dim)

    def velocity(
        self, parameters: Parameters, tokens: Float[Array, "B N P"], timesteps: Float[Array, " B"], text: Text
    ) -> Float[Array, "B N P"]:
        weights = parameters.weights
        x, conditioning = programs.stem(self._model, weights.stem, tokens, timesteps, text)
        for layer, block in enumerate(weights.blocks):
            plan, selector = self._layer(parameters, layer)
            x = programs.block(plan, BlockInputs(block, x, conditioning, self._rotary), selector)
        return programs.head(self._model, weights.head, x, conditioning)

    def loss(self, parameters: Parameters, batch: Batch, noise: Noise) -> Float[Array, ""]:
        tokens, timesteps, target = programs.noisy_tokens(self._model, batch, noise)
        return _flow_loss(self.velocity(parameters, tokens, timesteps, jnp.asarray(batch.text)), target)

    def differentiate(
        self, parameters: Parameters, batch: Batch, noise: Noise, phase: float, *, profile: bool = False
    ) -> tuple[Pass, list[Profile]]:
        """`phase`, in [0, 1), picks the queries that the predictor learns from and the profiler measures."""
        model, weights, device_phase = self._model, parameters.weights, jnp.asarray(np.float32(phase))
        tokens, timesteps, target = programs.noisy_tokens(model, batch, noise)
        stem_inputs = tokens, timesteps, jnp.asarray(batch.text)
        x, conditioning = programs.stem(model, weights.stem, *stem_inputs)
        saved, lessons, profiles = [], [], []
        for layer, block in enumerate(weights.blocks):
            inputs, (plan, selector) = BlockInputs(block, x, conditioning, self._rotary), self._layer(parameters, layer)
            if profile and selector is not None:
                profiles.append(
                    programs.block_profile(model, self.config.sparsity, inputs, selector.predictor, device_phase)
                )
            x, activations, lesson = programs.block_forward(plan, inputs, selector, device_phase)
            saved.append((inputs, activations))
            lessons.append(lesson)

        loss, (d_head, d_x, d_conditioning) = programs.head_backward(model, weights.head, x, conditioning, target)
        d_blocks: list[Tree] = []
        norms = [optimizer.norm(d_head)]
        while saved:  # popping frees each layer's activations as soon as they are used
            d_block, d_x, d_conditioning = programs.block_backward(*saved.pop(), d_x, d_conditioning)
            d_blocks.insert(0, d_block)
            norms.append(optimizer.norm(d_block))  # now, while Python is ahead of the device
        d_stem = programs.stem_backward(model, weights.stem, stem_inputs, d_x, d_conditioning)
        return Pass(loss, Parts(d_stem, d_blocks, d_head), [*norms, optimizer.norm(d_stem)], lessons), profiles

    def predicted_scores(
        self, parameters: Parameters, batch: Batch, noise: Noise, granule: int
    ) -> Iterator[Float[Array, "tiles B H granules"]]:
        """What each layer's predictor ranks, for every query tile."""
        tokens, timesteps, _ = programs.noisy_tokens(self._model, batch, noise)
        x, conditioning = programs.stem(self._model, parameters.weights.stem, tokens, timesteps, batch.text)
        for layer, block in enumerate(parameters.weights.blocks):
            inputs, (plan, selector) = BlockInputs(block, x, conditioning, self._rotary), self._layer(parameters, layer)
            if selector is None:
                raise InputError("a model with dense attention has no predictor to rank its keys")
            yield programs.block_scores(self._model, granule, inputs, selector.predictor)
            x = programs.block(plan, inputs, selector)

    def _layer(self, parameters: Parameters, layer: int) -> tuple[LayerPlan, Selector | None]:
        predictors, sparsity = parameters.predictors, parameters.sparsity
        attention, granule = self.config.attention, self.config.sparsity.granule
        plan = LayerPlan(self._model, self.config.predictor, granule, sparse=None)
        if predictors is None or sparsity is None:
            return plan, None
        budgets = self.stages.granules_read(sparsity)[layer]
        # Without cuDNN, dense attention is the sparse operator on every tile, so one compiled block serves both.
        if sparsity.sparse[layer] or (self.dense_backend == self.sparse_backend and granule == TILE):
            slots = count_slots(self.stages.granules, int(budgets.max()))
            plan = plan._replace(sparse=SparsePlan(attention.backend, granule, slots, attention.deterministic))
        return plan, Selector(predictors[layer], budgets)


_flow_loss = jax.jit(flow_loss)

"""The compiled pieces of a step. Python runs them layer by layer, so compile time does not grow with depth.

A block compiles once as dense, and once as sparse for each size of list. All else that differs is data.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.shapes import Array, Float
from pallas_kernels.tiles import count_runs
from sparsereel.data.batches import Batch
from sparsereel.diffusion.flow import TIMESTEPS, Noise, add_noise, flow_loss
from sparsereel.geometry.rotary import Rotary
from sparsereel.geometry.token_order import to_tokens
from sparsereel.model import ModelConfig
from sparsereel.model.dit import Block, Conditioning, Head, Stem, Text
from sparsereel.model.layers import HIDDEN, PROJECTION
from sparsereel.model.parts import Tree, bind
from sparsereel.sparsity import PredictorConfig, SparsityConfig
from sparsereel.sparsity.attention import Selector, SparsePlan, predicted_attention, saves_attention
from sparsereel.sparsity.dense import dense_attention
from sparsereel.sparsity.inputs import AttentionInputs
from sparsereel.sparsity.predictor import Lesson, Predictor, predicted_scores, teach
from sparsereel.sparsity.profiler import Profile, profile_attention

# What each `model.remat` keeps for the backward pass, besides attention's results.
_SAVED_PRODUCTS = {"attention": (), "projections": (PROJECTION,), "products": (PROJECTION, HIDDEN)}

_program = functools.partial(jax.jit, static_argnums=0)


class LayerPlan(NamedTuple):
    """All that is static about a block."""

    model: ModelConfig
    predictor: PredictorConfig
    granule: int  # in which the predictor learns
    sparse: SparsePlan | None  # None attends densely


class BlockInputs(NamedTuple):
    weights: Tree
    x: Float[Array, "B N W"]
    conditioning: Conditioning
    rotary: Rotary


@_program
def noisy_tokens(
    model: ModelConfig, batch: Batch, noise: Noise
) -> tuple[Float[Array, "B N P"], Float[Array, " B"], Float[Array, "B N P"]]:
    """The model's input, its timesteps and its target."""
    clean = to_tokens(jnp.asarray(batch.video), model.patch).astype(jnp.float32)
    tokens, target = add_noise(clean / 127.5 - 1 if batch.video.dtype == jnp.uint8 else clean, noise)
    return tokens, TIMESTEPS * jnp.asarray(noise.levels), target


@_program
def stem(
    model: ModelConfig, weights: Tree, tokens: Float[Array, "B N P"], timesteps: Float[Array, " B"], text: Text
) -> tuple[Float[Array, "B N W"], Conditioning]:
    return bind(Stem, model, weights)(tokens, timesteps, text)


@_program
def stem_backward(
    model: ModelConfig,
    weights: Tree,
    inputs: tuple[Array, Array, Text],
    d_x: Float[Array, "B N W"],
    d_conditioning: Conditioning,
) -> Tree:
    _, pullback = jax.vjp(lambda weights: stem(model, weights, *inputs), weights)
    return pullback((d_x, d_conditioning))[0]


@_program
def block(plan: LayerPlan, inputs: BlockInputs, selector: Selector | None) -> Float[Array, "B N W"]:
    return _run_block(plan, selector, None, *inputs)[0]


@_program
def block_forward(
    plan: LayerPlan, inputs: BlockInputs, selector: Selector | None, phase: Float[Array, ""]
) -> tuple[Float[Array, "B N W"], Any, Lesson | None]:
    """The output, the activations that `block_backward` needs besides `inputs`, and the predictor's lesson."""
    policies = jax.checkpoint_policies
    policy = policies.save_from_both_policies(
        saves_attention, policies.save_only_these_names(*_SAVED_PRODUCTS[plan.model.remat])
    )
    # The two passes are separate programs, so XLA cannot merge the recomputation away and needs no barrier.
    run = jax.checkpoint(functools.partial(_run_block, plan, selector, phase), policy=policy, prevent_cse=False)
    # Returning the inputs among the activations would copy them, weights and all.
    y, activations, lesson = jax.vjp(run, *inputs, has_aux=True, saveable_args=False, in_nzs=(True, True, True, False))
    return y, activations, lesson


@functools.partial(jax.jit, donate_argnames="d_y")
def block_backward(
    inputs: BlockInputs, activations: Any, d_y: Float[Array, "B N W"], d_conditioning: Conditioning
) -> tuple[Tree, Float[Array, "B N W"], Conditioning]:
    """The gradients of the weights and of x, and `d_conditioning` with this block's share added."""
    d_weights, d_x, share, _ = dataclasses.replace(activations, args_res=list(inputs))(d_y)
    return d_weights, d_x, jax.tree.map(jnp.add, d_conditioning, share)


@functools.partial(jax.jit, static_argnums=(0, 1))
def block_profile(
    model: ModelConfig, sparsity: SparsityConfig, inputs: BlockInputs, predictor: Predictor, phase: Float[Array, ""]
) -> Profile:
    attention_inputs = bind(Block, model, inputs.weights).attention_inputs(inputs.x, inputs.conditioning, inputs.rotary)
    return profile_attention(predictor, attention_inputs, phase, sparsity)


@functools.partial(jax.jit, static_argnums=(0, 1))
def block_scores(
    model: ModelConfig, granule: int, inputs: BlockInputs, predictor: Predictor
) -> Float[Array, "tiles B H granules"]:
    attention_inputs = bind(Block, model, inputs.weights).attention_inputs(inputs.x, inputs.conditioning, inputs.rotary)
    return predicted_scores(predictor, attention_inputs, jnp.arange(count_runs(inputs.x.shape[1])), granule)


@_program
def head(
    model: ModelConfig, weights: Tree, x: Float[Array, "B N W"], conditioning: Conditioning
) -> Float[Array, "B N P"]:
    return bind(Head, model, weights)(x, conditioning)


@_program
def head_backward(
    model: ModelConfig,
    weights: Tree,
    x: Float[Array, "B N W"],
    conditioning: Conditioning,
    target: Float[Array, "B N P"],
) -> tuple[Float[Array, ""], tuple[Tree, Float[Array, "B N W"], Conditioning]]:
    """The loss, and its gradients."""
    return jax.value_and_grad(lambda inputs: flow_loss(head(model, *inputs), target))((weights, x, conditioning))


def _run_block(
    plan: LayerPlan,
    selector: Selector | None,
    phase: Float[Array, ""] | None,
    weights: Tree,
    x: Float[Array, "B N W"],
    conditioning: Conditioning,
    rotary: Rotary,
) -> tuple[Float[Array, "B N W"], Lesson | None]:
    def attend(inputs: AttentionInputs) -> tuple[Array, Lesson | None]:
        lesson = None
        if selector is not None and phase is not None:
            lesson = teach(selector.predictor, inputs, selector.budgets, phase, plan.predictor, plan.granule)
        if selector is None or plan.sparse is None:
            return dense_attention(inputs.q, inputs.k, inputs.v), lesson
        return predicted_attention(inputs, selector, plan.sparse), lesson

    return bind(Block, plan.model, weights)(x, conditioning, rotary, attend)

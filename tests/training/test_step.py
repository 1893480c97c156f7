"""The layer-by-layer step against the plain way of computing the same thing."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from pallas_kernels.depthwise import xla as depthwise_xla
from sparsereel.config.run import RunConfig
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine import optimizer, programs
from sparsereel.engine.network import Network
from sparsereel.engine.state import abstract_state
from sparsereel.errors import InputError
from sparsereel.geometry.token_order import from_tokens
from sparsereel.model import DiT
from sparsereel.model.parts import Parts
from sparsereel.objectives.flow import noisy_inputs
from sparsereel.planning.timing import training_flops
from sparsereel.sparsity.attention import SparseOptions, count_slots
from sparsereel.training import OptimizerConfig
from sparsereel.training.step import next_parameters, train_step
from tests.training.setups import (
    assert_close,
    block_inputs,
    differentiated,
    random_batch,
    shaken_parameters,
    shaken_state,
    smoke,
    step_gradients,
)

NOISE = fixed_noise(2, shift=3)
HOPPER_SHAPE = {"model__head_dim": 64, "model__dtype": "bfloat16", "data__frames": 7}


def one_pass(**settings):
    network = Network(smoke(**settings))
    result, gradients = differentiated(network, shaken_parameters(network), random_batch(network.config), NOISE)
    return result.loss, gradients


def test_gradients_are_those_of_the_whole_model():
    config = smoke()
    batch, weights = random_batch(config), shaken_parameters(Network(config)).weights
    graph = nnx.graphdef(nnx.eval_shape(lambda: DiT(config.model, rngs=nnx.Rngs(0))))
    (tokens, timesteps, *_), target = noisy_inputs(config.model, batch, NOISE)
    video, target = (from_tokens(x, config.grid, config.model.patch) for x in (tokens, target))

    def loss(weights):
        model = nnx.merge(
            graph, {"stem": weights.stem, "blocks": dict(enumerate(weights.blocks)), "head": weights.head}
        )
        return jnp.square(model(video, timesteps, batch.conditions.per_sample["text"]) - target).mean()

    whole, network = jax.jit(jax.value_and_grad(loss))(weights), Network(config)
    result, gradients = differentiated(network, shaken_parameters(network), batch, NOISE)
    assert_close((result.loss, gradients), whole, 1e-4)


@pytest.mark.parametrize("granule", [128, *(pytest.param(n, marks=pytest.mark.slow) for n in (16, 1))])
def test_stage_two_at_density_one_is_dense_and_at_less_is_not(granule):
    dense, sparse = one_pass(attention__kind="dense"), {"sparsity__switch_step": 1, "sparsity__granule": granule}
    assert_close(one_pass(**sparse, sparsity__density=1), dense, 1e-4)
    with pytest.raises(AssertionError):
        assert_close(one_pass(**sparse, sparsity__density=0.25), dense, 1e-2)


@pytest.mark.slow
def test_single_keys_train_through_both_stages():
    network = Network(smoke(sparsity__granule=1, sparsity__density=0, sparsity__break_even=1, sparsity__mass=0.3))
    state, batch = shaken_state(network), random_batch(network.config)
    for _ in range(3):
        state, metrics = train_step(network, state, batch)
    assert metrics["stage"] == 2 and 0 < metrics["density"] < 0.3
    assert metrics["density"] == pytest.approx(next_parameters(network, state).pattern.density.mean(), abs=0.02)


def test_the_dispatchers_table_is_not_used_for_another_granule():
    with pytest.raises(InputError, match=r"With 16, set sparsity\.density, or sparsity\.break_even"):
        smoke(sparsity__granule=16, sparsity__density=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [{"attention__kind": "dense"}, {"model__remat": "projections"}, {"model__remat": "products"}], ids=str
)
def test_neither_the_predictor_nor_remat_changes_a_gradient(setting):
    assert_close(one_pass(**setting), one_pass(), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "head_dim", "granule", "density"),
    [("hopper", 64, 128, 0.5), ("hopper", 96, 16, 1), ("hopper", 256, 128, 1), ("triton", 128, 128, 1)],
)
def test_a_pass_on_the_kernels_matches_xla_and_cudnn(backend, head_dim, granule, density):
    sparse = HOPPER_SHAPE | {"model__head_dim": head_dim, "model__layers": 1, "sparsity__switch_step": 1}
    sparse |= {"sparsity__density": density, "sparsity__granule": granule}
    other = {"attention__kind": "dense"} if density == 1 else {"attention__backend": "xla"}
    assert_close(one_pass(**sparse, attention__backend=backend), one_pass(**sparse, **other), 0.05)


@pytest.mark.slow
def test_accumulation_gives_the_whole_batchs_gradients():
    def gradients(accumulation):
        network = Network(smoke(data__batch_size=6, optimizer__accumulation=accumulation))
        result, gradients, norm = step_gradients(network, shaken_state(network))
        np.testing.assert_allclose(norm, optax.tree.norm(gradients), rtol=1e-4)
        return result.loss, gradients, [predictor.gradients for predictor in result.predictors]

    assert_close(gradients(3), gradients(1), 1e-4)


def block_programs(config, sparse_backend):
    """A block's forward and backward programs, traced, and the activations between them."""
    network = Network(config)
    spec, inputs, routing = block_inputs(
        network, next_parameters(network, abstract_state(network)), random_batch(config)
    )
    spec = spec._replace(
        sparse=sparse_backend and SparseOptions(sparse_backend, 128, 4, config.attention.deterministic)
    )
    forward = programs.block_forward.trace(spec, inputs, routing)
    activations = forward.out_info[1]
    return forward, programs.block_backward.trace(inputs, activations, inputs.x, inputs.embeddings), activations


@pytest.mark.parametrize(("remat", "deterministic"), [("attention", True), ("projections", False)])
def test_each_hopper_kernel_runs_once_a_step(remat, deterministic):
    settings = {"model__head_dim": 128, "model__remat": remat, "attention__deterministic": deterministic}
    forward, backward, _ = block_programs(smoke(**HOPPER_SHAPE | settings), "hopper")
    kernels = [
        re.findall(
            r"custom_call @mosaic_gpu.*?\\00((?:sparse|lowrank)\w+)_mosaic_gpu\\00",
            program.lower(lowering_platforms=("cuda",)).as_text(),
        )
        for program in (forward, backward)
    ]
    assert list(map(sorted, kernels)) == [
        ["lowrank_topk", "sparse_attention_forward"],
        ["sparse_attention_dkv", "sparse_attention_dq"] if deterministic else ["sparse_attention_fused_backward"],
    ]


@pytest.mark.slow
def test_the_backward_pass_convolves_only_for_its_gradients(monkeypatch):
    # No other part of a block counts bits, so each count marks one convolution.
    monkeypatch.setattr(depthwise_xla, "convolve", lambda x, kernel: jax.lax.population_count(x.astype(int)) * x)
    settings = {"attention__kind": "deformable", "model__remat": "products", "data__batch_size": 1}
    jax.clear_caches()
    programs = block_programs(smoke(**settings), None)[:2]
    jax.clear_caches()
    assert [program.lower().as_text().count("stablehlo.popcnt") for program in programs] == [2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("remat", ["attention", "projections"])
def test_cudnn_runs_forward_once_a_step(remat):
    *both, _ = block_programs(smoke(**HOPPER_SHAPE, model__remat=remat, attention__kind="dense"), None)
    calls = [
        re.findall(r'custom_call_target="__cudnn\$(\w+)"', program.lower().compile().as_text()) for program in both
    ]
    assert calls == [["fmhaSoftmax"] * 2, ["fmhaSoftmaxBackward"] * 2]  # self-attention and cross-attention


@pytest.mark.slow
def test_remat_keeps_attentions_results_and_no_copy_of_the_inputs():
    *_, activations = block_programs(smoke(model__remat="attention"), "xla")
    shapes = sorted(leaf.shape for leaf in jax.tree.leaves(activations))
    assert shapes == [(2, 3, 4), (2, 3, 4, 4), (2, 3, 512), (2, 512, 3, 16)]  # counts, indices, log-sum-exp, output


def test_lists_hold_any_budget_in_a_few_sizes():
    assert {count_slots(256, budget) for budget in range(1, 257)} == {256}
    slots = np.array([count_slots(32760, budget) for budget in range(1, 32761)])
    assert (slots >= np.arange(1, 32761)).all() and set(slots) == {2048, 4095, 8190, 16380, 32760}


def test_new_budgets_compile_nothing(caplog):
    network = Network(smoke(sparsity__switch_step=1, sparsity__density=0, sparsity__dispatch=False))
    state, batch = shaken_state(network), random_batch(network.config)
    for _ in range(2):
        state, _ = train_step(network, state, batch)
    measured = state.measured._replace(calibrated=np.float32([[1, 2, 3], [4, 1, 1], [2, 2, 2], [1, 1, 1]]) / 4)
    with jax.log_compiles():
        _, metrics = train_step(network, state._replace(measured=measured), batch)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
    assert metrics["layer_density"] == [0.5, 0.5, 0.5, 0.25]


def test_updating_part_by_part_is_optax_adamw_with_global_clipping():
    config, rng = (
        OptimizerConfig(learning_rate=0.1, warmup_steps=2, weight_decay=0.3, ema=0.2),
        np.random.default_rng(0),
    )

    def draw():
        return Parts.of(
            [{name: rng.standard_normal((3, 3), np.float32) for name in ("kernel", "bias")} for _ in range(3)]
        )

    weights = average = draw()
    rule = RunConfig(optimizer=config).update_rule
    parts = [optimizer.start_weights(rule, part) for part in weights.flat()]
    mask = Parts.of([{"kernel": True, "bias": False}] * 3)
    adamw = optax.adamw(optax.linear_schedule(0.05, 0.1, 1), 0.9, 0.95, weight_decay=0.3, mask=mask)
    whole = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    moments = whole.init(weights)
    for size, decay in ((1.0, 2 / 11), (0.01, 0.2), (5.0, 0.2)):
        gradients = optax.tree.scale(size, draw())
        norm = optimizer.norm(gradients)
        parts = [optimizer.update_weights(rule, *pair, norm, 0) for pair in zip(parts, gradients.flat(), strict=True)]
        updates, moments = whole.update(gradients, moments, weights)
        weights = optax.apply_updates(weights, updates)
        average = optax.incremental_update(weights, average, 1 - decay)
    assert_close(
        [(part.weights, part.average) for part in parts], list(zip(weights.flat(), average.flat(), strict=True)), 1e-5
    )


def test_the_learning_rate_warms_up_and_decays():
    config = OptimizerConfig(learning_rate=1.0, warmup_steps=10, decay_steps=110)
    rates = [config.schedule()(jnp.int32(done)) for done in (0, 9, 60, 110, 999)]
    np.testing.assert_allclose(rates, [0.1, 1, 0.525, 0.05, 0.05], rtol=1e-5)


def test_model_flops_count_attention_as_twelve_n_squared_widths():
    model = smoke().model
    assert training_flops(model, 512, 1.0) - training_flops(model, 512, 0.25) == 0.75 * 12 * 512**2 * 48 * 4

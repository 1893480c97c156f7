"""Few-step distillation: on distributions whose flow is known exactly, and through a whole run."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sparsereel.analysis import read_metrics
from sparsereel.conditions import Conditions
from sparsereel.diffusion.flow import Noise
from sparsereel.diffusion.intervals import Intervals
from sparsereel.engine.network import Network
from sparsereel.engine.state import initial_state
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.experiments.command_line import load_config
from sparsereel.model import ModelConfig
from sparsereel.objectives.few_step import Trajectory, projection_for_step
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.training import Batch, FewStep, ModelInputs, Sampler, export, sample, train
from sparsereel.training.objective_calls import loss_and_gradients
from sparsereel.training.step import train_step
from tests import FIXTURES
from tests.faults.runs import results
from tests.training.setups import assert_close, flags, needs_eight_devices, random_batch, smoke

slow = pytest.mark.slow
TOY = ModelConfig(heads=1, head_dim=64, channels=1, patch=(1, 1, 1))
GRID = Intervals(32, 4, shift=6)


def mixture_velocity(x, level, shares, means, deviation):
    variance = (1 - level) ** 2 * deviation**2 + level**2
    offsets = x - (1 - level) * np.float32(means)
    posterior = jax.nn.softmax(np.log(shares) - offsets**2 / (2 * variance), axis=-1)
    velocities = (level - (1 - level) * deviation**2) * offsets / variance - np.float32(means)
    return (posterior * velocities).sum(axis=-1, keepdims=True)


def toy_output(weights, x, timesteps):
    """A small MLP of one value and its noise level, which gives a velocity and then its features."""
    level = jnp.broadcast_to(timesteps[:, None, None] / 1000, x.shape)
    features = jnp.concatenate([x, 4 * level / (6 - 5 * level) - 2], axis=-1)
    for layer in weights["layers"]:
        features = jax.nn.gelu(features @ layer["kernel"] + layer["bias"])
    return jnp.concatenate([features @ weights["out"]["kernel"] + weights["out"]["bias"], features], axis=-1)


def distilled(teacher, steps=12_000, samples=64):
    """Trains the toy through the objective's own methods, and returns a function that samples it."""
    objective, rng = FewStep(GRID, guidance=1, targets=2), np.random.default_rng(0)
    drawn = [
        {"kernel": rng.normal(0, (2 / a) ** 0.5, (a, b)), "bias": rng.normal(0, 0.5, b)}
        for a, b in ((2, 64), (64, 64), (64, 64), (64, 1))
    ]
    weights = jax.tree.map(jnp.float32, ({"layers": drawn[:-1], "out": drawn[-1]}, objective.init(None, TOY)))
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    batch = Batch(np.zeros((samples, 1, 1, 4, 1), np.float32), Conditions({"text": np.zeros((samples, 1))}))

    def step(state, key):
        (student, heads), moments, carried = state
        noise = Noise(np.ones(samples, np.float32), jax.random.bits(key, (samples, 2)))
        model = types.SimpleNamespace(config=TOY, weights=heads, carried=carried, is_frozen=False)
        model.predict_as_teacher = lambda inputs, guidance: teacher(
            inputs.tokens, inputs.timesteps[:, None, None] / 1e3
        )
        inputs, target = objective.inputs(batch, noise, model)
        prediction, backward = jax.vjp(lambda own: toy_output(own, inputs.tokens, inputs.timesteps), student)
        review = objective.review(prediction, inputs, target, noise, model)
        _, d_prediction, d_heads = loss_and_gradients(objective, prediction, review.target, noise, None, heads)
        updates, moments = optimizer.update((*backward(d_prediction), d_heads), moments)
        return (optax.apply_updates((student, heads), updates), moments, review.carried), None

    state = (
        weights,
        optimizer.init(weights),
        objective.start(jnp.zeros((samples, 4, 1)), jax.tree.map(jnp.float32, batch.conditions)),
    )
    ((student, heads), *_), _ = jax.lax.scan(step, state, jax.random.split(jax.random.key(0), steps))

    def sampled(x, steps):
        levels = GRID.levels[:: GRID.count // steps]
        for level, change in zip(levels, np.diff(levels), strict=False):
            own = student | {"out": projection_for_step(student["out"], heads, GRID, steps, 1000 * level)}
            x = x + change * toy_output(own, x, np.float32([1000 * level]))[..., :1]
        return np.asarray(x)

    return sampled


NOISE = jax.scipy.special.ndtri((np.arange(4000, dtype=np.float32) + 0.5) / 4000)[None, :, None]


def test_a_gaussian_keeps_its_deviation_in_few_steps():
    sampled = distilled(lambda x, level: mixture_velocity(x, level, [1], [1.5], 0.4), steps=4000)
    for steps in (4, 2, 8):
        print(steps, "steps:", (x := sampled(NOISE, steps)).mean(), x.std())
        assert x.mean() == pytest.approx(1.5, rel=0.02) and x.std() == pytest.approx(0.4, rel=0.02)


@slow
def test_a_mixture_keeps_its_modes_shares_and_deviations_in_four_steps():
    x = distilled(lambda x, level: mixture_velocity(x, level, [0.3, 0.7], [-1.5, 1.5], 0.4))(NOISE, 4)
    print("share:", (x < 0).mean(), "deviations:", x.std(), x[x < 0].std(), x[x > 0].std())
    assert (x < 0).mean() == pytest.approx(0.3, rel=0.02) and x.std() == pytest.approx(
        (0.16 + 0.84 * 2.25) ** 0.5, rel=0.02
    )


@pytest.mark.parametrize(
    ("start", "shares"), [(0, {4: 0.1, 8: 0.8, 16: 0.1}), (4, {8: 1}), (8, {12: 1 / 9, 16: 8 / 9}), (28, {32: 1})]
)
def test_training_takes_the_steps_that_sampling_takes_and_mostly_the_models_own(start, shares):
    objective, samples = FewStep(GRID, guidance=1, targets=1), 4000
    inputs = ModelInputs(jnp.zeros((samples, 1, 1)), jnp.zeros(samples), Conditions({"text": np.zeros((samples, 1))}))
    carried = Trajectory(inputs.tokens, inputs.conditions, jnp.full(samples, start), jnp.full(samples, 32))
    model = types.SimpleNamespace(weights=objective.init(None, TOY), carried=carried, is_frozen=True)
    noise = Noise(np.ones(samples, np.float32), jax.random.bits(jax.random.key(0), (samples, 2)))
    review = objective.review(jnp.zeros((samples, 1, 65)), inputs, None, noise, model)
    ends, targets = np.where(review.carried.interval, review.carried.interval, 32), review.target.intervals[0]
    assert {int(end): (ends == end).mean() for end in np.unique(ends)} == pytest.approx(shares, abs=0.02)
    assert (targets < ends).all() and set(targets.tolist()) == set(range(start, max(shares)))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    quick = {"validation__sample_every": 0, "optimizer__learning_rate": 1e-2, "sparsity__switch_step": 7}
    train(smoke(**quick), folder := tmp_path_factory.mktemp("teacher"))
    return folder


def student(teacher, **changes):
    return smoke(**{"model__init_from": teacher, "objective__kind": "few_step", "steps": 4} | changes)


@pytest.fixture(scope="module")
def run(teacher, tmp_path_factory):
    train(student(teacher), folder := tmp_path_factory.mktemp("student"))
    return folder


@slow
def test_what_an_objective_owns_does_not_make_the_second_step_compile(teacher, caplog):
    network = Network(student(teacher, lora__rank=2, attention__kind="dense", sparsity__density=0))
    batch = random_batch(network.config)
    with jax.log_compiles():
        state, _ = train_step(network, initial_state(network), batch)
        assert "block_forward" in caplog.text
        caplog.clear()
        train_step(network, state, batch)
    assert "Compiling" not in caplog.text


def test_a_subclass_without_its_steps_is_told_to_set_them(teacher, tmp_path):
    with pytest.raises(InputError, match=r"DistributionMatching is a FewStep, so set objective\.steps"):
        train(matching(teacher, objective__steps=0), tmp_path)


def owned(run):
    return Checkpoint.newest(run / "checkpoints", with_moments=True).read(["owned"])


def test_a_run_samples_in_four_unguided_steps_or_in_two_or_eight(run, caplog):
    caplog.set_level("INFO")
    sampler = Sampler(run)
    videos = [sampler("a kite"), sampler("a kite", steps=2), sampler("a kite", steps=8)]
    assert "4 steps in" in caplog.text and len({video.tobytes() for video in videos}) == 3
    assert sampler.config.objective.guidance == 2 and sampler.config.sampler.guidance == 1
    assert all(0 < results(run)[step]["teacher_distance"] < 1 for step in (0, -1))
    assert owned(run)["weights"]["weights"]["kernel"].any() and owned(run)["carried"]["interval"].tolist() == [0, 8]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler__steps": 6}, "grid holds 2, 4, 8 steps, and not sampler.steps=6"),
        ({"sampler__guidance": 5}, "has its guidance built in"),
        ({"sampler__solver": "unipc"}, "takes Euler steps on its own levels"),
        ({"flow__shift": 9}, "noise levels are fixed"),
    ],
)
def test_a_sampler_that_the_model_was_not_trained_for_is_refused(run, tmp_path, settings, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["sample", f"--workdir={run}", "--prompt=a", f"--out={tmp_path}/a.mp4", *flags(**settings)])


def test_what_would_train_or_sample_wrongly_is_refused(teacher, run, tmp_path):
    with pytest.raises(InputError, match=r"objective.kind=few_step needs a trained model"):
        train(smoke(objective__kind="few_step"), tmp_path)
    with pytest.raises(InputError, match=r"objective.guidance is the teacher's"):
        student(teacher, sampler__guidance=5)
    with pytest.raises(InputError, match="cannot be a teacher"):
        train(student(run), tmp_path)
    with pytest.raises(InputError, match="sample the run itself"):
        sample(None, "a kite", config=smoke(model__init_from=run, attention__kind="dense"))
    with pytest.raises(InputError, match="cannot hold its noise levels"):
        export(run, tmp_path / "a.safetensors", format="weights")


def matching(teacher, **changes):
    settings = {"model__init_from": teacher, "steps": 3, "validation__every": 0, "validation__sample_every": 0}
    return load_config(str(FIXTURES.parents[1] / "examples" / "distribution_matching.py"), flags(**settings | changes))


@pytest.fixture(scope="module")
def matched(teacher, tmp_path_factory):
    train(matching(teacher), folder := tmp_path_factory.mktemp("matched"))
    return folder


@slow
def test_all_that_an_objective_owns_resumes_exactly(teacher, matched, tmp_path):
    for steps in (1, 2, 3):
        train(matching(teacher, steps=steps), tmp_path)
    assert results(tmp_path) == results(matched) and results(matched)[-1]["objective_push"] > 0
    np.testing.assert_equal(owned(tmp_path), owned(matched))
    assert owned(matched)["critic"]["blocks"]["0"]["weights"]["feed_forward"]["up"]["lora_up"].any()


@slow
@pytest.mark.parametrize(
    "changes",
    [
        {"offload__mode": "stream"},
        {"offload__mode": "optimizer"},
        pytest.param({"mesh__context": 2, "mesh__data": 2}, marks=needs_eight_devices),
    ],
    ids=str,
)
def test_it_learns_the_same_under_offload_and_a_mesh(teacher, matched, tmp_path, changes):
    for steps in (2, 3):
        train(matching(teacher, steps=steps, **changes), tmp_path)
    for name in ("loss", "critic_loss", "grad_norm"):
        assert [row[name] for row in results(tmp_path)] == pytest.approx(
            [row[name] for row in results(matched)], rel=2e-3
        )
    assert_close(owned(tmp_path)["carried"]["tokens"], owned(matched)["carried"]["tokens"], 1e-3)


@slow
def test_micro_batches_carry_each_sample_on_as_a_whole_batch_does(teacher, run, tmp_path):
    train(student(teacher, optimizer__accumulation=2), tmp_path)
    assert [row["loss"] for row in read_metrics(tmp_path)] == pytest.approx(
        [row["loss"] for row in read_metrics(run)], rel=1e-3
    )
    assert_close(owned(tmp_path)["carried"]["tokens"], owned(run)["carried"]["tokens"], 1e-3)


def test_a_run_of_no_steps_validates_and_samples_what_it_starts_from(teacher, tmp_path):
    config = smoke(model__init_from=teacher, steps=0, predictor__kind="pooled")
    train(config, tmp_path)
    ((row),) = read_metrics(tmp_path)
    assert row["step"] == 0 and row["density"] == 0.5 and row["validation_loss"] > 0
    assert len(list(tmp_path.glob("samples/*.mp4"))) == 2 and (tmp_path / "sample_seconds.json").is_file()
    with pytest.raises(InputError, match="with steps=0 no predictor learns"):
        train(smoke(model__init_from=teacher, steps=0), tmp_path / "other")

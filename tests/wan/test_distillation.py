"""Velocity distillation, clips from prompts, and training that finishes with dense attention."""

import numpy as np
import pytest

from sparsereel.analysis import read_metrics
from sparsereel.config.pretrained import open_pretrained
from sparsereel.diffusion.flow import fixed_noise
from sparsereel.engine.network import Network
from sparsereel.engine.state import initial_state
from sparsereel.errors import InputError
from sparsereel.experiments.command_line import load_config
from sparsereel.geometry.token_order import from_tokens
from sparsereel.model import load_wan
from sparsereel.planning.resources import attention_at, needs, step_time
from sparsereel.runs.datasets import open_dataset
from sparsereel.runs.workdir import Workdir
from sparsereel.training import Sampler, export, sample, train
from sparsereel.training.objective_calls import StepModel
from sparsereel.training.step import next_parameters, train_step
from tests.training.setups import flags, needs_eight_devices, smoke
from tests.wan import variants
from tests.wan.scripts.stand_in_vae import decoded
from tests.wan.setups import results, weights_of
from tests.wan.test_everyday import LORAS, SPARSE, apart, text_model

root = pytest.fixture(scope="module")(variants.family)
slow = pytest.mark.slow


def distilling(root, **changes):
    return text_model(root, **SPARSE | {"objective__kind": "distill", "sparsity__density": 0.3} | changes)


@pytest.mark.parametrize("rank", [4, pytest.param(0, marks=slow)])
@slow
def test_the_target_stays_the_dense_starting_models_output_while_the_sparse_one_nears_it(root, rank):
    config = distilling(
        root,
        lora__rank=rank,
        predictor__kind="pooled",
        predictor__warmup_steps=0,
        sparsity__switch_step=1,
        optimizer__learning_rate=2e-3,
        flow__shift=3,  # as in the noise below
    )
    network, batch, noise = Network(config), open_dataset(config).training_batch(0, 1), fixed_noise(1, 3)
    state, errors = initial_state(network, open_pretrained(config).read_parts()), []
    for steps in (1, 30):
        for _ in range(steps):
            state, metrics = train_step(network, state, batch)
        model = StepModel(network, next_parameters(network, state), state)
        inputs, target = config.built_objective.inputs(batch, noise, model)
        errors.append(np.square(model.predict(inputs) - target).mean())
    noisy, target = (from_tokens(x, config.grid, (1, 2, 2)) for x in (inputs.tokens, target))
    wanted = load_wan(LORAS, dtype="float32")(noisy, inputs.timesteps, batch.conditions.per_sample["text"])
    np.testing.assert_allclose(target, wanted, atol=1e-4)
    assert metrics["density"] < 0.5 and 0 < errors[1] < 0.8 * errors[0]


@slow
@needs_eight_devices
@pytest.mark.parametrize("rank", [4, 0])
def test_it_resumes_and_gives_the_same_under_a_mesh_and_offload(root, tmp_path, rank):
    train(distilling(root, lora__rank=rank, steps=3), whole := tmp_path / "whole")
    for number, changes in enumerate(
        [{}, {"mesh__context": 2}, {"offload__mode": "stream"}, {"offload__mode": "optimizer"}]
    ):
        for steps in (2, 3):
            train(distilling(root, lora__rank=rank, steps=steps, **changes), run := tmp_path / str(number))
        np.testing.assert_allclose(*([row["loss"] for row in read_metrics(own)] for own in (run, whole)), rtol=1e-3)
    export(whole, tmp_path / "out", format="diffusers")
    dense = Workdir(whole).read_config().changed({"attention.kind": "dense"})
    exported = dense.changed({"model.pretrained": str(tmp_path / "out")})
    assert apart(sample(None, "a kite", config=exported), sample(whole, "a kite", config=dense)) <= 1
    assert apart(sample(whole, "a kite", loras=[(LORAS / "kohya.safetensors", 1)]), sample(whole, "a kite")) > 1


@slow
def test_a_teacher_or_a_base_that_is_not_the_pretrained_model_is_saved(root, tmp_path):
    train(text_model(root), lora := tmp_path / "lora")
    train(
        text_model(root, lora__rank=0, objective__kind="distill", attention__kind="window"), full := tmp_path / "full"
    )
    for name, changes in {"a": {"model__init_from": lora, "lora__rank": 0}, "b": {"model__init_from": full}}.items():
        for folder, lengths in (("whole", [3]), ("resumed", [2, 3])):
            for steps in lengths:
                train(distilling(root, steps=steps, **changes), tmp_path / name / folder)
        np.testing.assert_equal(*(weights_of(tmp_path / name / folder) for folder in ("whole", "resumed")))


def test_prompts_alone_give_the_dense_models_own_videos_each_sampled_once(root, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a kite\na boat --h 64 --w 32\n")
    config = text_model(root, data__videos="", data__prompts=tmp_path / "a.txt", data__validation_share=0)
    sampled, denoised = [], Sampler.denoised

    def recording(sampler, requests, *, decodes=False):
        sampled.extend(request.prompt for request in requests if not decodes)
        return denoised(sampler, requests, decodes=decodes)

    monkeypatch.setattr(Sampler, "denoised", recording)
    for steps in (1, 2):
        train(config.changed({"steps": steps}), tmp_path / "run")
    assert sampled == ["a kite", "a boat"] and len(read_metrics(tmp_path / "run")) == 2
    kite, boat = open_dataset(Workdir(tmp_path / "run").read_config()).training_clips
    assert apart(decoded(kite.open()), sample(None, "a kite", config=config)) == 0 and boat.bucket == (9, 64, 32)
    (tmp_path / "a.txt").write_text("a kite\n")
    with pytest.raises(InputError, match="was sampled from other prompts"):
        train(config.changed({"steps": 3, "sampler.steps": 1}), tmp_path / "run")
    assert len(sampled) == 2
    own = {"data.prompts": "", "data.videos": str(tmp_path / "run" / "sampled_clips")}
    train(config.changed({"steps": 3, "sampler.steps": 1, **own}), tmp_path / "run")


@slow
def test_the_packaged_config_distils_two_experts_from_prompts(root, tmp_path):
    (tmp_path / "a.txt").write_text("a kite\na boat\n")
    small = flags(
        data__frames=9, data__height=144, data__width=224, steps=3, predictor__warmup_steps=1, sampler__steps=4
    )
    config = load_config(
        "wan_distill", [*small, *flags(model__pretrained=root / "experts", data__prompts=tmp_path / "a.txt")]
    )
    train(config, tmp_path / "run")
    assert [path.parent.name for path in tmp_path.rglob("sampled_clips")] == ["run"]
    assert all(0 < read_metrics(tmp_path / "run" / name)[-1]["density"] < 0.5 for name in ("high_noise", "low_noise"))


@slow
def test_a_model_of_pixels_distils_from_prompts(tmp_path):
    (tmp_path / "a.txt").write_text("a kite\na boat\n")
    train(smoke(attention__kind="dense", steps=2), tmp_path / "dense")
    start = {"model__init_from": tmp_path / "dense", "data__prompts": tmp_path / "a.txt", "objective__kind": "distill"}
    train(smoke(**start, sparsity__switch_step=2, steps=2), tmp_path / "run")
    dense, sparse = (row["loss"] for row in read_metrics(tmp_path / "run"))
    assert dense < 1e-10 < sparse


def test_it_is_refused_with_nothing_to_learn_from(root, tmp_path):
    for changes in ({"objective__kind": "distill"}, {"data__prompts": "a.txt"}):
        with pytest.raises(InputError, match="needs a trained model to start from"):
            train(smoke(**changes), tmp_path)
    with pytest.raises(InputError, match=r"would train the LoRA of .* away"):
        train(distilling(root, model__init_from=LORAS / "kohya.safetensors"), tmp_path)
    with pytest.raises(InputError, match="takes its images from clips"):
        train(variants.variant_config(root, "image", data__prompts="a.txt"), tmp_path)


def test_the_plan_counts_the_teachers_pass_and_a_copy_only_without_lora():
    for rank, weight_bytes in ((32, 0), (0, 2)):
        plain, taught = (
            load_config("wan_distill", flags(lora__rank=rank, objective__kind=k)) for k in ("flow", "distill")
        )
        assert needs(taught).counted.device - needs(plain).counted.device == pytest.approx(
            1.42e9 * weight_bytes, rel=0.03
        )
        assert (
            step_time(taught, attention_at(taught, 0.1)).seconds
            > 1.3 * step_time(plain, attention_at(plain, 0.1)).seconds
        )


@slow
def test_validation_reports_the_dense_loss_and_a_dense_finish_leaves_a_dense_model(root, tmp_path):
    settings = SPARSE | {"sparsity__dense_finish": 0.3, "validation__every": 1, "sparsity__density": 0.3}
    train(config := text_model(root, steps=4, **settings), tmp_path)
    rows = results(tmp_path)
    assert [row["density"] < 1 for row in rows] == [False, True, True, False]
    assert [row["validation_loss"] == row["dense_validation_loss"] for row in rows] == [False, False, False, True]
    assert (
        apart(
            sample(tmp_path, "a kite"), sample(tmp_path, "a kite", config=config.changed({"attention.kind": "dense"}))
        )
        <= 1
    )
    train(text_model(root, steps=7, **settings), tmp_path)
    assert [row["density"] < 1 for row in results(tmp_path)[4:]] == [True, False, False]

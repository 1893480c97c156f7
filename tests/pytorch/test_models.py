"""`sparsify`, on small random copies of diffusers' and transformers' video models."""

import copy
import json

import jax
import numpy as np
import pytest

from sparsereel.config.pretrained import with_pretrained
from sparsereel.engine.state import new_predictors
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.model import load_wan
from sparsereel.runs.exports.predictor_file import write_predictors
from tests.pytorch.test_operator import CLOSE, DEVICE, DTYPE, ON_GPU, assert_all_close, ours, torch
from tests.wan.setups import WAN, wan_config

diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
SHAPE = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 2, "in_channels": 4, "out_channels": 4}


def draw(*shape):
    return torch.randn(*shape, device=DEVICE, dtype=DTYPE)


def wan():
    model = diffusers.WanTransformer3DModel(**SHAPE, text_dim=8, ffn_dim=16)
    return model, {"hidden_states": draw(2, 4, 3, 22, 26), "encoder_hidden_states": draw(2, 429, 8)}


def cogvideox():
    model = diffusers.CogVideoXTransformer3DModel(
        **SHAPE, text_embed_dim=8, time_embed_dim=8, sample_height=22, sample_width=26, max_text_seq_length=7
    )
    return model, {"hidden_states": draw(2, 3, 4, 22, 26), "encoder_hidden_states": draw(2, 7, 8)}


def hunyuan():
    model = diffusers.HunyuanVideo15Transformer3DModel(
        **SHAPE,
        num_refiner_layers=1,
        text_embed_dim=8,
        text_embed_2_dim=8,
        image_embed_dim=8,
        rope_axes_dim=(16, 24, 24),
    )
    mask = (torch.arange(7) < torch.tensor([[3], [6]])).to(DEVICE, DTYPE)
    text = {"encoder_hidden_states": draw(2, 7, 8), "encoder_attention_mask": mask}
    text |= {f"{name}_2": x for name, x in text.items()}
    return model, {"hidden_states": draw(2, 4, 3, 11, 13), "image_embeds": 0 * draw(2, 3, 8), **text}


def vjepa():
    small = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "pred_num_hidden_layers": 1}
    model = transformers.VJEPA2Model(transformers.VJEPA2Config(**small, crop_size=48, patch_size=4, frames_per_clip=6))
    return model, {"pixel_values_videos": draw(2, 6, 3, 48, 48), "skip_predictor": True}


def built(family):
    """Returns a model, and a function that gives its output and its gradient by the video."""
    torch.manual_seed(0)
    model, inputs = family()
    inputs |= {} if family is vjepa else {"timestep": torch.tensor([300, 700], device=DEVICE, dtype=DTYPE)}
    video = next(iter(inputs.values())).requires_grad_()

    def run(**more):
        out = model(**inputs | more)[0]
        return out, *torch.autograd.grad(out, video, torch.arange(out.numel()).cos().view(out.shape).to(out))

    return model.to(DEVICE, DTYPE), run


@pytest.mark.parametrize("family", [wan, cogvideox, hunyuan, vjepa])
def test_density_1_is_the_model_itself_and_removing_leaves_no_trace(family):
    model, run = built(family)
    dense, attributes = run(), [set(vars(module)) for module in model.modules()]
    handle = ours.sparsify(model, density=1)
    assert_all_close(run(), dense, 3 * CLOSE)
    handle.remove()
    handle = ours.sparsify(model, density=0.25)
    assert not torch.equal(run()[0], dense[0])
    handle.remove()
    assert torch.equal(run()[0], dense[0]) and attributes == [set(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("way", ["checkpointing", "blocks", "whole"])
def test_checkpointing_and_compiling_keep_the_sparse_result(way):
    model, run = built(wan)
    ours.sparsify(model, density=0.25)
    want, backend = run(), "inductor" if ON_GPU else "aot_eager"
    torch.compiler.reset()
    if way == "checkpointing":
        model.enable_gradient_checkpointing()
    else:
        (model.compile_repeated_blocks if way == "blocks" else model.compile)(backend=backend)
    for _ in range(2):
        assert_all_close(run(), want, 3 * CLOSE)


def test_more_layers_compile_no_more_often():
    def compilations(layers):
        torch.compiler.reset()
        model = diffusers.WanTransformer3DModel(**SHAPE | {"num_layers": layers}, text_dim=8, ffn_dim=16)
        ours.sparsify(model.to(DEVICE, DTYPE), density=0.25)
        model.compile_repeated_blocks(
            backend=(counter := pytest.importorskip("torch._dynamo.testing").CompileCounter())
        )
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
            model(draw(1, 4, 3, 22, 26), draw(1), draw(1, 7, 8))
        return counter.frame_count

    assert compilations(6) == compilations(2) > 0


def test_it_calibrates_on_the_users_calls_and_its_file_serves_only_that_model(tmp_path):
    model, run = built(cogvideox)
    dense, handle = run(), ours.sparsify(model, density=0.5)
    plain = run()[0]
    with handle.calibrating():
        assert torch.equal(run()[0], dense[0])
    calibrated = run()[0]
    assert len(handle.patterns) == 2 and all(pattern.density <= 0.5 for pattern in handle.patterns.values())
    assert ON_GPU or (calibrated - dense[0]).norm() < (plain - dense[0]).norm()  # bfloat16 rounds both away
    handle.save(tmp_path / "pattern.json")
    handle.remove()
    ours.sparsify(model, pattern=tmp_path / "pattern.json")
    assert torch.equal(run()[0], calibrated)
    with pytest.raises(InputError, match="pattern is for another model"):
        ours.sparsify(built(wan)[0], pattern=tmp_path / "pattern.json")


class Attention(torch.nn.Module):
    def forward(self, x, **options):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, **options)


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ((2, 8, 8), {"is_causal": True}, "has a causal mask"),
        ((2, 8, 8), {"attn_mask": torch.ones(128, 128, dtype=bool, device=DEVICE).tril()}, "another mask or a bias"),
        ((2, 8, 8), {"attn_mask": torch.rand(1, 1, 1, 128, device=DEVICE)}, "another mask or a bias"),
        ((2, 8, 7), {}, "the grid .* has 16 fewer"),
        ((2, 8, 9), {}, "nothing was made sparse"),
        (None, {}, "cannot find the grid"),
    ],
)
def test_attention_that_cannot_be_made_sparse_is_refused(grid, options, message):
    ours.sparsify(model := Attention(), density=0.5, grid=grid)
    with pytest.raises(InputError, match=message):
        model(draw(1, 2, 128, 64), **options)


def test_a_model_with_nothing_to_replace_or_sparse_already_is_refused():
    with pytest.raises(InputError, match="no self-attention to replace"):
        ours.sparsify(torch.nn.Linear(1, 1), density=0.5)
    ours.sparsify(model := Attention(), density=0.5)
    with pytest.raises(InputError, match="sparse already"):
        ours.sparsify(model, density=0.5)


def test_a_copy_of_a_sparse_model_runs_its_own_weights():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), Attention()).to(DEVICE, DTYPE)
    ours.sparsify(model, density=0.5, grid=(4, 8, 8))
    twin, x = copy.deepcopy(model), draw(1, 2, 256, 64)
    assert torch.equal(twin(x), model(x))
    twin[0].weight.data.zero_()
    assert model(x).any() and not twin(x).any()


def test_a_runs_predictor_file_makes_diffusers_attend_as_the_run_did(tmp_path):
    config = with_pretrained(wan_config(tmp_path, model__pretrained=WAN, sparsity__density=0.3))
    rng = np.random.default_rng(0)
    by_head = (config.model.layers, config.model.heads)
    stretches, gains = np.float32(rng.choice([1 / 16, 16], by_head)), np.float32(rng.uniform(0, 1, by_head))
    measured = config.schedule.start()._replace(tile_stretch=4, head_stretches=stretches, gains=gains)
    predictors = jax.device_get(new_predictors(config, jax.random.key(1)))
    write_predictors(file := tmp_path / "run.safetensors", config, predictors, measured, 3, "")
    video, text = rng.standard_normal((1, 3, 18, 28, 16), np.float32), rng.standard_normal((1, 12, 24), np.float32)
    (in_jax := load_wan(WAN, dtype="float32")).sparsify(pattern=file)
    want = np.asarray(in_jax(video, np.float32([500]), text))

    model = diffusers.WanTransformer3DModel.from_pretrained(WAN / "transformer").to(DEVICE)
    inputs = [torch.tensor(x, device=DEVICE) for x in (np.moveaxis(video, -1, 1), np.float32([500]), text)]
    dense = model(*inputs)[0]
    ours.sparsify(model, pattern=file)
    with torch.inference_mode():
        model(*inputs)
    (sparse := model(*inputs)[0]).sum().backward()
    near, far = (np.abs(out.detach().movedim(1, -1).cpu().numpy() - want).max() for out in (sparse, dense))
    assert near < far / 20 and model.blocks[0].attn1.to_q.weight.grad.any()
    with pytest.raises(InputError, match="is for another model"):
        ours.sparsify(other := built(wan)[0], pattern=file)
        other(draw(1, 4, 3, 22, 26), torch.ones(1, device=DEVICE), draw(1, 5, 8))


def test_bench_real_gives_errors_that_fall_with_the_density(tmp_path):
    vjepa()[0].save_pretrained(tmp_path)
    cli.main(["bench", "real", f"--model={tmp_path}", "--densities=0.25,1", f"--out={tmp_path}/errors.json"])
    pooled, calibrated, *dense = json.loads((tmp_path / "errors.json").read_text())["rows"]
    assert calibrated["attention"] < pooled["attention"] and len(pooled["layers"]) == 2
    assert all(row[name] < 1e-4 < pooled["attention"] for row in dense for name in ("attention", "features"))

"""A setting takes effect or is refused. These tests go through every key, so a new key is covered by itself."""

import contextlib
import dataclasses
import io

import pytest

from sparsereel.config.conversion import flatten
from sparsereel.config.effects import why_no_effect
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.experiments.command_line import load_config
from sparsereel.experiments.configs import BUNDLED_CLIPS
from sparsereel.training import RunConfig, train
from tests.training.setups import flags, smoke

DEFAULTS = flatten(dataclasses.asdict(RunConfig()))
# Where twice the value, or its negation, would not be valid or would not tell.
OTHER_VALUES = {
    "data.videos": "/other",
    "data.vae": "/other",
    "data.text_encoder": "/other",
    "data.windows": "first",
    "data.more_videos": ("/other",),
    "data.prompts": "/other.txt",
    "sparsity.dense_finish": 0.5,
    "sparsity.tolerance": 0.1,
    "sparsity.mean_density": 0.1,
    "sparsity.tile_stretches": (1, 2),
    "data.image_encoder": "/other",
    "data.given_frames": "first",
    "model.expert": "high",
    "model.boundary": 0.5,
    "sampler.low_noise_guidance": 7,
    "data.frame_buckets": (5,),
    "data.aspect_ratios": (2.0,),
    "data.validation_share": 0.5,
    "model.patch": (2, 4, 4),
    "model.latent_stride": (1, 2, 2),
    "checkpoint.every": 0,
    "validation.sample_every": 0,
    "optimizer.clip_norm": 0,
    "model.remat": "inputs",
    "model.pretrained": "/other",
    "model.init_from": "/other",
    "model.eps": 0.1,
    "model.condition_channels": 4096,
    "attention.kind": "swin",
    "attention.backend": "xla",
    "attention.swin_window": (1, 4, 4),
    "attention.deformable_window": (1, 3, 3),
    "attention.deformable_form": "published",
    "attention.convolution": "on",
    "sparsity.density": 0.25,
    "sparsity.granule": 64,
    "sparsity.mass": 0.5,
    "sparsity.budget_rule": "keys",
    "sparsity.dropped_keys": "pooled",
    "sparsity.switch_recall": 0.5,
    "sparsity.smoothing": 0.5,
    "predictor.kind": "pooled",
    "predictor.init_from": "/other",
    "parallel.strategy": "heads",
    "offload.mode": "stream",
    "offload.inputs": "gpu",
    "offload.update_on": "cpu",
    "optimizer.b1": 0.5,
    "optimizer.b2": 0.5,
    "optimizer.ema": 0.5,
    "optimizer.decay_steps": 1000,
    "optimizer.clip_rule": "early",
    "optimizer.state": "compact",
    "optimizer.kind": "examples.optimizer:Muon",
    "objective.kind": "distill",
    "objective.distribution": "uniform",
    "objective.min_level": 0.2,
    "objective.max_level": 0.8,
    "objective.negative_prompt": "a bird",
    "objective.guidance": 3,
    "objective.weighting": "cosmap",
    "logging.writers": ("tensorboard", "wandb"),
    "logging.profile_steps": (1,),
    "sampler.solver": "unipc",
    "sampler.attention": "dense",
    "data.version": 2,
    "sampler.levels": (0.9, 0.5),
    "sampler.schedule": "fastwan",
    "model.loras": ("/other.safetensors",),
    "sampler.negative_prompt": "a bird",
    "validation.prompts": ("a bird",),
    "cluster.host_memory_gb": 500.0,
}


def changed(key, config):
    value = config.settings[key]
    if key in OTHER_VALUES:
        value = OTHER_VALUES[key]
    elif key == "model.dtype":
        value = "float32" if value == "bfloat16" else "bfloat16"
    elif isinstance(value, bool):
        value = not value
    else:
        value = 2 * value or 1
    return f"--config.{key}={value}"


def outcome(arguments, result):
    """What the command made, or None if it refused with a message."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            cli.main(arguments)
    except SystemExit as stop:
        assert str(stop.code).startswith("sparsereel: ")
        return None
    return result(printed.getvalue())


def idle_keys(arguments, config, result):
    """Returns the keys that the command accepts, and that leave its result as it was."""
    plain = outcome(arguments, result)
    assert plain is not None
    return {key for key in DEFAULTS if outcome([*arguments, changed(key, config)], result) == plain}


@pytest.mark.slow
def test_every_key_changes_a_sample_or_is_refused(tmp_path):
    train(config := smoke(model__layers=1, steps=4, validation__sample_every=0), tmp_path / "run")
    command = ["sample", f"--workdir={tmp_path}/run", "--prompt=a cockatoo", f"--out={tmp_path}/a.mp4"]
    idle = idle_keys(command, config, lambda _: (tmp_path / "a.mp4").read_bytes())
    # These choose how and where the same video is computed, or what is checked before it is.
    assert idle <= {"attention.backend", "mesh.context", "mesh.data", "offload.mode", "cluster.host_memory_gb"}


@pytest.mark.slow
def test_every_key_changes_a_prepared_folder_or_is_refused(tmp_path):
    def files(_):
        names = ("dataset.json", "manifest.jsonl")
        return [(tmp_path / name).read_bytes() for name in names]

    idle = idle_keys(["prepare", "--config=smoke", f"--videos={BUNDLED_CLIPS}", f"--out={tmp_path}"], smoke(), files)
    # The bundled clips are captioned, progressive and long enough. The model's inputs are checked against the encoders.
    checked = {f"model.{name}" for name in ("head_dim", "patch", "text_dim", "vocabulary")}
    assert idle <= {"data.require_captions", "data.deinterlace", "data.frames", *checked}


def test_every_key_changes_a_plan_or_is_refused():
    settings = ["--config.mesh.context=2", "--config.cluster.host_memory_gb=400"]
    config = load_config("dsv_0_8b", settings)
    idle = idle_keys(["plan", "--config=dsv_0_8b", *settings], config, str)
    # This run is far inside its limits and its node, has no recorded selections, and has the usual granule.
    roomy = {f"cluster.{name}" for name in ("memory_gb", "host_memory_gb", "devices_per_node", "network_gb_per_second")}
    assert idle <= {*roomy, "parallel.placement", "sparsity.break_even", "sparsity.dispatch"}


def test_some_command_reads_each_key():
    assert [key for key in DEFAULTS if all(why_no_effect(key, c, None) for c in ("train", "plan"))] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", *flags(attention__kind="dense", sparsity__density=0.2)], "sparsity.density .* no layer selects"),
        (["train", *flags(attention__swin_window=(1, 4, 4))], "has no swin layer"),
        (["train", *flags(attention__kind="deformable", attention__match_reach=4)], "has no matched layer"),
        (["train", *flags(lora__alpha=8)], "lora.rank is 0"),
        (["train", *flags(sparsity__cap_density=0.1)], "sparsity.density fixes every budget"),
        (
            ["train", *flags(sparsity__mass=0.5, sparsity__density=0.0, sparsity__tolerance=0.1)],
            "sparsity.tolerance or mean_density sets the budgets",
        ),
        (["train", *flags(offload__mode="stream", model__remat="products")], "keeps only each block's inputs"),
        (["train", *flags(data__validation_share=0, validation__every=2)], "no clip is held out"),
        (["train", *flags(cluster__matmul_tflops=2)], "train does not read it. It is for plan"),
        (["sample", "--prompt=a", "--out=a.mp4", *flags(lora__rank=2)], "sample does not read it"),
        (["sample", "--prompt=a", "--out=a.mp4", "--seed=1", *flags(seed=2)], "--seed takes its place"),
        (["plan", "--density=0.2", *flags(attention__kind="dense")], "--density .* no dsv layer"),
        (["prepare", "--videos=a", "--out=b", *flags(data__videos="c")], "prepare does not read it"),
        (["bench", "step", *flags(steps=3)], "bench does not read it"),
    ],
)
def test_a_setting_with_no_effect_is_refused_with_the_reason(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        cli.main([*arguments, "--config=smoke", *["--workdir=run"] * (arguments[0] == "train")])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("key", [key for key, value in DEFAULTS.items() if not isinstance(value, str | bool)])
def test_a_huge_number_is_refused_by_name(key):
    huge = 10**400
    value = (huge, huge, huge) if isinstance(DEFAULTS[key], tuple) else huge
    with pytest.raises(InputError, match=key):
        RunConfig().changed({key: value})
    with pytest.raises(InputError, match=key):
        load_config("smoke", [f"--config.{key}={value}"])


@pytest.mark.parametrize("huge", [2**31, 2**62])
def test_no_large_whole_number_gives_a_traceback_in_a_plan(huge):
    for key in (key for key, value in DEFAULTS.items() if type(value) is int):
        found = outcome(["plan", "--config=smoke", f"--config.{key}={huge}"], str)
        assert found is None or "Against cluster.memory_gb" in found
    assert outcome(["profile", "--workdir=run", f"--clips={10**30}"], len) is None

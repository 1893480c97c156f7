"""From clips to exports, with real diffusers, a small random pipeline and a real small T5. `make test-wan` runs it."""

import json
import shutil
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sparsereel.conditions import Conditions
from sparsereel.data import read_clip
from sparsereel.data.prepared.preparation import load_clips
from sparsereel.encoders import load_text_encoder
from sparsereel.engine.network import Network
from sparsereel.experiments import cli
from sparsereel.experiments.configs import BUNDLED_CLIPS
from sparsereel.files import write_json
from sparsereel.geometry.token_order import from_tokens, to_tokens
from sparsereel.model import load_wan
from sparsereel.runs.restore import read_parameters
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.denoising import velocity_of
from sparsereel.torch_scripts import torch_python
from tests import FIXTURES
from tests.training.setups import flags
from tests.wan.setups import in_original_naming, with_scheduler, write_mixed_clips

pytestmark = pytest.mark.torch
SIZE = {"data__frames": 9, "data__height": 128, "data__width": 192, "data__frame_buckets": (5,)}
RECIPE = {
    "steps": 8,
    "lora__rank": 4,
    "lora__alpha": 16,
    "model__dtype": "float32",
    "optimizer__learning_rate": 3e-3,
    "optimizer__warmup_steps": 0,
    "predictor__warmup_steps": 2,
    "sparsity__density": 0.5,
    "sampler__steps": 2,
    "validation__batches": 1,
}


def script(name, *arguments):
    subprocess.run([torch_python("peft"), Path(__file__).with_name("scripts") / f"{name}.py", *arguments], check=True)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    script("build_pipeline", root := tmp_path_factory.mktemp("wan"))
    return root


@pytest.fixture(scope="module")
def run(root):
    config = ["--config=wan_lora", *flags(model__pretrained=root / "pipeline", **SIZE)]
    shutil.copytree(BUNDLED_CLIPS, write_mixed_clips(root / "clips") / "real")
    cli.main(["prepare", *config, f"--videos={root / 'clips'}", f"--out={root / 'prepared'}"])
    cli.main(["train", *config, f"--workdir={root / 'run'}", *flags(data__videos=root / "prepared", **RECIPE)])
    for kind, name in (("diffusers", "merged"), ("lora", "mine.safetensors")):
        cli.main(["export", f"--workdir={root / 'run'}", f"--out={root / name}", f"--format={kind}"])
    return Workdir(root / "run")


def test_diffusers_loads_both_exports_and_gives_our_output(root, run):
    config, rng = run.read_config().changed({"attention.kind": "dense"}), np.random.default_rng(0)
    case = {
        "latents": rng.standard_normal((1, *config.latent_size, 16), np.float32),
        "timesteps": np.float32([412]),
        "text": rng.standard_normal((1, 512, 512), np.float32),
        "pixels": read_clip(root / "clips" / "wide.mp4", frames=9, height=128, width=192, fps=16),
    }
    np.savez(root / "case.npz", **case)
    network = Network(config, training=False)
    tokens = velocity_of(network, read_parameters(run, network))(
        to_tokens(case["latents"], (1, 2, 2)), case["timesteps"], Conditions.of_text(case["text"])
    )
    ours = from_tokens(tokens, config.grid, (1, 2, 2))
    base = load_wan(root / "pipeline", dtype=jnp.float32)(case["latents"], case["timesteps"], case["text"])
    assert abs(ours - base).max() > 0.1

    for folder, *lora in (["merged"], ["pipeline", root / "mine.safetensors"]):
        script("use_pipeline", root / folder, root / "case.npz", root / "theirs.npz", *lora)
        theirs = np.load(root / "theirs.npz")
        print(folder, "from ours and from the base:", *(abs(theirs["velocity"] - x).max() for x in (ours, base)))
        np.testing.assert_allclose(theirs["velocity"], ours, rtol=0, atol=1e-4)
        assert theirs["adapted_layers"] == 20 * len(lora) and theirs["frames"].shape == (5, 32, 48, 3)
    prepared = {clip.path: clip for clip in load_clips(config.encoded_data).clips}
    np.testing.assert_allclose(prepared["wide.mp4"].open(), theirs["encoded"], rtol=0, atol=1e-4)


def test_the_run_has_buckets_samples_and_a_report(root, run):
    rows = [json.loads(line) for line in (root / "prepared" / "manifest.jsonl").read_text().splitlines()]
    assert {row["bucket"][0] for row in rows if row["status"] == "used"} == {1, 5, 9}
    assert [row["layer"] for row in json.loads(run.warmup_report.read_text())["layers"]] == [0, 1]
    (root / "prompts.txt").write_text("A kite.\nTwo towers at night.\n")
    cli.main(["sample", f"--workdir={run.path}", f"--prompts={root / 'prompts.txt'}", f"--out={root / 'videos'}"])
    files = run.samples / "step_0000008_0.mp4", root / "videos" / "000.mp4", root / "videos" / "001.mp4"
    _, first, second = (read_clip(file, frames=9, height=128, width=192, fps=16) for file in files)
    assert (first != second).any()


@pytest.mark.parametrize(("exported", "solver"), [("merged", "unipc"), ("mine.safetensors", "euler")])
def test_from_the_same_noise_the_pipeline_samples_what_we_do(root, run, exported, solver, capsys):
    sampler = flags(sampler__solver=solver, sampler__negative_prompt="blurry &amp;  dark")
    cli.main(["parity", f"--workdir={run.path}", f"--exported={root / exported}", *sampler])
    print(printed := capsys.readouterr().out)
    assert printed.count("ok ") == 4


def test_parity_fails_if_samples_would_be_sparse(root, run, capsys):
    settings = RECIPE | SIZE | {"steps": 3, "sparsity__dense_finish": 0.0, "validation__sample_every": 0}
    places = flags(model__pretrained=root / "pipeline", data__videos=root / "prepared")
    cli.main(["train", "--config=wan_lora", *places, *flags(**settings), f"--workdir={root / 'sparse'}"])
    cli.main(["export", f"--workdir={root / 'sparse'}", f"--out={root / 'sparse.safetensors'}", "--format=lora"])
    with pytest.raises(SystemExit, match="only because it reads every key"):
        cli.main(["parity", f"--workdir={root / 'sparse'}", f"--exported={root / 'sparse.safetensors'}"])
    assert "DIFFERS the output at density 0.67" in capsys.readouterr().out


def test_parity_fails_on_other_weights(root, run, capsys):
    with pytest.raises(SystemExit, match="diffusers gives another result"):
        cli.main(["parity", f"--workdir={run.path}", f"--exported={root / 'pipeline'}"])
    assert "DIFFERS the transformer's output" in capsys.readouterr().out


def test_parity_holds_for_one_file_in_the_original_naming_with_umt5(root, capsys):
    tensors = load_file(root / "pipeline" / "transformer" / "diffusion_pytorch_model.safetensors")
    save_file(in_original_naming(tensors, "model.diffusion_model."), root / "wan.safetensors")
    encoders = {"data__vae": root / "pipeline", "data__text_encoder": root / "umt5"}
    cli.main(
        [
            "parity",
            "--config=wan_lora",
            *flags(model__pretrained=root / "wan.safetensors", model__head_dim=32, **encoders),
        ]
    )
    print(printed := capsys.readouterr().out)
    assert printed.count("ok ") == 4


def test_a_published_text_encoder_gives_what_transformers_does(tmp_path):
    prompts = [
        "A kite.",
        " Two  towers,\nat night: 3½ km &amp; more… ",
        # A space before a special token counts in the published tokenizer.json, and transformers 5 drops it.
        "雪の町 🦊<extra_id_0> naïve",
        "a long way " * 300,
    ]
    write_json(tmp_path / "prompts.json", prompts)
    script("encode_prompts", "google/flan-t5-small", tmp_path / "prompts.json", tmp_path / "theirs.npy")
    ours, theirs = load_text_encoder("google/flan-t5-small")(prompts), np.load(tmp_path / "theirs.npy")
    print("largest difference:", abs(ours - theirs).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def test_the_stored_encoders_are_what_diffusers_and_transformers_give(tmp_path):
    script("record_encoders", tmp_path)
    stored, fresh = (np.load(folder / "case.npz") for folder in (FIXTURES / "encoders", tmp_path))
    for name in set(fresh) - {"prompts"}:
        np.testing.assert_allclose(stored[name], fresh[name], rtol=0, atol=1e-4)


def test_the_stored_fixtures_are_what_diffusers_gives(tmp_path):
    script("record_fixtures", shutil.copytree(FIXTURES / "wan", tmp_path / "wan"))
    stored, fresh = (np.load(folder / "wan" / "diffusers.npz") for folder in (FIXTURES, tmp_path))
    np.testing.assert_array_equal(stored["names"], fresh["names"])
    for name in set(fresh) - {"names"}:
        np.testing.assert_allclose(stored[name], fresh[name], rtol=0, atol=1e-4)


def test_parity_sees_a_shift_that_is_not_the_exports(root, run, tmp_path, capsys):
    edited = with_scheduler(shutil.copytree(root / "merged", tmp_path / "edited"), flow_shift=8.0)
    with pytest.raises(SystemExit, match="diffusers gives another result"):
        cli.main(["parity", f"--workdir={run.path}", f"--exported={edited}"])
    assert "DIFFERS the latents" in capsys.readouterr().out
    cli.main(["parity", "--config=wan_lora", *flags(model__pretrained=edited)])
    assert capsys.readouterr().out.count("ok ") == 4

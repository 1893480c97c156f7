"""Each of Wan's other models from clips to exports, with real diffusers and small random pipelines."""

import logging

import numpy as np
import pytest
from PIL import Image

from sparsereel.data import read_clip
from sparsereel.experiments import cli
from sparsereel.training import Sampler, sample
from tests.training.setups import flags
from tests.wan import variants
from tests.wan.setups import write_moving_clip
from tests.wan.test_against_diffusers import script

pytestmark = pytest.mark.torch
SIZE = flags(data__frames=9, data__height=64, data__width=96)
RECIPE = flags(steps=2, lora__rank=4, model__dtype="float32", attention__kind="dense", sampler__steps=6)
RECIPE += flags(optimizer__learning_rate=3e-3, optimizer__warmup_steps=0)
IMAGES = {"image": 1, "first_last": 2, "5b": 1, "experts": 0, "image_experts": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    script("build_family", root := tmp_path_factory.mktemp("family"))
    for name in ("kite", "boat"):
        write_moving_clip(root / "clips" / f"{name}.mp4", 9, 48, 72)
    for number in range(2):
        Image.fromarray(variants.picture(number, 40, 60)).save(root / f"{number}.png")
    return root


@pytest.mark.parametrize("name", IMAGES)
def test_diffusers_loads_the_exports_and_samples_what_we_do(root, name, capsys):
    config = ["--config=wan_lora", *flags(model__pretrained=root / name), *SIZE]
    run, prepared, merged, lora = (root / f"{name}_{end}" for end in ("run", "clips", "merged", "lora.safetensors"))
    images = [root / f"{number}.png" for number in range(IMAGES[name])]
    cli.main(["prepare", *config, f"--videos={root}/clips", f"--out={prepared}"])
    given = flags(data__given_frames="first") if name == "5b" else []
    cli.main(["train", *config, f"--workdir={run}", *flags(data__videos=prepared), *RECIPE, *given])
    for kind, out in (("diffusers", merged), ("lora", lora)):
        cli.main(["export", f"--workdir={run}", f"--format={kind}", f"--out={out}"])
        capsys.readouterr()
        cli.main(["parity", f"--workdir={run}", f"--exported={out}", *SIZE])
        printed = capsys.readouterr().out
        with capsys.disabled():
            print(name, kind, printed, sep="\n")
        assert printed.count("ok ") == 4
    script("use_family", merged, *images)
    options = [f"--{flag}={file}" for flag, file in zip(("image", "last_image"), images, strict=False)]
    cli.main(["sample", f"--workdir={run}", "--prompt=A kite.", f"--out={run}/a.mp4", *options])
    assert read_clip(run / "a.mp4", frames=9, height=64, width=96, fps=24 if name == "5b" else 16).std() > 0


def test_a_sampler_loads_each_encoder_once(root, caplog):
    config = variants.variant_config(root, "image", sampler__steps=1)
    with caplog.at_level(logging.INFO), Sampler(config=config) as sampler:
        videos = [sampler(f"Prompt {seed}.", image=variants.picture(seed)) for seed in (8, 9)]
    assert caplog.text.count("loading ") == 3
    np.testing.assert_array_equal(videos[1], sample(None, "Prompt 9.", config=config, image=variants.picture(9)))


def test_the_stored_samples_are_what_diffusers_gives(tmp_path):
    for name in variants.STORED:
        variants.write_variant(tmp_path / name, name)
    variants.write_cases(tmp_path)
    script("record_family", tmp_path, tmp_path / "pipelines.npz")
    stored, fresh = (np.load(folder / "pipelines.npz") for folder in (variants.FAMILY, tmp_path))
    for case in variants.CASES:
        np.testing.assert_allclose(stored[case], fresh[case], rtol=0, atol=1e-4)

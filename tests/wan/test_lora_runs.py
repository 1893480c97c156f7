"""LoRA files in `sample` and `train`, and the choice of a step."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.training import export, sample, train
from tests.training.setups import flags
from tests.wan.setups import WAN, wan_config

pytestmark = pytest.mark.slow
DENSE = {"attention__kind": "dense", "data__height": 32, "data__width": 48}
BENEATH = WAN / "lora.safetensors"


@pytest.fixture(scope="module")
def run(root):
    train(wan_config(root, steps=2, model__loras=(f"{BENEATH}:0.5",), **DENSE), root / "stacked")
    return root / "stacked"


def pretrained(root, *loras, **changes):
    return sample(None, "a kite", config=wan_config(root, **DENSE | changes), loras=loras).astype(int)


@pytest.mark.parametrize("step", [1, 2])
def test_a_steps_export_on_top_of_the_same_loras_samples_as_that_step_does(root, run, tmp_path, step):
    export(run, file := tmp_path / "a.safetensors", format="lora", step=step)
    wanted = sample(run, "a kite", step=step).astype(int)
    assert (
        abs(pretrained(root, (BENEATH, 0.5), (file, 1)) - wanted).max()
        <= 1
        < abs(pretrained(root, (file, 1)) - wanted).max()
    )
    assert abs(sample(run, "a kite", step=3 - step) - wanted).max() > 1


def test_a_lora_stacks_on_a_run_and_a_merged_export_holds_those_beneath(root, run, tmp_path):
    export(run, file := tmp_path / "a.safetensors", format="lora")
    assert abs(sample(run, "a kite", loras=[(file, -1)]) - pretrained(root, (BENEATH, 0.5))).max() <= 1
    export(run, tmp_path / "merged", format="diffusers")
    assert abs(pretrained(root, model__pretrained=tmp_path / "merged") - sample(run, "a kite")).max() <= 1
    export(run, file, format="weights")
    assert abs(pretrained(root, model__init_from=file) - sample(run, "a kite")).max() <= 1


def test_the_commands_take_a_step_and_loras(root, run, tmp_path):
    cli.main(["export", f"--workdir={run}", "--format=lora", "--step=1", f"--out={tmp_path}/a.safetensors"])
    export(run, tmp_path / "b.safetensors", format="lora", step=1)
    np.testing.assert_equal(*(load_file(tmp_path / f"{name}.safetensors") for name in "ab"))
    command, videos = ["sample", f"--workdir={run}", "--prompt=a kite", f"--out={tmp_path}/a.mp4"], set()
    for options in ([], ["--step=1"], [f"--lora={BENEATH}"], [f"--lora={BENEATH}:2"], flags(sampler__schedule="rcm")):
        cli.main([*command, *options])
        videos.add((tmp_path / "a.mp4").read_bytes())
    assert len(videos) == 5
    for option, message in (
        ("--step=7", r"has the steps \[1, 2\], not 7"),
        ("--lora=absent.safetensors", "no LoRA file"),
    ):
        with pytest.raises(SystemExit, match=message):
            cli.main([*command, option])


def test_the_loras_beneath_a_run_cannot_change(root, run, tmp_path):
    with pytest.raises(InputError, match=r"changed model\.loras"):
        train(wan_config(root, steps=3, model__loras=(str(BENEATH),), **DENSE), run)
    with pytest.raises(InputError, match=r"was trained with model\.loras"):
        train(wan_config(root, model__init_from=run, **DENSE), tmp_path / "other")


def test_a_lora_stacks_on_a_sparse_run(root, tmp_path):
    train(wan_config(root, steps=3), run := tmp_path / "run")
    plain = sample(run, "a kite").astype(int)
    assert abs(sample(run, "a kite", loras=[(BENEATH, 0)]) - plain).max() <= 1

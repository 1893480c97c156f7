"""The arms of `bench step` that time diffusers."""

import json

import pytest

from sparsereel import torch_scripts
from sparsereel.experiments import cli

SMALL = {"layers": 1, "heads": 2, "head_dim": 24, "ffn_dim": 32, "text_dim": 24, "text_length": 8}
STEP = ["bench", "step", "--config=wan_lora", "--sizes=5x64x64", "--repeats=1", "--nocold"]
STEP += [f"--config.model.{key}={value}" for key, value in SMALL.items()]


@pytest.mark.torch
@pytest.mark.parametrize(("rank", "arm"), [(4, "diffusers_checkpointed"), (0, "diffusers")])
def test_diffusers_trains_and_samples_the_same_shape(tmp_path, rank, arm):
    cli.main([*STEP, f"--config.lora.rank={rank}", f"--arms=dense,{arm}", f"--out={tmp_path}/a.json"])
    (size,) = json.loads((tmp_path / "a.json").read_text())["sizes"]
    ours, theirs = size["dense"], size[arm]
    assert ours[f"training_speedup_over_{arm}"] == theirs["step_seconds"] / ours["step_seconds"]
    assert ours[f"sampling_speedup_over_{arm}"] == theirs["sampling_seconds"] / ours["sampling_seconds"]


def test_a_named_arm_that_cannot_run_says_why(monkeypatch):
    monkeypatch.setattr(torch_scripts, "_missing", lambda python, packages: ["peft"])
    with pytest.raises(SystemExit, match=r"diffusers cannot be timed here: it needs torch.*peft"):
        cli.main([*STEP, "--arms=diffusers"])
    with pytest.raises(SystemExit, match="takes a text encoder's output"):
        cli.main(["bench", "step", "--config=smoke", "--arms=diffusers"])

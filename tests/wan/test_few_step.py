"""`wan_few_step` takes each of Wan's models to four steps."""

import pytest

from sparsereel.analysis import read_metrics
from sparsereel.data.prepared.index import read_stored
from sparsereel.errors import InputError
from sparsereel.experiments.command_line import load_config
from sparsereel.files import read_json
from sparsereel.training import Sampler, export, sample, train
from tests.training.setups import flags
from tests.wan import variants
from tests.wan.setups import SETTINGS

root = pytest.fixture(scope="module")(variants.family)
slow = pytest.mark.slow


def few_step(root, name, **changes):
    settings = {key: value for key, value in SETTINGS.items() if not key.startswith(("sampler", "sparsity"))}
    return load_config(
        "wan_few_step", flags(**settings | variants.SMALL | {"model__pretrained": root / name} | changes)
    )


@slow
def test_prompts_alone_train_it_and_only_a_few_are_sampled_first(root, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"prompt {number}\n" for number in range(7)))
    config = few_step(root, "5b", data__prompts=tmp_path / "prompts.txt", checkpoint__keep=1)
    train(config, run := tmp_path / "run")
    clips = read_stored(run / "sampled_clips").clips
    assert len(clips) == 7 and len({clip.array for clip in clips}) == 4
    assert config.objective.guidance == 5 and read_metrics(run)[-1]["teacher_distance"] > 0
    assert sample(run, "a kite", step=2).shape == (9, 32, 64, 3)
    with pytest.raises(InputError, match="need the checkpoint of step 2, which is gone"):
        Sampler(run, step=2)("a kite", steps=8)
    with pytest.raises(InputError, match="cannot hold its noise levels"):
        export(run, tmp_path / "a.safetensors", format="lora")
    export(run, tmp_path / "merged", format="diffusers")
    assert read_json(tmp_path / "merged/scheduler/scheduler_config.json")["levels"] == pytest.approx(
        [1, 0.9375, 5 / 6, 0.625]
    )
    with pytest.raises(InputError, match="is a few-step run's export"):
        variants.variant_config(tmp_path, "merged")


@slow
@pytest.mark.parametrize(
    ("name", "changes"), [("image", {}), ("5b", {"data__given_frames": "first"}), ("image_experts", {})], ids=str
)
def test_a_model_that_takes_an_image_trains_from_clips(root, tmp_path, name, changes, caplog):
    caplog.set_level("INFO")
    train(few_step(root, name, data__videos=root / "clips", **changes), tmp_path)
    sampler = Sampler(tmp_path)
    four, two = (sampler("a kite", image=root / "first.png", steps=steps) for steps in (None, 2))
    assert (four != two).any() and "4 steps in" in caplog.text
    if name == "image_experts":
        levels = sampler.config.sampler_in_effect.levels
        assert levels[1] > 0.9 > levels[2] > 0.899 and "attention, then" in caplog.text

"""Each of Wan's models gets its own size, rate, shift and levels, and a prepared folder gives its settings."""

import shutil

import pytest

from sparsereel.data import prepare
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.experiments.command_line import load_config, load_for
from sparsereel.runs.datasets import open_dataset
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.sampler import Sampler
from tests.training.setups import flags, smoke
from tests.wan import variants
from tests.wan.setups import with_scheduler

root = pytest.fixture(scope="module")(variants.family)


def size(config):
    return config.data.frames, config.data.height, config.data.width, config.data.fps


@pytest.mark.parametrize(
    ("variant", "name", "wanted", "shift"),
    [
        ("5b", "model", (121, 704, 1280, 24), 5),
        ("first_last", "model", (81, 720, 1280, 16), 16),
        ("image", "Wan2.1-I2V-14B-720P-Diffusers", (81, 720, 1280, 16), 5),
        ("image", "Wan2.1-I2V-14B-480P-Diffusers", (81, 480, 832, 16), 3),
        ("image", "model", (81, 480, 832, 16), 3),
        ("experts", "model", (81, 480, 832, 16), 12),
    ],
)
def test_the_wan_configs_take_the_models_size_and_shift(root, tmp_path, variant, name, wanted, shift):
    model = flags(model__pretrained=shutil.copytree(root / variant, tmp_path / name))
    config = load_config("wan_lora", model)
    assert (size(config), config.flow.shift) == (wanted, shift)
    assert size(load_config("wan_lora", [*model, *flags(data__height=64)])) == (wanted[0], 64, *wanted[2:])
    assert variant == "5b" or load_config("wan_14b", model).flow.shift == max(shift, 5)


def test_a_text_model_takes_a_shift_of_5_unless_its_scheduler_says_otherwise_at_480p(tmp_path):
    def shift(**changes):
        return load_config("wan_lora", flags(model__pretrained=pipeline, **changes)).flow.shift

    pipeline = shutil.copytree(variants.FAMILY / "loras", tmp_path / "wan")
    assert shift() == 5
    with_scheduler(pipeline, flow_shift=3.0)
    assert (shift(), shift(data__height=720, data__width=1280)) == (3, 5)
    with_scheduler(pipeline, flow_shift=8.0)
    assert shift(data__height=720, data__width=1280) == 8
    assert load_config("wan_14b", []).flow.shift == 5 and smoke().flow.shift == 3


def test_a_prompts_own_size_chooses_its_shift(root, tmp_path, monkeypatch):
    requests = []
    monkeypatch.setattr(Sampler, "sample_all", lambda _, own, __: requests.extend(own))
    (tmp_path / "prompts.txt").write_text("a kite\na boat --w 1280 --h 720\n")
    arguments = [f"--prompts={tmp_path}/prompts.txt", f"--out={tmp_path}", f"--image={root}/first.png"]
    cli.main(["sample", "--config=wan_lora", *flags(model__pretrained=root / "image"), *arguments])
    assert [request.config.flow.shift for request in requests] == [3, 5]


@pytest.mark.parametrize(("variant", "level"), [("experts", 80 / 81), ("image_experts", 200 / 201)])
def test_rcm_starts_higher_with_an_image(root, variant, level):
    config = load_config("wan_lora", flags(model__pretrained=root / variant, sampler__schedule="rcm"))
    assert config.sampler_in_effect.levels[0] == level


def test_a_size_of_0_needs_a_wan_model():
    with pytest.raises(InputError, match=r"data\.height must"):
        smoke(data__height=0)


def test_a_prepared_folder_gives_the_settings_that_the_user_has_not_chosen(root, tmp_path):
    chosen = {"data__frames": 5, "data__height": 32, "data__width": 64, "data__fps": 8, "data__aspect_ratios": ()}
    model = flags(model__pretrained=root / "5b")
    prepare(root / "clips", tmp_path / "out", load_config("wan_lora", [*model, *flags(**chosen)]).encoded_data)
    named = [*model, *flags(data__videos=tmp_path / "out")]
    config = load_config("wan_lora", named)
    assert size(config) == (5, 32, 64, 8) and len(open_dataset(config).training_clips) == 3
    with pytest.raises(InputError, match=r"prepared with data\.height=32, not 64: use the folder's"):
        open_dataset(load_config("wan_lora", [*named, *flags(data__height=64)]))
    (file := tmp_path / "mine.py").write_text(
        "from sparsereel.experiments.configs import wan_lora\n"
        "def get_config():\n"
        "    config = wan_lora.get_config()\n"
        f"    config.data.update(videos={str(tmp_path / 'out')!r}, height=96)\n"
        "    return config\n"
    )
    assert size(load_config(str(file), model)) == (5, 96, 64, 8)
    assert size(load_for("prepare", str(file), model)) == (121, 96, 1280, 24)


def test_pixels_that_were_prepared_at_another_size_train_at_it(root, tmp_path):
    small = flags(data__height=16, data__width=32)
    cli.main(
        ["prepare", "--config=smoke", f"--videos={root}/clips", f"--out={tmp_path}/out", *small, *flags(data__frames=4)]
    )
    settings = flags(data__videos=tmp_path / "out", data__frames=4, steps=1, attention__kind="dense", model__layers=1)
    cli.main(["train", "--config=smoke", f"--workdir={tmp_path}/run", *settings, *flags(validation__sample_every=0)])
    assert size(Workdir(tmp_path / "run").read_config())[:3] == (4, 16, 32)

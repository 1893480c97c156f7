import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sparsereel import torch_scripts
from sparsereel.data import read_clip, write_video
from sparsereel.data.video.writer import write_sample
from sparsereel.errors import InputError
from sparsereel.evaluation import evaluate
from sparsereel.evaluation.features import FeatureProcess
from sparsereel.experiments import cli
from sparsereel.experiments.configs import BUNDLED_CLIPS
from sparsereel.files import write_json
from sparsereel.training import train
from tests import FIXTURES
from tests.training.setups import smoke
from tests.wan.test_against_diffusers import script

CLIPS = sorted(Path(BUNDLED_CLIPS).glob("*.mp4"))[:3]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Real clips, the same held still, in noise, and cut from one scene to another."""
    root = tmp_path_factory.mktemp("videos")
    videos = [read_clip(file, frames=6, height=64, width=96, fps=8) for file in CLIPS]
    for number, video in enumerate(videos):
        noisy = np.clip(video + np.random.default_rng(0).normal(0, 40, video.shape), 0, 255).astype(np.uint8)
        kinds = {"real": video, "still": video[[0] * 6], "noisy": noisy}
        for name, frames in (kinds | {"cut": np.concatenate([video[:3], videos[number - 1][3:]])}).items():
            write_video(root / name / "inner" / f"{number}.mp4", frames, fps=8)
    (root / "real" / "._0.mp4").write_bytes(b"a Mac's")
    write_json(root / "model" / "config.json", {"model_type": "dinov2"})
    write_json(root / "model" / "preprocessor_config.json", {"image_mean": [0] * 3, "image_std": [1] * 3})
    write_json(root / "model" / "model.safetensors", 1)
    return root


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(
        FeatureProcess, "features", lambda _, model, x: x[:, 8::32, 8::32].reshape(len(x), -1) / 128.0 - 1
    )
    monkeypatch.setattr(torch_scripts, "_missing", lambda python, packages: [])


def test_the_command_names_the_features_beside_each_figure_and_warns_of_few_clips(root, stand_in, capsys):
    options = [f"--features={root}/model", f"--reference={BUNDLED_CLIPS}", f"--paired={root}/real"]
    for name in ("real", "still"):  # the second replaces the first's report
        cli.main(["evaluate", f"--videos={root}/{name}", f"--out={root}/a.json", *options])
    report, printed = json.loads((root / "a.json").read_text()), capsys.readouterr().out
    assert report["subject_consistency"] > 0.999 and report["motion"] < 0.01 and report["frechet_distance"] > 0
    assert 10 < report["psnr"] < 50 and 0 < report["ssim"] < 1 and "100.0000" in printed
    assert [row["path"] for row in report["videos"]] == [f"inner/{number}.mp4" for number in range(3)]
    assert printed.count(f"on {root}/model, of single frames") == 4 and "FVD" not in printed
    assert "too few for a covariance of 18 features" in report["warnings"][-1]


def test_without_a_model_it_needs_no_torch_and_says_what_it_cut(root):
    report = evaluate(root / "real", frames=4)
    assert set(report["taken_on"]) == {"motion", "saturation", "seams"} and report["motion"] > 0.05
    assert report["warnings"] == ["only the first 4 frames count of the 3 longer videos"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--videos=absent"], "there is no folder absent"),
        (["--videos=model"], "holds no videos"),
        (["--videos=real", "--reference=still"], "name a model for them"),
        (["--videos=real", "--paired=model"], "0.mp4 is missing"),
        (["--videos=real", "--features=still"], "is not a model of images or videos"),
        (["--videos=real", "--out=model/config.json"], "was not written by sparsereel"),
        (["--videos=real", "--config.seed=1"], "takes no config"),
    ],
)
def test_bad_input_is_refused(root, options, message, monkeypatch):
    monkeypatch.chdir(root)
    with pytest.raises(SystemExit, match=message):
        cli.main(["evaluate", "--out=b.json", *options])
    assert not (root / "b.json").exists()


def test_a_damaged_video_and_a_pair_of_two_sizes_are_named(root, tmp_path):
    other = shutil.copytree(root / "still", tmp_path / "other")
    write_video(other / "inner" / "1.mp4", np.zeros((6, 64, 64, 3), np.uint8), fps=8)
    with pytest.raises(ValueError, match=r"1.mp4 has \(6, 64, 64\)"):
        evaluate(root / "real", paired=other)
    (other / "inner" / "2.mp4").write_bytes(b"not a video")
    with pytest.raises(ValueError, match=r"2\.mp4"):
        evaluate(other)


def test_sample_writes_the_names_that_vbench_reads(tmp_path):
    train(smoke(attention__kind="dense", model__layers=1, steps=1, validation__sample_every=0), tmp_path / "run")
    longest = "é" * 124
    (tmp_path / "a.txt").write_text(f"A dog, running.\n{longest}\nA dog, running.\n")
    command = [
        "sample",
        f"--workdir={tmp_path}/run",
        f"--prompts={tmp_path}/a.txt",
        f"--out={tmp_path}/v1.0",
        "--vbench=2",
    ]
    cli.main(command)
    files = sorted((tmp_path / "v1.0").iterdir())
    assert [file.name for file in files] == [f"{text}-{n}.mp4" for text in ("A dog, running.", longest) for n in (0, 1)]
    assert len({file.read_bytes() for file in files}) == 4
    for prompt in ("../a dog", 2 * longest):
        (tmp_path / "a.txt").write_text(prompt)
        with pytest.raises(SystemExit, match="is too long or has a slash"):
            cli.main(command)


@pytest.mark.torch
def test_dinov2_tells_cuts_and_noise_from_real_clips(root):
    real, cut, noisy = (
        evaluate(root / name, features="facebook/dinov2-small", reference=root / "still")
        for name in ("real", "cut", "noisy")
    )
    assert real["subject_consistency"] > 0.8 and real["subject_consistency"] > cut["subject_consistency"] + 0.2
    assert noisy["frechet_distance"] > 2 * real["frechet_distance"]


@pytest.mark.torch
def test_other_models_of_images_and_of_videos_give_features(root):
    script("build_feature_models", root / "models")
    for name in ("vit", "clip", "videomae", "vjepa2"):
        report = evaluate(root / "real", features=str(root / "models" / name), reference=root / "noisy")
        is_of_videos = name in ("videomae", "vjepa2")
        assert report["frechet_distance"] > 0 and (report["subject_consistency"] is None) == is_of_videos
        assert report["taken_on"]["frechet_distance"].endswith("whole videos" if is_of_videos else "single frames")


def test_one_equal_pair_does_not_swamp_the_psnr_and_another_rate_is_refused(root, tmp_path):
    apart = evaluate(root / "noisy", paired=root / "real")["psnr"]
    folders = [shutil.copytree(root / name, tmp_path / name) for name in ("noisy", "real")]
    frames = read_clip(CLIPS[0], frames=6, height=64, width=96, fps=8)
    for folder in folders:
        write_video(folder / "equal.mp4", frames, fps=16)
    assert evaluate(folders[0], paired=folders[1])["psnr"] == pytest.approx(apart + 10 * np.log10(4 / 3))
    write_video(folders[1] / "equal.mp4", frames, fps=24)
    with pytest.raises(InputError, match=r"has 16 frames a second, and .* has 24"):
        evaluate(folders[0], paired=folders[1])


def test_an_animated_webp_and_a_sample_whose_prompt_begins_with_a_dot_are_measured(tmp_path):
    folder = shutil.copytree(FIXTURES / "reported" / "evaluate_animated_webp" / "input", tmp_path / "videos")
    write_sample(
        folder / "...and still-0.mp4", np.zeros((2, 32, 32, 3), np.uint8), fps=16, prompt="...and still", seed=0
    )
    found = {row["path"]: row["motion"] for row in evaluate(folder)["videos"]}
    assert found == pytest.approx({"...and still-0.mp4": 0, "ComfyUI_00001_.webp": 1 / 3, "dog.mp4": 2 / 3}, rel=0.2)

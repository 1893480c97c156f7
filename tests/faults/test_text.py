"""Captions, prompts and paths that would mean something to a shell, a URL, a pattern or a plot."""

import io
import json
import os
import shutil
from pathlib import Path

import pytest

from sparsereel.experiments import cli
from sparsereel.experiments.configs import BUNDLED_CLIPS
from tests.faults.runs import arguments, results

CAPTION = '=1+1 $\\frac{$ <b>../%s {0} "it\'s" `a` \U0001f99c'
NAME = "s3:a b%2F%s {0}[1]*?#|$x'\u00e9\n.orbax-checkpoint-tmp"
UNFIT_FOR_CHECKPOINTS = ["back\\slash", os.fsdecode(b"latin \xe9")]


@pytest.mark.slow
@pytest.mark.parametrize("name", [NAME, *UNFIT_FOR_CHECKPOINTS], ids=ascii)
def test_a_run_prepares_trains_resumes_and_samples_under_any_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "utf-8"))  # strict, as in most locales
    clips, prepared, video = (Path(name, part + name) for part in ("clips", "prepared", "video"))
    run = Path(NAME, NAME)
    shutil.copytree(BUNDLED_CLIPS, clips)
    (clips / "cockatoo.mp4").rename(clips / f"{name}.mp4")
    (clips / "cockatoo.txt").rename(clips / f"{name}.txt").write_text(CAPTION, encoding="utf-8")
    cli.main(["prepare", "--config=smoke", f"--videos={clips}", f"--out={prepared}"])
    rows = map(json.loads, (prepared / "manifest.jsonl").read_bytes().splitlines())
    assert {row["path"]: row["caption"] for row in rows}[f"{name}.mp4"] == CAPTION
    for steps in (1, 2):
        cli.main(arguments(run, steps=steps, data__videos=prepared, validation__prompts=(CAPTION,)))
    cli.main(["sample", f"--workdir={run}", f"--prompt={CAPTION}", f"--out={video}.mp4"])
    assert Path(f"{video}.mp4").read_bytes() == (run / "samples" / "step_0000002_0.mp4").read_bytes()
    assert len(results(run)) == 2 and (run / "curves.png").exists() and len(list(run.glob("tensorboard/*"))) == 2
    assert {path.name for path in tmp_path.iterdir()} == {name, NAME}


@pytest.mark.parametrize("name", UNFIT_FOR_CHECKPOINTS, ids=ascii)
def test_a_work_directory_that_could_not_hold_checkpoints_is_refused_at_once(tmp_path, name):
    with pytest.raises(SystemExit, match="has a backslash, or is not UTF-8"):
        cli.main(arguments(tmp_path / name))
    assert not list(tmp_path.iterdir())

import pytest

from sparsereel.analysis import read_metrics
from sparsereel.experiments import cli
from sparsereel.training.workdir import Workdir


def run(folder, arms, *overrides, seeds=(0, 3)):
    (file := folder / "mine.py").write_text(
        "from sparsereel.experiments.sweeps import Sweep\n"
        f"def get_sweep():\n    return Sweep(config='smoke', arms={arms}, seeds={seeds})\n"
    )
    cli.main(["sweep", f"--sweep={file}", f"--workdir={folder}", *overrides])


def test_the_table_has_each_runs_loss(tmp_path):
    arms = {"plain": {}, "dropout": {"data.caption_dropout": 1.0}}
    run(tmp_path, arms, "--config.steps=2", "--config.validation.sample_every=0")
    rows = (tmp_path / "results.md").read_text().splitlines()[2:]
    for arm, row in zip(arms, rows, strict=True):
        losses = [read_metrics(tmp_path / arm / f"seed_{seed}")[-1]["validation_loss"] for seed in (0, 3)]
        assert row == f"| {arm} | {losses[0]:.5f} | {losses[1]:.5f} | {sum(losses) / 2:.5f} |"
    config = Workdir(tmp_path / "dropout" / "seed_3").read_config()
    assert (config.seed, config.steps, config.data.caption_dropout) == (3, 2, 1)


@pytest.mark.parametrize(
    ("arms", "overrides", "message"),
    [
        ({}, [], "one or more arms"),
        ({"../a": {}}, [], "an arm's name"),
        ({"a": {}, "b": {"model.layer": 2}}, [], "unknown config key 'model.layer'"),
        ({"a": {"steps": 2}}, ["--config.steps=3"], "sets steps itself"),
        ({"a": {}}, ["--config.validation.every=0"], "compares held-out losses"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(tmp_path, arms, overrides, message):
    with pytest.raises(SystemExit, match=message):
        run(tmp_path, arms, *overrides)
    assert not (tmp_path / "a").exists()

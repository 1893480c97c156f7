"""A mistake in a user's class gets a message that names the cause, and someone else's run executes nothing."""

import json
import shutil

import pytest

from sparsereel import extensions
from sparsereel.analysis import read_metrics
from sparsereel.experiments import cli
from tests.extensions.test_examples import copy_of, train
from tests.extensions.test_seams import OWN


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention__kind": "nearest"}, "must be one of dense, dsv, .* or your own module:Class"),
        ({"attention__kind": "nowhere:Nearest"}, "no module nowhere is installed.*--import=nowhere.py"),
        ({"attention__kind": f"{OWN}:Nerest"}, "Nerest.*Nearest"),
        ({"attention__kind": f"{OWN}:Causal"}, "must name a subclass of AttentionKind"),
        ({"attention__kind": f"{OWN}:Unfinished"}, "Unfinished must define attend"),
        ({"attention__kind": f"{OWN}:Nearest", "attention__options__tile": 1}, "attention.options.*'tile'.*tiles"),
        ({"predictor__kind": f"{OWN}:Nearest"}, "must name a subclass of SelectionRule"),
        ({"predictor__kind": f"{OWN}:NotADataclass"}, "p is not a field.*frozen=True"),
        pytest.param(
            {"predictor__kind": f"{OWN}:InfiniteScores"}, "InfiniteScores.scores are finite", marks=pytest.mark.slow
        ),
        ({"predictor__options__p": 0.5}, "predictor.kind names no class of your own"),
        ({"objective__kind": "os:system"}, "must name a subclass of Objective"),
        ({"optimizer__kind": "subprocess:Popen"}, "must name a subclass of Optimizer"),
        ({"optimizer__kind": f"{OWN}:NeedsTheLoss"}, "must update from the gradients and the weights alone"),
        ({"optimizer__kind": f"{OWN}:Lion", "optimizer__b1": 0.5}, "this optimizer.kind does not take it"),
        (
            {
                "optimizer__kind": f"{OWN}:Lion",
                "mesh__context": 2,
                "offload__mode": "stream",
                "offload__update_on": "cpu",
            },
            "updates each device's shard apart",
        ),
        ({"logging__writers": (f"{OWN}:Lion",)}, "must name a subclass of MetricWriter"),
        ({"attention__kind": f"{OWN}:DropsTheHeads"}, "DropsTheHeads.attend must give an array like q"),
        ({"attention__kind": f"{OWN}:Gated", "attention__options__says": "a vector"}, "Gated.attend .* for timestep"),
        *(
            ({"objective__kind": f"{OWN}:Faulty", "objective__options__fault": fault}, f"Faulty.{message}")
            for fault, message in {
                "alone": "inputs must give a ModelInputs and a target",
                "video": "inputs must give tokens of shape",
                "target": "inputs must give a target like the prediction",
                "weights": "weights must give a factor for each of 2 samples",
                "loss": "loss must give one float",
            }.items()
        ),
        ({"attention__kind": f"{OWN}:ListsATileTwice"}, "ListsATileTwice.lists gave bad lists.* the same index twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_class_is_named(settings, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        train("smoke", tmp_path, **settings)
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("alone", "must return two arrays"),
        ("shape", r"counts must be \[batch, heads, query tiles\]"),
        ("floats", "must be integers"),
        ("range", "25% of the rows have an index that is not the number of a block"),
        pytest.param("repeats", "75% of the rows have the same index twice", marks=pytest.mark.slow),
        pytest.param("counts", "a count below 0, or above the list's length", marks=pytest.mark.slow),
    ],
)
def test_a_rules_bad_lists_are_named_before_anything_learns_from_them(fault, message, tmp_path):
    settings = {"predictor__kind": f"{OWN}:Causal", "predictor__options__fault": fault, "sparsity__switch_step": 1}
    with pytest.raises(SystemExit, match=f"Causal.select gave bad lists.*{message}"):
        train("smoke", tmp_path, **settings)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_writer_that_fails_is_named_and_costs_no_step(tmp_path):
    with pytest.raises(SystemExit, match=r"BrokenWriter\.write failed .* the server is away\. Step 1 is saved"):
        train("smoke", tmp_path, logging__writers=(f"{OWN}:BrokenWriter",))
    assert (tmp_path / "checkpoints" / "1").is_dir()


@pytest.mark.slow
def test_a_changed_class_cannot_resume_but_a_changed_get_config_can(tmp_path):
    file, run = copy_of("objective", tmp_path), tmp_path / "run"
    source = file.read_text()
    train(file, run, steps=1)
    file.write_text(source.replace("jnp.minimum", "jnp.maximum"))
    with pytest.raises(SystemExit, match="the source file of objective:MinSnr has changed"):
        train(file, run, steps=2)
    file.write_text(source)
    with pytest.raises(
        SystemExit, match=r"changed objective.options.gamma \(was unset, now 2.* --config=.*config.json"
    ):
        train(file, run, steps=2, objective__options__gamma=2)
    file.write_text(source.replace("    return config", "    config.steps = 2\n    return config"))
    train(file, run)
    assert len(read_metrics(run)) == 2


def test_no_file_that_a_run_holds_or_names_is_executed(tmp_path, monkeypatch):
    train("smoke", run := tmp_path / "run", steps=1)
    (run / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w').close()\n")
    shutil.copy(run / "trap.py", run / "__init__.py")
    monkeypatch.chdir(run)
    monkeypatch.syspath_prepend(run)  # as `python -m sparsereel` does
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((run / "config.json").read_text())
    for module in ("trap", "run.trap", f"{run}/trap.py", f"{run}/trap", ".trap"):
        config["predictor"]["kind"] = f"{module}:Rule"
        (run / "config.json").write_text(json.dumps(config))
        with pytest.raises(SystemExit, match=r"no module .* is installed"):
            cli.main(["sample", f"--workdir={run}", "--prompt=a", f"--out={tmp_path}/a.mp4"])
    assert not (tmp_path / "sprung").exists()
    extensions.import_file(run / "trap.py")
    assert (tmp_path / "sprung").exists()

"""`plan` and `bench offload`."""

import json
import re

import jax
import pytest

from sparsereel.engine import programs
from sparsereel.experiments import cli
from sparsereel.planning.host import POOL_LIMIT
from sparsereel.planning.storage import count_parts, count_weights
from tests.training.setups import flags, smoke

SMALL = {"model__layers": 2, "model__remat": "inputs", "model__vocabulary": 0}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv(POOL_LIMIT, "4")  # or the command would leave its own behind

    def run(*arguments):
        out = tmp_path / "figures.json"
        cli.main(["bench", "offload", "--config=smoke", "--repeats=1", f"--out={out}", *flags(**SMALL), *arguments])
        return json.loads(out.read_text())["rows"]

    return run


@pytest.mark.slow
def test_every_arm_does_the_same_training(bench):
    *offloaded, resident = bench()
    assert [row["arm"] for row in offloaded] == ["serial", "stream", "optimizer"]
    assert resident["loss_after"] < resident["loss_before"] and resident["trained_share"] == 1
    for row in offloaded:
        assert row["training_losses"] == pytest.approx(resident["training_losses"], rel=1e-5)
        assert row["of_resident"] == resident["step_seconds"] / row["step_seconds"] and row["trained_share"] == 1


@pytest.mark.slow
def test_blocks_that_get_no_gradient_are_noticed(bench, monkeypatch):
    backward = programs.block_backward

    def frozen(*arguments):
        gradients, *rest = backward(*arguments)
        return jax.tree.map(lambda x: 0 * x, gradients), *rest

    monkeypatch.setattr(programs, "block_backward", frozen)
    (row,), model = bench("--arms=stream"), smoke(**SMALL).model
    assert row["trained_share"] == pytest.approx(1 - 2 * count_parts(model).block / count_weights(model))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.offload.mode=stream", "use --arms"),
        ("--arms=streamed", "stream"),
        ("--sizes=8x32", "sizes such as"),
        ("--config.cluster.host_memory_gb=0.001", "of host memory, and there is"),
    ],
)
def test_a_bad_benchmark_is_refused(bench, argument, message):
    with pytest.raises(SystemExit, match=message):
        bench(argument)


def test_the_105b_plan_fits_its_workstation_and_no_smaller_one(capsys):
    cli.main(["plan", "--config=dit_105b"])
    text = capsys.readouterr().out
    pinned = float(re.search(r"with ([\d.]+) pinned", text)[1])
    assert text.startswith("105,") and "All figures are modelled" in text and text.endswith("it fits.\n")
    assert 6 * 105 < pinned < 7 * 105
    cli.main(["plan", "--config=dit_105b", f"--config.cluster.host_memory_gb={pinned}"])
    assert "does not fit" in capsys.readouterr().out

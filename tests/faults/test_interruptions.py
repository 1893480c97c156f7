"""Runs that are stopped or killed end as the unbroken one does."""

import signal
import threading

import pytest

from sparsereel.errors import InputError, Stopped
from sparsereel.experiments import cli
from sparsereel.runs.checkpoints.folder import saved_steps
from sparsereel.training import train
from tests.faults.runs import (
    arguments,
    assert_same_run,
    before_steps,
    checkpoint_names,
    config,
    in_a_process,
    results,
    saved_state,
    sending,
    videos,
)
from tests.formats.record import digest, learned
from tests.training.setups import needs_eight_devices

slow = pytest.mark.slow


def test_the_unbroken_run_crosses_the_switch_and_epochs(unbroken):
    assert [row["stage"] for row in results(unbroken)] == [1, 1, 1, 2, 2, 2, 2, 2]  # 16 samples, of 5 clips
    assert checkpoint_names(unbroken) == ["6", "8"] and len(videos(unbroken)) == 4


@pytest.mark.parametrize("mode", ["none", pytest.param("optimizer", marks=slow), pytest.param("stream", marks=slow)])
def test_a_signal_finishes_the_step_and_saves_it(unbroken, tmp_path, monkeypatch, capfd, mode):
    stops = {3: [signal.SIGINT, signal.SIGTERM], 4: [signal.SIGTERM] * 2, 8: [signal.SIGTERM]}
    before_steps(monkeypatch, {step: sending(*numbers) for step, numbers in stops.items()})
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    for step, (number, *_) in stops.items():
        with pytest.raises(SystemExit) as exit:
            cli.main(arguments(tmp_path, offload__mode=mode))
        assert exit.value.code == 128 + number and saved_steps(tmp_path / "checkpoints")[-1] == step
        assert f"stopped by {number.name}, with step {step} of 8 saved" in capfd.readouterr().err
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    train(config(offload__mode=mode), tmp_path)  # only the last videos are left to make
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_a_second_ctrl_c_gives_the_step_up_and_keeps_the_save_in_flight(tmp_path, monkeypatch):
    before_steps(monkeypatch, {3: sending(signal.SIGINT, signal.SIGINT)})
    with pytest.raises(KeyboardInterrupt) as interruption:
        train(config(), tmp_path)
    assert not isinstance(interruption.value, Stopped) and checkpoint_names(tmp_path) == ["2"]


@pytest.mark.slow
def test_a_run_that_never_saves_stops_at_once(tmp_path, monkeypatch):
    before_steps(monkeypatch, {2: sending(signal.SIGINT)})
    with pytest.raises(KeyboardInterrupt):
        train(config(checkpoint__every=0), tmp_path)
    assert len(results(tmp_path)) == 1 and not checkpoint_names(tmp_path)


@needs_eight_devices
@slow
def test_a_parallel_plan_outlasts_a_stop(tmp_path, monkeypatch):
    parallel = config(mesh__context=2, parallel__strategy="sequence", parallel__replan_every=5)
    train(parallel, tmp_path / "whole")
    before_steps(monkeypatch, {step: sending(signal.SIGTERM) for step in (3, 7)})
    for _ in range(2):
        with pytest.raises(Stopped):
            train(parallel, tmp_path / "broken")
    train(parallel, tmp_path / "broken")
    assert results(tmp_path / "broken") == results(tmp_path / "whole")
    broken, whole = (tmp_path / name / "checkpoints" / "8" / "metadata.json" for name in ("broken", "whole"))
    assert broken.read_text() == whole.read_text() and saved_state(tmp_path / "whole", 8).plan


def test_a_second_run_is_kept_out_and_a_thread_can_train(unbroken, tmp_path, monkeypatch):
    inside, done = threading.Event(), threading.Event()
    before_steps(monkeypatch, {2: lambda: (inside.set(), done.wait(120))})
    (first := threading.Thread(target=train, args=(config(), tmp_path))).start()
    try:
        assert inside.wait(120)
        with pytest.raises(InputError, match=r"is in use by process \d+ on .*: two runs cannot share"):
            train(config(seed=1), tmp_path)
    finally:
        done.set()
        first.join()
    assert_same_run(tmp_path, unbroken)


# Each is where the run is killed, and the steps that can then be resumed from. One checkpoint is kept.
KILLS = [
    ("arrays", 2, []),
    ("rename", 2, []),
    ("step", 4, [2]),
    ("checksums", 4, [2]),
    ("video", 4, [4]),
    ("arrays", 6, [4]),
    ("before the old one goes", 6, [4, 6]),
    ("while the old one goes", 8, [6, 8]),
]


@slow
@pytest.mark.parametrize("mode", ["none", "optimizer", "stream"])
def test_a_run_that_is_killed_again_and_again_ends_as_the_unbroken_one(unbroken, tmp_path, mode):
    command = arguments(tmp_path, offload__mode=mode, checkpoint__keep=1)
    for point, step, left in KILLS:
        result = in_a_process(command, f"from tests.faults.killer import *; kill_at({point!r}, {step}, '{tmp_path}')")
        assert result.returncode == -signal.SIGKILL, (point, result.stderr)
        assert saved_steps(tmp_path / "checkpoints") == left and "damaged" not in result.stderr, point
    result = in_a_process(command)
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path, unbroken)


@slow
def test_a_killed_run_repeats_in_bfloat16_with_a_gpus_own_kernels_if_there_is_one(tmp_path):
    settings = {"model__dtype": "bfloat16", "model__head_dim": 64, "predictor__rank": 16, "data__height": 64}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    killer = f"from tests.faults.killer import *; kill_at('arrays', 6, '{broken}')"
    for workdir, preamble, status in ((whole, "", 0), (broken, killer, -signal.SIGKILL), (broken, "", 0)):
        result = in_a_process(arguments(workdir, **settings), preamble)
        assert result.returncode == status, result.stderr
    assert results(broken) == results(whole) and results(whole)[-1]["density"] < 1
    assert digest(learned(broken)) == digest(learned(whole))

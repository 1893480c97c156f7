"""Damaged files, and disks that take no more."""

import json
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest

from sparsereel.errors import InputError, WriteError
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.runs.checkpoints.folder import saved_steps
from sparsereel.runs.checkpoints.writer import CheckpointWriter
from sparsereel.runs.metrics import MetricsLog
from sparsereel.runs.writers import TensorBoard
from sparsereel.training import sample, train
from tests.faults.runs import arguments, assert_same_run, checkpoint_names, config, in_a_process, results, saved_state


def chunk(checkpoint):
    return max(checkpoint.glob("model-blocks-0-weights-*/*"), key=os.path.getsize)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda checkpoint: flip_a_bit(chunk(checkpoint)),
    "a short file": lambda checkpoint: os.truncate(chunk(checkpoint), 10),
    "a missing array": lambda checkpoint: shutil.rmtree(chunk(checkpoint).parent),
    "no checksums": lambda checkpoint: (checkpoint / "checksums.json").unlink(),
    "empty metadata": lambda checkpoint: (checkpoint / "metadata.json").write_text(""),
    "other metadata": lambda checkpoint: (checkpoint / "metadata.json").write_text("{}"),
    "an empty folder": lambda checkpoint: (shutil.rmtree(checkpoint), checkpoint.mkdir()),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_reported_and_the_checkpoint_before_is_used(copy, caplog, kind):
    DAMAGE[kind](newest := copy / "checkpoints" / "8")
    assert Checkpoint.newest(copy / "checkpoints").step == 6
    assert f"{newest} is damaged" in caplog.text and checkpoint_names(copy) == ["6", "8"]


@pytest.mark.slow
def test_a_run_goes_on_past_a_damaged_checkpoint_and_never_deletes_it(unbroken, copy):
    flip_a_bit(file := chunk(copy / "checkpoints" / "8"))
    damaged = file.read_bytes()
    assert (sample(copy, "a bird") != sample(unbroken, "a bird")).any()
    train(config(steps=7, checkpoint__keep=1, validation__every=0, validation__sample_every=0), copy)
    assert checkpoint_names(copy) == ["6", "7", "8", "kept.json"]  # a lower `keep` spares what was there
    train(config(checkpoint__keep=1), copy)
    assert checkpoint_names(copy) == ["6", "7", "8", "8.damaged", "kept.json"]
    assert (copy / "checkpoints" / "8.damaged" / file.parent.name / file.name).read_bytes() == damaged
    assert_same_run(copy, unbroken)


def test_with_no_whole_checkpoint_the_run_names_what_is_missing_and_does_not_start_over(unbroken, copy):
    for step in "68":
        shutil.rmtree(copy / "checkpoints" / step / "gradient_norm")
    with pytest.raises(InputError, match=r"8 is damaged: gradient_norm/.* is missing.*6 is damaged.*no other"):
        train(config(steps=9), copy)
    assert results(copy) == results(unbroken)


def test_sampling_does_not_read_the_moments(copy):
    shutil.rmtree(next((copy / "checkpoints" / "8").glob("model-*-moments-*")))
    assert [Checkpoint.newest(copy / "checkpoints", with_moments=wanted).step for wanted in (False, True)] == [8, 6]


def test_a_missing_leaf_and_a_newer_format_are_named(copy):
    with CheckpointWriter(copy / "checkpoints", 8, keep=9) as checkpoints:
        checkpoints.save(saved_state(copy, 8)._replace(step=9, gradient_norm=None), "")
    with pytest.raises(InputError, match="lacks gradient_norm"):
        saved_state(copy, 9)
    (copy / "checkpoints" / "9" / "checksums.json").unlink()
    (copy / "checkpoints" / "9" / "metadata.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="version 99, which needs a newer sparsereel"):
        train(config(), copy)
    (copy / "run.json").write_text(json.dumps({"format": "sparsereel-run", "format_version": 98}))
    with pytest.raises(InputError, match="version 98, which needs a newer sparsereel"):
        train(config(), copy)


def test_a_torn_log_and_harmless_changes_are_survived_and_named(unbroken, copy, caplog):
    shutil.rmtree(copy / "checkpoints" / "8")
    with (copy / "metrics.jsonl").open("ab") as log:
        log.write(b'\0\0\xff: 1}\n{"step": 9, "lo')
    caplog.set_level(logging.INFO, "sparsereel")
    train(config(checkpoint__keep=3), copy)
    assert "from step 6, with a changed checkpoint.keep (was 2, now 3)" in caplog.text and "line 9 of" in caplog.text
    assert_same_run(copy, unbroken)


# From this step on, no file can grow beyond 8 kB, which the log stays below and the larger arrays do not.
LIMIT = """
import resource
from sparsereel.runs.checkpoints.writer import CheckpointWriter
save = CheckpointWriter.save
def limited(self, state, *rest, **more):
    self.wait()
    if state.step == {step}:
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    save(self, state, *rest, **more)
CheckpointWriter.save = limited
"""


@pytest.mark.slow
@pytest.mark.parametrize(("step", "mode"), [(8, "none"), (4, "none"), (4, "stream")])
def test_a_failed_save_stops_the_run_and_costs_no_checkpoint(unbroken, tmp_path, step, mode):
    changes = {"checkpoint__keep": 1, "offload__mode": mode}
    result = in_a_process(arguments(tmp_path, **changes), LIMIT.format(step=step))
    assert result.returncode == 1 and "Traceback" not in result.stderr and not result.stdout
    assert "never retrieved" not in result.stderr
    assert f"cannot write {tmp_path}/checkpoints/{step}: File too large" in result.stderr
    assert saved_steps(tmp_path / "checkpoints") == [step - 2] and len(results(tmp_path)) <= step + 2
    train(config(**changes), tmp_path)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/full")
@pytest.mark.parametrize("full", ["metrics.jsonl", "tensorboard"])
def test_a_log_on_a_full_disk_names_its_path(tmp_path, full):
    board = TensorBoard()
    log = MetricsLog(tmp_path / "metrics.jsonl", 0, [board], "", config())
    file = log._file if full == "metrics.jsonl" else board._events._py_recordio_writer._writer
    with Path("/dev/full").open("wb") as device:
        os.dup2(device.fileno(), file.fileno())
    with pytest.raises(WriteError, match=f"cannot write .*{full}: No space left on device"), log:
        for step in range(1, 2000):
            log.write({"step": step, "loss": 1.0})

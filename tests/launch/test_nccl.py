"""Processes that talk through NCCL over loopback give one device's results. They share GPUs if there are too few.

Processes on one card take turns, so this says nothing of speed.
"""

import contextlib
import os
import subprocess
import time

import av
import jax
import numpy as np
import pytest

from sparsereel.analysis import read_metrics
from sparsereel.launch import joining, local
from tests.training.setups import flags

pytestmark = [pytest.mark.slow, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")]

SECONDS = 400
# 1,323 tokens, which leave a partial tile, and heads of the size that the GPU's kernels take.
SETTINGS = {"data__frames": 21, "data__height": 28, "data__width": 36, "model__dtype": "bfloat16"}
SETTINGS |= {"model__layers": 2, "model__heads": 4, "model__head_dim": 128, "sparsity__switch_step": 2}
SETTINGS |= {"checkpoint__every": 6, "validation__every": 0, "validation__sample_every": 0}
PATTERN = {"sparsity__density": 0, "sparsity__mean_density": 0.4, "sparsity__tile_stretches": (4,)}
CASES = {
    "heads": ("heads", 1, 2, PATTERN | {"sparsity__dropped_keys": "first_order"}),
    "sequence": ("sequence", 1, 4, {"sparsity__dropped_keys": "pooled", "model__fp8": True}),
    "hybrid": ("hybrid", 1, 4, PATTERN | {"sparsity__dropped_keys": "first_order"}),
    "data": ("auto", 2, 2, {"attention__kind": "deformable,dsv"}),
}


@contextlib.contextmanager
def ranks(count, command, log):
    shared = {joining.COORDINATOR: f"127.0.0.1:{local._free_port()}", joining.PROCESSES: str(count)}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "JAX_NUM_CPU_DEVICES": "1"}
    with contextlib.ExitStack() as stack:
        children, output = [], stack.enter_context(log.open("ab"))
        for rank in range(count):
            # NCCL refuses two ranks on one card, unless it takes them to be on different hosts.
            own = {joining.RANK: str(rank), "NCCL_HOSTID": f"rank{rank}"}
            own["JAX_LOCAL_DEVICE_IDS"] = str(rank % jax.local_device_count())
            program = joining.own_program(*command)
            child = subprocess.Popen(program, env=os.environ | shared | own, stdout=output, stderr=output)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        yield children


def statuses(children):
    deadline = time.monotonic() + SECONDS
    return [child.wait(max(deadline - time.monotonic(), 0)) for child in children]


def run(count, command, log):
    with ranks(count, command, log) as children:
        assert not any(statuses(children)), log.read_text()


def training(workdir, **settings):
    return "train", "--config=smoke", f"--workdir={workdir}", *flags(**SETTINGS | settings)


@pytest.mark.parametrize(("strategy", "data", "context", "settings"), CASES.values(), ids=CASES)
def test_processes_train_resume_and_sample_as_one_device_does(tmp_path, strategy, data, context, settings):
    many, one, log = tmp_path / "many", tmp_path / "one", tmp_path / "log"
    mesh = {"parallel__strategy": strategy, "mesh__data": data, "mesh__context": context}
    for steps in (6, 12):
        run(data * context, training(many, steps=steps, **mesh | settings), log)
    assert "from step 6" in log.read_text()
    run(1, training(one, steps=12, **settings), log)
    losses, expected = ([row["loss"] for row in read_metrics(workdir)] for workdir in (many, one))
    np.testing.assert_allclose(losses, expected, rtol=0.005)
    assert read_metrics(many)[-1]["layer_density"][-1] < 1

    def sampled(count, seed):
        out = tmp_path / f"{count}_{seed}.mp4"
        options = f"--workdir={many}", "--prompt=a bird", f"--out={out}", *flags(mesh__context=count, seed=seed)
        run(count, ("sample", *options), log)
        with av.open(out) as video:
            return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(int)

    alone = sampled(1, seed=0)
    assert np.abs(sampled(context, seed=0) - alone).mean() < np.abs(sampled(1, seed=1) - alone).mean() / 4


def test_a_killed_rank_ends_the_other_and_the_run_resumes(tmp_path):
    workdir, log = tmp_path / "run", tmp_path / "log"
    mesh = {"parallel__strategy": "sequence", "mesh__context": 2}
    with ranks(2, training(workdir, steps=10**6, **mesh), log) as children:
        deadline = time.monotonic() + SECONDS
        while not (workdir / "checkpoints" / "12").exists():
            assert time.monotonic() < deadline and children[0].poll() is None, log.read_text()
            time.sleep(0.05)
        children[1].kill()
        assert all(statuses(children))
    steps = read_metrics(workdir)[-1]["step"] + 2
    run(2, training(workdir, steps=steps, **mesh), log)
    assert "from step" in log.read_text() and read_metrics(workdir)[-1]["step"] == steps

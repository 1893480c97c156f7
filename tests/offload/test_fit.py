"""Runs that do not fit, and the sizing of the pinned pool."""

import os
import re
import subprocess
import sys
import types

import jax
import pytest

from sparsereel.engine.network import Network
from sparsereel.engine.state import abstract_state
from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.experiments import train as train_command
from sparsereel.experiments.command_line import load_config
from sparsereel.planning import fit, host
from sparsereel.planning.fit import Machine, claim_memory, refusal
from sparsereel.planning.host import GIB, POOL_LIMIT
from sparsereel.planning.resources import attention_at, needs, step_time
from sparsereel.training import train
from tests.training.setups import flags, smoke

WORKSTATION = {"data__height": 480, "data__width": 832, "offload__mode": "stream", "optimizer__state": "compact"}
WORKSTATION |= {"optimizer__clip_rule": "early"}


def wan_14b(**changes):
    return load_config("wan_14b", flags(**WORKSTATION | changes))


@pytest.fixture(autouse=True)
def no_pool_limit(monkeypatch):
    monkeypatch.setenv(POOL_LIMIT, "")  # so that it is put back, whoever sets it
    monkeypatch.delenv(POOL_LIMIT)


@pytest.fixture
def claim(monkeypatch):
    """`claim_memory` on a GPU of 24 GB. It gives the sizes reserved."""
    gpu, reserved = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 24e9}), []
    mesh = types.SimpleNamespace(devices=types.SimpleNamespace(local_devices=[gpu]))
    monkeypatch.setattr(fit, "reserve_pool", lambda _, size: reserved.append(size))
    return lambda config: claim_memory(config, mesh) or reserved


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": 32 * GIB}, 32),
        ("0::/", {"memory.max": "max"}, 128),
        ("0::/job/step", {"job/memory.max": 32 * GIB, "job/step/memory.max": "max"}, 32),
        ("5:cpu:/a\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": 32 * GIB}, 32),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 128),
    ],
)
def test_the_containers_limit_counts(tmp_path, monkeypatch, groups, files, limit):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=128 * GIB, available=128 * GIB))
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host.host_memory(root=tmp_path) == limit * GIB


def test_too_little_host_memory_is_refused_with_both_sizes(claim, monkeypatch):
    monkeypatch.setattr(host, "host_memory", lambda shared: 32 * GIB)
    with pytest.raises(InputError, match=r"needs 11\d\.\d GB of host memory, and there is 34.4 GB. No setting"):
        claim(wan_14b())


def test_xlas_default_limit_is_refused_by_name_and_the_named_value_works(claim, monkeypatch):
    config = wan_14b(cluster__host_memory_gb=128)
    with pytest.raises(InputError, match=rf"XLA allows 68.7 GB. Use {POOL_LIMIT}=\d+") as error:
        claim(config)
    monkeypatch.setenv(POOL_LIMIT, re.search(r"=(\d+)", str(error.value))[1])
    (reserved,) = claim(config)
    assert 6 * 14.28e9 + 40 * 2 * 32760 * 5120 < reserved <= host.current_limit() * GIB


def test_a_loose_limit_that_would_overrun_the_host_is_named(claim, monkeypatch):
    monkeypatch.setenv(POOL_LIMIT, "900")
    with pytest.raises(InputError, match=rf"of host memory.*would fit with {POOL_LIMIT}=\d+ "):
        claim(wan_14b(cluster__host_memory_gb=128))


def test_the_command_sizes_the_pool_and_respects_the_users_size(monkeypatch):
    monkeypatch.setattr(train_command, "train", lambda *_, **__: sys.exit(os.environ[POOL_LIMIT]))
    command = ["train", "--config=wan_14b", "--workdir=unused", *flags(**WORKSTATION)]
    with pytest.raises(SystemExit, match=f"^{host.limit_for(needs(wan_14b()).pool)}$"):
        cli.main(command)
    monkeypatch.setenv(POOL_LIMIT, "7")
    with pytest.raises(SystemExit, match=r"^7$"):
        cli.main(command)


@pytest.mark.parametrize(
    ("gpu", "memory", "advice"),
    [
        (141, 1000, {"offload.mode": "optimizer"}),
        (40, 1000, {"offload.mode": "stream"}),
        (24, 137, {"offload.mode": "stream", "optimizer.state": "compact"}),
        (24, 120, {"offload.mode": "stream", "optimizer.state": "compact", "optimizer.clip_rule": "early"}),
    ],
)
def test_the_advice_fits_and_changes_the_results_only_if_it_must(gpu, memory, advice):
    config, machine = load_config("wan_14b", flags(data__height=480, data__width=832)), Machine(gpu * 1e9, memory * 1e9)
    assert dict(re.findall(r"--config\.([\w.]+)=(\w+)", refusal(config, machine))) == advice
    assert refusal(config.changed(advice), machine) is None


def test_a_resident_save_counts_its_copy():
    saving, not_saving = (needs(wan_14b(offload__mode="none", checkpoint__every=every)) for every in (1, 0))
    assert saving.host() - not_saving.host() == pytest.approx(6 * 14.2885e9, rel=1e-4)


@pytest.mark.slow
def test_a_refused_run_leaves_nothing(tmp_path):
    with pytest.raises(InputError, match="this run needs"):
        train(smoke(model__heads=256, model__head_dim=256, model__layers=400), tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_the_pool_holds_the_real_state():
    config = wan_14b(model__layers=8, optimizer__ema=0.9, offload__inputs="gpu", attention__backend="xla")
    state = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(abstract_state(Network(config)).model))
    assert state < needs(config).pool < 1.2 * state


def test_bytes_moved_for_each_weight():
    def moved(**changes):
        config = wan_14b(offload__inputs="gpu", **changes)
        return [round(size / 14.2885e9, 2) for size in step_time(config, attention_at(config, 0.1))[1:]]

    assert moved() == [2 + 6, 6]
    assert moved(optimizer__clip_rule="exact", optimizer__state="float32") == [4 + 4 + 2 + 12, 2 + 12]
    assert moved(offload__mode="none") == [0, 0]


PIN_FIVE_BUFFERS = """
import jax, jax.numpy as jnp, psutil
from sparsereel.offload import host
x = jnp.ones((int(1.2 * 2**20), 2**10), jnp.uint8).block_until_ready()
before = psutil.Process().memory_info().rss
host.reserve_pool(jax.devices()[:1], int(6.3 * 2**30))
buffers = [host.to_host(x).block_until_ready() for _ in range(5)]
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [7, 64])
def test_the_pool_takes_what_was_planned(monkeypatch, limit):
    monkeypatch.setenv(POOL_LIMIT, str(limit))
    growth = int(subprocess.check_output([sys.executable, "-c", PIN_FIVE_BUFFERS], timeout=120))
    assert growth == pytest.approx(host.pool_size(6.3 * GIB, limit), rel=0.1)


def test_the_plan_counts_the_vae_and_says_when_only_the_validation_videos_are_in_the_way(capsys):
    large = flags(data__frames=1, data__height=1440, data__width=2560, cluster__memory_gb=24)
    cli.main(["plan", "--config=wan_lora", *large])
    assert capsys.readouterr().out.endswith("It would fit with --config.validation.sample_every=0.\n")
    cli.main(["plan", "--config=wan_lora", *large, *flags(validation__sample_every=0)])
    assert capsys.readouterr().out.endswith("it fits.\n")
    assert needs(load_config("wan_lora", large), training=False).device > 24e9


@pytest.mark.gpu
def test_a_resident_save_needs_no_pinned_pool(tmp_path, monkeypatch):
    monkeypatch.setenv(POOL_LIMIT, "2")
    size = {"model__layers": 16, "model__heads": 10, "model__head_dim": 128, "model__ffn_dim": 2816}
    settings = flags(steps=1, attention__kind="dense", validation__sample_every=0, **size)
    subprocess.run(
        [sys.executable, "-m", "sparsereel", "train", "--config=smoke", f"--workdir={tmp_path}", *settings], check=True
    )
    assert sum(file.stat().st_size for file in (tmp_path / "checkpoints" / "1").rglob("*")) > 1e9

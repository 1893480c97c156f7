"""The benchmarks measure what they say, on tiny shapes. No test looks at how long anything took."""

import importlib.util
import json

import jax
import numpy as np
import pytest

from pallas_kernels import backends
from sparsereel.engine.network import Network
from sparsereel.engine.state import abstract_state
from sparsereel.experiments import cli
from sparsereel.experiments.benchmarks import compiled, endurance, offload, selection, step
from sparsereel.experiments.benchmarks.attention import arms, command
from sparsereel.experiments.benchmarks.attention.lists import make_lists
from sparsereel.experiments.benchmarks.attention.problem import TOLERANCE, Check, Problem, random_tensors
from sparsereel.experiments.benchmarks.compiled_memory import compile_in_order
from sparsereel.files import write_json_lines
from sparsereel.planning.resources import count_all_weights
from tests.training.setups import smoke

SMALL = ["--tokens=512", "--heads=2", "--head_dim=16"]
ATTENTION = ["attention", *SMALL, "--densities=0.3,0.3", "--arms=dense,xla"]


def bench(tmp_path, *arguments):
    cli.main(["bench", *arguments, f"--out={tmp_path}/figures.json"])
    return json.loads((tmp_path / "figures.json").read_text())


@pytest.mark.slow
def test_attention_gives_a_checked_row_for_each_arm_and_a_plot(tmp_path):
    dense, *sparse = bench(tmp_path, *ATTENTION)["rows"]
    assert [(row["arm"], row["lists"], row["kept"]) for row in sparse] == [("xla", "even", 0.5), ("xla", "skewed", 0.5)]
    for row in sparse:
        assert row["speedup"] == dense["both_ms"] / row["both_ms"] and 0 < row["error"] < TOLERANCE
    assert (tmp_path / "figures.png").read_bytes().startswith(b"\x89PNG")


def test_an_arm_that_skips_work_is_not_timed(tmp_path, monkeypatch):
    both = arms._both

    def cheat(options, tensors, lists):
        return both(options, tensors, lists and lists._replace(counts=lists.counts - 1))

    monkeypatch.setattr(arms, "_both", cheat)
    with pytest.raises(SystemExit, match="xla failed"):
        bench(tmp_path, *ATTENTION, "--lists=even")
    _, row = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert "from the reference" in row["failure"] and "both_ms" not in row


@pytest.mark.parametrize("wrong", range(4))
@pytest.mark.parametrize("factor", [1.02, np.nan])
def test_the_check_sees_each_result(wrong, factor):
    check = Check(Problem(random_tensors(512, 2, 16), make_lists("even", 512, 2, 128, 2, recorded=None)))
    results = list(arms.in_jax(check.problem, "xla").both.start())
    assert check.error(results) < TOLERANCE
    results[wrong] *= factor
    assert check.error(results) > TOLERANCE


@pytest.mark.parametrize(("kind", "read_by_all"), [("even", 0), ("skewed", 2)])
def test_skewed_lists_share_a_quarter_of_their_granules(kind, read_by_all):
    indices, counts = make_lists(kind, 4096, heads=2, granule=64, budget=8, recorded=None)
    assert (counts == 8).all() and (np.diff(indices[..., :8]) > 0).all()
    assert [(np.bincount(head[:, :8].ravel()) == 32).sum() for head in indices[0]] == [read_by_all] * 2


def test_selection_is_checked_and_timed_for_each_granule(tmp_path, monkeypatch):
    rows = bench(tmp_path, "selection", *SMALL, "--density=0.5", "--granules=128,1")["rows"]
    assert [row["granule"] for row in rows] == [128, 1] and {"ms", "training_ms", "top_k_ms", "attention_ms"} < rows[
        0
    ].keys()
    select = selection._select
    monkeypatch.setattr(selection, "_select", lambda q_low, *rest: select(-q_low, *rest))
    with pytest.raises(SystemExit, match="selection left out"):
        bench(tmp_path, "selection", *SMALL, "--density=0.5", "--granules=1")


@pytest.mark.slow
def test_step_times_training_and_sampling_in_both_arms(tmp_path):
    arguments = "--config=smoke", "--repeats=1", "--density=0.25", "--sizes=8x32x32", "--nocold"
    (size,) = bench(tmp_path, "step", *arguments, "--arms=dsv,dense")["sizes"]
    assert (size["tokens"], size["dsv"]["density"], size["dense"]["density"]) == (512, 0.25, 1)
    assert 0 < size["dsv"]["training_speedup_with_profiler"] <= size["dsv"]["training_speedup"]
    assert size["dsv"]["sampling_speedup"] == size["dense"]["sampling_seconds"] / size["dsv"]["sampling_seconds"]


@pytest.mark.parametrize("module", [step, offload])
def test_no_arm_of_a_config_with_a_warm_up_times_it(tmp_path, monkeypatch, module):
    def measure(*arguments):
        raise SystemExit(f"{next(x for x in arguments if hasattr(x, 'lora')).schedule.warmup_steps} steps of warm-up")

    monkeypatch.setattr(module, "_measure", measure)
    monkeypatch.setattr(offload, "_link_speed", lambda config: 1)
    monkeypatch.setattr(offload, "claim_memory", lambda *_: None)
    arguments = {step: ["step", "--arms=dsv", "--nocold"], offload: ["offload", "--arms=resident"]}[module]
    with pytest.raises(SystemExit, match=r"^0 steps of warm-up"):
        bench(tmp_path, *arguments, "--config=wan_lora")
    with pytest.raises(SystemExit, match=r"sets predictor\.warmup_steps itself"):
        bench(tmp_path, *arguments, "--config=wan_lora", "--config.predictor.warmup_steps=5")


@pytest.mark.slow
def test_every_timed_step_of_a_lora_has_gradients_in_both_arms(tmp_path, monkeypatch):
    norms, train_step = [], step.train_step

    def watched(*arguments):
        state, metrics = train_step(*arguments)
        norms.append(metrics["grad_norm"])
        return state, metrics

    monkeypatch.setattr(step, "train_step", watched)
    config = tmp_path / "config.json"
    model = {"layers": 1, "heads": 2, "head_dim": 16, "ffn_dim": 32}
    config.write_text(json.dumps({"model": model, "lora": {"rank": 2}, "predictor": {"warmup_steps": 200}}))
    arguments = "--repeats=1", "--sizes=8x32x32", "--nocold", "--work=training", "--arms=dsv,dense"
    bench(tmp_path, "step", f"--config={config}", *arguments)
    assert len(norms) == 5 and min(norms) > 0


def test_compiled_counts_a_loras_frozen_weights(monkeypatch):
    def stop(traced, arguments, replicated):
        raise SystemExit(sum(x.size * x.dtype.itemsize for x in arguments))

    monkeypatch.setattr(compiled, "compile_in_order", stop)
    config = smoke(lora__rank=1, attention__kind="dense", model__layers=1, model__ffn_dim=4096)
    network = compiled._AbstractNetwork(config, Network(config).mesh)
    with pytest.raises(SystemExit) as stopped:
        compiled._compile_step(network, abstract_state(network))
    assert stopped.value.code > 4 * count_all_weights(config)


@pytest.mark.parametrize(("donated", "arrays_at_the_peak"), [((), 3), ((0,), 1)])
def test_compiled_counts_an_array_until_it_is_donated_or_last_read(donated, arrays_at_the_peak):
    negate = jax.jit(lambda x: -x, donate_argnums=donated)
    device = jax.sharding.make_single_device_sharding(jax.devices()[0])
    x = jax.ShapeDtypeStruct((1024,), np.float32, sharding=device)
    traced = jax.make_jaxpr(lambda x: negate(negate(negate(negate(x)))))(x)
    assert compile_in_order(traced, [x], device).peak_bytes == arrays_at_the_peak * 4096


def test_endurance_leaves_the_warm_up_out(tmp_path, monkeypatch):
    def train(arguments, workdir):
        rows = ({"step": number, "step_seconds": 1 if number <= 200 else 3} for number in range(1, 221))
        write_json_lines(workdir / "metrics.jsonl", rows)
        return [(220, 1)]

    monkeypatch.setattr(endurance, "_train", train)
    parts = bench(tmp_path, "endurance", "--config=wan_lora", "--config.steps=220")["medians"]
    assert [(part["last_step"], part["step_ms"]) for part in parts] == [(last, 3000) for last in range(202, 221, 2)]
    with pytest.raises(SystemExit, match="warmup_steps"):
        bench(tmp_path, "endurance", "--config=wan_lora", "--config.steps=200")


@pytest.mark.slow
def test_step_has_a_row_for_each_local_kind(tmp_path):
    arguments = "--config=smoke", "--config.model.layers=1", "--sizes=12x48x48", "--work=sampling", "--repeats=1"
    (size,) = bench(tmp_path, "step", *arguments, "--nocold", "--arms=wa_m,wa_l,swin,deformable,dense")["sizes"]
    assert [size[arm]["density"] for arm in ("wa_m", "wa_l", "deformable")] == [1 / 14, 4 / 14, 147 / 1728]
    assert size["swin"]["sampling_speedup"] == size["dense"]["sampling_seconds"] / size["swin"]["sampling_seconds"]


@pytest.mark.slow
def test_deformable_times_each_arm(tmp_path):
    arguments = "--grids=2x9x8", "--heads=1", "--head_dim=8", "--dtype=float32", "--arms=dense,tiled,published,block"
    dense, tiled, published, block = bench(tmp_path, "deformable", *arguments)["rows"]
    assert tiled["speedup"] == dense["ms"] / tiled["ms"] and published["gb"] > tiled["gb"] and block["tokens"] == 144


@pytest.mark.slow
def test_break_even_measures_each_density(tmp_path):
    (row,) = bench(tmp_path, "break_even", "--config=smoke", "--tokens=512", "--batch_tokens=1")["lengths"]
    assert row["densities"] == [0.25, 0.5, 0.75, 1] and len(row["sparse_ms"]) == 4


@pytest.mark.parametrize(
    ("capability", "granule", "sparse"),
    [
        (0, 128, ["xla", "xla_pooled"]),
        (8.9, 128, ["triton", "triton_pooled"]),
        (9, 128, ["hopper", "deterministic", "triton", "hopper_pooled", "triton_pooled"]),
        (9, 1, ["xla", "xla_pooled"]),
    ],
)
def test_by_default_every_arm_runs_that_can(monkeypatch, capsys, capability, granule, sparse):
    monkeypatch.setattr(backends, "compute_capability", lambda: capability)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "jax_triton")
    assert command._choose_arms(command._parse([]), [32768], [128, 1])[32768, granule] == ["dense", *sparse]
    assert capsys.readouterr().out.count("flex cannot run: torch is not installed") == 1


@pytest.mark.slow
def test_the_preparation_benchmark_runs_each_count(tmp_path):
    cli.main(["bench", "prepare", "--config=smoke", "--clips=3,1", f"--out={tmp_path}/a.json"])
    runs = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert [run["clips"] for run in runs] == [1, 3] and all(run["peak_gb"] > 0 for run in runs)


@pytest.mark.slow
def test_endurance_follows_a_run(tmp_path):
    cli.main(["bench", "endurance", "--config.steps=25", "--config.model.layers=1", f"--out={tmp_path}/a.json"])
    parts = json.loads((tmp_path / "a.json").read_text())["medians"]
    assert [part["last_step"] for part in parts] == [*range(3, 25, 3), 25]
    assert all(part["step_ms"] > 0 and part["memory_gb"] > 0.1 for part in parts)

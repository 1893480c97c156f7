"""`plan`, and the benchmarks of context parallelism."""

import dataclasses
import importlib.util
import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from sparsereel.analysis.selections import Recording
from sparsereel.engine.network import Network
from sparsereel.engine.state import abstract_state
from sparsereel.experiments import cli
from sparsereel.experiments.benchmarks.parallel.traffic import Traffic
from sparsereel.experiments.command_line import load_config
from sparsereel.parallel.tile_exchange import TileExchange
from sparsereel.planning.resources import attention_at, count_all_weights
from sparsereel.planning.storage import count_weights
from sparsereel.sparsity.attention import count_slots
from sparsereel.sparsity.pattern import NO_PATTERN
from tests.gpu_compiler import needs_linux, run_python
from tests.training.setups import flags, needs_eight_devices

LONG_VIDEO = ["--config=dsv_2_7b", *flags(data__frames=125, data__height=2048, data__width=2048, mesh__context=32)]
LONG_VIDEO += flags(cluster__host_memory_gb=1000)
TILES = 64
TILE_BYTES = 2 * 128 * 16 * 2  # the keys and values of a head of 16
NEIGHBOURS = np.packbits(
    np.broadcast_to(np.abs(np.arange(TILES)[:, None] - np.arange(TILES)) <= 4, (2, 3, TILES, TILES)), axis=-1
)


@pytest.fixture
def recording(tmp_path):
    Recording((TILES, 8, 16), 16, np.array([[0.5, 0.25, 0.25]]), NEIGHBOURS[None]).save(
        path := tmp_path / "recording.npz"
    )
    return path


@pytest.mark.parametrize("name", ["smoke", "wan_1_3b"])
def test_weights_are_counted_exactly(name):
    config = load_config(name, flags(model__layers=2))
    weights = abstract_state(Network(config)).parameters(NO_PATTERN).weights
    assert count_weights(config.model) == sum(leaf.size for leaf in jax.tree.leaves(weights))


@pytest.mark.parametrize("settings", [{"attention__deformable_form": "published"}, {"attention__convolution": "on"}])
def test_local_weights_are_counted_exactly(settings, capsys):
    arguments = flags(attention__kind="deformable,swin,dsv", **settings)
    weights = abstract_state(Network(config := load_config("smoke", arguments))).parameters(NO_PATTERN).weights
    assert count_all_weights(config) == sum(leaf.size for leaf in jax.tree.leaves(weights))
    cli.main(["plan", "--config=smoke", *arguments])
    kinds = re.findall(r"^ +\d +([a-z]+)", capsys.readouterr().out, re.MULTILINE)
    assert kinds == ["deformable", "swin", "dense", "deformable", "deformable", "swin", "sparse", "deformable"]


def test_the_time_of_the_convolution_and_of_the_offset_network_is_counted():
    def seconds(**settings):
        return attention_at(load_config("wan_1_3b", flags(model__layers=1, **settings)), 1)[0].seconds

    convolution = seconds(attention__kind="swin", attention__convolution="on") - seconds(attention__kind="swin")
    # Its four passes cannot beat the 67 TFLOP/s that an H100 has without its tensor cores.
    assert convolution > 4 * 2 * 147 * 32760 * 1536 / 67e12
    assert seconds(attention__kind="deformable") > seconds(attention__kind="matched", attention__match_reach=1)


def test_plan_says_how_a_server_shares_the_branches_of_guidance(capsys):
    cli.main(["plan", "--config=wan_1_3b", "--cluster=pcie", *flags(mesh__context=8, attention__kind="dense")])
    printed = capsys.readouterr().out
    apart, together = re.search(r"Sampling takes (\S+) s.*\n.*split 4 x 1 .* would take (\S+) s", printed).groups()
    assert float(apart) < float(together)


@pytest.mark.slow
def test_plan_gives_a_sampling_step_with_and_without_guidance(capsys):
    def sampling(**settings):
        # The video is so long that a step needs more memory than the decoder.
        cli.main(["plan", "--config=wan_14b", *flags(attention__kind="dense", data__frames=161, **settings)])
        line = re.search(r"Sampling takes (.+) s a step and (.+) GB, or (.+) s and (.+) GB", capsys.readouterr().out)
        return [float(figure) for figure in line.groups()]

    guided_seconds, guided_gb, seconds, gb = plain = sampling()
    weights_gb = 2 * count_weights(load_config("wan_14b", []).model) / 1e9
    assert guided_seconds == pytest.approx(2 * seconds, rel=0.01)
    assert guided_gb - weights_gb == pytest.approx(2 * (gb - weights_gb), rel=0.02)
    assert sampling(data__batch_size=4) == plain
    assert sampling(model__fp8=True)[3] == pytest.approx(gb - weights_gb / 2, rel=0.01)
    assert sampling(offload__mode="stream")[3] < gb - 0.9 * weights_gb
    assert sampling(mesh__data=2, data__batch_size=2)[0] == seconds


def test_a_matchers_weights_are_counted_exactly():
    weights = abstract_state(Network(config := load_config("smoke", flags(attention__kind="matched")))).parameters(
        NO_PATTERN
    )
    assert count_all_weights(config) == sum(leaf.size for leaf in jax.tree.leaves(weights.weights))


@pytest.mark.slow
def test_plan_needs_no_device(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "none_at_all")
    text = subprocess.check_output([sys.executable, "-m", "sparsereel", "plan", *LONG_VIDEO], text=True)
    assert "524,288 tokens" in text and "0-31     sparse            16 x 2" in text and "not fit" not in text


def test_plan_says_when_a_config_does_not_fit(capsys):
    cli.main(["plan", *LONG_VIDEO, *flags(mesh__context=2, validation__sample_every=0)])  # no room is kept for a VAE
    assert "on each GPU, and there is 72.0 GB" in capsys.readouterr().out


def test_plan_takes_a_recording_of_the_same_shape_only(recording, capsys):
    shape = flags(data__frames=TILES, data__width=64, model__layers=1, mesh__context=4)
    cli.main(["plan", "--config=smoke", *shape, f"--selections={recording}"])
    assert "as recorded, at a mean density of 0.33" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"was recorded at .* \(\(64, 8, 16\), 1, 3\), and this config has"):
        cli.main(["plan", "--config=smoke", f"--selections={recording}"])
    recording.write_bytes(recording.read_bytes()[:100])
    with pytest.raises(SystemExit, match="is not a recording of selections"):
        cli.main(["plan", "--config=smoke", f"--selections={recording}"])


@needs_eight_devices
def test_bench_parallel_counts_what_can_be_counted_by_hand(recording, tmp_path):
    cli.main(["bench", "parallel", f"--selections={recording}", "--devices=4", f"--out={tmp_path / 'out.json'}"])
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    sent, low_rank, pooled = row["bytes"], row["low_rank_bytes"], row["pooled_bytes"]
    assert sent["dense ring"] == 3 * 48 * TILE_BYTES == 128 * pooled
    # Each other device gets one head's low-rank keys and queries, and sends back its lists and their counts.
    slots = count_slots(TILES, round(TILES * Recording.load(recording).density.max()))
    assert low_rank == 3 * 16 * (2 * 16 * (128 + 1) + 4 * (slots + 1))
    assert sent["Ulysses"] == 3 * 16 * 2 * TILE_BYTES
    # Six times a device wants 12 items of a neighbour. On a ring, three of those go the long way round.
    assert sent["routed and placed"] == low_rank + pooled + 6 * 12 / 4 * TILE_BYTES + 3 * 48
    assert sent["sparse ring, over frames"] == low_rank + pooled + (3 + 3 * 3) * 12 / 4 * TILE_BYTES + 3 * 48
    assert row["busiest_over_best"]["as planned"] == [pytest.approx(1)]


def test_bench_parallel_needs_two_samples(recording):
    dataclasses.replace(Recording.load(recording), selections=NEIGHBOURS[None, :1]).save(recording)
    with pytest.raises(SystemExit, match="two samples or more"):
        cli.main(["bench", "parallel", f"--selections={recording}"])


@needs_eight_devices
def test_bench_parallel_notices_a_lost_tile(monkeypatch):
    monkeypatch.setattr(TileExchange, "send", lambda _, buffers: buffers)
    with pytest.raises(SystemExit, match="did not deliver"):
        Traffic(4, 3, 16, 16).routed(NEIGHBOURS, range(TILES))


# Compiling cuDNN's attention needs cuDNN, and from jax 0.12 a GPU too. In the sparse stage only the
# cross-attention uses that, and over a short caption XLA's own attention takes about the same memory.
SPARSE_STAGE_WITHOUT_CUDNN = """
import sys, jax
from pallas_kernels import dense
from sparsereel.experiments import cli
from sparsereel.experiments.benchmarks import compiled
dense._cudnn_attention, networks = jax.nn.dot_product_attention, compiled._networks
compiled._networks = lambda *arguments: {"sparse": networks(*arguments)["sparse"]}
cli.main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def compiled_for_two_h100s(tmp_path_factory):
    out = tmp_path_factory.mktemp("compiled") / "out.json"
    model = flags(model__layers=16, model__heads=4, model__ffn_dim=2048, model__text_length=16)
    video = flags(data__frames=61, data__height=1024, data__width=1024, mesh__context=2, parallel__strategy="sequence")
    run_python(
        "-c", SPARSE_STAGE_WITHOUT_CUDNN, "bench", "compiled", "--config=dsv_2_7b", *model, *video, f"--out={out}"
    )
    return json.loads(out.read_text())["stages"]["sparse"]


@needs_linux
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.slow
def test_local_attention_runs_while_the_remote_keys_travel(compiled_for_two_h100s, direction):
    assert compiled_for_two_h100s["schedule"][direction][:4] == ["send", "kernel", "wait", "kernel"]


@needs_linux
@pytest.mark.slow
def test_the_memory_estimate_is_near_what_the_compiler_reports(compiled_for_two_h100s):
    assert compiled_for_two_h100s["planned_gb"] == pytest.approx(compiled_for_two_h100s["compiled_gb"], rel=0.2)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs jax[cuda13], though no GPU")
@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="it cannot compile cuDNN's attention with no GPU")
def test_a_long_video_compiles_for_32_h100s_as_planned(tmp_path):
    command = "bench", "compiled", *LONG_VIDEO, f"--out={tmp_path / 'out.json'}"
    subprocess.run([sys.executable, "-m", "sparsereel", *command], check=True)
    stages = json.loads((tmp_path / "out.json").read_text())["stages"]
    for row in stages.values():
        assert row["compiled_gb"] < 32 and row["planned_gb"] == pytest.approx(row["compiled_gb"], rel=0.2)
    for events in stages["sparse"]["schedule"].values():
        assert events[:4] == ["send", "kernel", "wait", "kernel"]


def test_the_pcie_preset_is_its_printed_flags_and_gives_way_to_an_override(capsys):
    def planned(*options):
        cli.main(["plan", "--config=wan_1_3b", *flags(mesh__context=4, cluster__host_memory_gb=400), *options])
        return capsys.readouterr().out.splitlines()

    own = "--config.cluster.link_gb_per_second=10"
    assumed, *rest = planned("--cluster=pcie", own)
    assert "link" not in assumed and rest != planned(own)
    assert rest == planned(own, *(flag for flag in assumed.split()[2:] if "host" not in flag and "network" not in flag))

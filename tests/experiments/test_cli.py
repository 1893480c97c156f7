import json
import os
import subprocess
import sys

import jax
import pytest
from flax import nnx

from sparsereel.errors import InputError
from sparsereel.experiments import cli
from sparsereel.experiments.command_line import load_config
from sparsereel.experiments.configs import BUNDLED_CLIPS
from sparsereel.launch.environment import configure_xla
from sparsereel.model.blocks import Block
from tests import FIXTURES


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.data.hieght=32", "unknown config key 'data.hieght': did you mean data.height"),
        ("--config.data.height=30", "data.height=30 does not divide into patches of 4 (model.patch): use 28 or 32"),
        ("--config.steps=many", "--config.steps=many"),
        ("--config.steps=-1", "steps must be 0 or more"),
        ("--config.optimizer.clip_norm=inf", "optimizer.clip_norm must be 0 or more, and finite"),
        ("--config.sparsity.density=nan", "sparsity.density must lie in [0, 1]"),
        ("--config.model.patch=(4,4)", "model.patch must be three positive sizes"),
        ("--config.model.patch=(1,4,", "model.patch"),
        ("--config.optimizer.accumulation=3", "must divide data.batch_size=2"),
        ("--config.attention.kind=magic", "attention.kind must be one of dense, dsv"),
        ("--config.attention.backend=hopper", "the hopper backend cannot run"),
        ("--config.attention.backend=triton", "the triton backend cannot run"),
        ("--config.sparsity.granule=24", "sparsity.granule must be one of 1, 2, 4, 8, 16, 32, 64, 128, not 24"),
        ("--config.data.videos=/no/such/folder", "/no/such/folder is not a folder"),
        (f"--config.data.videos={FIXTURES}/media/bad", "no usable clip"),
        ("--config.data.frames=999", "too short"),
        ("--config=smoek", "no config file 'smoek', and the packaged configs are demo"),
        (
            "--config=wan_1_3b",
            "takes latents of 16 channels at stride (4, 8, 8), and the config's encoders give pixels",
        ),
        ("--config.lora.rank=4", "lora.rank freezes the model, so it needs a trained one"),
        ("--config.predictor.warmup_steps=4", "predictor.warmup_steps freezes the model"),
        ("--config.sampler.solver=heun", "sampler.solver must be one of euler, unipc"),
        ("--stpes=3", "unknown flag 'stpes'"),
        ("extra", "unexpected argument 'extra'"),
    ],
)
def test_bad_input_gets_one_message_before_anything_compiles(argument, message, tmp_path, caplog):
    jax.clear_caches()
    with jax.log_compiles(), pytest.raises(SystemExit) as stop:
        cli.main(["train", "--config=smoke", f"--workdir={tmp_path}/run", argument])
    assert message in stop.value.code
    assert "Compiling" not in caplog.text and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "did you mean train"),
        (["train", "--config=smoke"], "--workdir must have a value"),
        (["export"], r"\A[^\n]*--workdir must[^\n]*--out must[^\n]*--format must[^\n]*\Z"),
        (["plan"], "--config must have a value"),
        (["prepare", "--config=smoke"], "--videos must have a value.*--out must have a value"),
        (["sample", "--prompt="], "--out must have a value"),
        (["sweep"], "--workdir must have a value"),
        (["bench", "nothing"], "unknown benchmark"),
        (["bench", "attention", "--tokens=1000"], "--tokens must list multiples of 128, not '1000'"),
        (["bench", "attention", "--densities=half"], "--densities must list shares"),
        (["bench", "attention", "--lists=trained"], "needs --workdir"),
        (["bench", "attention", "--arms=hoper"], "did you mean hopper"),
        (["bench", "attention", "--arms=hopper", "--head_dim=72"], "hopper cannot run"),
        (["bench", "attention", "--arms=flex", "--granules=16"], "flex cannot run: it is compared at granule 128 only"),
        (["bench", "attention", "--out=plot.png"], "must be a file name that ends in .json"),
        (["bench", "selection", f"--out={__file__}/a.json"], "test_cli.py is not a folder that can be written to"),
        (["bench", "step", "--config.sparsity.density=0.5"], "use --density"),
        (["bench", "break_even", "--config=smoke", "--config.attention.backend=triton"], "triton backend cannot run"),
        (["bench", "step", "--sizes=81x480"], "--sizes must list sizes such as"),
        (["sample", "--workdir=/nowhere", "--prompt=", "--out=a.mp4"], "/nowhere is not a training run"),
        (["sample", "--prompt=", "--out=a.mp4"], "needs either --workdir, for a run, or --config"),
        (["sample", "--config=smoke", "--prompt=", "--out=a.mp4"], "sampling needs --config.model.pretrained"),
        (["sample", "--workdir=/nowhere", "--out=a.mp4"], "needs either --prompt or --prompts"),
        (["export", "--workdir=/nowhere", "--out=a", "--format=gguf"], "unknown format 'gguf'"),
        (["export", "--workdir=/nowhere", "--out=a", "--format=lora"], "/nowhere is not a training run"),
        (["parity", "--workdir=/nowhere"], "--workdir and --exported go together"),
        (["sample", "--workdir=/nowhere", "--prompt=", "--out=a.png"], "must be a file name that ends in .mp4"),
    ],
)
def test_a_wrong_command_line_is_explained(arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(arguments)


def test_the_process_exits_non_zero_with_no_traceback(tmp_path):
    command = [sys.executable, "-m", "sparsereel", "train", "--config=smoke", f"--workdir={tmp_path}", "--config.x=1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (1, "sparsereel: unknown config key 'x'\n")


def test_another_programs_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"theme": "dark"}')
    with pytest.raises(SystemExit, match="was not written by sparsereel"):
        cli.main(["train", "--config=smoke", f"--workdir={tmp_path}"])
    assert (tmp_path / "config.json").read_text() == '{"theme": "dark"}'


def test_a_config_file_builds_on_another_and_takes_overrides(tmp_path):
    path = tmp_path / "mine.py"
    program = (
        "from sparsereel.experiments.configs import demo\ndef get_config():\n c = demo.get_config()\n c.{}\n return c"
    )
    path.write_text(program.format("seed = 5"))
    overrides = ["--config.model.patch=(2,4,4)", "--config.data.fps", "8", "--config.validation.prompts=('a, b',)"]
    config = load_config(str(path), overrides)
    assert (config.seed, config.model.patch, config.data.fps, config.validation.prompts) == (5, (2, 4, 4), 8, ("a, b",))
    path.write_text(program.format("sede = 5"))
    with pytest.raises(SystemExit, match=r"mine.py, line 4: .*sede"):
        cli.main(["train", f"--config={path}", f"--workdir={tmp_path}"])


def test_a_config_file_may_be_partial_import_its_neighbour_and_tie_fields(tmp_path):
    (tmp_path / "lab_settings.py").write_text("import numpy as np\nRATE = np.logspace(-3, -2, 2)[1]")
    (tmp_path / "mine.py").write_text(
        "from ml_collections import ConfigDict\nimport lab_settings\ndef get_config():\n"
        " c = ConfigDict({'steps': 500, 'data': {'fps': 8}})\n"
        " c.optimizer = {'decay_steps': c.get_ref('steps'), 'learning_rate': lab_settings.RATE}\n return c"
    )
    config = load_config(
        str(tmp_path / "mine.py"), ["--config.steps=700", "--config.data.fps=7.5", "--config.model.layers=1"]
    )
    assert (config.optimizer.decay_steps, config.optimizer.learning_rate) == (700, 0.01)
    assert (config.data.fps, config.model.layers) == (7.5, 1)


def test_a_config_file_takes_an_argument_after_a_colon(tmp_path):
    (file := tmp_path / "at 10:30.py").write_text(
        "from ml_collections import ConfigDict\ndef get_config(text='1'):\n return ConfigDict({'seed': len(text)})"
    )
    assert [load_config(f"{file}{end}", []).seed for end in ("", ":abc", ":a=b:c.json")] == [1, 3, 10]
    with pytest.raises(InputError, match=r"smoke.py.*takes 0 positional arguments"):
        load_config("smoke:large", [])


def test_prepare_uses_every_bundled_clip(tmp_path):
    cli.main(
        ["prepare", "--config=demo_gpu", f"--videos={BUNDLED_CLIPS}", "--config.data.zoom", "1", "--out", str(tmp_path)]
    )
    assert [json.loads(line)["status"] for line in (tmp_path / "manifest.jsonl").read_text().splitlines()] == [
        "used"
    ] * 6


@pytest.mark.parametrize(("name", "billions"), [("dsv_0_8b", 0.8), ("dsv_2_7b", 2.7), ("dsv_30b", 30)])
def test_dsvs_models_have_the_size_that_they_are_named_for(name, billions):
    model = load_config(name, []).model
    block = nnx.state(nnx.eval_shape(lambda: Block(model, nnx.Rngs(0))))
    assert model.layers * sum(x.size for x in jax.tree.leaves(block)) / 1e9 == pytest.approx(billions, rel=0.02)


def test_help_lists_a_commands_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["sample", "--help"])
    shown = capsys.readouterr().out
    assert shown.startswith("sparsereel sample --workdir=DIR") and "sparsereel.experiments" not in shown
    assert "--prompt: Says what the video should show" in shown and "--[no]overwrite" in shown


def test_the_users_own_xla_settings_win(monkeypatch):
    xla_flags = "--xla_gpu_enable_triton_gemm=true --xla_gpu_enable_latency_hiding_scheduler=false"
    own = {"XLA_FLAGS": xla_flags, "JAX_COMPILATION_CACHE_DIR": "/mine"}
    monkeypatch.setattr(os, "environ", dict(own))
    configure_xla()
    assert own.items() < os.environ.items()


def test_the_command_sets_up_xla_before_jax_is_imported():
    program = "import sys, sparsereel.experiments.cli; assert 'jax' not in sys.modules; sparsereel.data.read_clip"
    subprocess.run([sys.executable, "-c", program], check=True)

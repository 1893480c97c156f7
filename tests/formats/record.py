"""JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=2 python -m tests.formats.record

Stores a prepared folder and a run of each kind in the current formats, with what the run did next, and the files that
are made from a run. It replaces none: every later release must open these as they are.
"""

import contextlib
import hashlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from sparsereel.analysis import profile, read_metrics, trace
from sparsereel.config.pretrained import with_pretrained
from sparsereel.data import prepare
from sparsereel.data.prepared import index
from sparsereel.runs.checkpoints import folder as checkpoint_folder
from sparsereel.runs.checkpoints.arrays import Checkpoint
from sparsereel.runs.exports import weights_file
from sparsereel.sparsity import predictor_file
from sparsereel.training import export, train
from tests.faults.runs import config
from tests.wan.setups import stand_in_encoders, wan_config, write_moving_clip, write_pipeline

ARCHIVES = Path(__file__).parent
NEXT_STEP = ("loss", "grad_norm", "density", "predictor_loss", "validation_loss")
_FORMATS = {"checkpoint": checkpoint_folder, "clips": index, "weights": weights_file}
_FORMATS |= {"predictor": predictor_file, "trace": trace}
VERSIONS = "_".join(f"{name}{module.FORMAT_VERSION}" for name, module in _FORMATS.items())


def digest(tree):
    """Of the values alone, so that a migration may rename them."""
    leaves = sorted(np.asarray(leaf, np.float64).tobytes() for leaf in jax.tree.leaves(tree))
    return hashlib.sha256(b"".join(leaves)).hexdigest()


def learned(run):
    checkpoint = Checkpoint.newest(Path(run) / "checkpoints", with_moments=True)
    return [checkpoint.read([part]) for part in ("model", "predictors", "sparsity")], checkpoint.metadata.get(
        "measured"
    )


def _pixels():
    small = {"model__heads": 2, "model__head_dim": 8, "model__ffn_dim": 16, "model__vocabulary": 32, "steps": 4}
    small["sparsity__tile_stretches"] = (16,)
    return config(
        **small, mesh__context=2, parallel__strategy="sequence", data__zoom=1, sparsity__dropped_keys="pooled"
    )


def _lora():
    write_pipeline(Path("pipeline"))
    return with_pretrained(wan_config(Path(), steps=3, validation__every=1, data__validation_share=0.1))


def _few_step():
    """What an objective owns is stored too: its heads, their moments, its trajectories and the teacher's weights."""
    teacher = _pixels().changed({"mesh.context": 1, "parallel.strategy": "auto", "data.videos": "clips"})
    train(teacher.changed({"validation.sample_every": 0}), "teacher")
    student = {"model.init_from": "teacher", "objective.kind": "few_step", "steps": 3, "validation.every": 1}
    return with_pretrained(teacher.changed(student))


KINDS = {"pixels": _pixels, "lora": _lora, "few_step": _few_step}


def _exported():
    export("run", "exports/run.safetensors", format="weights")
    profile("run", noise_levels=[0.5], clips=1).save("exports/trace")
    stored = {name: safetensors.numpy.load_file(f"exports/run{name}.safetensors") for name in ("", ".predictor")}
    predictors = [*stored[".predictor"]["query"], *stored[".predictor"]["key"]]
    return {"weights": digest(stored[""]), "predictors": digest(predictors)}


def _anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def _record(make_config, archive):
    for name in ("kite", "boat", "fox"):
        write_moving_clip(Path("clips") / f"{name}.mp4", 10, 48, 72)
    run = make_config().changed({"data.videos": "prepared", "checkpoint.keep": 1, "validation.sample_every": 0})
    prepare("clips", "prepared", run.encoded_data)
    train(run, "run")
    shutil.rmtree("run/tensorboard")
    train(run.changed({"steps": run.steps + 1}), further := shutil.copytree("run", "further"))
    expected = {"digest": digest(learned("run")), "next": {key: read_metrics(further)[-1][key] for key in NEXT_STEP}}
    names = ["prepared", "run", "expected.json"]
    if not run.objective.few_steps:  # A file of weights cannot hold its noise levels.
        expected |= _exported()
        names.append("exports")
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "x:xz") as file:
        for name in names:
            file.add(name, filter=_anonymous)


if __name__ == "__main__":
    for kind, make_config in KINDS.items():
        name = f"{kind}_{VERSIONS}.tar.xz"
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.contextmanager(stand_in_encoders)(),
        ):
            if not (ARCHIVES / name).exists():
                _record(make_config, ARCHIVES / name)

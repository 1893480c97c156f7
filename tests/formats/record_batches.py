"""python -m tests.formats.record_batches

Stores raw clips and their prepared folders, with the fingerprints and batches that this version gives for them. It
replaces no archive: a run resumes on the same data only while every later version gives these too.
"""

import contextlib
import dataclasses
import json
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from sparsereel.data import DataConfig, prepare
from sparsereel.data.batches import Dataset
from sparsereel.data.prepared import index
from sparsereel.data.prepared.preparation import load_clips
from tests.data.footage import combed, encode, write_animated_png
from tests.wan.setups import stand_in_encoders, write_mixed_clips, write_pipeline

BATCHES = Path(__file__).with_name("batches")
_SHARED = {"height": 16, "width": 16, "batch_size": 2, "validation_share": 0.25}
CONFIGS = {
    "pixels": DataConfig(frames=4, **_SHARED),
    "latents": DataConfig(frames=9, frame_buckets=(5,), vae="pipeline", text_encoder="pipeline", **_SHARED),
}


def what_a_run_sees(config):
    """Returns the fingerprint, and the arrays of some training and validation batches."""
    dataset = Dataset(load_clips(config), config, 6, 0 if config.vae else 99)
    batches = [dataset.training_batch(3, step) for step in range(1, 17)]
    batches += [dataset.validation_batch(range(first, first + 2)) for first in (0, 2, 4)]
    return dataset.fingerprint(), [array for batch in batches for array in jax.tree.leaves(batch)]


def _write_clips(folder):
    """Plain clips, and those whose reading has differed between versions."""
    write_mixed_clips(folder)
    encode(folder / "interlaced.mp4", combed(12), codec="libx264", layout="yuv420p", options={"x264-params": "tff=1"})
    encode(folder / "gap.mkv", combed(8), times=[*range(4), *range(200, 204)])
    write_animated_png(folder / "long_header.png", combed(6), 10_000)
    Image.fromarray(combed(1)[0]).save(folder / "jpeg.tif", compression="jpeg")
    for name in ("interlaced", "gap", "long_header", "jpeg"):
        (folder / f"{name}.txt").write_text(name)


def _record(archive):
    _write_clips(Path("clips"))
    write_pipeline(Path("pipeline"))
    fingerprints = {}
    for kind, config in CONFIGS.items():
        prepare("clips", kind, config)
        fingerprints[kind], arrays = what_a_run_sees(dataclasses.replace(config, videos="clips"))
        np.savez(f"{kind}.npz", *arrays)
    Path("fingerprints.json").write_text(json.dumps(fingerprints))
    with tarfile.open(archive, "x:xz") as file:
        for name in ("clips", "fingerprints.json", *CONFIGS, *(f"{kind}.npz" for kind in CONFIGS)):
            file.add(name, filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.contextmanager(stand_in_encoders)(),
    ):
        _record(BATCHES / f"clips{index.FORMAT_VERSION}.tar.xz")

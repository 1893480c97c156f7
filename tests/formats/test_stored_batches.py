"""Raw and prepared folders give the fingerprints and batches that they gave under every earlier format."""

import dataclasses
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from sparsereel.data import prepare
from sparsereel.data.prepared import index
from sparsereel.data.prepared.preparation import load_clips
from sparsereel.errors import InputError
from tests.formats.record_batches import BATCHES, CONFIGS, what_a_run_sees
from tests.wan.setups import stand_in_encoders, write_pipeline

requests = pytest.fixture(stand_in_encoders)
AS_FORMAT = {1: {"windows": "first", "deinterlace": False, "version": 1}, 2: {"version": 2}}


@pytest.fixture
def unpack(tmp_path, monkeypatch, requests):
    monkeypatch.chdir(tmp_path)
    write_pipeline(Path("pipeline"))

    def unpack(version):
        with tarfile.open(BATCHES / f"clips{version}.tar.xz") as file:
            file.extractall(filter="data")

    return unpack


def assert_as_stored(kind, **changes):
    fingerprint, arrays = what_a_run_sees(dataclasses.replace(CONFIGS[kind], **changes))
    assert fingerprint == json.loads(Path("fingerprints.json").read_text())[kind]
    with np.load(f"{kind}.npz") as stored:
        for found, expected in zip(arrays, stored.values(), strict=True):
            # The stand-in VAE's product may round differently on another machine.
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5, strict=True)


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("version", range(1, index.FORMAT_VERSION + 1))
def test_raw_and_prepared_folders_give_what_they_gave(unpack, caplog, version, kind):
    unpack(version)
    assert_as_stored(kind, videos="clips", **AS_FORMAT[version])
    assert_as_stored(kind, videos=kind, **AS_FORMAT[version])
    assert "only the first window" not in caplog.text
    assert_as_stored(kind, videos=kind)
    assert ("only the first window" in caplog.text) == ((version, kind) == (1, "latents"))


def test_preparing_a_format_1_folder_again_encodes_nothing_that_it_has(unpack, requests):
    unpack(1)
    prepare("clips", "latents", dataclasses.replace(CONFIGS["latents"], **AS_FORMAT[1]))
    assert not requests and index.read_stored(Path("latents")).version == index.FORMAT_VERSION
    assert_as_stored("latents", videos="latents", **AS_FORMAT[1])


@pytest.mark.parametrize(
    ("kind", "field", "span", "filler"),
    [
        ("pixels", "array", slice(128, None), b"\0"),
        ("latents", "array", slice(128, None), b"\0"),
        ("latents", "array", slice(256, 768), b"\0"),
        ("latents", "array", slice(256, 260), b"\xff"),
        ("latents", "text", slice(128, None), b"\0"),
    ],
)
def test_damage_is_caught_and_repaired_in_format_1_too(unpack, kind, field, span, filler):
    unpack(1)
    config = dataclasses.replace(CONFIGS[kind], videos=kind, **AS_FORMAT[1])
    array = getattr(next(clip for clip in load_clips(config).clips if clip.path == "wide.mp4"), field)
    content = bytearray(array.read_bytes())
    content[span] = filler * len(content[span])
    array.write_bytes(content)
    with pytest.raises(InputError, match=r"wide\.mp4, is damaged"):
        load_clips(config)
    prepare("clips", kind, config)
    assert_as_stored(kind, videos=kind, **AS_FORMAT[1])

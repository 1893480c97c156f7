"""Image files that FFmpeg alone would misread or refuse."""

import os

import numpy as np
import pytest
from PIL import Image

from sparsereel.data import DataConfig, read_clip
from sparsereel.data.video.media_files import is_still
from sparsereel.data.video.reader import survey
from sparsereel.data.video.reading import Reading
from sparsereel.data.video.unusable import UnusableClipError
from sparsereel.errors import InputError
from tests import FIXTURES
from tests.data.footage import write_animated_png
from tests.data.test_footage import marked, numbered, numbers, picture


@pytest.mark.parametrize(("size", "compressed"), [(10_000, False), (3 << 20, False), (3 << 20, True)])
def test_a_png_is_animated_or_still_however_long_its_header(tmp_path, size, compressed):
    path = write_animated_png(tmp_path / "50%d.png", numbered(6), size, compressed=compressed)
    assert not is_still(path) and numbers(path, 10) == list(range(6))
    path = write_animated_png(tmp_path / "still.png", numbered(6)[5:], size, compressed=compressed)
    assert is_still(path) and numbers(path, 10) == [5]


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("RGB", "jpeg"), ("YCbCr", "jpeg"), ("L", "jpeg"), ("CMYK", "jpeg"), ("RGB", "zstd"), ("RGBA", "tiff_lzw")],
)
def test_a_tiff_is_read_whatever_its_compression(tmp_path, mode, compression):
    image = Image.fromarray(marked()).convert(mode)
    image.save(tmp_path / "a.TIF", compression=compression)
    assert np.abs(picture(tmp_path / "a.TIF") - np.asarray(image.convert("RGB"))).mean() < 2


def test_a_jpeg_tiff_is_turned_upright(tmp_path):
    Image.fromarray(marked()).save(tmp_path / "a.tiff", compression="jpeg", tiffinfo={274: 6})
    assert np.abs(picture(tmp_path / "a.tiff") - np.rot90(marked(), -1)).mean() < 2


def test_a_deep_tiff_is_scaled_and_not_clipped(tmp_path):
    ramp = np.tile(np.arange(256, dtype=np.uint16), (16, 1))
    Image.fromarray(ramp * 257).save(tmp_path / "a.tif", compression="zstd")
    np.testing.assert_allclose(picture(tmp_path / "a.tif")[..., 0], ramp, atol=1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compression", ["jpeg", "raw"])
def test_a_tiff_cut_short_is_damaged(tmp_path, compression):
    Image.fromarray(marked()).save(path := tmp_path / "a.tif", compression=compression)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UnusableClipError, match="damaged"):
        picture(path)


def test_an_avif_still_is_read_upright_but_not_for_a_run_that_began_without_it():
    folder = FIXTURES / "reported" / "image_avif"
    (found,) = read_clip(folder / "start.avif", frames=1, fps=1, height=48, width=64)
    assert abs(found - np.asarray(Image.open(folder / "shown.png").convert("RGB"), int)).mean() < 3
    with pytest.raises(InputError, match="not read when this run began"):
        survey(folder / "start.avif", 1, reading=Reading.of(DataConfig(version=2)))

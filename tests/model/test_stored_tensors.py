import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from sparsereel.errors import InputError
from sparsereel.stored_tensors import list_tensors

TENSORS = {"b": np.arange(6, dtype=ml_dtypes.bfloat16).reshape(2, 3), "a": np.arange(5.0), "empty": np.ones((0, 2))}
DAMAGE = {
    "a short tensor": lambda content: content[:-1],
    "a short header": lambda content: content[:20],
    "trailing bytes": lambda content: content + b"\n",
    "an empty file": lambda content: b"",
    "an LFS pointer": lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
}


@pytest.fixture
def file(tmp_path):
    save_file(TENSORS, tmp_path / "a.safetensors", {"format": "pt"})
    return tmp_path / "a.safetensors"


def test_each_tensor_is_read_from_its_place(file):
    found = {tensor.name: tensor.read() for tensor in list_tensors([file])}
    np.testing.assert_equal(found, {name: tensor.astype(np.float32) for name, tensor in TENSORS.items()})


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_file_that_is_not_whole_is_refused(file, kind):
    file.write_bytes(DAMAGE[kind](file.read_bytes()))
    with pytest.raises(InputError, match=r"a.safetensors cannot be read as safetensors.*cut short.*git lfs pull"):
        list_tensors([file])

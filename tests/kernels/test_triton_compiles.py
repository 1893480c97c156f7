"""The Triton kernels compile for the cards that they are meant for, and fit their shared memory."""

import json
import os
import subprocess
import sys

import pytest

SHARED_MEMORY = {8.0: 163 * 1024, 8.9: 99 * 1024}  # that one program may have: A100, and L40S or RTX 4090
PROGRAM = """
import json, sys
from tests.kernels.attention_cases import differentiate, make_problem
from tests.kernels.triton_stand_ins import compiled_for
capability, dim, granule = json.loads(sys.argv[1])
with compiled_for(capability) as kernels:
    differentiate.trace(make_problem(1000, heads=2, dim=dim, granule=granule), "triton", granule)
print(json.dumps({kernel.name: kernel.metadata.shared for kernel in kernels if kernel.asm["cubin"]}))
"""


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("dim", "granule"),
    [(128, 128), *(pytest.param(*case, marks=pytest.mark.slow) for case in ((64, 8), (96, 16), (256, 128), (256, 8)))],
)
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
def test_compiles_within_shared_memory(capability, dim, granule, tmp_path):
    # Triton chooses between interpreting and compiling when it is imported, so this takes a process of its own.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", PROGRAM, json.dumps([capability, dim, granule])]
    shared = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert set(shared) == {"forward", "query_gradients", "key_gradients"}
    assert max(shared.values()) <= SHARED_MEMORY[capability]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
def test_the_backend_leaves_tritons_cache_setting_alone(tmp_path):
    program = "import os, pallas_kernels.sparse_attention.api as a; a._triton(); print(os.environ['TRITON_CACHE_DIR'])"
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == f"{tmp_path}\n"

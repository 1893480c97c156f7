"""The Triton kernels compile for the cards that they are meant for, and work with the installed jax-triton."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

SHARED_MEMORY = {8.0: 163 * 1024, 8.9: 99 * 1024}  # that one program may have: A100, and L40S or RTX 4090
COMPILE = """
import json, sys
from tests.kernels.attention_cases import differentiate, make_problem
from tests.kernels.triton_stand_ins import compiled_for
capability, dim, granule = json.loads(sys.argv[1])
with compiled_for(capability) as kernels:
    differentiate.trace(make_problem(1000, heads=2, dim=dim, granule=granule), "triton", granule)
print(json.dumps({kernel.name: kernel.metadata.shared for kernel in kernels if kernel.asm["cubin"]}))
"""
TRACE_UNDER_REMAT = """
import json, os, jax
from pallas_kernels import ATTENTION_RESIDUALS, backends, block_sparse_attention
from tests.kernels.attention_cases import make_problem
backends.compute_capability = lambda: 8.0
q, k, v, _, _, indices, counts, _ = make_problem(256)
loss = jax.checkpoint(
    lambda *qkv: block_sparse_attention(*qkv, indices, counts, backend="triton").astype("float32").sum(),
    policy=jax.checkpoint_policies.save_only_these_names(ATTENTION_RESIDUALS),
)
program = jax.make_jaxpr(jax.value_and_grad(loss, (0, 1, 2)))(q, k, v)
print(json.dumps([str(program).count("= triton_kernel_call["), os.environ.get("TRITON_CACHE_DIR")]))
"""


def run(program, cache, *arguments):
    """In a process of its own, since Triton chooses between interpreting and compiling when it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output([sys.executable, "-c", program, json.dumps(arguments)], env=environment))


@pytest.mark.parametrize(
    "capability", [pytest.param(card, marks=() if card == 8.9 else pytest.mark.slow) for card in SHARED_MEMORY]
)
@pytest.mark.parametrize(
    ("dim", "granule"),
    [(128, 128), *(pytest.param(*case, marks=pytest.mark.slow) for case in ((64, 8), (96, 16), (256, 128), (256, 8)))],
)
def test_compiles_within_shared_memory(capability, dim, granule, tmp_path):
    shared = run(COMPILE, tmp_path, capability, dim, granule)
    assert set(shared) == {"forward", "query_gradients", "key_gradients"}
    assert max(shared.values()) <= SHARED_MEMORY[capability]


def test_jax_triton_runs_each_kernel_once_and_leaves_the_cache_setting_alone(tmp_path):
    assert run(TRACE_UNDER_REMAT, tmp_path) == [3, str(tmp_path)]

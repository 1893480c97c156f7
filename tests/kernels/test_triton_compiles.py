"""The Triton kernels compile for the cards that they are meant for, and work with the installed jax-triton."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

SHARED_MEMORY = {8.0: 163 * 1024, 8.9: 99 * 1024}  # that one program may have: A100, and L40S or RTX 4090
COMPILE = """
import json, os, sys
os.environ["TRITON_DEFAULT_FP_FUSION"] = "0"  # as from Triton 3.10
from tests.kernels.attention_cases import differentiate, make_problem
from tests.kernels.triton_without_gpu import compiled_for
capability, dim, granule = json.loads(sys.argv[1])
with compiled_for(capability) as kernels:
    differentiate.lower(make_problem(1000, heads=2, dim=dim, granule=granule), "triton", granule, False, None, "pooled")
assert all(kernel.metadata.enable_fp_fusion for kernel in kernels)
largest_last = sorted(kernels, key=lambda kernel: kernel.metadata.shared)
print(json.dumps({kernel.name: kernel.metadata.shared for kernel in largest_last if kernel.asm["cubin"]}))
"""
LOWER_UNDER_REMAT = """
import json, os, sys, jax
from jax.interpreters import mlir, partial_eval
from pallas_kernels import ATTENTION_RESIDUALS, backends, block_sparse_attention
from tests.kernels.attention_cases import make_problem
(jax_triton_comes_first,) = json.loads(sys.argv[1])
if jax_triton_comes_first:
    import jax_triton
environment, rules = dict(os.environ), dict(partial_eval.dce_rules)

backends.compute_capability = lambda: 8.0
q, k, v, _, _, indices, counts, _ = make_problem(256)
loss = jax.checkpoint(
    lambda *qkv: block_sparse_attention(*qkv, indices, counts, backend="triton").astype("float32").sum(),
    policy=jax.checkpoint_policies.save_only_these_names(ATTENTION_RESIDUALS),
)
step = jax.value_and_grad(loss, (0, 1, 2))
traced = [jax.jit(step).trace(q, k, v), jax.jit(jax.vmap(step, (0, None, None))).trace(q[None].repeat(2, 0), k, v)]

# jax-triton's own lowering needs a GPU, so a custom call of the same types takes its place.
from jax_triton.triton_lib import triton_kernel_call_p
mlir.register_lowering(
    triton_kernel_call_p, lambda context, *inputs, **_: jax.ffi.ffi_lowering("kernel")(context, *inputs), "cuda"
)
texts = [program.lower(lowering_platforms=("cuda",)).as_text() for program in traced]
zeros = lambda *_, out_shapes, **__: [jax.numpy.zeros(x.shape, x.dtype) for x in out_shapes]
mlir.register_lowering(triton_kernel_call_p, mlir.lower_fun(zeros, multiple_results=True), "cpu")
with jax.disable_jit():
    eager = block_sparse_attention(q, k, v, indices, counts, backend="triton")
print(json.dumps({
    "traced": [str(program.jaxpr).count("= triton_launch[") for program in traced],
    "lowered": [text.count("custom_call @kernel") for text in texts],
    "runs without jit": eager.shape == q.shape,
    "same environment": os.environ == environment,
    "same rules": rules.items() <= partial_eval.dce_rules.items(),
}))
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


@pytest.mark.parametrize("jax_triton_comes_first", [True, False])
def test_each_kernel_runs_once_under_remat_and_the_process_is_left_alone(jax_triton_comes_first, tmp_path):
    report = run(LOWER_UNDER_REMAT, tmp_path, jax_triton_comes_first)
    assert report == {
        "traced": [3, 3],
        "lowered": [3, 3],
        "runs without jit": True,
        "same environment": True,
        "same rules": True,
    }

"""Launches the Triton kernels, for NVIDIA GPUs other than Hopper. They sum in a fixed order, so results repeat."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax_triton
from jax.extend.core import Primitive
from jax.interpreters import mlir

from pallas_kernels import backends
from pallas_kernels.shapes import Array, Float
from pallas_kernels.sparse_attention import triton_kernels
from pallas_kernels.sparse_attention.backward_inputs import BackwardInputs, Gradients
from pallas_kernels.sparse_attention.pooled_keys import PooledCopies, PooledKeys
from pallas_kernels.sparse_attention.readers import Readers, find_readers, make_schedule
from pallas_kernels.sparse_attention.selection import Selection, count_full_slots
from pallas_kernels.tiles import TILE, count_runs

_OUTPUTS = "out_type" if jax_triton.__version_info__ >= (0, 4, 1) else "out_shape"
# Triton may write newer PTX than JAX's assembler reads. This is CUDA 12.9's; jax-triton 0.3 cannot ask for it.
# From 3.10 it fuses multiplications into additions only if asked, which jax-triton 0.3 does by itself.
_COMPILER = {"ptx_version": 88, "enable_fp_fusion": True}
_OPTIONS = {"backend_options": _COMPILER} if jax_triton.__version_info__ >= (0, 4) else {}


class _Blocks(NamedTuple):
    rows: int  # the tokens that a program owns: queries, or keys for dK and dV
    step: int  # the tokens of the other kind that it takes at a time
    warps: int
    stages: int


class _Tuning(NamedTuple):
    forward: _Blocks
    dq: _Blocks
    dkv: _Blocks


class _KeyLists(NamedTuple):
    selection: Selection
    granule: int
    pooled: PooledKeys | None


# The keys are padded head sizes. These blocks fit the 99 KB of shared memory that any card from Ampere on gives.
_COMPACT = {
    64: _Tuning(_Blocks(128, 64, 4, 3), _Blocks(128, 64, 8, 3), _Blocks(128, 32, 8, 3)),
    128: _Tuning(_Blocks(128, 64, 8, 3), _Blocks(128, 32, 8, 2), _Blocks(64, 32, 4, 3)),
    256: _Tuning(_Blocks(64, 32, 4, 2), _Blocks(32, 32, 4, 2), _Blocks(32, 32, 8, 2)),
}
_HOPPER = _COMPACT | {128: _Tuning(_Blocks(128, 128, 8, 3), _Blocks(64, 64, 4, 2), _Blocks(64, 64, 4, 2))}


def forward(
    q: Float[Array, "B N H D"],
    k: Float[Array, "B M H D"],
    v: Float[Array, "B M H D"],
    selection: Selection,
    pooled: PooledKeys | None,
    granule: int,
    temperature: float,
) -> tuple[Float[Array, "B N H D"], Float[Array, "B H N"]]:
    batch, queries, heads, _ = q.shape
    padded = jax.ShapeDtypeStruct((batch, heads, count_runs(queries) * TILE), jnp.float32)
    lists = _KeyLists(selection, granule, None if pooled is None else pooled.for_gpu(temperature))
    out, lse = _walk_keys(triton_kernels.forward, _tuning(q).forward, (q, k, v), lists, temperature, (q, padded))
    return out, lse[..., :queries]


def backward(
    inputs: BackwardInputs, selection: Selection, pooled: PooledKeys | None, granule: int, temperature: float
) -> Gradients:
    inputs, padded = inputs.for_gpu(), None if pooled is None else pooled.for_gpu(temperature)
    lists, blocks = _KeyLists(selection, granule, padded), _tuning(inputs.q).dq
    (dq,) = _walk_keys(triton_kernels.query_gradients, blocks, inputs, lists, temperature, (inputs.q,))
    dk, dv = _key_gradients(inputs, find_readers(selection, inputs.k.shape[1], granule), temperature)
    if pooled is None or padded is None:
        return Gradients(dq, dk, dv)
    copies = PooledCopies.of(padded)
    by_copy = _key_gradients(inputs._replace(k=copies.k, v=copies.v), copies.readers, temperature, padded.bias)
    return Gradients(dq, dk, dv, tuple(copies.summed(x, pooled.k.shape[1]) for x in by_copy))


def _key_gradients(
    inputs: BackwardInputs, readers: Readers, temperature: float, bias: Array | None = None
) -> list[Float[Array, "B M H D"]]:
    """Returns dK and dV. With a `bias`, the keys are `PooledCopies`."""
    tiles, counts, granule_bits, key_bits = readers
    # A kernel's arguments cannot be None, so `counts` takes the place of the arrays that it does not read.
    lists = (counts if x is None else x for x in (granule_bits, key_bits, make_schedule(counts).order, bias))
    return _launch(
        triton_kernels.key_gradients,
        _tuning(inputs.q).dkv,
        counts.size,
        (*inputs, tiles, counts, *lists),
        (inputs.k, inputs.v),
        SCALE=1 / temperature,
        FINE=granule_bits is not None,
        PADDED=key_bits is not None,
        POOLED=0 if bias is None else bias.shape[-1],
    )


def _padded_head(q: Array) -> int:
    """Returns the head size that the kernels compute with, which is a power of two from 64 up."""
    return max(64, 1 << (q.shape[-1] - 1).bit_length())


def _tuning(q: Array) -> _Tuning:
    return (_HOPPER if backends.compute_capability() == 9 else _COMPACT)[_padded_head(q)]


def _walk_keys(
    kernel: Any,
    blocks: _Blocks,
    tensors: tuple[Array, ...],
    key_lists: _KeyLists,
    temperature: float,
    like: tuple[Any, ...],
) -> list[Array]:
    """Runs a kernel that walks each query tile's list, which is the forward or the dQ kernel."""
    selection, granule, pooled = key_lists
    indices, counts, key_counts = selection
    lists = indices, counts, count_full_slots(selection, granule), counts if key_counts is None else key_counts
    constants = {"SLOTS": indices.shape[-1], "GRANULE": granule, "PADDED": key_counts is not None}
    constants["POOLED"] = 0 if pooled is None else pooled.k.shape[1]
    arrays = *tensors, *lists, *((counts,) * 3 if pooled is None else pooled)
    return _launch(kernel, blocks, counts.size, arrays, like, SCALE=1 / temperature, **constants)


def _launch(
    kernel: Any, blocks: _Blocks, tiles: int, inputs: tuple[Array, ...], like: tuple[Any, ...], **constants: float
) -> list[Array]:
    """Runs a kernel over `tiles` tiles of tokens, and returns outputs with the shapes and types of `like`."""
    q, k, *_ = inputs

    def call(*arrays: Array) -> list[Array]:
        return jax_triton.triton_call(
            *arrays,
            kernel=kernel,
            **{_OUTPUTS: [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]},
            grid=tiles * TILE // blocks.rows,
            num_warps=blocks.warps,
            num_stages=blocks.stages,
            QUERIES=q.shape[1],
            KEYS=k.shape[1],
            HEADS=q.shape[2],
            DIM=q.shape[3],
            WIDTH=_padded_head(q),
            ROWS=blocks.rows,
            STEP=blocks.step,
            **constants,
            **_OPTIONS,
        )

    outputs = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in like)
    return _triton_launch.bind(*inputs, call=call, outputs=outputs)


def _launch_eagerly(*inputs: Array, **parameters: Any) -> list[Array]:
    """Compiles and runs one launch, which `jax.disable_jit` would otherwise leave uncompiled."""
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_triton_launch.bind, **parameters))(*inputs)


# jax-triton's own rule for dead code keeps a kernel whose outputs are unused, so `jax.checkpoint` would run the forward
# kernel twice, and in jax-triton 0.4 that rule crashes jax 0.12. This primitive has JAX's default rule, and becomes
# jax-triton's only as it is lowered, when dead code has already gone.
_triton_launch = Primitive("triton_launch")
_triton_launch.multiple_results = True
_triton_launch.def_impl(_launch_eagerly)
_triton_launch.def_abstract_eval(lambda *_, call, outputs: outputs)
mlir.register_lowering(
    _triton_launch, mlir.lower_fun(lambda *inputs, call, outputs: call(*inputs), multiple_results=True)
)

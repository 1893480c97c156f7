"""`sparsereel.torch.sparse_attention`, against PyTorch's own attention and against the same call from JAX."""

import functools
import importlib
import os

import numpy as np
import pytest

from sparsereel import sparsity
from sparsereel.errors import InputError

torch = pytest.importorskip("torch")
ours = importlib.import_module("sparsereel.torch")
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE, CLOSE = ("cuda", torch.bfloat16, 1e-2) if ON_GPU else ("cpu", torch.float32, 1e-5)
GRID, TOKENS = (3, 11, 13), 3 * 11 * 13 + 7
PATTERN = sparsity.LayerPattern((1, 1 / 16, 4, 16), (0.25, 0.5, 1, 0.5), (0, 1, 0.5, -0.5))
MASK = (torch.arange(7) < torch.tensor([[3], [7]])).to(DEVICE)
sparse = functools.partial(ours.sparse_attention, grid=GRID, pattern=PATTERN, global_tokens=(0, 7), global_mask=MASK)


def inputs():
    torch.manual_seed(0)
    return [torch.randn(2, TOKENS, heads, 64, device=DEVICE, dtype=DTYPE, requires_grad=True) for heads in (4, 2, 2)]


def with_gradients(attend):
    out = attend(*(tensors := inputs()))
    return out, *torch.autograd.grad(out, tensors, torch.randn(out.shape, device=DEVICE, dtype=out.dtype))


def assert_all_close(got, want, tolerance=CLOSE):
    for a, b in zip(got, want, strict=True):
        assert a.shape == b.shape and (a.float() - b.float()).norm() <= tolerance * b.float().norm()


def test_at_density_1_it_is_pytorchs_attention_in_values_and_gradients():
    def dense(*tensors):
        mask = torch.nn.functional.pad(MASK, (TOKENS - 7, 0), value=True)[:, None, None]
        by_head = (x.transpose(1, 2) for x in tensors)
        out = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, scale=0.2, enable_gqa=True)
        return out.transpose(1, 2)

    full = functools.partial(sparse, pattern=None, density=1, scale=0.2)
    assert_all_close(with_gradients(full), with_gradients(dense))


def test_it_is_the_same_call_as_in_jax_and_leaves_the_environment_alone():
    before = dict(os.environ)
    with torch.no_grad():
        got = sparse(*inputs())
    assert dict(os.environ) == before
    arrays = (x.detach().float().cpu().numpy().astype(str(DTYPE)[6:]) for x in inputs())
    want = sparsity.sparse_attention(*arrays, **sparse.keywords | {"global_mask": MASK.cpu().numpy()})
    assert_all_close([got.cpu()], [torch.tensor(np.float32(want))])


@pytest.mark.parametrize(
    "reads", [{}, {"pattern": None, "density": 0.5, "global_mask": None}], ids=["pattern", "plain"]
)
@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "compile"])
def test_checkpointing_and_compiling_change_nothing(way, reads):
    def attend(q, k, v):
        return 2 * sparse(q, k, v, **reads)

    def gradients(function):
        function(*(tensors := inputs())).float().square().sum().backward()
        return [x.grad for x in tensors]

    checkpointed = functools.partial(torch.utils.checkpoint.checkpoint, attend, use_reentrant=way == "reentrant")
    compiled = torch.compile(attend, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    assert_all_close(gradients(compiled if way == "compile" else checkpointed), gradients(attend))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_it_follows_whichever_stream_is_current():
    want, results = with_gradients(sparse), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # so that inputs that were read too soon would not be there yet
            results.append(with_gradients(sparse))
    torch.cuda.synchronize()
    for got in results:
        assert_all_close(got, want)


def test_calibrating_gives_a_pattern_within_the_density():
    assert ours.calibrate(*inputs(), grid=GRID, density=0.5, global_tokens=7).density <= 0.5


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match="make 403 tokens, and q has 436"):
        sparse(*inputs(), grid=(3, 11, 12))
    with pytest.raises(InputError, match="not float64"):
        sparse(*(x.double() for x in inputs()))

"""Chooses the kernels that a config's attention will run on, before anything is compiled."""

import math
from typing import NamedTuple

import jax

from pallas_kernels import BackendError, fp8
from pallas_kernels.dense import dense_backend
from pallas_kernels.tiles import count_runs
from sparsereel.attention import AttentionKind
from sparsereel.config.run import RunConfig
from sparsereel.errors import InputError
from sparsereel.sparsity.attention import sparse_backend
from sparsereel.sparsity.dispatcher import Dispatcher


class Backends(NamedTuple):
    """Names the backend of each operator, and holds the dispatcher that knows their speeds."""

    sparse: str
    dense: str
    of_kinds: dict[AttentionKind, str]
    dispatcher: Dispatcher

    def __str__(self) -> str:
        kinds = {type(kind).__name__: backend for kind, backend in self.of_kinds.items()} | {"Dense": self.dense}
        listed = ", ".join(f"{name} attention on {backend}" for name, backend in kinds.items())
        return f"backends on {jax.local_devices()[0].device_kind}: {listed}"


def choose_backends(config: RunConfig, samples: int) -> Backends:
    """Returns the backends for so many samples on a device, and raises if the config names one that cannot run."""
    config.check_attention()
    model, sparsity, tokens = config.model, config.sparsity, math.prod(config.grid)
    if model.fp8 and (reason := fp8.unsupported_device_reason()):
        raise InputError(f"model.fp8 cannot run here: {reason}")
    # A device's share under head-wise parallelism. Under other splits the operators check their own sizes.
    heads = count_runs(model.heads, config.mesh.context)
    q = jax.ShapeDtypeStruct((samples, tokens, heads, model.head_dim), model.dtype)
    try:
        most = sparsity.density or 1
        sparse = sparse_backend(config.attention.backend, q, config.selection_rank, sparsity.granule, most)
        of_kinds = {kind: kind.backend(config.attention, q, config.grid) for kind in config.attention_kinds}
    except BackendError as error:
        raise InputError(f"attention.backend: {error}") from error
    dense = dense_backend(model.head_dim, q.dtype)
    return Backends(sparse, dense, of_kinds, Dispatcher.create(sparse, dense, tokens, sparsity))

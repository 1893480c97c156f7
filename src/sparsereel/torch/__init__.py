"""Offers sparse attention to PyTorch models, over the same kernels. Nothing else in sparsereel imports it."""

from sparsereel.torch.models import Handle, sparsify
from sparsereel.torch.operator import calibrate, sparse_attention

__all__ = ["Handle", "calibrate", "sparse_attention", "sparsify"]

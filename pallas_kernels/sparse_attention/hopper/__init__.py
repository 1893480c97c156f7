"""Implements the backend for Hopper GPUs: `forward` and `backward` run the kernels, and the rest are their parts."""

"""Rectified flow: the training objective and the sampler."""

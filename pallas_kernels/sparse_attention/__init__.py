"""Attention over listed runs of keys: one file per backend and direction."""

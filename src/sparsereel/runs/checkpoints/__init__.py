"""Saves and reads checkpoints: their folder, the arrays in each, and the writer that saves them."""

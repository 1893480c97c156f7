"""Wan's frozen VAE and text encoder. They run under torch, in a process of their own."""

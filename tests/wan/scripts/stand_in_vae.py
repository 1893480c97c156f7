"""A VAE that needs only NumPy. Like Wan's, it is causal, and does not encode grey as zeros."""

import numpy as np


def mixing(channels):
    return np.random.default_rng(0).standard_normal((3, channels), np.float32)


def encoded(pixels, channels):
    side = 16 if channels == 48 else 8
    return (pixels[::4, ::side, ::side] + 0.3 + 0.1 * pixels[:1, ::side, ::side]) @ mixing(channels)


def decoded(latents):
    channels = latents.shape[-1]
    side, pixels = 16 if channels == 48 else 8, np.clip(128 + 128 * latents @ mixing(channels).T / channels, 0, 255)
    return pixels.astype(np.uint8).repeat(4, 0)[3:].repeat(side, 1).repeat(side, 2)

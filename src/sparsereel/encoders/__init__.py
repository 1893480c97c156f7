"""Holds Wan's frozen VAE, text encoder and image encoder, as Flax modules on their published weights."""

from sparsereel.encoders.clip import load_image_encoder
from sparsereel.encoders.t5 import load_text_encoder
from sparsereel.encoders.vae import load_vae

__all__ = ["load_image_encoder", "load_text_encoder", "load_vae"]

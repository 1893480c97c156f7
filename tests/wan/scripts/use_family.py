"""python use_family.py PIPELINE [IMAGE [LAST_IMAGE]]: loads a pipeline as a user would, and makes a video."""

import sys

import diffusers
import numpy as np
from PIL import Image


def main(folder, *images):
    kind = diffusers.WanImageToVideoPipeline if "5b" in folder else diffusers.DiffusionPipeline
    given = {name: Image.open(file) for name, file in zip(("image", "last_image"), images, strict=False)}
    pipeline = kind.from_pretrained(folder)
    frames = pipeline(prompt="A kite.", **given, height=32, width=64, num_frames=5, num_inference_steps=6).frames[0]
    assert frames.shape == (5, 32, 64, 3) and np.isfinite(frames).all()


if __name__ == "__main__":
    main(*sys.argv[1:])

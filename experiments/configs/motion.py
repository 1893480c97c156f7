"""sparsereel train --config=motion --workdir=runs/motion

Trains a small model on generated squares that move 5 or 6 tokens a frame, with deformable attention whose offsets come
from block matching. Loading this config writes the clips to the cache, if they are not there.
"""

from ml_collections import ConfigDict

from sparsereel.data import motion
from sparsereel.experiments.configs import default_config
from sparsereel.files import cache_root


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 2000
    config.log_every = 10
    config.data.videos = str(motion.write_motion_set(cache_root() / "moving_squares"))
    config.data.update(frames=motion.FRAMES, height=motion.SIDE, width=motion.SIDE, fps=motion.FPS, zoom=1.0)
    config.model.update(layers=4, heads=2, head_dim=64, ffn_dim=512, patch=(1, motion.TOKEN, motion.TOKEN))
    config.model.update(text_dim=32, text_length=8, vocabulary=512, freq_dim=64, remat="products")
    config.attention.kind = "matched"
    config.optimizer.update(learning_rate=2e-3, decay_steps=2000, ema=0.99)
    config.flow.shift = 1.0  # At higher noise the patterns are lost in every frame, so other frames help little.
    config.validation.sample_every = 2000
    return config

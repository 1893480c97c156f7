"""sparsereel train --config=demo_gpu --workdir=runs/demo_gpu

A 30M model on the bundled clips, at 6,144 tokens, in a few minutes on an H100. Its samples show the clips' scenes.
Add --config.data.videos=DIR to train on your own.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import BUNDLED_CLIPS, default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 5000
    config.log_every = 10
    config.data.update(videos=BUNDLED_CLIPS, frames=16, height=128, width=192, batch_size=6)
    config.model.remat = "products"
    config.optimizer.update(learning_rate=8e-4, decay_steps=5000, ema=0.995)
    return config

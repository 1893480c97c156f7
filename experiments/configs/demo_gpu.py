"""sparsereel train --config=demo_gpu --workdir=runs/demo_gpu

Trains a 38M model on the bundled clips, at 3,840 tokens, in about six minutes on an H200. Its samples show the clips'
scenes. Add --config.data.videos=DIR to train on your own.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import BUNDLED_CLIPS, default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 6000
    config.log_every = 10
    config.data.update(videos=BUNDLED_CLIPS, frames=16, height=96, width=160, batch_size=8)
    config.model.remat = "products"
    # Budgets follow the DSV paper's own rule. The default cap, pooled keys and stretched tiles are for longer videos.
    config.sparsity.update(budget_rule="keys", min_dense_steps=2000, cap_density=1.0, dropped_keys="ignored")
    config.sparsity.tile_stretches = (1,)
    config.optimizer.update(learning_rate=8e-4, decay_steps=6000, ema=0.995)
    config.flow.shift = 6.0  # Pixels are so redundant that a scene's layout is decided at very high noise.
    config.sampler.steps = 50
    config.validation.sample_every = 2000
    return config

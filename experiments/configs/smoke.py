"""sparsereel train --config=smoke --workdir=runs/smoke

Trains for six steps, first with dense attention and then with sparse, in under a minute on two CPU cores. It checks an
installation, and learns nothing.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import BUNDLED_CLIPS, default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 6
    config.data.update(videos=BUNDLED_CLIPS, frames=8, height=32, width=32, batch_size=2)
    config.model.update(layers=4, heads=3, head_dim=16, ffn_dim=96, patch=(1, 4, 4), dtype="float32")
    config.model.update(text_dim=32, text_length=16, vocabulary=512, freq_dim=32)
    config.sparsity.update(density=0.5, switch_step=3, dropped_keys="ignored", tile_stretches=(1,))
    config.predictor.update(rank=8, tiles=2, queries=16)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=2)
    config.sampler.steps = 4
    config.validation.batches = 1
    config.checkpoint.every = 3
    return config

"""sparsereel train --config=demo --workdir=runs/demo

Trains a tiny model on the bundled clips, in a few minutes on two CPU cores. It switches from dense to sparse attention
by itself, and its samples have each clip's colours and little more. `demo_gpu` makes recognisable ones.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import BUNDLED_CLIPS, default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 800
    config.data.update(videos=BUNDLED_CLIPS, frames=8, height=32, width=32, batch_size=2)
    config.model.update(layers=3, heads=2, head_dim=32, ffn_dim=192, patch=(1, 4, 4), dtype="float32")
    config.model.update(text_dim=32, text_length=16, vocabulary=512, freq_dim=64)
    config.sparsity.update(density=0.5, min_dense_steps=300, dropped_keys="ignored", tile_stretches=(1,))
    config.predictor.update(tiles=2, queries=16)
    config.optimizer.update(learning_rate=4e-3, warmup_steps=20, decay_steps=800, ema=0.98)
    config.sampler.steps = 20
    config.validation.update(every=100, batches=8)
    config.checkpoint.every = 200
    return config

"""sparsereel bench step --config=wan_1_3b

This has the shape of Wan 2.1 T2V 1.3B, at 81 frames of 480 x 832, or 32,760 tokens.
With model.pretrained, it fine-tunes every weight.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(frames=0, height=0, width=0, fps=0.0, batch_size=1)  # The size and the rate are the model's own.
    config.model.update(layers=30, heads=12, ffn_dim=8960, channels=16, patch=(1, 2, 2), latent_stride=(4, 8, 8))
    config.model.update(text_dim=4096, text_length=512, vocabulary=0)
    # The budgets are the least that keep the output within this error, and no cap overrules them.
    config.sparsity.update(tolerance=0.03, cap_density=1.0, dropped_keys="first_order")
    config.sparsity.dense_finish = 0.1  # Other tools attend densely, so the weights end their training that way.
    config.optimizer.learning_rate = 2e-5
    config.sampler.update(steps=0, guidance=-1.0, solver="auto")  # Each takes the model's own.
    return config

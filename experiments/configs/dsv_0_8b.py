"""sparsereel bench step --config=dsv_0_8b

This has the layers, heads and head size of the DSV paper's 0.8B model. The feed-forward's width is ours, chosen to
reach that many weights, and the inputs are those of wan_1_3b.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import wan_1_3b


def get_config() -> ConfigDict:
    config = wan_1_3b.get_config()
    config.model.update(layers=28, heads=12, head_dim=96, ffn_dim=7680)
    config.sparsity.update(dropped_keys="ignored", tile_stretches=(1,), tolerance=0.0, dense_finish=0.0)  # the paper's
    return config

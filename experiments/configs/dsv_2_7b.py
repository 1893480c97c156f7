"""sparsereel bench step --config=dsv_2_7b

This is the DSV paper's 2.7B model. As in dsv_0_8b, the feed-forward's width and the inputs are ours.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import dsv_0_8b


def get_config() -> ConfigDict:
    config = dsv_0_8b.get_config()
    config.model.update(layers=32, heads=16, head_dim=128, ffn_dim=12288)
    return config

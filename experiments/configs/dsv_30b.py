"""sparsereel bench step --config=dsv_30b --config.model.layers=2

This is the DSV paper's 30B model. As in dsv_0_8b, the feed-forward's width and the inputs are ours. The training state
of all its layers does not fit on one GPU.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import dsv_0_8b


def get_config() -> ConfigDict:
    config = dsv_0_8b.get_config()
    config.model.update(layers=42, heads=24, head_dim=256, ffn_dim=32768)
    return config

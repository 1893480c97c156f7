"""sparsereel bench step --config=dsv_2_7b

DSV's 2.7B model, filled in as dsv_0_8b is.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import dsv_0_8b


def get_config() -> ConfigDict:
    config = dsv_0_8b.get_config()
    config.model.update(layers=32, heads=16, head_dim=128, ffn_dim=12288, remat="attention")
    return config

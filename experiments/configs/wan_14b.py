"""sparsereel plan --config=wan_14b --config.offload.mode=stream

This has the shape of Wan 2.1 T2V 14B, at 81 frames of 720 x 1280, or 75,600 tokens. On one GPU it needs offload.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import wan_1_3b


def get_config() -> ConfigDict:
    config = wan_1_3b.get_config()
    config.data.update(height=720, width=1280)
    config.model.update(layers=40, heads=40, ffn_dim=13824)
    return config

"""sparsereel plan --config=wan_5b

This has the shape of Wan 2.2 TI2V 5B, at 121 frames of 704 x 1280 and 24 frames a second, or 27,280 tokens.
With model.pretrained, it fine-tunes every weight.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import wan_1_3b


def get_config() -> ConfigDict:
    config = wan_1_3b.get_config()
    config.model.update(heads=24, ffn_dim=14336, channels=48, latent_stride=(4, 16, 16))
    return config

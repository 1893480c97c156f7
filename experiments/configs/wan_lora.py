"""sparsereel train --config=wan_lora --config.model.pretrained=P --config.data.videos=DIR --workdir=runs/mine

Trains a LoRA of rank 32 on any Wan checkpoint, with the usual recipe. The predictors, which choose the
keys for sparse attention, are warmed up first. It has not been run on Wan's published weights.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import wan_1_3b


def get_config() -> ConfigDict:
    config = wan_1_3b.get_config()
    config.steps = 2200
    config.data.validation_share = 0.0  # A LoRA's clips are few, so none is held out.
    config.lora.rank = 32
    config.predictor.warmup_steps = 200
    config.optimizer.learning_rate = 1e-4
    config.checkpoint.every = 200
    config.validation.update(every=200, sample_every=400)
    return config

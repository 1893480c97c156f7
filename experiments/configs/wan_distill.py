"""sparsereel train --config=wan_distill --config.model.pretrained=P --config.data.prompts=FILE --workdir=runs/sparse

Tunes a Wan checkpoint to read a tenth of its keys, by velocity distillation: a LoRA learns to give what the dense model
gives. It trains on the model's own videos of the prompts, or on clips, with --config.data.videos=DIR in their place.
The noise levels and the length are those of published recipes. It has not been run on Wan's published weights.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import wan_lora


def get_config() -> ConfigDict:
    config = wan_lora.get_config()
    config.steps = config.predictor.warmup_steps + 500
    config.data.caption_dropout = 0.3  # Guidance also runs the model with no caption, and magnifies its error there.
    config.sparsity.update(mean_density=0.1, tolerance=0.0, dense_finish=0.0)
    config.objective.update(kind="distill", logit_mean=0.4, logit_std=1.6)  # After a shift of 3, the median is 0.82.
    return config

"""sparsereel train --config=wan_few_step --config.model.pretrained=P --config.data.prompts=FILE --workdir=runs/fast

Distils a Wan checkpoint into four unguided steps that read a tenth of the keys, with a LoRA. A model that takes images
needs --config.data.videos=DIR in the place of the prompts. The grid, the rank and the length are those of a published
recipe. It has not been run on Wan's published weights.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import wan_lora


def get_config() -> ConfigDict:
    config = wan_lora.get_config()
    config.steps = config.predictor.warmup_steps + 3000
    config.data.update(caption_dropout=0.0, frame_buckets=(), aspect_ratios=())
    config.lora.rank = 64
    config.sparsity.update(mean_density=0.1, tolerance=0.0, dense_finish=0.0)
    config.objective.kind = "few_step"
    return config

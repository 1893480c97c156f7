"""sparsereel sweep --sweep=study --size=gpu --workdir=runs/study

This is the 25M model of the quality study, on whole frames at 33,792 tokens. From random weights it would learn little
at this length, so the sweeps first train it on shorter clips.
"""

from ml_collections import ConfigDict

from sparsereel.experiments.configs import BUNDLED_CLIPS, default_config

_PROMPTS = (
    "Low-angle night time-lapse of glass skyscrapers with green-lit windows.",
    "Two lit office towers seen from below against a dark blue night sky.",
    "A hand moves a decorated yellow box above a white table.",
    "A hand tilts and moves a black travel flask in front of a white wall.",
)


def get_config() -> ConfigDict:
    config = default_config()
    config.steps = 300
    config.log_every = 5
    config.data.update(videos=BUNDLED_CLIPS, frames=32, height=96, width=176, zoom=1.0, batch_size=1)
    config.data.validation_share = 0.25
    config.model.update(layers=6, heads=8, head_dim=64, ffn_dim=1536, patch=(1, 4, 4), text_dim=64, vocabulary=2048)
    config.model.remat = "products"
    config.optimizer.update(learning_rate=2e-4, warmup_steps=15, ema=0.98)
    # Pixels are so redundant that a scene's layout is decided at very high noise.
    config.flow.shift = 6.0
    config.objective.logit_std = 1.4
    config.validation.update(every=100, batches=24, prompts=_PROMPTS)
    return config

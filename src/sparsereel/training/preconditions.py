"""Refuses a config that cannot start training, before any work is done."""

from sparsereel.config.pretrained import open_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.errors import InputError
from sparsereel.runs.starting_weights import has_adapters


def check_can_start(config: RunConfig) -> None:
    """Raises if the config needs a trained model or predictors that it does not name, or would train nothing."""
    if config.model.pretrained and not config.model.init_from:
        open_pretrained(config).check()
    if not config.starts_trained and (config.lora.rank or config.warmup_steps):
        key = "lora.rank" if config.lora.rank else "predictor.warmup_steps"
        raise InputError(f"{key} freezes the model, so it needs a trained one: set model.pretrained or model.init_from")
    if not config.starts_trained and (config.distils or config.data.prompts):
        key = "objective.kind=distill" if config.distils else "data.prompts"
        raise InputError(f"{key} needs a trained model to learn from: set model.pretrained or model.init_from")
    if config.distils and config.lora.rank and config.model.init_from and has_adapters(config.model.init_from):
        raise InputError(
            f"the teacher is the frozen base, so distilling would train the LoRA of {config.model.init_from} away. "
            "Name its file in model.loras, which makes it a part of the teacher"
        )
    if config.calibrates and not (config.calibration_step or config.predictor.init_from):
        key = "sparsity.mean_density" if config.sparsity.mean_density else "sparsity.tolerance"
        raise InputError(
            f"{key} measures a trained model with trained predictors, so it needs dense steps first, or "
            f"predictor.init_from. From random weights, set a sparsity.switch_step above 1, or {key}=0"
        )
    if config.steps < config.warmup_steps and not config.epochs:
        raise InputError(
            f"steps={config.steps} would end within predictor.warmup_steps={config.warmup_steps}, where the model is "
            f"frozen, so nothing would train. `steps` counts the warm-up: use "
            f"steps={config.warmup_steps + config.steps}, a shorter warm-up, or attention.kind=dense, which has none"
        )

"""Refuses a config that cannot start training, before any work is done."""

import logging

from sparsereel.config.pretrained import open_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.engine.backends import choose_backends
from sparsereel.errors import InputError
from sparsereel.parallel.mesh import check_fits
from sparsereel.parallel.processes import all_devices
from sparsereel.runs.starting_weights import has_adapters

_logger = logging.getLogger(__name__)


def check_can_start(config: RunConfig) -> None:
    """Raises if the config lacks a trained model that it needs, would train nothing, or does not suit the devices."""
    if config.model.pretrained and not config.model.init_from:
        open_pretrained(config).check()
    if not config.starts_trained and (config.lora.rank or config.schedule.warmup_steps):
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
    config.schedule.check(knows_steps=not config.epochs)
    check_fits(config.mesh, all_devices())
    _logger.info("%s", choose_backends(config, config.micro_batch_size // config.mesh.data))

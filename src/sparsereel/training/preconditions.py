"""Refuses a config that cannot start training, before any work is done."""

import logging

from sparsereel.config.pretrained import open_pretrained
from sparsereel.config.run import RunConfig
from sparsereel.engine.backends import choose_backends
from sparsereel.errors import InputError
from sparsereel.parallel.mesh import check_fits
from sparsereel.parallel.processes import all_devices
from sparsereel.runs.starting_weights import has_adapters
from sparsereel.runs.workdir import Workdir

_logger = logging.getLogger(__name__)


def check_can_start(config: RunConfig) -> None:
    """Raises if the config lacks a trained model that it needs, would train nothing, or does not suit the devices."""
    if config.model.pretrained and not config.model.init_from:
        open_pretrained(config).check()
    if not config.starts_trained and (config.lora.rank or config.schedule.warmup_steps):
        key = "lora.rank" if config.lora.rank else "predictor.warmup_steps"
        raise InputError(f"{key} freezes the model, so it needs a trained one: set model.pretrained or model.init_from")
    if not config.starts_trained and (config.has_teacher or config.data.prompts or not config.steps):
        key = "data.prompts" if config.data.prompts else "steps=0"
        key = f"objective.kind={config.objective.kind}" if config.has_teacher else key
        raise InputError(f"{key} needs a trained model to start from: set model.pretrained or model.init_from")
    if config.has_teacher and config.lora.rank and config.model.init_from and has_adapters(config.model.init_from):
        raise InputError(
            f"the teacher is the frozen base, so distilling would train the LoRA of {config.model.init_from} away. "
            "Name its file in model.loras, which makes it a part of the teacher"
        )
    if config.built_objective.critic_learning_rate and not config.lora.rank:
        raise InputError("the objective's critic is a second LoRA on the frozen weights, so it needs a lora.rank")
    if config.objective.few_steps and config.model.init_from and _is_few_step(config.model.init_from):
        raise InputError(f"{config.model.init_from} is a few-step model already, and cannot be a teacher")
    if not config.steps and config.predicts and config.selection_rule.has_weights and not config.predictor.init_from:
        raise InputError(
            "with steps=0 no predictor learns. Name one in predictor.init_from, or use predictor.kind=pooled with a "
            "sparsity.density, or attention.kind=dense"
        )
    config.schedule.check(knows_steps=not config.epochs)
    check_fits(config.mesh, all_devices())
    _logger.info("%s", choose_backends(config, config.micro_batch_size // config.mesh.data))


def _is_few_step(source: str) -> bool:
    return Workdir(source).config_file.is_file() and bool(Workdir(source).read_config().objective.few_steps)

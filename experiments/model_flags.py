"""Defines and reads the flags that choose a model to run: a training run's, or a config's `model.pretrained`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from absl import flags

from sparsereel.config.effects import NO_SPARSE_LAYER, require_effect
from sparsereel.config.pretrained import folder_settings
from sparsereel.errors import InputError, no_effect
from sparsereel.experiments import command_line
from sparsereel.launch.environment import size_memory
from sparsereel.parallel import MeshConfig
from sparsereel.planning.resources import needs
from sparsereel.runs.exports.predictor_file import pattern_settings
from sparsereel.runs.workdir import Workdir
from sparsereel.sampling.loading import as_asked, for_pretrained
from sparsereel.training import RunConfig


def define(options: flags.FlagValues) -> None:
    """Defines `--workdir` and `--config`, of which `read` requires exactly one."""
    flags.DEFINE_string("workdir", None, "Names a training run's folder. Give either this or --config.", options)
    command_line.define_config(options, optional=True)


def read(
    command: str, options: flags.FlagValues, overrides: list[str], defaults: Mapping[str, Any] | None = None
) -> RunConfig:
    """Returns the config to run, and makes the settings that must precede JAX's start.

    `defaults` stand unless they are overridden. An override that would have no effect in `command` is refused.
    """
    if (options.workdir is None) == (options.config is None):
        raise InputError("this command needs either --workdir, for a run, or --config, for a pretrained model")
    given = command_line.overridden_keys(overrides)
    require_effect(given, command)
    overrides = [
        *overrides,
        *(f"--config.{key}={value}" for key, value in (defaults or {}).items() if key not in given),
    ]
    if options.config is not None:
        stored = [pattern_settings, *[folder_settings] * (command == "profile")]
        asked = command_line.load_config(options.config, overrides, stored)
        config = for_pretrained(asked, for_profile=command == "profile")
        size_memory(needs(config, training=False))
        if "attention.kind" in given and config.attention.kind != asked.attention.kind:
            raise no_effect("attention.kind", NO_SPARSE_LAYER)
    else:
        run = Workdir(options.workdir)
        if starts := given & {"model.init_from", "predictor.init_from"}:
            raise no_effect(min(starts), f"{run.path} has its own weights and predictors. Use --config for others")
        # The memory is sized as if for one device, since counting the devices would start JAX.
        alone = command_line.override(dataclasses.replace(run.first_run.read_config(), mesh=MeshConfig()), overrides)
        size_memory(needs(alone, training=False))
        config = command_line.override(run.read_config_for_inference(), overrides)
    require_effect(given, command, config)
    return as_asked(config, given)

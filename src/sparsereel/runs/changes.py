"""Decides whether a config may resume a run, or sample it. Each config field declares when it may change."""

import logging
from pathlib import Path

from sparsereel.config.run import RunConfig
from sparsereel.data.config import DATA_VERSION
from sparsereel.errors import InputError, no_effect
from sparsereel.extensions import source_digest
from sparsereel.runs.checkpoints.folder import require_checkpoint, saved_steps
from sparsereel.runs.starting_weights import weights_digest
from sparsereel.runs.workdir import Workdir
from sparsereel.settings import AT_ANY_TIME, ON_RESUMING, ON_SAMPLING, MayChange, may_change

_logger = logging.getLogger(__name__)
STARTING_POINTS = ("model.init_from", "predictor.init_from")
NEW_RUN = "Use a new work directory; model.init_from starts it from these weights."


def continued(run: Workdir, config: RunConfig) -> RunConfig:
    """Returns the config with which the run goes on. It remembers its first weights, and how its clips were read."""
    if not saved_steps(run.checkpoints):
        return config.changed({"data.version": DATA_VERSION})
    own, given = run.read_config().settings, config.settings
    kept = ["data.version", *(key for key in STARTING_POINTS if not given[key])]
    if config.epochs:
        kept.append("steps")  # until the clips have been counted
    return config.changed({key: own[key] for key in kept})


def changed_settings(run: Workdir, config: RunConfig) -> dict[str, str]:
    """Describes each key in which the config differs from the run's own."""
    old, new = run.read_config().settings, continued(run, config).settings
    keys = [key for key in {**new, **old} if old.get(key) != new.get(key)]
    return {key: f"{key} (was {old.get(key, 'unset')}, now {new.get(key, 'unset')})" for key in keys}


def check_can_resume(run: Workdir, config: RunConfig) -> None:
    """Raises unless this config continues the run as its own would have. A folder with no checkpoint passes."""
    if not saved_steps(run.checkpoints):
        return
    _check_changes(run, config, ON_RESUMING, "resume", as_before(run))
    trained, reason = run.read_config(), f"{run.path} resumes from its own checkpoint. Use a new work directory"
    if Path(config.predictor.init_from).name != Path(trained.predictor.init_from).name:  # its folder may have moved
        raise no_effect("predictor.init_from", reason)
    if config.model.init_from != trained.model.init_from:
        start = run.origin().start
        if not trained.model.init_from or (start and weights_digest(config.model.init_from) != start):
            raise no_effect("model.init_from", reason)


def check_same_run(run: Workdir, config: RunConfig) -> None:
    """Raises unless the folder holds the start of a run with this config or, if it has finished, the whole of one."""
    if run.has_finished(config):
        advice = f"Give the values in {run.config_file}, whatever the defaults are now, or use a new work directory."
        _check_changes(run, config, AT_ANY_TIME, "keep the finished run", advice)
    elif saved_steps(run.checkpoints):
        _check_changes(run, config, ON_RESUMING, "resume", as_before(run))


def check_can_sample(run: Workdir, wanted: RunConfig) -> None:
    """Raises unless the run has a checkpoint, and its weights can be sampled with the `wanted` config."""
    trained = run.read_config()
    if wanted.mesh.data > 1:  # That axis takes the branches of guidance, and the batch size only has to divide by it.
        wanted = wanted.changed({"mesh.data": 1, "data.batch_size": trained.data.batch_size})
    _check_changes(run, wanted, ON_SAMPLING, "sample", "These keys are fixed by training.")
    if trained.objective.few_steps and wanted.flow.shift != trained.flow.shift:
        raise InputError(f"{run.path} is a few-step model, whose noise levels are fixed, and so is its flow.shift")
    refusal = f"{run.path} was trained with {trained.attention.kind} attention, so"
    if wanted.predicted_layers not in ([], trained.predicted_layers):
        raise InputError(f"{refusal} it has no predictors for attention.kind={wanted.attention.kind}")
    if wanted.predictor.init_from not in ("", trained.predictor.init_from):
        raise no_effect("predictor.init_from", f"{run.path} samples with its own predictors")
    if wanted.model.init_from not in ("", trained.model.init_from):
        raise no_effect("model.init_from", f"{run.path} samples with its own weights")
    if wanted.local_parts != trained.local_parts:
        raise InputError(
            f"{refusal} attention.kind={wanted.attention.kind} would add or drop offsets, convolutions or other "
            "weights. model.init_from adapts its weights, in a new run"
        )
    require_checkpoint(run.checkpoints)


def source_digests(config: RunConfig, *others: object) -> dict[str, str]:
    """Returns the digest of each user's class, by `module:Class`, among the config's attention and these objects."""
    instances = [*config.attention_kinds, *([config.selection_rule] if config.predicts else []), *others]
    digests = {f"{type(one).__module__}:{type(one).__name__}": source_digest(one) for one in instances}
    return {name: found for name, found in digests.items() if found}


def changed_sources(run: Workdir, sources: dict[str, str]) -> list[str]:
    """Returns those of these classes whose source is not what the run began with."""
    began_with = run.origin().sources
    return [name for name, found in sources.items() if began_with.get(name, found) != found]


def check_same_sources(run: Workdir, sources: dict[str, str]) -> None:
    """Raises if a run that has saved began with other source for any of these classes."""
    if saved_steps(run.checkpoints) and (changed := changed_sources(run, sources)):
        raise InputError(
            f"cannot resume {run.path}: the source file of {' and '.join(changed)} has changed since the run began, "
            f"outside get_config. Put it back. {NEW_RUN}"
        )


def as_before(run: Workdir) -> str:
    """Returns the advice for a command that cannot resume this run."""
    return (
        f"To go on as it began, whatever the defaults are now, train with --config={run.config_file}. "
        "Other values need a new work directory, which model.init_from can start from these weights."
    )


def _check_changes(run: Workdir, config: RunConfig, needed: MayChange, action: str, advice: str) -> None:
    """Raises if the config differs from the run's own in a key that may not change for this action."""
    refused = [text for key, text in changed_settings(run, config).items() if may_change(config, key) < needed]
    if refused:
        raise InputError(f"cannot {action} {run.path} with a changed {', '.join(refused)}. {advice}")

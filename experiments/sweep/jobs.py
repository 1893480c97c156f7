"""Turns a `Sweep` and the command line into each run's config, and checks them all before any run starts."""

import dataclasses
import functools
import json
import re
from collections.abc import Sized
from pathlib import Path
from typing import NamedTuple

from sparsereel.analysis.comparison import warn_of_other_scoring
from sparsereel.analysis.sweep_folder import SweepFolder, SweepRun
from sparsereel.config.conversion import flatten
from sparsereel.config.effects import require_effect, why_no_effect
from sparsereel.config.pretrained import with_pretrained
from sparsereel.errors import InputError
from sparsereel.experiments import command_line
from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.runs.changes import check_same_run, check_same_sources, source_digests
from sparsereel.runs.writers import writers_of
from sparsereel.training import RunConfig


class Job(NamedTuple):
    """Pairs one run of a sweep with the config that it is to train with."""

    run: SweepRun
    config: RunConfig

    @property
    def has_finished(self) -> bool:
        return self.run.workdir.has_finished(self.config)

    @property
    def config_json(self) -> bytes:
        return (json.dumps(dataclasses.asdict(self.config), indent=2) + "\n").encode()


class Jobs(NamedTuple):
    """Holds a sweep's jobs: the trunk, which trains first, and the arms, which are the variants to compare."""

    trunk: list[Job]  # its phases in turn, or none
    arms: list[Job]  # seed by seed, so that an unfinished sweep has every arm as early as it can

    @property
    def every(self) -> list[Job]:
        return [*self.trunk, *self.arms]


def plan_jobs(sweep: Sweep, folder: SweepFolder, overrides: list[str]) -> Jobs:
    """Returns a job for each phase of any trunk, and one for each arm and seed, after checking their configs."""
    overridden = command_line.overridden_keys(overrides)
    _check_sweep(sweep, overridden)
    shared = {key: value for key, value in flatten(sweep.shared).items() if key not in overridden}

    @functools.cache
    def base(pretrained: str) -> RunConfig:
        # The checkpoint gives its defaults as the config loads, so one that the sweep names must be known by then.
        named = [f"--config.model.pretrained={pretrained}"] if pretrained else []
        return command_line.load_config(sweep.config, [*overrides, *named])

    base("")  # a fault of the config itself is not one run's

    def job(run: SweepRun, changes: Changes) -> Job:
        changes = {**shared, **flatten(changes)}
        try:
            config = with_pretrained(base(str(changes.get("model.pretrained", ""))).changed(changes))
            return Job(run, config)
        except InputError as error:
            raise InputError(f"{run.name}: {error}") from error

    # Weights named on the command line take the trunk's place.
    phases = [] if "model.init_from" in overridden else sweep.trunk_phases
    trunk: list[Job] = []
    start: Changes = {}
    for run, changes in zip(folder.trunk_phases(len(phases)), phases, strict=True):
        trunk.append(job(run, {**start, **changes}))
        start = {"model.init_from": str(run.path.absolute())}
    arms = [
        job(folder.run(arm, seed), {**start, **changes, "seed": seed})
        for seed in sweep.seeds
        for arm, changes in sweep.arms.items()
    ]
    if not all(config.validation.every and config.data.validation_share for _, config in arms):
        raise InputError("a sweep compares held-out losses, so it needs validation.every and data.validation_share")
    if any(config.model.expert == "both" for _, config in (*trunk, *arms)):
        raise InputError("each run of a sweep trains one expert: set model.expert to high or low")
    if any(config.data.prompts for _, config in (*trunk, *arms)):
        raise InputError(
            "a sweep's runs share their clips: name one run's sampled_clips in data.videos, not data.prompts"
        )
    if any(config.epochs for _, config in trunk):
        raise InputError("the arms start from a known step of the trunk, so give it steps, and not epochs")
    if not all(config.checkpoint.every for _, config in trunk):
        raise InputError("the arms start from the trunk's checkpoint, so it needs checkpoint.every above 0")
    jobs = Jobs(trunk, arms)
    _check_effects(sweep, jobs, overridden)
    _check_earlier_runs(jobs)
    warn_of_other_scoring({arm: config for arm, (_, config) in zip(sweep.arms, arms, strict=False)})
    return jobs


def _check_sweep(sweep: Sweep, overridden: set[str]) -> None:
    """Raises if the sweep's seeds or arms are malformed, or if it sets a key that the command line overrides."""
    if not isinstance(sweep.seeds, Sized):
        raise InputError(f"a sweep's seeds are a list, such as [{sweep.seeds}]")
    if not (len(sweep.arms) and len(sweep.seeds)) or len(set(sweep.seeds)) < len(sweep.seeds):
        raise InputError("a sweep needs one or more arms, and one or more distinct seeds")
    for arm, changes in sweep.arms.items():
        if not (isinstance(arm, str) and re.fullmatch(r"[^\W_][\w.=-]*", arm)):
            raise InputError(f"an arm's name is a folder's: a letter or digit, then those or _.=- alone. Not {arm!r}")
        if "seed" in changes:
            raise InputError(f"the arm {arm} sets seed, which is for the sweep's own `seeds` to do")
        if taken := sorted(overridden & {"seed", *flatten(changes)}):
            raise InputError(f"the sweep sets {taken[0]} itself, so --config.{taken[0]} would have no effect")


def _check_effects(sweep: Sweep, jobs: Jobs, overridden: set[str]) -> None:
    """Raises unless each override has an effect in some run, and each arm's own change has one in that arm."""
    for key in overridden:
        if all(why_no_effect(key, "train", job.config) for job in jobs.every):
            require_effect([key], "train", jobs.arms[-1].config)
    for (arm, changes), job in zip(sweep.arms.items(), jobs.arms, strict=False):
        try:
            require_effect(flatten(changes), "train", job.config)
        except InputError as error:
            raise InputError(f"the arm {arm}: {error}") from error


def _check_earlier_runs(jobs: Jobs) -> None:
    """Raises unless the runs that are already in the folder are what these configs would have made."""
    for run, config in jobs.every:
        check_same_run(run.workdir, config)
        writers_of(config)
        check_same_sources(run.workdir, source_digests(config, config.built_objective, config.update_rule.optimizer))
    for number, (run, config) in enumerate(jobs.every):
        if not run.workdir.logged_steps():
            continue
        if not all(phase.has_finished for phase in jobs.trunk[:number]):
            raise InputError(f"{run.path} has begun, so the trunk cannot be trained further: use a new work directory")
        start, wanted = run.workdir.read_config().model.init_from, config.model.init_from
        has_moved_with_sweep = jobs.trunk and Path(start).name == Path(wanted).name
        if start != wanted and not has_moved_with_sweep:
            raise InputError(f"{run.path} began with model.init_from={start!r}: use a new work directory")

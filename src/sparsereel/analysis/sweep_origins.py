"""Finds the runs of a sweep whose configs name the same clips or weights, but which were given different ones."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from sparsereel.analysis.sweep_folder import SweepRun
from sparsereel.config.run import RunConfig
from sparsereel.data.config import DATA_VERSION, DataConfig


class Mismatches(NamedTuple):
    left_out: dict[SweepRun, str]  # the runs that get no figures, with the reason
    doubts: list[str]  # what a reader of the other figures should know


def clips_named(config: RunConfig) -> DataConfig:
    """Returns the settings that decide a run's clips. Runs that agree in them should have one dataset fingerprint."""
    return dataclasses.replace(config.encoded_data, batch_size=1, caption_dropout=0.0, version=DATA_VERSION)


def weights_named(config: RunConfig) -> str:
    """Returns the run, file or checkpoint that a run starts from, or "" for random weights."""
    expert = f" ({config.model.expert} noise)" if config.model.expert else ""
    return config.model.init_from or config.model.pretrained + expert


def find_mismatches(runs: Mapping[SweepRun, RunConfig]) -> Mismatches:
    """Compares what each of these runs recorded with the record of the first run that names the same source."""
    origins = {run: run.workdir.origin() for run in runs}
    mismatches = Mismatches({}, [])
    footage = {run: origin.data for run, origin in origins.items()}
    weights = {run: origin.start for run, origin in origins.items()}
    _compare(mismatches, runs, clips_named, footage, "clips, captions or encoders")
    _compare(mismatches, runs, weights_named, weights, "starting weights")
    return mismatches


def _compare(
    mismatches: Mismatches,
    runs: Mapping[SweepRun, RunConfig],
    source_of: Callable[[RunConfig], Hashable],
    digests: Mapping[SweepRun, str],
    what: str,
) -> None:
    groups: dict[Hashable, list[SweepRun]] = {}
    for run, config in runs.items():
        groups.setdefault(source_of(config), []).append(run)
    leaders = []
    for source, group in groups.items():
        recorded = [run for run in group if digests[run]]
        leader = (recorded or group)[0]
        leaders.append(leader)
        for run in recorded:
            if digests[run] != digests[leader]:
                mismatches.left_out[run] = f"{run.name} is left out: it had other {what} than {leader.name}"
        if source and 0 < len(recorded) < len(group):
            names = "; ".join(run.name for run in group if not digests[run])
            mismatches.doubts.append(f"the {what} of {names} were not recorded, and may differ from the others'")
    for leader in leaders[1:]:
        if not digests[leader] or digests[leader] != digests[leaders[0]]:
            mismatches.doubts.append(f"the sweep gives {leader.name} other {what} than {leaders[0].name}")

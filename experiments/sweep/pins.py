"""Refuses to train a run of a sweep on other clips, or from other weights, than its other runs had.

Each run records the digests of both when it begins, and later runs are checked against those records.
"""

from collections.abc import Sequence
from pathlib import Path

from sparsereel.analysis.sweep_folder import SweepFolder
from sparsereel.analysis.sweep_origins import clips_named, weights_named
from sparsereel.data.prepared.index import is_prepared
from sparsereel.errors import InputError
from sparsereel.experiments.sweep.jobs import Job
from sparsereel.runs.changes import continued
from sparsereel.runs.checkpoints.arrays import MOMENTS
from sparsereel.runs.checkpoints.folder import newest_whole_step, saved_steps
from sparsereel.runs.datasets import open_dataset
from sparsereel.runs.starting_weights import starting_digest
from sparsereel.training import RunConfig

_ADVICE = "so the runs could not be compared. Put the earlier ones back, or use a new work directory"


def check_before_starting(jobs: Sequence[Job], waiting: Sequence[Job], folder: SweepFolder) -> None:
    """Checks the `waiting` ones of a sweep's jobs.

    Clips that need an encoder are left to each job, since encoding here would take the GPU from them all.
    """
    # A run that has neither finished nor saved will start over, so what it had does not bind the others.
    lasting = [job for job in jobs if job not in waiting or _has_saved(job)]
    trunk = folder.planned_trunk()
    _check_weights(waiting, lasting, [job for job in jobs if job.run in trunk and job not in waiting])
    _check_clips([job for job in waiting if not _needs_encoders(job.config)], lasting)


def check_run(job: Job, folder: SweepFolder) -> None:
    """Checks one job as its turn comes, since files can change while it waits in a queue."""
    jobs = [Job(run, run.config) for run in folder.runs().values()]
    trunk_path = folder.trunk.path.resolve()
    has_trunk = any(Path(weights_named(other.config)).resolve() == trunk_path for other in jobs)
    trunk = [Job(run, run.config) for run in folder.planned_trunk()] if has_trunk else []
    others = [other for other in (*trunk, *jobs) if other.run != job.run]
    begun = [other for other in others if _has_saved(other) or _began_since_submitted(other) or other.has_finished]
    _check_weights([job], begun, trunk)
    _check_clips([job], begun)
    if job in trunk:
        _check_held_out(job, jobs[0])


def _check_weights(waiting: Sequence[Job], begun: Sequence[Job], trunks: Sequence[Job]) -> None:
    """Raises if a waiting job would start from other weights than a begun job that named the same source."""
    by_source = {weights_named(job.config): job.config for job in waiting if not _has_saved(job)}
    for source, config in by_source.items():
        for trunk in trunks:
            if source and Path(source).resolve() == trunk.run.path.resolve():
                _check_trunk(trunk)
        recorded = {run: run.workdir.origin().start for run, own in begun if weights_named(own) == source}
        if not any(recorded.values()):
            continue
        digest = starting_digest(config)
        for run, earlier in recorded.items():
            if earlier and earlier != digest:
                raise InputError(f"the weights of {source} are not those that {run.path} began from, {_ADVICE}")


def _check_trunk(trunk: Job) -> None:
    """Raises unless the trunk's newest undamaged checkpoint is that of its last step."""
    checkpoints, wanted = trunk.run.workdir.checkpoints, trunk.config.steps
    step = newest_whole_step(checkpoints, unread=MOMENTS)
    if step != wanted:
        raise InputError(
            f"the arms start from step {wanted} of the trunk, but the newest whole checkpoint in {checkpoints} is of "
            f"step {step}. Put the trunk back as it was, or use a new work directory"
        )


def _check_clips(waiting: Sequence[Job], begun: Sequence[Job]) -> None:
    """Raises if a waiting job would train on other clips than a begun job that named the same folder."""
    configs = [continued(job.run.workdir, job.config) for job in waiting]
    for (clips, _), config in {(clips_named(own), own.data.version): own for own in configs}.items():
        recorded = {run: run.workdir.origin().data for run, own in begun if clips_named(own) == clips}
        if not any(recorded.values()):
            continue
        fingerprint = open_dataset(config).fingerprint()
        for run, earlier in recorded.items():
            if earlier and earlier != fingerprint:
                raise InputError(
                    f"the clips, captions or encoders of {clips.videos} are not those that {run.path} trained on, "
                    f"{_ADVICE}"
                )


def _check_held_out(trunk: Job, arm: Job) -> None:
    """Raises if the trunk would train on a clip that the arm holds out, as when only one of them skips short clips."""
    if trunk.config.data.folders != arm.config.data.folders or clips_named(trunk.config) == clips_named(arm.config):
        return
    trained = {clip.content for clip in open_dataset(trunk.config).training_clips}
    if seen := sorted({clip.path for clip in open_dataset(arm.config).held_out_clips if clip.content in trained}):
        raise InputError(
            f"the {trunk.run.name} would train on {', '.join(seen)}, which the arms hold out. Give both the same "
            "data.validation_share, and remove the clips that are too short for either"
        )


def _needs_encoders(config: RunConfig) -> bool:
    data = config.encoded_data
    are_prepared = all(is_prepared(Path(folder).expanduser()) for folder, _ in data.folders)
    return bool(data.vae or data.text_encoder) and not are_prepared


def _has_saved(job: Job) -> bool:
    return bool(saved_steps(job.run.workdir.checkpoints))


def _began_since_submitted(job: Job) -> bool:
    """Returns whether its record is newer than its config, which the sweep writes each time that it is started."""
    record = job.run.workdir.origin_file
    return record.is_file() and record.stat().st_mtime_ns > job.run.config_file.stat().st_mtime_ns

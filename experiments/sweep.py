"""sparsereel sweep --sweep=S --workdir=DIR [--jobs=N | --slurm] [--dry_run] [--config.KEY=VALUE]
sparsereel sweep --workdir=DIR

Trains each arm of a sweep with each seed, and compares them in tables and plots. The same command goes on with what is
unfinished. --config.KEY=VALUE changes every run. Without --sweep, it reports on the folder's runs as they stand.
"""

import contextlib
import dataclasses
import sys
from pathlib import Path

from absl import flags

from sparsereel.analysis import comparison, sweep_plots
from sparsereel.analysis.sweep_folder import SweepFolder
from sparsereel.errors import InputError
from sparsereel.experiments import command_line
from sparsereel.experiments.sweep_runs import Job, Jobs, plan_jobs
from sparsereel.experiments.sweeps import Sweep
from sparsereel.files import replacing
from sparsereel.launch import local, slurm
from sparsereel.training.config import flatten
from sparsereel.training.lock import locked

_PACKAGED = Path(__file__).with_name("sweeps")


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    names = ", ".join(command_line.packaged_names(_PACKAGED))
    flags.DEFINE_string("sweep", None, f"{names}, or a Python file with get_sweep().", options)
    flags.DEFINE_string("size", None, "For get_sweep(size). The packaged ones take cpu, the default, or gpu.", options)
    flags.DEFINE_string("workdir", None, "The folder for the runs and the results.", options)
    flags.DEFINE_integer(
        "jobs", 1, "Runs that share the devices at once. Above 1 they are not timed.", 1, None, options
    )
    flags.DEFINE_bool("slurm", False, "Submit the runs as a Slurm array.", options)
    flags.DEFINE_multi_string("sbatch", [], "With --slurm: an option for sbatch. Repeat it for more.", options)
    flags.DEFINE_bool("dry_run", False, "Check and list the runs, and write nothing.", options)
    overrides = command_line.parse(options, arguments, __doc__, optional=["sweep", "size"])
    folder = SweepFolder(options.workdir)
    if options.sbatch and not options.slurm:
        raise InputError("--sbatch applies only with --slurm")
    if options.jobs > 1 and options.slurm:
        raise InputError("--jobs is for runs on this machine: with --slurm each run has its own devices")
    if options.sweep is None:
        if overrides or options.size or options.jobs > 1 or options.slurm or options.dry_run:
            raise InputError("without --sweep this command only reports, and takes --workdir alone")
        _report(folder)
        return
    size = {} if options.size is None else {"size": options.size}
    sweep = command_line.call_file(options.sweep, "sweep", _PACKAGED, Sweep, **size)
    with contextlib.nullcontext() if options.dry_run else locked(folder.path):
        jobs = plan_jobs(sweep, folder, overrides)
        waiting = Jobs(*([job for job in group if not job.has_finished] for group in jobs))
        if options.dry_run:
            _describe(jobs)
            print(*(script for stage in _scripts(waiting, folder) for script in stage if options.slurm), sep="\n")
            return
        for job in (*jobs.trunk, *jobs.arms):
            job.write_config()
        folder.write_index(list(sweep.arms), list(map(int, sweep.seeds)))
        if options.slurm and any(waiting):
            slurm.submit_stages(_scripts(waiting, folder), options.sbatch)
        else:
            _run_here(waiting, folder, options.jobs)


def _describe(jobs: Jobs) -> None:
    """Each run with the keys in which the runs differ."""
    every = [*jobs.trunk, *jobs.arms]
    settings = [flatten(dataclasses.asdict(job.config)) for job in every]
    compared = settings[len(jobs.trunk) :]
    keys = [
        "steps",
        *(key for key in compared[0] if key not in ("steps", "seed") and len({s[key] for s in compared}) > 1),
    ]
    for job, own in zip(every, settings, strict=True):
        state = "finished" if job.has_finished else "begun" if job.run.workdir.logged_steps() else "to run"
        print(f"{job.run.name} ({state}):", *(f"{key}={own[key]}" for key in keys))


def _run_here(jobs: Jobs, folder: SweepFolder, at_once: int) -> None:
    """Each in a process of its own, so that no failure takes the others with it."""
    every, failures = [*jobs.trunk, *jobs.arms], []
    together = jobs.arms if min(at_once, len(jobs.arms)) > 1 else []
    for number, job in enumerate(jobs.trunk if together else every, start=1):
        print(f"run {number} of {len(every)}: {job.run.name}", flush=True)
        if cause := local.run_logged(job.command, job.run.log_file):
            failures.append(_failure(job, cause))
            if job in jobs.trunk:
                sys.exit(f"sparsereel: no arm can start without the {failures[0]}")
    if together:
        print(f"{len(together)} runs, {at_once} at a time, with their logs in {folder.path / 'runs'}", flush=True)
        for job in together:
            job.run.untimed_mark.touch()
        causes = local.run_side_by_side([(job.command, job.run.log_file) for job in together], at_once)
        failures += [_failure(job, cause) for job, cause in zip(together, causes, strict=True) if cause]
    _report(folder)
    if failures:
        sys.exit("\n  ".join([f"sparsereel: {len(failures)} of {len(every)} runs failed", *failures]))


def _failure(job: Job, cause: str) -> str:
    return f"{job.run.name}, whose log is {job.run.log_file}: {cause}"


def _scripts(jobs: Jobs, folder: SweepFolder) -> list[list[str]]:
    """In stages: any trunk, the arms, and the report. An array's jobs all ask for the same devices."""

    def devices(job: Job) -> int:
        return job.config.mesh.data * job.config.mesh.context

    def arrays(group: list[Job]) -> list[str]:
        return [
            slurm.array_script([(job.command, job.run.log_file) for job in group if devices(job) == count], count)
            for count in sorted(set(map(devices, group)))
        ]

    report = slurm.plain_script(["sweep", f"--workdir={folder.path.absolute()}"])
    return [*(arrays(group) for group in jobs if group), [report]]


def _report(folder: SweepFolder) -> None:
    runs = comparison.compare_runs(folder.path)
    arms = comparison.compare_arms(runs)
    table = comparison.to_markdown(arms)
    texts = {"results.md": table, "results.csv": arms.to_csv(index=False), "runs.csv": runs.to_csv(index=False)}
    for name, text in texts.items():
        with replacing(folder.path / name) as partial:
            partial.write_text(text, encoding="utf-8")
    print(table, end="")
    if runs.finished.any():
        plots = {
            "curves.png": sweep_plots.plot_sweep(folder.path),
            "samples.png": sweep_plots.plot_samples(folder.path),
        }
        for name, figure in plots.items():
            if figure:
                with replacing(folder.path / name) as partial:
                    figure.savefig(partial, dpi=120)
        print(f"wrote the tables and plots in {folder.path}")

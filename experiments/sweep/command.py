"""sparsereel sweep --sweep=S --workdir=DIR [--jobs=N | --slurm] [--dry_run] [--overwrite] [--config.KEY=VALUE]
sparsereel sweep --workdir=DIR [--features=MODEL] [--overwrite]

Trains each arm of a sweep with each seed, and compares them in tables and plots. The same command goes on with what is
unfinished. --config.KEY=VALUE changes every run. Without --sweep, it reports on the folder's runs as they stand.
"""

import contextlib
import itertools
import sys
from pathlib import Path

from absl import flags

from sparsereel import extensions
from sparsereel.analysis.sweep_folder import SweepFolder, SweepRun
from sparsereel.errors import InputError, no_effect, unknown_name
from sparsereel.experiments import command_line, train
from sparsereel.experiments.job_memory import node_bytes
from sparsereel.experiments.sweep import pins
from sparsereel.experiments.sweep.jobs import Job, Jobs, plan_jobs
from sparsereel.experiments.sweep.report import report_files, write_report
from sparsereel.experiments.sweeps import Sweep
from sparsereel.launch import local, slurm
from sparsereel.runs.lock import locked

type Commands = dict[SweepRun, list[str]]

_PACKAGED = Path(__file__).parent.with_name("sweeps")


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    names = ", ".join(command_line.packaged_names(_PACKAGED))
    flags.DEFINE_string("sweep", None, f"Names a packaged sweep ({names}), or a Python file with get_sweep().", options)
    flags.DEFINE_string(
        "size", None, "Is passed to get_sweep. Packaged sweeps take cpu (the default), gpu or moving.", options
    )
    flags.DEFINE_string("workdir", None, "Names the folder for the runs and the results.", options, required=True)
    flags.DEFINE_integer(
        "jobs", 1, "Trains this many runs at once, on the same devices. Above 1 they are not timed.", 1, None, options
    )
    flags.DEFINE_bool("slurm", False, "Submits the runs as a Slurm array.", options)
    flags.DEFINE_multi_string("sbatch", [], "With --slurm, passes an option to sbatch", options)
    flags.DEFINE_bool("dry_run", False, "Checks and lists the runs, and writes nothing.", options)
    flags.DEFINE_string("features", "", "Without --sweep, also judges the samples on this model's features.", options)
    command_line.define_overwrite(options)
    flags.DEFINE_string("run", None, "Trains only the run in this subfolder, as each of a sweep's jobs does.", options)
    overrides = command_line.parse(options, arguments, __doc__)
    folder = SweepFolder(options.workdir)
    if options.sbatch and not options.slurm:
        raise InputError("--sbatch applies only with --slurm")
    if options.jobs > 1 and options.slurm:
        raise InputError("--jobs is for runs on this machine: with --slurm each run has its own devices")
    if options.features and (options.sweep or options.run):
        raise no_effect("--features", "it is for the report on a sweep that has run, so give it with --workdir alone")
    if options.sweep is None:
        if overrides or options.size or options.jobs > 1 or options.slurm or options.dry_run:
            raise InputError(
                "without --sweep this command only reports, and takes --workdir, --features and --overwrite"
            )
        if options.run is None:
            _exit_if_incomplete(write_report(folder, overwrite=options.overwrite, features=options.features), [], 0)
        else:
            _train(folder, options.run, overwrite=options.overwrite)
        return
    if options.run is not None:
        raise InputError("--run trains a run with the config that is stored beside it, so it takes no --sweep")
    size = {} if options.size is None else {"size": options.size}
    sweep = command_line.call_file(options.sweep, "sweep", _PACKAGED, Sweep, **size)
    with contextlib.nullcontext() if options.dry_run else locked(folder.path):
        jobs = plan_jobs(sweep, folder, overrides)
        waiting = Jobs(*([job for job in group if not job.has_finished] for group in jobs))
        files = [*report_files(folder), *(job.run.config_file for job in jobs.every)]
        files += [job.run.log_file for job in waiting.every]
        folder.index.check_can_replace(files, overwrite=options.overwrite)
        pins.check_before_starting(jobs.every, waiting.every, folder)
        commands = {job.run: _command(folder, job, overwrite=options.overwrite) for job in waiting.every}
        if options.dry_run:
            _describe(jobs)
            if options.slurm:
                for script in itertools.chain(*_scripts(waiting, commands, folder)):
                    print(slurm.giving_way(script, options.sbatch))
            return
        folder.index.write(list(sweep.arms), list(map(int, sweep.seeds)))
        folder.index.take_over(files)
        folder.index.write_files({job.run.config_file: job.config_json for job in jobs.every})
        if options.slurm and any(waiting):
            slurm.submit_stages(_scripts(waiting, commands, folder), options.sbatch)
        else:
            _run_here(waiting, commands, folder, options.jobs)


def _command(folder: SweepFolder, job: Job, *, overwrite: bool) -> list[str]:
    """Returns the arguments of the `sparsereel` command that trains one job."""
    command = ["sweep", f"--workdir={folder.path.absolute()}", f"--run={job.run.path.relative_to(folder.path)}"]
    config = job.config
    names = [config.attention.kind, config.predictor.kind, config.objective.kind, config.optimizer.kind]
    if any(map(extensions.is_users, [*names, *config.logging.writers])):
        command += [f"--import={file}" for file in extensions.imported_files()]
    return [*command, "--overwrite"] if overwrite else command


def _train(folder: SweepFolder, name: str, *, overwrite: bool) -> None:
    """Trains one run in this process, unless its clips or weights have changed since the others began."""
    runs = {run.path: run for run in (*folder.planned_trunk(), *folder.runs().values()) if run.config_file.is_file()}
    run = runs.get(folder.path / name)
    if run is None:
        raise unknown_name("run", name, [str(path.relative_to(folder.path)) for path in runs])
    pins.check_run(Job(run, run.config), folder)
    arguments = [f"--config={run.config_file}", f"--workdir={run.path}"]
    train.main([*arguments, "--overwrite"] if overwrite else arguments)


def _describe(jobs: Jobs) -> None:
    """Prints each run's progress, and its values for the keys in which the runs differ."""
    every = jobs.every
    settings = [job.config.settings for job in every]
    compared = settings[len(jobs.trunk) :]
    keys = ["steps"]
    for key in dict.fromkeys(itertools.chain(*compared)):
        values = {arm.get(key) for arm in compared}
        if key not in ("steps", "seed") and len(values) > 1:
            keys.append(key)
    for job, own in zip(every, settings, strict=True):
        state = "finished" if job.has_finished else "begun" if job.run.workdir.logged_steps() else "to run"
        print(f"{job.run.name} ({state}):", *(f"{key}={own.get(key)}" for key in keys))


def _run_here(jobs: Jobs, commands: Commands, folder: SweepFolder, at_once: int) -> None:
    """Trains the jobs on this machine, and writes the report. Each has its own process, so that it fails alone."""
    every, failures = jobs.every, []
    together = jobs.arms if min(at_once, len(jobs.arms)) > 1 else []
    for number, job in enumerate(jobs.trunk if together else every, start=1):
        print(f"run {number} of {len(every)}: {job.run.name}", flush=True)
        if cause := local.run_logged(commands[job.run], job.run.log_file):
            failures.append(_failure(job, cause))
            if job in jobs.trunk:
                sys.exit(f"sparsereel: no arm can start without the {failures[0]}")
    if together:
        print(f"{len(together)} runs, {at_once} at a time, with their logs in {folder.path / 'runs'}", flush=True)
        for job in together:
            job.run.untimed_mark.touch()
        causes = local.run_side_by_side([(commands[job.run], job.run.log_file) for job in together], at_once)
        failures += [_failure(job, cause) for job, cause in zip(together, causes, strict=True) if cause]
    _exit_if_incomplete(write_report(folder), failures, len(every))


def _exit_if_incomplete(left_out: list[str], failures: list[str], started: int) -> None:
    """Exits with status 1 and the causes, if any run failed or was left out of the results."""
    if failures:
        sys.exit("\n  ".join([f"sparsereel: {len(failures)} of {started} runs failed", *failures, *left_out]))
    if left_out:
        advice = "Delete the folders of the runs that had the wrong clips or weights, and the sweep trains them again"
        sys.exit("\n  ".join([f"sparsereel: {len(left_out)} run(s) cannot be compared", *left_out, advice]))


def _failure(job: Job, cause: str) -> str:
    return f"{job.run.name}, whose log is {job.run.log_file}: {cause}"


def _scripts(jobs: Jobs, commands: Commands, folder: SweepFolder) -> list[list[str]]:
    """Returns the Slurm scripts in stages: each phase of any trunk, then the arms, then the report.

    Jobs that need equally many devices share an array.
    """

    def devices(job: Job) -> int:
        return job.config.mesh.data * job.config.mesh.context

    def array(alike: list[Job]) -> str:
        gpus = devices(alike[0])
        memory = max(node_bytes(job.config, gpus, training=True) for job in alike)
        return slurm.array_script([(commands[job.run], job.run.log_file) for job in alike], gpus, memory)

    def arrays(group: list[Job]) -> list[str]:
        return [array([job for job in group if devices(job) == count]) for count in sorted(set(map(devices, group)))]

    report = slurm.plain_script(["sweep", f"--workdir={folder.path.absolute()}"])
    groups = [*([phase] for phase in jobs.trunk), jobs.arms]
    return [*(arrays(group) for group in groups if group), [report]]

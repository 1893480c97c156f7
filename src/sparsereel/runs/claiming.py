"""Takes a folder for a training run, if no other run has it and no file there would be lost."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator

from sparsereel.config.run import RunConfig
from sparsereel.errors import InputError
from sparsereel.files import read_json
from sparsereel.ownership import is_our_plot, is_our_video, refuse_to_replace
from sparsereel.parallel.processes import is_leader
from sparsereel.runs.changes import check_can_resume
from sparsereel.runs.checkpoints.arrays import check_place
from sparsereel.runs.checkpoints.folder import saved_steps
from sparsereel.runs.lock import locked
from sparsereel.runs.origin import read_origin
from sparsereel.runs.workdir import Workdir
from sparsereel.tensor_format import exporting_run


@contextlib.contextmanager
def claimed(run: Workdir, config: RunConfig, *, overwrite: bool = False) -> Iterator[None]:
    """Locks the folder for training with this config, after checking that the config can start or resume there."""
    if run.path.exists() and not run.path.is_dir():
        raise InputError(f"the work directory {run.path} is a file")
    check_place(run.checkpoints)
    with locked(run.path) if is_leader() else contextlib.nullcontext():
        check_can_resume(run, config)
        if not overwrite and is_leader():  # the others may come late, and find the leader's files half made
            _refuse_other_files(run, config)
        yield


def _refuse_other_files(run: Workdir, config: RunConfig) -> None:
    """Raises if training would replace a file that no run of sparsereel wrote."""
    plots, videos = [run.curves_plot, run.offsets_plot], list(run.samples.glob("step_*_*.mp4"))
    # With no checkpoint this run starts over, so any LoRAs are all that is left of an earlier one.
    done = max(saved_steps(run.checkpoints), default=0)
    own = run.origin().id if done else ""
    later = [file for file in run.loras.glob("step_*.safetensors") if file.name[:12] > run.lora_file(done).stem]
    refuse_to_replace(later, lambda file: exporting_run(file) == own, "this run")
    if read_origin(run.origin_file):
        refuse_to_replace(plots, is_our_plot)
        refuse_to_replace(videos, is_our_video)
    elif not _is_from_first_release(run):
        files = [run.config_file, run.origin_file, run.metrics_file, run.warmup_report, *plots, *videos]
        refuse_to_replace(files, lambda path: path == run.config_file and _config_file_matches(run, config))


def _is_from_first_release(run: Workdir) -> bool:
    try:
        run.read_config()
    except InputError:
        return False
    return bool(saved_steps(run.checkpoints)) or (run.metrics_file.exists() and run.tensorboard.exists())


def _config_file_matches(run: Workdir, config: RunConfig) -> bool:
    """Returns whether config.json says just what the run would write there, so that nothing would be lost."""
    try:
        return read_json(run.config_file) == json.loads(json.dumps(dataclasses.asdict(config)))
    except InputError:
        return False

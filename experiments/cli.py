"""Runs the `sparsereel` command: it picks the subcommand, and turns each expected error into one message."""

import gc
import importlib
import io
import logging
import sys
import traceback

from absl import flags

from sparsereel.errors import DivergedError, InputError, Stopped, unknown_name
from sparsereel.experiments.abandoned_writes import hide_abandoned_writes
from sparsereel.experiments.spelling import check_spelling
from sparsereel.launch import joining
from sparsereel.launch.environment import configure_xla

_COMMANDS = {
    "prepare": "decode and encode a folder of captioned clips, once",
    "train": "train a model, or resume its run",
    "sample": "make a video from a prompt",
    "evaluate": "measure the consistency, motion and seams of videos, and their distance from others",
    "export": "write a run's weights for diffusers or ComfyUI",
    "parity": "check a checkpoint or an export against diffusers",
    "plan": "show how a config would train on a cluster, without the cluster",
    "profile": "measure a model's attention, by layer, head, noise level and step",
    "sweep": "train several variants of a config, and compare them",
    "launch": "train or sample as several processes, here or through Slurm",
    "bench": "measure speed",
}
_USAGE = "\n".join(
    [
        "usage: sparsereel COMMAND [--flag=value ...]\n",
        *(f"  {name:10}{summary}" for name, summary in _COMMANDS.items()),
        "\n`sparsereel COMMAND --help` lists a command's flags.",
    ]
)


def main(arguments: list[str] | None = None) -> None:
    """Runs the subcommand that the arguments name. By default they are the process's own."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "help"):
        print(_USAGE)
        return
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not fit the terminal's encoding
    try:
        check_spelling([command, *rest])
    except InputError as error:
        sys.exit(f"sparsereel: {error}")
    configure_xla()  # commands are imported after this, since they import JAX
    from pallas_kernels import BackendError

    hide_abandoned_writes()
    member = None
    try:
        if command not in _COMMANDS:
            raise unknown_name("command", command, _COMMANDS)
        if member := joining.membership():
            joining.join(member)
        _show_our_logs(logging.ERROR if member and member.rank else logging.INFO)
        program = importlib.import_module(f"{__package__}.{command}")
        if arguments is None:
            gc.freeze()  # or every full collection would stall a step for a third of a second, walking JAX's modules
        program.main(rest)
    except (InputError, BackendError, DivergedError, flags.Error, MemoryError, OSError) as error:
        if member:
            joining.abandon(member, str(error))
        sys.exit(f"sparsereel: {error}")
    except Stopped as stop:  # every process raises it at the same step, so they can leave together
        if not (member and member.rank):
            print(f"sparsereel: {stop}", file=sys.stderr)
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        if member:
            joining.abandon(member, "interrupted", 130)
        print("sparsereel: interrupted", file=sys.stderr)
        sys.exit(130)
    except Exception:
        if member:
            joining.abandon(member, f"stopping, since this or another process has failed.\n{traceback.format_exc()}")
        raise


def _show_our_logs(level: int) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sparsereel").setLevel(level)

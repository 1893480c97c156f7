"""The `sparsereel` command."""

import importlib
import logging
import sys

from absl import flags

from sparsereel.errors import DivergedError, InputError, unknown_name
from sparsereel.launch.environment import configure_xla

_COMMANDS = {
    "prepare": "decode a folder of captioned clips, once",
    "train": "train a model, or resume its run",
    "sample": "make a video from a prompt",
    "bench": "measure speed",
}
_USAGE = "\n".join(
    [
        "usage: sparsereel COMMAND [--flag=value ...]\n",
        *(f"  {name:9}{summary}" for name, summary in _COMMANDS.items()),
        "\n`sparsereel COMMAND --help` lists a command's flags.",
    ]
)


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "help"):
        print(_USAGE)
        return
    configure_xla()  # commands are imported after this, since they import JAX
    _show_our_logs()
    from pallas_kernels import BackendError

    try:
        if command not in _COMMANDS:
            raise unknown_name("command", command, _COMMANDS)
        importlib.import_module(f"{__package__}.{command}").main(rest)
    except (InputError, BackendError, DivergedError, flags.Error, OSError) as error:
        sys.exit(f"sparsereel: {error}")
    except KeyboardInterrupt:
        print("sparsereel: interrupted", file=sys.stderr)
        sys.exit(130)


def _show_our_logs() -> None:
    logging.basicConfig(format="%(message)s")
    for package in ("sparsereel", "pallas_kernels"):
        logging.getLogger(package).setLevel(logging.INFO)

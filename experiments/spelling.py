"""Answers a mistyped flag at once, from a list of the names. The commands that define them take seconds to import."""

import itertools
import re
from pathlib import Path

from sparsereel.errors import unknown_name
from sparsereel.files import read_json

NAMES_FILE = Path(__file__).with_name("flag_names.json")  # `python -m tests.experiments.test_spelling` writes it
_ALWAYS = ("help", "flagfile", "undefok")  # absl's own


def check_spelling(arguments: list[str]) -> None:
    """Raises if a command is given a flag or a config key that it does not have. All else is left to the command."""
    if "--" in arguments:  # `launch` is followed by another command.
        check_spelling(arguments[arguments.index("--") + 1 :])
        arguments = arguments[: arguments.index("--")]
    names = read_json(NAMES_FILE)
    flags = names["commands"].get(" ".join(arguments[: 2 if arguments[:1] == ["bench"] else 1]))
    if flags is None or any(argument.startswith("--undefok") for argument in arguments):
        return
    for before, argument in itertools.pairwise(arguments):
        may_be_a_value = before.startswith("-") and "=" not in before
        if may_be_a_value or not (match := re.match(r"--(?:no)?(config\.)?([^=]+)", argument)):
            continue
        name = argument[2:].partition("=")[0]
        if match[1] and match[2] not in names["config"].split() and ".options." not in name:
            raise unknown_name("config key", match[2], names["config"].split())
        if not match[1] and not {name, match[2]} & {*flags.split(), *_ALWAYS}:
            raise unknown_name("flag", name, flags.split())

"""python -m tests.experiments.test_spelling

Writes the list of names by which a mistyped flag is answered before JAX is imported. The tests check that list.
"""

import contextlib
import importlib
import subprocess
import sys
from unittest import mock

import pytest

from sparsereel.errors import InputError
from sparsereel.experiments import bench, cli, command_line
from sparsereel.experiments.spelling import NAMES_FILE, check_spelling
from sparsereel.files import read_json, write_json
from sparsereel.training import RunConfig


def defined_names():
    commands, parse = {}, command_line.parse
    for command in [*(name for name in cli._COMMANDS if name != "bench"), *(f"bench {x}" for x in bench._BENCHMARKS)]:

        def record(flags, *rest, command=command):
            with contextlib.suppress(SystemExit), contextlib.redirect_stdout(None):
                parse(flags, *rest)
            commands[command] = " ".join(sorted(flags))
            raise SystemExit

        name, *rest = command.split()
        with mock.patch.object(command_line, "parse", record), contextlib.suppress(SystemExit):
            importlib.import_module(f"sparsereel.experiments.{name}").main([*rest, "--help"])
    return {"commands": commands, "config": " ".join(RunConfig().settings)}


def test_the_list_has_every_flag_and_key():
    assert read_json(NAMES_FILE) == defined_names(), "run this file, as it says"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--config=smoke", "--wrkdir=a"], "unknown flag 'wrkdir': did you mean workdir"),
        (["bench", "step", "--config.stpes=3"], "unknown config key 'stpes': did you mean steps"),
        (["launch", "--processes=2", "--", "sample", "--promt=a"], "unknown flag 'promt'"),
    ],
)
def test_a_mistyped_flag_is_answered_without_importing_jax(arguments, message):
    program = "import sys; sys.modules['jax'] = None; from sparsereel.experiments import cli; cli.main()"
    assert message in subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True).stderr


def test_values_negations_and_options_are_not_taken_for_mistakes():
    check_spelling(["sample", "--nooverwrite", "--out=a", "--prompt", "--a dash", "--noconfig.model.fp8"])
    check_spelling(["profile", "--noise_levels=0.5", "--config.attention.options.any=1"])
    with pytest.raises(InputError):
        check_spelling(["profile", "--noclip=1"])


if __name__ == "__main__":
    write_json(NAMES_FILE, defined_names())

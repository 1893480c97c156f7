"""Parses one command's flags, and turns `--config` and its overrides into a RunConfig."""

import ast
import dataclasses
import importlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from sparsereel.config.conversion import flatten, is_option
from sparsereel.config.effects import require_effect
from sparsereel.config.pretrained import folder_settings, resolve_config, with_defaults_of
from sparsereel.config.run import RunConfig
from sparsereel.errors import InputError, require_between, unknown_name
from sparsereel.extensions import failure_in, import_file
from sparsereel.runs.workdir import read_stored_config

type StoredSettings = Callable[[Mapping[str, Any]], dict[str, Any]]  # from nested settings, by dotted key

_PACKAGED = Path(__file__).with_name("configs")
_HAVE_OPTIONS = ("attention", "predictor", "optimizer", "objective", "logging")
_OVERRIDE = re.compile(r"--?(?:no)?config\.([^=]*)")


def define_config(
    command_flags: flags.FlagValues, default: str | None = None, *, optional: bool = False
) -> flags.FlagHolder:
    """Defines `--config`, which is required unless it has a default or is `optional`."""
    description = (
        f"Names a packaged config ({', '.join(packaged_names())}), a Python file with get_config(), or a run's "
        "config.json. "
        "FILE.py:ARGUMENT calls get_config(ARGUMENT). "
        "--config.KEY=VALUE overrides a field."
    )
    return flags.DEFINE_string("config", default, description, command_flags, required=default is None and not optional)


def define_density(command_flags: flags.FlagValues) -> None:
    """Defines `--density`, for a benchmark that fixes it."""
    flags.DEFINE_float("density", 0.1, "Sets the share of the keys that every layer keeps.", flag_values=command_flags)


def parse(command_flags: flags.FlagValues, arguments: list[str], usage: str | None) -> list[str]:
    """Parses the command's own flags, and returns the config overrides. For `--help` it prints the help, and exits."""
    if "config" in command_flags or "workdir" in command_flags:
        description = "Runs a Python file first, so that the config can name its classes"  # absl adds a clause
        flags.DEFINE_multi_string("import", [], description, command_flags)
    if {"-h", "--help"} & set(arguments):
        ungrouped = flags.FlagValues()  # absl would list the originals under the modules that define them
        ungrouped.append_flag_values(command_flags)
        print(usage, ungrouped.get_help(include_special_flags=False), sep="\n")
        sys.exit(0)
    own: list[str] = []
    overrides: list[str] = []
    value_follows = False
    for argument in command_flags.read_flags_from_files(arguments):
        is_override = bool(_OVERRIDE.match(argument))
        if is_override or (value_follows and not argument.startswith("--")):
            overrides.append(argument)
        else:
            own.append(argument)
        value_follows = is_override and "=" not in argument
    try:
        stray = command_flags(["sparsereel", *own])[1:]
    except flags.IllegalFlagValueError as error:  # absl gives a line to each flag that is missing
        raise InputError(" ".join(str(error).splitlines())) from error
    if stray:
        raise InputError(f"unexpected argument {stray[0]!r}: write flags as --name=value, and quote values with spaces")
    for name in command_flags:
        value = command_flags[name].value
        if isinstance(value, int) and abs(value) >= 2**32:
            raise InputError(f"--{name} is out of range: it must be below {2**32:,}")
    for file in getattr(command_flags, "import") if "import" in command_flags else ():
        import_file(Path(file).expanduser())
    return overrides


def load_config(name: str, overrides: list[str], stored: Sequence[StoredSettings] = (folder_settings,)) -> RunConfig:
    """Returns the named config with the overrides applied.

    `name` is a packaged config, a Python file, or a JSON file such as a run saves. The files that the config names give
    their `stored` settings, for the keys that the user has not chosen by an override or in a file of their own.
    """
    given = overridden_keys(overrides)
    if name.endswith(".json") and ".py:" not in name:
        settings = read_stored_config(Path(name).expanduser())
        chosen, values = set(flatten(settings)), _overridden(ConfigDict(settings), overrides)
    else:
        chosen, values = set(), _overridden(call_file(name, "config", _PACKAGED, ConfigDict), overrides)
        if name not in packaged_names():
            defaults = RunConfig().settings
            chosen = {key for key, x in flatten(values).items() if x != defaults.get(key) and (x or x is False)}
    for key, value in (item for read in stored for item in read(values).items()):
        if key not in chosen | given:
            section, _, field = key.partition(".")
            values[section][field] = value
    return resolve_config(values, given)


def load_for(command: str, name: str, overrides: list[str]) -> RunConfig:
    """Loads the config as `load_config` does, and refuses an override that would have no effect in this command."""
    config = load_config(name, overrides, () if command == "prepare" else (folder_settings,))
    require_effect(overridden_keys(overrides), command, config)
    return config


def define_overwrite(command_flags: flags.FlagValues) -> None:
    """Defines `--overwrite`."""
    flags.DEFINE_bool("overwrite", False, "Allows replacing files that sparsereel did not write.", command_flags)


def call_file[T](name: str, noun: str, packaged: Path, result_type: type[T], **arguments: str) -> T:
    """Calls `get_<noun>()` in a Python file, and returns the result.

    `name` is a file in the `packaged` folder, or a path. As in ml_collections, any text after a colon is passed to that
    function.
    """
    names, function, positional = packaged_names(packaged), f"get_{noun}", []
    if ":" in name and not Path(name).expanduser().is_file():
        file, colon, argument = name.partition(".py:" if ".py:" in name else ":")
        name, positional = file + colon[:-1], [argument]
    path = packaged / f"{name}.py" if name in names else Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"there is no {noun} file {name!r}, and the packaged {noun}s are {', '.join(names)}")
    module = importlib.import_module(f"{__package__}.{packaged.name}.{name}") if name in names else import_file(path)
    folder = str(path.resolve().parent)
    sys.path.append(folder)  # the function too may import its file's neighbours
    try:
        result = getattr(module, function)(*positional, **arguments) if hasattr(module, function) else None
    except Exception as error:
        raise failure_in(Path(str(module.__file__)), error) from error
    finally:
        sys.path.remove(folder)
    if not isinstance(result, result_type):
        raise InputError(f"{path} must define {function}(), which returns a {result_type.__name__}")
    return result


def overridden_keys(overrides: list[str]) -> set[str]:
    """Returns the dotted keys that these `--config.KEY=VALUE` arguments set."""
    return {match[1] for argument in overrides if (match := _OVERRIDE.match(argument))}


def load_at_density(command_flags: flags.FlagValues, overrides: list[str]) -> RunConfig:
    """Returns the config that `--config` names, with `sparsity.density` set from `--density`."""
    require_between(0, 1, "", command_flags, "density", ends="(]")
    if any("config.sparsity.density" in override for override in overrides):
        raise InputError("this benchmark sets sparsity.density itself: use --density")
    require_effect(overridden_keys(overrides), "bench")
    return load_config(command_flags.config, [*overrides, f"--config.sparsity.density={command_flags.density}"])


def override(config: RunConfig, overrides: list[str]) -> RunConfig:
    """Returns the config with these `--config.KEY=VALUE` arguments applied."""
    return with_defaults_of(config, RunConfig.from_dict(_overridden(ConfigDict(dataclasses.asdict(config)), overrides)))


def _overridden(settings: ConfigDict, overrides: list[str]) -> dict[str, Any]:
    """Returns the settings as a dict, with defaults for any missing keys and with the overrides applied.

    `settings` is changed in place, so that references between its fields hold.
    """
    defaults = dataclasses.asdict(RunConfig())
    known = flatten(defaults)
    for key in (*flatten(settings.to_dict()), *sorted(overridden_keys(overrides))):
        if key not in known and not (is_option(key) and key.split(".")[0] in _HAVE_OPTIONS):
            raise unknown_name("config key", key, known)
    parser = flags.FlagValues()
    try:
        _complete(settings, defaults)
        arguments = ["sparsereel", *_without_options(settings, overrides)]
        config_flags.DEFINE_config_dict("config", settings, flag_values=parser, sys_argv=arguments)
        parser(arguments)
    except (TypeError, OverflowError) as error:  # the first is ConfigDict's word for a value of the wrong type
        raise InputError(str(error)) from error
    return parser.config.to_dict()


def _without_options(settings: ConfigDict, overrides: list[str]) -> list[str]:
    """Applies the overrides of `options`, which need have no value yet to give their type, and returns the others."""
    others, remaining = [], iter(overrides)
    for argument in remaining:
        match = _OVERRIDE.match(argument)
        if not (match and is_option(match[1])):
            others.append(argument)
            continue
        section, _, name = match[1].split(".", 2)
        text = argument.partition("=")[2] if "=" in argument else next(remaining, "")
        try:
            value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            value = text
        options = settings[section]["options"]
        with options.unlocked(), options.ignore_type():
            options[name] = text if isinstance(options.get(name), str) else value
    return others


def _complete(settings: ConfigDict, defaults: Mapping[str, Any]) -> None:
    """Adds the default of each key that `settings` lacks, and gives whole numbers and lists their default's type."""
    for name, default in defaults.items():
        given = settings.get(name, default)
        if isinstance(given, ConfigDict):
            _complete(given, default)
        elif name not in settings or (type(given), type(default)) in ((int, float), (list, tuple)):
            with settings.unlocked(), settings.ignore_type():  # an override is parsed as the type that it replaces
                settings[name] = type(default)(given)


def packaged_names(folder: Path = _PACKAGED) -> list[str]:
    """Returns the names of the packaged configs, or of the packaged files in another folder."""
    return sorted(path.stem for path in folder.glob("[!_]*.py"))

"""Defines the errors that a user can put right. The command line shows each as one message, with no traceback."""

import difflib
import math
from collections.abc import Collection


class InputError(ValueError):
    """A setting, file or folder cannot be used. The message names it and says why."""


class DivergedError(ArithmeticError):
    """Weights or a sample are not finite, or too many steps in a row had a loss or gradients that are not."""


class WriteError(OSError):
    """A file could not be written. The message has its path and the cause."""


class OutOfMemoryError(MemoryError):
    """An allocation failed. The message gives the estimated memory of the run, and the settings to try."""


class Stopped(KeyboardInterrupt):
    """A run received SIGTERM or Ctrl-C, and has saved its last step."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def diverged(what: str) -> DivergedError:
    """Returns the error for a run that has diverged, with advice on what to do next."""
    return DivergedError(
        f"{what}. The checkpoints are as they were. Train in a new work directory, with a lower "
        "optimizer.learning_rate or more optimizer.warmup_steps; model.init_from starts it from saved weights."
    )


def require_finite(step: int, **figures: float) -> None:
    """Raises a DivergedError if any of a step's figures is not finite."""
    if not all(map(math.isfinite, figures.values())):
        found = " and ".join(f"{name.replace('_', ' ')} {value}" for name, value in figures.items())
        raise diverged(f"step {step} gave {found}")


def require_at_least(minimum: float, section: str, config: object, *names: str) -> None:
    """Raises an InputError unless each named field of this config section is finite and at least `minimum`."""
    for name in names:
        value = getattr(config, name)
        if not minimum <= value < math.inf:
            raise InputError(f"{_key(section, name)} must be {minimum} or more, and finite, not {value}")


def require_between(low: float, high: float, section: str, config: object, *names: str, ends: str = "[]") -> None:
    """Raises an InputError unless each named field of this config section lies between `low` and `high`.

    `ends` is interval notation: "(]" excludes `low` and includes `high`.
    """
    for name in names:
        value = getattr(config, name)
        if not (low < value < high or (value, ends[0]) == (low, "[") or (value, ends[1]) == (high, "]")):
            raise InputError(f"{_key(section, name)} must lie in {ends[0]}{low}, {high}{ends[1]}, not {value}")


def require_positive(section: str, config: object, *names: str) -> None:
    """Raises an InputError unless each named field of this config section is finite and above 0."""
    require_between(0, math.inf, section, config, *names, ends="()")


def require_one_of(choices: Collection[object], section: str, config: object, name: str) -> None:
    """Raises an InputError unless the named field of this config section is one of the choices."""
    value = getattr(config, name)
    if value not in choices:
        raise InputError(f"{_key(section, name)} must be one of {', '.join(map(str, choices))}, not {value!r}")


def _key(section: str, name: str) -> str:
    return f"{section}.{name}" if section else name


def no_effect(key: str, reason: str) -> InputError:
    """Returns the error for a setting that was given but would be ignored."""
    return InputError(f"{key} would have no effect: {reason}")


def wrong_result(owner: object, method: str, wanted: str, found: object) -> InputError:
    """Returns the error for a method of a user's class that gave the wrong thing."""
    described = getattr(found, "shape", None) or (found if isinstance(found, int | float) else type(found).__name__)
    return InputError(f"{type(owner).__name__}.{method} must give {wanted}, not {described}")


def unknown_name(what: str, name: str, known: Collection[str]) -> InputError:
    """Returns the error for a name that is not among the `known` ones, with any that are spelt like it."""
    close = difflib.get_close_matches(name, known, n=3, cutoff=0.7)
    if close:
        return InputError(f"unknown {what} {name!r}: did you mean {' or '.join(close)}?")
    return InputError(f"unknown {what} {name!r}" + (f": choose from {', '.join(known)}" if len(known) <= 20 else ""))

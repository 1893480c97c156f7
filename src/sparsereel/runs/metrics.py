"""Writes a run's metrics to metrics.jsonl and to its other writers, with no step repeated after a resume."""

import contextlib
import dataclasses
import itertools
import json
import logging
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from sparsereel.config.run import RunConfig
from sparsereel.errors import InputError, WriteError
from sparsereel.files import flush_to_disk, write_json_lines, writing
from sparsereel.runs.writers import MetricWriter, SampleVideo

_logger = logging.getLogger(__name__)
_FLUSH_SECONDS = 10


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the log's complete rows. A last line with no newline was cut short, or is being written now."""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if not line.endswith(b"\n"):
                return
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and "step" in row:
                yield row
            else:
                _logger.warning("line %d of %s is damaged, and is left out", number, path)


class MetricsLog:
    """Writes each step's metrics to a JSON Lines file and to the run's metric writers."""

    def __init__(
        self, path: Path, steps_done: int, writers: Sequence[MetricWriter], run_id: str, config: RunConfig
    ) -> None:
        """Drops the rows after `steps_done`, whose steps are about to run again, and opens the writers."""
        if path.exists() and steps_done:
            write_json_lines(path, (row for row in read_rows(path) if row["step"] <= steps_done))
        elif path.exists() and path.stat().st_size:
            names = (path.with_suffix(f".{number}.jsonl") for number in itertools.count(1))
            earlier = path.rename(next(name for name in names if not name.exists()))
            _logger.warning("there is no checkpoint, so the run starts over; its earlier metrics are in %s", earlier)
        self._path, self._writers, self._flushed = path, writers, time.monotonic()
        with contextlib.ExitStack() as opened:
            self._file = path.open("a", buffering=1)
            opened.callback(self._close_file)
            for writer in writers:
                _call(writer.open, path.parent, run_id, dataclasses.asdict(config), steps_done + 1)
                opened.callback(_call, writer.close)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            self._opened.close()
        except (OSError, InputError):
            if kind is None:  # otherwise the run has failed already, and that failure says more
                raise

    def write(self, row: dict[str, Any]) -> None:
        """Logs one step. In the file a figure that is not finite becomes null, since JSON has no other word for it."""
        with writing(self._path):
            self._file.write(json.dumps({name: _finite_or_none(value) for name, value in row.items()}) + "\n")
        figures: dict[str, float] = {}
        for name, value in row.items():
            if isinstance(value, list):
                figures |= {f"{name}/{layer:02}": item for layer, item in enumerate(value)}
            elif name != "step":
                figures[name] = value
        for writer in self._writers:
            _call(writer.write, row["step"], dict(figures))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def write_video(self, step: int, name: str, video: SampleVideo) -> None:
        for writer in self._writers:
            _call(writer.write_video, step, name, video)

    def flush(self) -> None:
        """Writes everything that has been logged through to the disk."""
        with writing(self._path):
            flush_to_disk(self._path)
        for writer in self._writers:
            _call(writer.flush)
        self._flushed = time.monotonic()

    def _close_file(self) -> None:
        with writing(self._path):
            self._file.close()


def _call(method: Any, *arguments: Any) -> None:
    """Calls a writer's method, and names the writer if that fails."""
    try:
        method(*arguments)
    except WriteError:
        raise
    except Exception as error:
        name = f"{type(method.__self__).__name__}.{method.__name__}"
        raise InputError(f"logging.writers: {name} failed with {type(error).__name__}: {error}") from error


def _finite_or_none(value: Any) -> Any:
    """Returns the number, or list of numbers, with None in the place of each that is not finite."""
    if isinstance(value, list):
        return [_finite_or_none(item) for item in value]
    return value if math.isfinite(value) else None

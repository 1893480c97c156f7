"""Writes a run's metrics to metrics.jsonl and TensorBoard, with no step repeated after a resume."""

import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from tensorboardX import SummaryWriter

from sparsereel.files import write_json_lines

_logger = logging.getLogger(__name__)


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The complete rows. A last line with no newline was cut short, or is being written now."""
    with path.open() as lines:
        yield from (json.loads(line) for line in lines if line.endswith("\n"))


class MetricsLog:
    def __init__(self, path: Path, tensorboard: Path, steps_done: int) -> None:
        """Drops the rows after `steps_done`, whose steps are about to run again."""
        if path.exists() and steps_done:
            write_json_lines(path, (row for row in read_rows(path) if row["step"] <= steps_done))
        elif path.exists() and path.stat().st_size:
            earlier = next(p for n in itertools.count(1) if not (p := path.with_suffix(f".{n}.jsonl")).exists())
            _logger.warning(
                "there is no checkpoint, so the run starts over; its earlier metrics are in %s", path.rename(earlier)
            )
        self._file = path.open("a", buffering=1)
        self._board = SummaryWriter(str(tensorboard), purge_step=steps_done + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        self._board.close()

    def write(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row) + "\n")
        for name, value in row.items():
            if isinstance(value, list):
                for layer, item in enumerate(value):
                    self._board.add_scalar(f"{name}/{layer:02}", item, row["step"])
            elif name != "step":
                self._board.add_scalar(name, value, row["step"])

"""A sweep's folder: where its runs are, and what they logged."""

import math
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from sparsereel.errors import InputError
from sparsereel.files import read_json, write_json
from sparsereel.training.config import RunConfig
from sparsereel.training.metrics import read_rows
from sparsereel.training.workdir import Workdir


class SweepRun(NamedTuple):
    name: str
    path: Path

    @property
    def workdir(self) -> Workdir:
        return Workdir(self.path)

    @property
    def config_file(self) -> Path:
        """What it is to be trained with, so that editing the sweep's file cannot change a run that waits in a queue."""
        return self.path.with_name(f"{self.path.name}.json")

    @property
    def log_file(self) -> Path:
        return self.path.with_name(f"{self.path.name}.log")

    @property
    def untimed_mark(self) -> Path:
        """It exists if the run has shared its devices with others."""
        return self.path.with_name(f"{self.path.name}.untimed")

    @property
    def config(self) -> RunConfig:
        return RunConfig.from_dict(read_json(self.config_file))


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.trunk, self._index = SweepRun("trunk", self.path / "trunk"), self.path / "sweep.json"

    def run(self, arm: str, seed: int) -> SweepRun:
        return SweepRun(f"{arm}, seed {seed}", self.path / "runs" / arm / f"seed_{seed}")

    def write_index(self, arms: list[str], seeds: list[int]) -> None:
        write_json(self._index, {"arms": arms, "seeds": seeds})

    def runs(self) -> dict[tuple[str, int], SweepRun]:
        """By arm and seed, in the sweep's order."""
        if not self._index.is_file():
            raise InputError(f"{self.path} is not a sweep's folder: it has no {self._index.name}")
        index = read_json(self._index)
        return {(arm, seed): self.run(arm, seed) for arm in index["arms"] for seed in index["seeds"]}


def read_sweep(workdir: str | Path) -> pd.DataFrame:
    """A row for each logged step of each run: its `arm`, `seed`, metrics, and whether the run has `finished`."""
    rows = []
    for (arm, seed), run in SweepFolder(workdir).runs().items():
        if (file := run.workdir.metrics_file).is_file():
            finished = run.workdir.has_finished(run.config)
            untimed = {"train_seconds": math.nan} if run.untimed_mark.exists() else {}
            rows += [{"arm": arm, "seed": seed, "finished": finished, **row, **untimed} for row in read_rows(file)]
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["arm", "seed", "finished", "step"])
